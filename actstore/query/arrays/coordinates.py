"""Builds the xarray coordinates of a selection's `model`, `token` and `dim` axes."""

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
_MAX_EAGER_ROWS = 2000  # up to here the coordinates are read at once, so that printing a selection shows their values


class _LazyColumn(BackendArray):
    """A coordinate of the token axis that is read when it is used. A treebank has dozens, and most uses need few.

    `items` are the numbers of the subwords, words or texts on that axis, and `look_up` gives the values of any of them.
    """

    def __init__(self, look_up: Callable[[np.ndarray], np.ndarray], dtype: np.dtype, items: np.ndarray) -> None:
        self._look_up = look_up
        self._items = items
        self.dtype = dtype
        self.shape = items.shape

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._values)

    def __deepcopy__(self, _: Any) -> "_LazyColumn":
        """Return this same object. It never changes, and copying it would copy the store's source."""
        return self

    def variable(self, eager: bool) -> xr.Variable:
        """Wrap the column in an xarray variable, whose values are read now if `eager`, and otherwise on first use."""
        if eager:
            # Without `fastpath`, xarray would search the values for dates.
            return xr.Variable(("token",), self._values((slice(None),)), fastpath=True)
        return xr.Variable(("token",), indexing.MemoryCachedArray(indexing.LazilyIndexedArray(self)))

    def _values(self, key: tuple[Any, ...]) -> np.ndarray:
        items = self._items[key]
        return self._look_up(np.atleast_1d(items)).reshape(np.shape(items))


def model_coordinates(plans: list[ModelPlan]) -> Coordinates:
    """Return each model's label, revision and training step."""
    return {
        "model": [plan.label for plan in plans],
        "revision": ("model", np.array([plan.revision or "" for plan in plans], object)),
        "step": ("model", [np.nan if plan.step is None else plan.step for plan in plans]),
    }


def token_coordinates(source: StoreSource, plan: ModelPlan, unit: str, items: np.ndarray) -> Coordinates:
    """Return the coordinates of some subwords, words or texts: their own columns, and then those of their texts.

    `items` are their numbers in the store, and become the coordinate `token`.
    """
    manifest = source.manifest()
    columns = {}
    for name, dtype in _column_dtypes(source, plan, unit).items():
        columns[name] = _LazyColumn(partial(look_up, source, plan, unit, name, dtype), dtype, items)
    for name, kind in manifest.kinds["text_labels"].items():
        if name not in columns:
            dtype = dtype_of(kind)
            columns[name] = _LazyColumn(partial(_look_up_text_column, source, plan, unit, name, dtype), dtype, items)
    eager = len(items) <= _MAX_EAGER_ROWS and len(groups_for(source, plan)) == 1
    if eager:
        # Fill the source's cache, since reading a table's columns together is quicker than reading them one by one.
        table_names = ("text_labels", "words", "word_labels") if unit == "word" else ("text_labels",)
        for name in table_names:
            if name in manifest.tables:
                source.read_segments(manifest.tables[name], manifest.groups()[0], None)
    variables = {name: column.variable(eager) for name, column in columns.items()}
    return {"token": items, **variables}


def _column_dtypes(source: StoreSource, plan: ModelPlan, unit: str) -> dict[str, np.dtype]:
    """Return the NumPy type of each of a unit's own columns, by name."""
    kinds = source.manifest().kinds
    if unit == "text":
        return {"text": np.dtype(np.int64)}
    if unit == "word":
        word_kinds = {"text": "int32", "start": "int32", "end": "int32", "form": TEXT, **kinds["word_labels"]}
        word_kinds["lower"] = TEXT
        return {name: dtype_of(kind) for name, kind in word_kinds.items()}
    first_group = groups_for(source, plan)[0]
    tokens = SegmentTables(source, first_group).table(plan, "tokens")
    dtypes = {name: dtype if isinstance(dtype, np.dtype) else np.dtype(object) for name, dtype in tokens.dtypes.items()}
    if STRING not in kinds["text_labels"]:
        dtypes[STRING] = np.dtype(object)
    return dtypes


def _look_up_text_column(
    source: StoreSource, plan: ModelPlan, unit: str, name: str, dtype: np.dtype, items: np.ndarray
) -> np.ndarray:
    """Return, for each of some subwords, words or texts, its text's value in the column `name`."""
    texts = look_up(source, plan, unit, "text", np.dtype(np.int64), items)
    return look_up_texts(source, name, dtype, texts)


def head_coordinates(components: list[Component], choice: HeadChoice | None) -> Coordinates:
    """Return the attention head of each `dim`. Return nothing for a mean of heads, or if the models' heads differ."""
    first = components[0]
    if first.heads is None:
        return {}
    if any(other.heads != first.heads or other.width != first.width for other in components):
        return {}
    heads = choice.heads if choice else range(first.heads)
    if heads is None:
        return {}
    head_width = first.width // first.heads
    return {"head": ("dim", np.repeat(heads, head_width))}
