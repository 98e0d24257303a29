"""Turns the arguments of `Store.batches` into `Batches`: which layers and rows, and the sizes of the shuffle."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from actstore.messages import ActstoreError
from actstore.query.reading.batches import Aligned
from actstore.query.reading.columns import write_columns
from actstore.query.reading.row_index import RowIndex
from actstore.query.selecting.selection import UnitChoice, choose_layer, pool_for
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import Layer, StoreSource
from actstore.store.activations.plan import MODEL_TABLES, Component, ModelPlan, power_of_two_below

_MIN_RUNS_IN_BUFFER = 1024
_MIN_RUNS_IN_SHARED_BUFFER = (
    256  # several layers leave room for fewer rows, and shorter runs would waste most of a read
)
_MAX_BUFFER_ROWS = 1 << 19  # the numbers of very narrow rows would take more time and memory than the rows


class StoredPoint(NamedTuple):
    """One layer of one component of a stored model."""

    plan: ModelPlan
    component: str
    layer: int

    @property
    def stored(self) -> Component:
        return self.plan.components[self.component]

    def reader(self, source: StoreSource) -> Layer:
        return source.readers(self.plan, self.component, [self.layer])[self.layer]


def choose_points(source: StoreSource, model: str | None, points: Any) -> dict[tuple[Any, ...], StoredPoint]:
    """Look up each `(component, layer)` of `model`, or `(model, component, layer)`. Refuse models with other rows."""
    is_list = isinstance(points, Sequence) and len(points) > 0
    if not is_list or not all(isinstance(point, tuple | list) and len(point) in (2, 3) for point in points):
        raise ActstoreError('points must be a list such as [("resid", 3), ("mlp_hidden", 4)].')
    chosen = {}
    for point in points:
        label = point[0] if len(point) == 3 else model
        component, layer = point[-2:]
        plan, component, number = choose_layer(source, label, component, layer, "Each point of batches")
        chosen[tuple(point)] = StoredPoint(plan, component, number)
    first, *others = (point.plan for point in chosen.values())
    for other in others:
        if _what_rows_are(other) != _what_rows_are(first):
            raise ActstoreError(
                f"{first.label} and {other.label} do not have the same rows, so their batches cannot be aligned. "
                "They need the same tokens, texts, --unit, --pool and --where."
            )
    return chosen


def pool_of(points: Sequence[StoredPoint], unit: str | None, pool: str | None) -> str | None:
    """Return the one pooling of all points. Refuse to choose between the sum of `logprob` and another default."""
    if (unit or points[0].plan.recipe.unit) == "subword":
        return pool
    pools = {pool_for(point.plan, point.component, pool) for point in points}
    if len(pools) > 1:
        raise ActstoreError("By default logprob is summed and other components are not. Name one pool for all points.")
    return pools.pop()


def choose_rows(
    source: StoreSource, plan: ModelPlan, unit: str | None, pool: str | None, where: str | None
) -> UnitChoice:
    """Choose the rows of batches. Subwords leave out special tokens, unless a filter names the column `special`."""
    unit = unit or plan.recipe.unit
    both_filters = parse_where(plan.recipe.where, where)
    names_special = both_filters is not None and "special" in both_filters.names
    if unit == "subword" and not names_special:
        where = str(parse_where(where, "not special"))
    return UnitChoice.of(source, plan, unit, pool, where)


def shuffle_sizes(source: StoreSource, points: Sequence[StoredPoint], buffer_bytes: int) -> tuple[int, int]:
    """Return the rows in a run of neighbours, and in a buffer. They decide the seeded order, so they cannot change."""
    buffer_rows = buffer_bytes // (4 * sum(point.stored.width for point in points))
    if len(source.manifest().segments) > 1 or len(points) > 1:  # the releases capped it only in a store of segments
        buffer_rows = min(buffer_rows, _MAX_BUFFER_ROWS)
    if len(points) == 1:
        longest_run = max(1, buffer_rows // _MIN_RUNS_IN_BUFFER)
    else:
        longest_run = power_of_two_below(buffer_rows / _MIN_RUNS_IN_SHARED_BUFFER)
    return min(max(point.stored.chunk_rows for point in points), longest_run), buffer_rows


def aligned_reader(
    points: dict[tuple[Any, ...], StoredPoint], columns: Sequence[str], choice: UnitChoice, units: RowIndex
) -> Aligned:
    """Open each point's layer, and look up the columns of the chosen rows."""
    layers = {key: point.reader(choice.source) for key, point in points.items()}
    return Aligned(layers, write_columns(choice, columns, units) if columns else {})


def _what_rows_are(plan: ModelPlan) -> tuple[Any, ...]:
    """Return what is equal for two models only if each row of one is of the same tokens as that row of the other."""
    checksums = [[segment.tables[name] for name in MODEL_TABLES] for segment in plan.segments]
    return plan.recipe.unit, plan.recipe.pool, plan.recipe.where, checksums
