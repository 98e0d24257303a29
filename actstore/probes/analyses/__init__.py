"""A module for each analysis. One that is listed here has a command, a key in studies and a section in the report."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from actstore.probes.fitting.analysis import Analysis
    from actstore.query.store import Store
    from actstore.results.view import Results
    from actstore.store.files import Location


class Listed(NamedTuple):
    module: str  # imported only when used, so that `actstore --help` is quick
    class_name: str
    summary: str
    reads_store: bool = True


ANALYSES = {
    "probe": Listed("probing", "Probing", "Fit probes and their control tasks on every layer."),
    "pca": Listed("pca", "Pca", "Measure each layer's intrinsic dimensionality, and save its principal components."),
    "compare": Listed("similarity", "Similarity", "Measure linear CKA between layers and models."),
    "steer": Listed(
        "steering", "Steering", "Add class means to activations, and see how a perceptron's predictions follow."
    ),
    "erase": Listed("erasure", "Erasure", "Erase a concept from each layer, and see what probes still recover."),
    "pairs": Listed("pairs", "Pairs", "Measure how often a model prefers the first text of a minimal pair."),
    "intervene": Listed(
        "actstore.causal.interventions",
        "Interventions",
        "Edit the running model along saved probes or erasers.",
        reads_store=False,
    ),
    "patch": Listed(
        "actstore.causal.patching",
        "Patching",
        "Patch activations from clean texts into corrupted ones.",
        reads_store=False,
    ),
    "analogies": Listed(
        "analogies", "Analogies", "Rank word analogies in a model's input embeddings.", reads_store=False
    ),
}


def analysis_named(name: str) -> type["Analysis"]:
    listed = ANALYSES[name]
    return getattr(
        import_module(listed.module if "." in listed.module else f"{__name__}.{listed.module}"), listed.class_name
    )


def analyse(name: str, store: "Store | Location", out: "Location | None", **settings: Any) -> "Results":
    """Run an analysis of a store."""
    from actstore.probes.fitting.driver import run_analysis
    from actstore.query.store import source_of

    kind: Any = analysis_named(name)
    checked = kind.settings_type(**settings)
    return run_analysis(lambda: kind(source_of(store), checked), out)
