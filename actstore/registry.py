"""Lists the analyses. Each one has a command, a key in studies and a section in the report."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from actstore.analysis.base import Analysis
    from actstore.query.store import Store
    from actstore.results.view import Results
    from actstore.store.io.files import Location


class Listed(NamedTuple):
    """An analysis's entry in `ANALYSES`: where its class is, and the line that `--help` shows for it."""

    module: str  # imported only when used, so that `actstore --help` is quick
    class_name: str
    summary: str
    reads_store: bool = True  # false for one that runs a model, whose command is written by hand


ANALYSES = {
    "probe": Listed(
        "actstore.probes.analyses.probing", "Probing", "Fit probes and their control tasks on every layer."
    ),
    "pca": Listed(
        "actstore.probes.analyses.pca",
        "Pca",
        "Measure each layer's intrinsic dimensionality, and save its principal components.",
    ),
    "compare": Listed(
        "actstore.probes.analyses.similarity", "Similarity", "Measure linear CKA between layers and models."
    ),
    "regress": Listed(
        "actstore.probes.analyses.regression",
        "Regression",
        "Fit ridge from each layer onto many targets, such as brain recordings.",
    ),
    "lens": Listed("actstore.lenses.analysis", "Lens", "Read each layer through the model's final norm and head."),
    "steer": Listed(
        "actstore.probes.analyses.steering",
        "Steering",
        "Add class means to activations, and see how a perceptron's predictions follow.",
    ),
    "erase": Listed(
        "actstore.probes.analyses.erasure",
        "Erasure",
        "Erase a concept from each layer, and see what probes still recover.",
    ),
    "pairs": Listed(
        "actstore.probes.analyses.pairs", "Pairs", "Measure how often a model prefers the first text of a minimal pair."
    ),
    "intervene": Listed(
        "actstore.causal.interventions",
        "Interventions",
        "Edit the running model, and measure the effect or write replies.",
        reads_store=False,
    ),
    # This one has no command of its own.
    "replies": Listed("actstore.causal.steered_replies", "SteeredReplies", "intervene --generate", reads_store=False),
    "patch": Listed(
        "actstore.causal.patching",
        "Patching",
        "Patch activations from clean texts into corrupted ones.",
        reads_store=False,
    ),
    "analogies": Listed(
        "actstore.probes.analyses.analogies",
        "Analogies",
        "Rank word analogies in a model's input embeddings.",
        reads_store=False,
    ),
}


def analysis_named(name: str) -> type["Analysis"]:
    """Import and return the class of the analysis that has this name."""
    listed = ANALYSES[name]
    return getattr(import_module(listed.module), listed.class_name)


def analyse(name: str, store: "Store | Location", out: "Location | None", **settings: Any) -> "Results":
    """Run the analysis that has this name on a store."""
    from actstore.analysis.driver import analyse_store

    return analyse_store(analysis_named(name), store, out, **settings)
