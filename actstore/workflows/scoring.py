"""Runs a saved probe on new text, reading that text exactly as the probe's own was read."""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from actstore.corpus.load import Data, load_corpus
from actstore.corpus.sources import find_sources
from actstore.corpus.tables import TURNS, Corpus
from actstore.extract.run import extract_activations
from actstore.messages import ActstoreError, notify, require_choice
from actstore.probes.saved import SavedProbe, load_probe
from actstore.query.store import source_of
from actstore.report.scored import ENDINGS, write_scored
from actstore.results import open_results
from actstore.store.files import Location

_REPLAYED = ("spacing", "bos", "final_norm", "max_length")


def score(
    results: Location | SavedProbe,
    data: Data,
    out: Location | None = None,
    *,
    model: Any = None,
    layer: int | str = "best",
    unit: str | None = None,
    where: str | None = None,
    task: str | None = None,
    probe: str | None = None,
    component: str | None = None,
    head: str | None = None,
    run: str | None = None,
    seed: int | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """A row per word, span or text of `data`, with the probe's prediction and score.

    Args:
        results: A results folder, a saved probe's file, or a loaded probe.
        data: Anything that `load_corpus` takes.
        out: Also write a `.csv`, `.tsv`, `.jsonl`, `.parquet`, or an `.html` page of coloured words.
        model: The label of the probe's model, where the folder has several; or where its weights are now, or the
            loaded model. Other weights are refused.
        layer: A number, or `best` as in `summary.csv`.
        unit: `word` or `text`, to apply a probe of one to the other.
        where: Which examples to score, in place of the filter that chose the training examples. `""` is all.
        task: Like `probe`, `component`, `head`, `run` and `seed`, needed only where the folder has several.
        **settings: How to read the files and where to run, such as `encoding` or `gpus`, as in `ExtractSettings`.
    """
    if out is not None:
        require_choice("file ending", Path(out).suffix.lower(), ENDINGS)
        sources = [] if isinstance(data, Corpus) else find_sources(data, settings.get("text_column"))
        if Path(out).resolve() in [own.resolve() for _, own in sources if isinstance(own, Path)]:
            raise ActstoreError(f"{out} is the data. Choose another --out.")
    if not isinstance(results, SavedProbe):
        labels = open_results(results).scores["model"].tolist() if Path(results).is_dir() else []
        label, model = (model, None) if isinstance(model, str) and model in labels else (None, model)
        results = load_probe(
            results, layer, task=task, probe=probe, model=label, component=component, head=head, run=run, seed=seed
        )
    about = results.description
    reading = {name: settings.pop(name) for name in ("format", "encoding", "text_column") if name in settings}
    corpus = load_corpus(data, **reading)
    corpus = load_corpus(corpus, context=about["context"] if "document" in corpus.texts else "text")
    examples = results.examples_in(corpus, unit)
    if (TURNS in corpus.spans) != (about["origin"]["chat_template"] is not None):
        kinds = ("plain texts", "chats") if TURNS in corpus.spans else ("chats", "plain texts")
        raise ActstoreError(
            f"This probe was fitted on {kinds[0]}, and a model reads {kinds[1]} differently. Give {kinds[0]}."
        )
    with tempfile.TemporaryDirectory(prefix="actstore-score-") as folder:
        source = source_of(extract_activations(data=corpus, store=folder, **_replay(about, model), **settings))
        plan = source.plan(source.labels()[0])
        if plan.provenance["chat_template"] != about["origin"]["chat_template"]:
            raise ActstoreError("The model's chat template is no longer the one that this probe was fitted with.")
        table = results.score(source, plan, examples, where)
    notify(f"Scored with {about['probe']} for {about['task']} on {about['model']}, layer {about['layer']}.")
    if out is not None:
        write_scored(table, corpus.texts["text"], about, Path(out))
    return table


def _replay(about: dict[str, Any], model: Any) -> dict[str, Any]:
    """The arguments of an extraction that gives the probe's inputs."""
    origin, recipe = about["origin"], about["recipe"]
    if recipe["backend"] == "array" or not (model or origin["model"]):
        raise ActstoreError(
            "This probe was fitted on activations whose model is not on record, so it cannot read new text."
        )
    arguments = {name: recipe[name] for name in _REPLAYED}
    arguments |= {
        "components": about["component"],
        "layers": about["layers"],
        "dtype": about["dtype"],
        "name": "scored",
    }
    arguments |= {"model": model or origin["model"], "fingerprint": origin["fingerprint"]}
    if model is None and origin["commit"] and not origin["random_init"]:
        arguments["revisions"] = [origin["commit"]]
    if isinstance(arguments["model"], str | Path):
        arguments |= {
            "backend": recipe["backend"],
            "compute_dtype": recipe["compute_dtype"],
            "random_init": origin["random_init"],
        }
    return arguments
