"""Lazy, labelled reads of a store."""

from actstore.query.store import Store, open_store

__all__ = ["Store", "open_store"]
