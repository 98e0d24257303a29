"""The labels on a selection's axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from actstore.corpus.kinds import TEXT, dtype_of
from actstore.query.selecting.segments import SegmentTables, groups_for, look_up, look_up_texts
from actstore.query.selecting.selection import HeadChoice
from actstore.query.selecting.units import STRING
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import Component, ModelPlan

Coordinates = dict[str, Any]
_MOST_EAGER_ROWS = 2000  # up to here, printing a selection shows its coordinates' values


class _Column(BackendArray):
    """Some rows of a column, looked up when they are used: a treebank has dozens of columns, and a query needs few."""

    def __init__(self, look_up: Callable[[np.ndarray], np.ndarray], dtype: np.dtype, rows: np.ndarray) -> None:
        self._look_up, self.dtype, self._rows, self.shape = look_up, dtype, rows, rows.shape

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._values)

    def __deepcopy__(self, _: Any) -> "_Column":
        return self

    def variable(self, eager: bool) -> xr.Variable:
        if eager:
            return xr.Variable(("token",), self._values((slice(None),)), fastpath=True)  # or xarray looks for dates
        return xr.Variable(("token",), indexing.MemoryCachedArray(indexing.LazilyIndexedArray(self)))

    def _values(self, key: tuple[Any, ...]) -> np.ndarray:
        rows = self._rows[key]
        return self._look_up(np.atleast_1d(rows)).reshape(np.shape(rows))


def model_coordinates(plans: list[ModelPlan]) -> Coordinates:
    return {
        "model": [plan.label for plan in plans],
        "revision": ("model", np.array([plan.revision or "" for plan in plans], object)),
        "step": ("model", [np.nan if plan.step is None else plan.step for plan in plans]),
    }


def token_coordinates(source: StoreSource, plan: ModelPlan, unit: str, items: np.ndarray) -> Coordinates:
    """Give the unit's own columns, then those of its text. `token` is the row number in the unit's table."""
    manifest = source.manifest()
    columns = {
        name: _Column(partial(look_up, source, plan, unit, name, dtype), dtype, items)
        for name, dtype in _own_columns(source, plan, unit).items()
    }
    for name, kind in manifest.kinds["text_labels"].items():
        dtype = dtype_of(kind)
        columns.setdefault(name, _Column(partial(_of_texts, source, plan, unit, name, dtype), dtype, items))
    eager = len(items) <= _MOST_EAGER_ROWS and len(groups_for(source, plan)) == 1
    if eager:
        # Reading a table's columns together is quicker than reading them one by one.
        for name in ("text_labels", "words", "word_labels") if unit == "word" else ("text_labels",):
            if name in manifest.tables:
                source.read_segments(manifest.tables[name], manifest.groups()[0], None)
    return {"token": items, **{name: column.variable(eager) for name, column in columns.items()}}


def _own_columns(source: StoreSource, plan: ModelPlan, unit: str) -> dict[str, np.dtype]:
    kinds = source.manifest().kinds
    if unit == "text":
        return {"text": np.dtype(np.int64)}
    if unit == "word":
        of_words = {"text": "int32", "start": "int32", "end": "int32", "form": TEXT, **kinds["word_labels"]}
        return {name: dtype_of(kind) for name, kind in (of_words | {"lower": TEXT}).items()}
    tokens = SegmentTables(source, groups_for(source, plan)[0]).table(plan, "tokens")
    dtypes = {name: dtype if isinstance(dtype, np.dtype) else np.dtype(object) for name, dtype in tokens.dtypes.items()}
    return dtypes if STRING in kinds["text_labels"] else dtypes | {STRING: np.dtype(object)}


def _of_texts(
    source: StoreSource, plan: ModelPlan, unit: str, name: str, dtype: np.dtype, items: np.ndarray
) -> np.ndarray:
    return look_up_texts(source, name, dtype, look_up(source, plan, unit, "text", np.dtype(np.int64), items))


def head_coordinates(components: list[Component], choice: HeadChoice | None) -> Coordinates:
    """The head of each `dim`, where all the models agree on it."""
    first = components[0]
    if first.heads is None or any((other.heads, other.width) != (first.heads, first.width) for other in components):
        return {}
    heads = choice.heads if choice else range(first.heads)
    return {} if heads is None else {"head": ("dim", np.repeat(heads, first.width // first.heads))}
