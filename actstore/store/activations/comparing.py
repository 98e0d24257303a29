"""Tells whether a stored layer holds the same values as an array, by reading both.

Storing an array and copying a store use this to recognise a repeated command, since no digest can tell them.
"""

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
    """Tell whether every finished row of a layer equals the row that `read` gives, once that is rounded for storage.

    `read` takes a slice of row numbers, and returns a `(rows, dim)` array or SciPy matrix.
    """
    stored = plan.components[component]
    records = Inventory.of(files, plan).shards
    reader = LayerReader(files, plan, records, component, layer)
    rows_at_once = _BYTES_AT_ONCE // (4 * stored.width)
    for partition, record in records.items():
        if (component, layer) not in record:
            continue
        finished = plan.rows_of(partition)[: record[component, layer].rows]
        for block in blocks(len(finished), rows_at_once):
            numbers = np.arange(finished.start + block.start, finished.start + block.stop)
            given = _as_stored(read(slice(numbers[0], numbers[-1] + 1)), stored, layer)
            if not np.array_equal(reader.read(numbers), given, equal_nan=True):
                return False
    return True


def _as_stored(values: Any, stored: Component, layer: int) -> np.ndarray:
    """Return the float32 values that would be read back if `values` were stored in this layer."""
    dense = values if isinstance(values, np.ndarray) else values.toarray()
    if not stored.is_packed:
        with np.errstate(over="ignore"):
            return dense.astype(stored.dtype).astype(np.float32)
    scaling = Scaling.parse(stored.scalings[str(layer)])
    return scaling.unpack(scaling.pack(dense.astype(np.float32)))
