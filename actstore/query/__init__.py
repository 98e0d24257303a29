"""Lazy, labelled reads of a store."""

from actstore.query.batches import Batches
from actstore.query.store import Store, export, open_store

__all__ = ["Batches", "Store", "export", "open_store"]
