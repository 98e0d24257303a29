"""Store a language model's activations once, then select and probe them lazily."""

from typing import TYPE_CHECKING, Any

from actstore import plotting
from actstore.exports import on_first_use
from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError

if TYPE_CHECKING:
    from actstore.causal import editing, intervene, patch
    from actstore.corpus import load_corpus
    from actstore.extract import add_activations, extract_activations
    from actstore.probes import compare, fit_pca, fit_probes, load_probe, regress
    from actstore.query import copy_store, export, open_store
    from actstore.report import write_report
    from actstore.results import open_results
    from actstore.store import annotate
    from actstore.workflows import encode, generate, lens, score

__all__ = [
    "ActstoreError",
    "DamagedStoreError",
    "UnfinishedStoreError",
    "add_activations",
    "annotate",
    "compare",
    "copy_store",
    "editing",
    "encode",
    "export",
    "extract_activations",
    "fit_pca",
    "fit_probes",
    "generate",
    "intervene",
    "lens",
    "load_corpus",
    "load_probe",
    "open_results",
    "open_store",
    "patch",
    "regress",
    "score",
    "write_report",
]
__getattr__ = on_first_use(
    __name__,
    {
        "add_activations": ".extract",
        "annotate": ".store",
        "compare": ".probes",
        "copy_store": ".query",
        "editing": ".causal",
        "encode": ".workflows",
        "export": ".query",
        "extract_activations": ".extract",
        "fit_pca": ".probes",
        "fit_probes": ".probes",
        "generate": ".workflows",
        "intervene": ".causal",
        "lens": ".workflows",
        "load_corpus": ".corpus",
        "load_probe": ".probes",
        "open_results": ".results",
        "open_store": ".query",
        "patch": ".causal",
        "regress": ".probes",
        "score": ".workflows",
        "write_report": ".report",
    },
)


def _draw(results: Any) -> list[Any]:
    """Draw the figures of `Results.plot`. The report's code is imported only now, since it is slow to load."""
    from actstore.report.figures import figures_of

    return figures_of(results)


plotting.register(_draw)
