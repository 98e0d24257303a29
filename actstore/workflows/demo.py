"""Runs `actstore demo`, which goes from extraction to results on the bundled sample."""

from pathlib import Path

from actstore.corpus import SAMPLE
from actstore.extract.run import extract_activations
from actstore.messages import notify
from actstore.probes import Results, fit_pca, fit_probes, open_results
from actstore.results.view import current_results
from actstore.store.io.files import Location


def run_demo(out: Location = "actstore-demo") -> Results:
    """Extract GPT-2 on the bundled sample into a folder, then probe it and measure its dimensionality."""
    folder = Path(out)
    notify("Extracting GPT-2 on the bundled English sample, whose annotations are model-labelled.")
    store = extract_activations("gpt2", SAMPLE, folder / "activations.zarr")
    fit_probes(store, ["upos", "inflection", "lemma"], out=folder / "results")
    fit_pca(store, out=folder / "results")
    return current_results(open_results(folder / "results"))
