"""Holds a model to the rows that are stored under its label: a few are computed again, and must come out the same."""

import numpy as np

from actstore.extract.writing import row_format
from actstore.groups import Groups
from actstore.models.engines import Engine
from actstore.models.gathering import Parcel, gather_in_memory
from actstore.models.identity import are_alike
from actstore.models.text.batching import Batching
from actstore.models.text.windows import Windows
from actstore.points import Point
from actstore.store.files import Files
from actstore.store.inventory import Inventory
from actstore.store.shards import Shard

_MOST_ROWS, _ENOUGH_TOKENS = 64, 256


def first_changed_point(
    files: Files, inventory: Inventory, rows: Groups, windows: Windows, batching: Batching, engine: Engine
) -> Point | None:
    """This notices a changed config, an adapter, a user's hook, and a library that now computes something else."""
    plan, sizes = inventory.plan, rows.sizes
    usable = [
        number for number in inventory.shards if sizes[plan.rows_of(number).start : plan.rows_of(number).stop].any()
    ]
    partition = max(usable, key=lambda number: len(inventory.shards[number]), default=None)
    if partition is None or not inventory.shards[partition]:
        return None
    record, in_partition = inventory.shards[partition], rows.take(np.asarray(plan.rows_of(partition)))
    chosen = _few_rows(in_partition, windows)
    parcel = Parcel(partition, sorted(record, key=lambda point: point[::-1]), in_partition.take(chosen))
    holding = windows.holding(parcel.rows.members)
    computed = engine.call(lambda model: gather_in_memory(model, holding, parcel, row_format(plan), batching))
    for point in parcel.points:
        stored = Shard(files, plan, *point, partition).read_rows(record[point], chosen)
        if not are_alike(computed[point], stored, plan.recipe.compute_dtype, point[1]):
            return point
    return None


def _few_rows(rows: Groups, windows: Windows) -> np.ndarray:
    """The first that have tokens, as far as a few short texts or one long one give them."""
    candidates = np.flatnonzero(rows.sizes)[:_MOST_ROWS]
    last_windows = windows.supplying(rows.take(candidates).ends("last"))
    distinct, window_of_row = np.unique(last_windows, return_inverse=True)
    tokens_before = np.cumsum(windows.lengths[distinct]) - windows.lengths[distinct]
    return candidates[tokens_before[window_of_row] < _ENOUGH_TOKENS]
