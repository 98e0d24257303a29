"""Holds a model to the rows that are stored under its label: a few are computed again, and must come out the same."""

import numpy as np

from actstore.extract.planning import ExtractionPlan
from actstore.extract.writing import row_format
from actstore.groups import Groups
from actstore.models.identity import are_alike
from actstore.models.running.engines import Engine
from actstore.models.running.gathering import RowFormat, RowRequest, gather_in_memory
from actstore.models.text.batching import Batching
from actstore.models.text.windows import Windows
from actstore.points import Point
from actstore.store.activations.inventory import partitions_of
from actstore.store.activations.packing import Scaling, mean_error
from actstore.store.activations.plan import ModelPlan
from actstore.store.activations.records import with_rows
from actstore.store.activations.shards import Shard

_MOST_ROWS, _ENOUGH_TOKENS = 64, 256


def first_changed_point(plan: ExtractionPlan, batching: Batching, engine: Engine) -> Point | None:
    """This notices a changed config, an adapter, a user's hook, and a library that now computes something else."""
    if plan.inventory is None:
        return None
    stored, shards = plan.inventory.plan, plan.inventory.shards
    for index in sorted(range(len(stored.segments)), key=lambda index: stored.segments[index].rows):
        rows, size = range(*stored.first_rows[index : index + 2]), stored.partition_rows
        held = {n: with_rows(shards.get(n, {}), min(rows.stop - n * size, size)) for n in partitions_of(rows, size)}
        segment = plan.stored_segment(index) if any(held.values()) else None
        for partition in sorted(held, key=lambda number: -len(held[number])):
            numbers = np.arange(max(partition * size, rows.start), min((partition + 1) * size, rows.stop))
            if segment and held[partition] and (here := segment.layout.rows.take(numbers - rows.start)).sizes.any():
                chosen = few_rows(here, segment.windows)
                parcel = RowRequest(0, sorted(held[partition], key=lambda point: point[::-1]), here.take(chosen))
                computed = compute_rows(engine, parcel, segment.windows, row_format(stored), batching)
                for point, values in computed.items():
                    shard = Shard(plan.files, stored, *point, partition)
                    if not _is_as_stored(
                        stored, point, values, shard.read_rows(held[partition][point], numbers[chosen] % size)
                    ):
                        return point
                return None
    return None


def compute_rows(
    engine: Engine, parcel: RowRequest, windows: Windows, row_format: RowFormat, batching: Batching
) -> dict[Point, np.ndarray]:
    """A few, in the order of the parcel's points."""
    holding = windows.holding(parcel.rows.members)
    computed = engine.call(lambda model: gather_in_memory(model, holding, parcel, row_format, batching))
    return {point: computed[point] for point in parcel.points}


def _is_as_stored(plan: ModelPlan, point: Point, values: np.ndarray, stored: np.ndarray) -> bool:
    component, compute_dtype = plan.components[point[0]], plan.recipe.compute_dtype
    if not component.is_packed:
        return are_alike(values, stored, compute_dtype, point[1])
    scaling = Scaling.parse(component.scalings[str(point[1])])
    return are_alike(
        values, stored, compute_dtype, point[1], 3 * mean_error(values, scaling.unpack(scaling.pack(values)))
    )


def few_rows(rows: Groups, windows: Windows, most: int = _MOST_ROWS, enough_tokens: int = _ENOUGH_TOKENS) -> np.ndarray:
    """The first that have tokens, as far as a few short texts or one long one give them."""
    candidates = np.flatnonzero(rows.sizes)[:most]
    last_windows = windows.supplying(rows.take(candidates).ends("last"))
    distinct, window_of_row = np.unique(last_windows, return_inverse=True)
    tokens_before = np.cumsum(windows.lengths[distinct]) - windows.lengths[distinct]
    return candidates[tokens_before[window_of_row] < enough_tokens]
