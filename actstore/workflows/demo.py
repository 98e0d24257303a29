"""Runs `actstore demo`: a small study of GPT-2 on the bundled sample, from extraction to a causal check."""

from pathlib import Path

import pandas as pd

from actstore.analysis.driver import analyse_store
from actstore.causal import Add, intervene
from actstore.corpus import SAMPLE
from actstore.extract.run import extract_activations
from actstore.messages import notify, without_repeated_notices
from actstore.probes import Results, fit_pca, open_results
from actstore.probes.analyses.probing import Probing
from actstore.probes.saved import probe_in
from actstore.query import open_store
from actstore.results.view import current_results
from actstore.store.io.files import Location

_COMMON_TAGS = "upos not in ('INTJ', 'SYM', 'X')"  # the sample has too few of these to judge a probe on
_PLURAL_NOUNS = ["keys", "doctors", "roads", "letters", "farmers", "boxes", "songs", "engines"]
_EDITED_LAYERS = (2, 11)


def run_demo(out: Location = "actstore-demo") -> Results:
    """Probe GPT-2 for parts of speech and nouns' number, and test whether it uses the number. It writes to a folder."""
    path = Path(out) / "activations.zarr"
    folder = Path(out) / "results"
    label = _label_in(path)
    with without_repeated_notices():
        notify("Extracting GPT-2 on the bundled English sample, whose annotations are model-labelled.")
        store = extract_activations("gpt2", SAMPLE, path, bos=True, name=label)
        # `fit_probes` would also give each audit as a notice, and the demo shows it with the results.
        analyse_store(Probing, store, folder, tasks="upos", where=_COMMON_TAGS, model=label)
        number = analyse_store(Probing, store, folder, tasks="Number", where="upos == 'NOUN'", model=label)
        fit_pca(store, model=label, out=folder)

        edits = [Add(probe_in(number, layer, {}), where=f"form in {_PLURAL_NOUNS}") for layer in _EDITED_LAYERS]
        texts = [f"The {noun} near the house" for noun in _PLURAL_NOUNS]
        prompts = pd.DataFrame({"text": texts, "answer": " are", "distractor": " is"})
        intervene("gpt2", prompts, edits, bos=True, out=folder)
    return current_results(open_results(folder))


def _label_in(store: Path) -> str:
    """Return the label for the demo's model. An earlier release's demo stored `gpt2` without a BOS token."""
    if not (store / "models" / "gpt2").exists():
        return "gpt2"
    has_bos = open_store(store).info()["models"]["gpt2"]["recipe"]["bos"]
    return "gpt2" if has_bos else "gpt2-bos"
