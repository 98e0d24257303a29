"""The labels on a selection's axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from actstore.corpus.kinds import TEXT, dtype_of, kinds_of
from actstore.query.segments import look_up, table_of, values_at
from actstore.query.selection import HeadChoice
from actstore.query.source import Source
from actstore.query.units import STRING, token_strings
from actstore.store.plan import Component, ModelPlan

Coordinates = dict[str, Any]
_MOST_EAGER_ROWS = 2000  # up to here, printing a selection shows its coordinates' values


class _Column(BackendArray):
    """Some rows of a column, looked up when they are used: a treebank has dozens of columns, and a query needs few."""

    def __init__(self, look_up: Callable[[np.ndarray], np.ndarray], dtype: np.dtype, rows: np.ndarray) -> None:
        self._look_up, self.dtype, self._rows, self.shape = look_up, dtype, rows, rows.shape

    @classmethod
    def of(cls, column: Any, rows: np.ndarray) -> "_Column":
        return cls(partial(values_at, column), values_at(column, rows[:0]).dtype, rows)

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


def token_coordinates(source: Source, plan: ModelPlan, unit: str, items: np.ndarray) -> Coordinates:
    """The unit's own columns, then those of its text. `token` is the row number in the unit's table."""
    is_segmented = source.manifest().is_segmented
    columns = (_segmented_columns if is_segmented else _columns)(source, plan, unit, items)
    eager = len(items) <= _MOST_EAGER_ROWS and not is_segmented
    return {"token": items, **{name: column.variable(eager) for name, column in columns.items()}}


def _columns(source: Source, plan: ModelPlan, unit: str, items: np.ndarray) -> dict[str, _Column]:
    corpus, table = source.corpus(), table_of(source, plan, unit)
    columns = {name: _Column.of(table[name].array, items) for name in table}
    if unit == "word":
        columns["lower"] = _Column.of(corpus.lower, items)
    if unit == "subword" and STRING not in corpus.texts:
        columns[STRING] = _Column(partial(token_strings, corpus, table), np.dtype(object), items)
    texts = table["text"].to_numpy()[items]
    return columns | {name: _Column.of(corpus.texts[name].array, texts) for name in corpus.texts if name not in columns}


def _segmented_columns(source: Source, plan: ModelPlan, unit: str, items: np.ndarray) -> dict[str, _Column]:
    manifest, kinds = source.manifest(), {"text": "int64"}
    if unit == "word":
        kinds = dict.fromkeys(("text", "start", "end"), "int32") | {"form": TEXT}
        kinds |= {**manifest.kinds["word_labels"], "lower": TEXT}
    elif unit == "subword":
        index = min(range(len(plan.segments)), key=lambda index: plan.segments[index].tokens)
        kinds = kinds_of(source.read_table(plan.table_path("tokens", index), plan.segments[index].tables["tokens"]))
        kinds |= {} if STRING in manifest.kinds["text_labels"] else {STRING: TEXT}
    own = set(kinds)
    kinds |= {name: kind for name, kind in manifest.kinds["text_labels"].items() if name not in own}

    def column(name: str, dtype: np.dtype) -> _Column:
        return _Column(partial(look_up, source, plan, unit, name, name in own, dtype), dtype, items)

    return {name: column(name, dtype_of(kind)) for name, kind in kinds.items()}


def head_coordinates(components: list[Component], choice: HeadChoice | None) -> Coordinates:
    """The head of each `dim`, where all the models agree on it."""
    first = components[0]
    if first.heads is None or any((other.heads, other.width) != (first.heads, first.width) for other in components):
        return {}
    heads = choice.heads if choice else range(first.heads)
    return {} if heads is None else {"head": ("dim", np.repeat(heads, first.width // first.heads))}
