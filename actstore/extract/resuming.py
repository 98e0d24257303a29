"""Checks a model against the rows that are stored under its label, before any are added to them.

A few stored rows are computed again, and must come out the same. That notices a changed config, an adapter, a user's
hook, and a library that now computes something else.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from actstore.extract.planning import ExtractionPlan
from actstore.extract.writing import stored_row_format
from actstore.groups import Groups
from actstore.models.identity import are_alike, rounding_at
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

_MAX_ROWS = 64
_ENOUGH_TOKENS = 256


def first_changed_point(plan: ExtractionPlan, batching: Batching, engine: Engine) -> Point | None:
    """Compute a few stored rows again, and return the lowest point at which they differ, or None if none does.

    The rows come from one partition: the one with most points written, in the smallest segment that has any written.
    If nothing is stored yet, the result is None too.
    """
    if plan.inventory is None:
        return None
    stored = plan.inventory.plan
    size = stored.partition_rows
    smallest_first = sorted(range(len(stored.segments)), key=lambda index: stored.segments[index].rows)
    for index in smallest_first:
        first_row, stop_row = stored.first_rows[index : index + 2]
        records = {}  # by partition: the shards that have all of this segment's rows in it
        for partition in partitions_of(range(first_row, stop_row), size):
            n_rows = min(stop_row - partition * size, size)
            record = with_rows(plan.inventory.shards.get(partition, {}), n_rows)
            if record:
                records[partition] = record
        if not records:
            continue
        segment = plan.stored_segment(index)
        for partition, record in sorted(records.items(), key=lambda item: -len(item[1])):
            row_numbers = np.arange(max(partition * size, first_row), min((partition + 1) * size, stop_row))
            rows = segment.layout.rows.take(row_numbers - first_row)
            if not rows.sizes.any():  # none of these rows has a token
                continue
            chosen = first_rows_with_tokens(rows, segment.windows)
            points_by_layer = sorted(record, key=lambda point: (point[1], point[0]))
            request = RowRequest(0, points_by_layer, rows.take(chosen))
            compute = partial(compute_rows, engine, request, segment.windows, stored_row_format(stored))
            for point, values in compute(batching).items():
                shard = Shard(plan.files, stored, *point, partition)
                stored_values = shard.read_rows(record[point], row_numbers[chosen] % size)
                if _matches_stored(stored, point, values, stored_values):
                    continue
                is_16_bit = stored.recipe.compute_dtype != "float32"
                if not (is_16_bit and _rounding_explains(point, values, stored_values, compute, batching)):
                    return point
            return None
    return None


def compute_rows(
    engine: Engine, request: RowRequest, windows: Windows, row_format: RowFormat, batching: Batching
) -> dict[Point, np.ndarray]:
    """Compute a few rows in memory, and return `(rows, width)` values for each of the request's points, in order."""
    needed_windows = windows.holding(request.rows.members)
    computed = engine.call(lambda model: gather_in_memory(model, needed_windows, request, row_format, batching))
    return {point: computed[point] for point in request.points}


def _matches_stored(plan: ModelPlan, point: Point, values: np.ndarray, stored_values: np.ndarray) -> bool:
    """Tell whether new values equal the stored ones up to rounding, which for int8 includes the error of packing."""
    name, layer = point
    component = plan.components[name]
    packing_tolerance = 0.0
    if component.is_packed:
        scaling = Scaling.parse(component.scalings[str(layer)])
        round_trip = scaling.unpack(scaling.pack(values))
        packing_tolerance = 3 * mean_error(values, round_trip)
    return are_alike(values, stored_values, plan.recipe.compute_dtype, layer, packing_tolerance)


def _rounding_explains(
    point: Point,
    values: np.ndarray,
    stored_values: np.ndarray,
    compute: Callable[[Batching], dict[Point, np.ndarray]],
    batching: Batching,
) -> bool:
    """Tell whether this model magnifies rounding enough to move its values as far as they are from the stored ones."""
    from actstore.models.checking import neighbours  # not before now, since it imports PyTorch

    if values.shape != stored_values.shape:
        return False
    error = neighbours.typical_error(values, stored_values)
    if error < rounding_at("bfloat16", point[1]):  # so only a few rows are far off, and their median cannot judge them
        return False
    for nudge in neighbours.last_bit_nudges(point[1]):
        nudged = compute(replace(batching, changes=[*batching.changes, nudge]))[point]
        if error < neighbours.MOST_TIMES_MEASURED_ROUNDING * neighbours.typical_error(nudged, values):
            return True
    return False


def first_rows_with_tokens(
    rows: Groups, windows: Windows, max_rows: int = _MAX_ROWS, enough_tokens: int = _ENOUGH_TOKENS
) -> np.ndarray:
    """Return the indices of the first rows that have tokens, as a sample that is cheap to compute.

    It ends at `max_rows`, or with the window that brings the tokens to run up to `enough_tokens`.
    """
    candidates = np.flatnonzero(rows.sizes)[:max_rows]
    last_tokens = rows.take(candidates).ends("last")
    window_numbers, window_of_row = np.unique(windows.supplying(last_tokens), return_inverse=True)
    lengths = windows.lengths[window_numbers]
    tokens_before = np.cumsum(lengths) - lengths
    return candidates[tokens_before[window_of_row] < enough_tokens]
