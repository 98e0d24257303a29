"""Reads a store, and copies it.

`store.py` has `Store`, which users open. It is built from these folders, each of which imports only earlier ones:

- `sources` gets tables and rows from a disk or from a server.
- `selecting` finds the models, layers and stored rows that a user asks for.
- `reading` reads those rows in blocks for probes, or in shuffled batches for training.
- `arrays` presents them as a lazy xarray array, and exports it.
- `searching` finds the rows that score highest along a direction.

`copying` writes a new store from existing ones.
"""

from actstore.query.copying.run import copy_store
from actstore.query.reading.batches import Batches
from actstore.query.store import Store, export, open_store

__all__ = ["Batches", "Store", "copy_store", "export", "open_store"]
