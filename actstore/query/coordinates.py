"""The labels on a selection's axes."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from actstore.corpus.tables import Corpus
from actstore.query.selection import HeadChoice
from actstore.store.plan import Component, ModelPlan

Coordinates = dict[str, Any]
_MOST_EAGER_ROWS = 2000  # up to here, printing a selection shows its coordinates' values


class _Column(BackendArray):
    """Some rows of a column, looked up when they are used: a treebank has dozens of columns, and a query needs few."""

    def __init__(self, column: Any, rows: np.ndarray) -> None:
        self._column, self._rows = column, rows
        self.shape = rows.shape
        self.dtype = np.dtype(object) if isinstance(column, pd.Categorical) else np.asarray(column[:0]).dtype

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._values)

    def __deepcopy__(self, _: Any) -> "_Column":
        return self

    def variable(self) -> xr.Variable:
        if len(self._rows) <= _MOST_EAGER_ROWS:
            return xr.Variable(("token",), self._values((slice(None),)), fastpath=True)  # or xarray looks for dates
        return xr.Variable(("token",), indexing.MemoryCachedArray(indexing.LazilyIndexedArray(self)))

    def _values(self, key: tuple[Any, ...]) -> np.ndarray:
        rows = self._rows[key]
        if not isinstance(self._column, pd.Categorical):
            return np.asarray(np.asarray(self._column)[rows])
        codes, categories = np.atleast_1d(self._column.codes[rows]), self._column.categories
        values = (
            np.asarray(categories[codes], object)
            if len(codes) < len(categories)
            else np.asarray(categories, object)[codes]
        )
        return values.reshape(np.shape(rows))


def model_coordinates(plans: list[ModelPlan]) -> Coordinates:
    return {
        "model": [plan.label for plan in plans],
        "revision": ("model", np.array([plan.revision or "" for plan in plans], object)),
        "step": ("model", [np.nan if plan.step is None else plan.step for plan in plans]),
    }


def token_coordinates(corpus: Corpus, tokens: pd.DataFrame, unit: str, items: np.ndarray) -> Coordinates:
    """The unit's own columns, then those of its text. `token` is the row number in the unit's table."""
    table = {"subword": tokens, "word": corpus.words, "text": pd.DataFrame({"text": np.arange(len(corpus.texts))})}[
        unit
    ]
    columns = {name: _Column(table[name].array, items) for name in table}
    if unit == "word":
        columns["lower"] = _Column(corpus.lower, items)
    texts = table["text"].to_numpy()[items]
    columns |= {name: _Column(corpus.texts[name].array, texts) for name in corpus.texts if name not in columns}
    return {"token": items, **{name: column.variable() for name, column in columns.items()}}


def head_coordinates(components: list[Component], choice: HeadChoice | None) -> Coordinates:
    """The head of each `dim`, where all the models agree on it."""
    first = components[0]
    if first.heads is None or any((other.heads, other.width) != (first.heads, first.width) for other in components):
        return {}
    heads = choice.heads if choice else range(first.heads)
    return {} if heads is None else {"head": ("dim", np.repeat(heads, first.width // first.heads))}
