"""Store a language model's activations once, then select and probe them lazily."""

from typing import TYPE_CHECKING, Any

from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError

if TYPE_CHECKING:
    from actstore.query import open_store

__all__ = ["ActstoreError", "DamagedStoreError", "UnfinishedStoreError", "open_store"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `actstore --help` does not wait for pandas.
    if name == "open_store":
        from actstore.query import open_store

        return open_store
    raise AttributeError(f"module 'actstore' has no attribute {name!r}")
