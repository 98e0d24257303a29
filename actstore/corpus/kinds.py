"""Works out what kind of values each column holds, so that all segments of a corpus can be read with the same types.

A kind is one of the four constants below or, for a column of numbers, the name of its NumPy type.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import as_strings, repeated, with_columns

TEXT = "text"
TRUTH = "truth"  # true and false with some values missing, which is kept as text
BOOLEAN = "bool"
EMPTY = "empty"  # no value at all
Kinds = dict[str, str]  # by column


def kinds_of(table: pd.DataFrame) -> Kinds:
    """Return the kind of each column of a table."""
    return {str(name): _kind_of(column) for name, column in table.items()}


def common_kinds(of_segments: Sequence[Mapping[str, str]]) -> Kinds:
    """Given the kinds in each segment, return the kind that each column would have had they been read together."""
    distinct = [kinds for kinds, _ in groupby(of_segments)]  # most segments are like the one before
    names = dict.fromkeys(name for kinds in distinct for name in kinds)
    common = {}
    for name in names:
        common[name] = _promote({kinds.get(name, EMPTY) for kinds in distinct})
    return common


def conform_to_kinds(table: pd.DataFrame, kinds: Mapping[str, str]) -> pd.DataFrame:
    """Give a table every one of these columns, in that kind and order. A column that it lacks gets no values."""
    expected = [(name, "category" if dtype_of(kind).hasobject else kind) for name, kind in kinds.items()]
    if not kinds or expected == [(name, dtype.name) for name, dtype in table.dtypes.items()]:
        return table
    columns = {name: _column_as_kind(table, name, kind) for name, kind in kinds.items()}
    return with_columns(table.drop(columns=list(kinds), errors="ignore"), columns)


def conflicting_kinds(stored: Mapping[str, str], given: Mapping[str, str]) -> Iterable[tuple[str, str, str]]:
    """Yield each column that would lose its meaning if two tables were joined, such as numbers joined with text.

    Each tuple is the column's name, and then in words what the stored table and the given one hold in it.
    """
    for name in given:
        if name not in stored or EMPTY in (stored[name], given[name]):
            continue
        in_stored = _describe(stored[name])
        in_given = _describe(given[name])
        if in_stored != in_given:
            yield name, in_stored, in_given


def holds_numbers(kind: str) -> bool:
    return kind not in (TEXT, TRUTH, BOOLEAN, EMPTY)


def dtype_of(kind: str) -> np.dtype:
    """Return the NumPy type for a kind, which is `object` for those that are kept as strings."""
    return np.dtype(object if kind in (TEXT, TRUTH, EMPTY) else kind)


def _kind_of(column: pd.Series) -> str:
    """Return the kind of values that a column holds."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return str(column.dtype) if column.notna().any() else EMPTY
    # A few distinct values are enough to show whether it holds anything but true and false.
    first_values = column.array.remove_unused_categories().categories[:9]
    values = {value.lower() for value in first_values} - {""}
    if not values:
        return EMPTY
    return TRUTH if values <= {"true", "false"} else TEXT


def _promote(kinds: set[str]) -> str:
    """Return the narrowest kind that can hold the values of all these kinds."""
    if len(kinds) == 1:
        return kinds.pop()
    filled = kinds - {EMPTY}
    if filled <= {TRUTH, BOOLEAN}:
        return TRUTH
    if filled & {TEXT, TRUTH, BOOLEAN}:
        return TEXT
    if EMPTY in kinds:
        return "float64"  # a missing number is NaN
    return np.result_type(*filled).name


def _column_as_kind(table: pd.DataFrame, name: str, kind: str) -> Any:
    """Return a table's column converted to a kind, or a column of missing values if the table lacks it."""
    if dtype_of(kind) == np.dtype(object):
        return as_strings(table[name].array) if name in table else repeated("", len(table))
    # Where the kind is numeric, a categorical column can only be one that has no values.
    if name not in table or isinstance(table[name].dtype, pd.CategoricalDtype):
        return np.full(len(table), np.nan).astype(kind)
    return table[name].to_numpy(kind)


def _describe(kind: str) -> str:
    """Say in a user's words what a column of this kind holds."""
    return {TEXT: "text", TRUTH: "true and false", BOOLEAN: "true and false"}.get(kind, "numbers")
