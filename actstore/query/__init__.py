"""Lazy, labelled reads of a store, and copies of it."""

from actstore.query.copying.run import copy_store
from actstore.query.reading.batches import Batches
from actstore.query.store import Store, export, open_store

__all__ = ["Batches", "Store", "copy_store", "export", "open_store"]
