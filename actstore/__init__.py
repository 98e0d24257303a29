"""Store a language model's activations once, then select and probe them lazily."""

from typing import TYPE_CHECKING

from actstore.exports import on_first_use
from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError

if TYPE_CHECKING:
    from actstore.query import open_store

__all__ = ["ActstoreError", "DamagedStoreError", "UnfinishedStoreError", "open_store"]
__getattr__ = on_first_use(__name__, {"open_store": ".query"})
