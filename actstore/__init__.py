"""Store a language model's activations once, then select and probe them lazily."""

from typing import TYPE_CHECKING, Any

from actstore import plotting
from actstore.exports import on_first_use
from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError

if TYPE_CHECKING:
    from actstore.query import open_store

__all__ = ["ActstoreError", "DamagedStoreError", "UnfinishedStoreError", "open_store"]
__getattr__ = on_first_use(__name__, {"open_store": ".query"})


def _draw(results: Any) -> list[Any]:
    """Draw the figures of `Results.plot`. The report's code is imported only now, since it is slow to load."""
    from actstore.report.figures import figures_of

    return figures_of(results)


plotting.register(_draw)
