"""Tells whether a stored layer holds the same values as an array, where no digest can say so."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actstore.groups import blocks
from actstore.store.activations.inventory import Inventory
from actstore.store.activations.packing import Scaling
from actstore.store.activations.plan import Component, ModelPlan
from actstore.store.activations.reader import LayerReader
from actstore.store.io.files import Files

_BYTES_AT_ONCE = 32 << 20


def holds_values(files: Files, plan: ModelPlan, component: str, layer: int, read: Callable[[slice], Any]) -> bool:
    """Compare the rows that are finished with those that `read` gives, as they would be stored."""
    stored = plan.components[component]
    shards = Inventory.of(files, plan).shards
    reader = LayerReader(files, plan, shards, component, layer)
    for partition, record in shards.items():
        rows = plan.rows_of(partition)[: record[component, layer].rows if (component, layer) in record else 0]
        for some in blocks(len(rows), _BYTES_AT_ONCE // (4 * stored.width)):
            numbers = np.arange(rows.start + some.start, rows.start + some.stop)
            given = _as_stored(read(slice(numbers[0], numbers[-1] + 1)), stored, layer)
            if not np.array_equal(reader.read(numbers), given, equal_nan=True):
                return False
    return True


def _as_stored(values: Any, stored: Component, layer: int) -> np.ndarray:
    dense = values if isinstance(values, np.ndarray) else values.toarray()
    if not stored.is_packed:
        with np.errstate(over="ignore"):
            return dense.astype(stored.dtype).astype(np.float32)
    scaling = Scaling.parse(stored.scalings[str(layer)])
    return scaling.unpack(scaling.pack(dense.astype(np.float32)))
