"""What kind of values each column holds, so that the segments of one corpus read alike."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import as_strings, repeated, with_columns

# Beside these, a column of numbers has its NumPy type as its kind.
TEXT, TRUTH, BOOLEAN, EMPTY = "text", "truth", "bool", "empty"  # truth is true and false with gaps, kept as text
Kinds = dict[str, str]  # by column


def kinds_of(table: pd.DataFrame) -> Kinds:
    return {str(name): _kind_of(column) for name, column in table.items()}


def common_kinds(of_segments: Sequence[Mapping[str, str]]) -> Kinds:
    """What each column would be had all segments been read together."""
    distinct = [kinds for kinds, _ in groupby(of_segments)]  # most segments are like the one before
    names = dict.fromkeys(name for kinds in distinct for name in kinds)
    return {name: _widest({kinds.get(name, EMPTY) for kinds in distinct}) for name in names}


def conform_to_kinds(table: pd.DataFrame, kinds: Mapping[str, str]) -> pd.DataFrame:
    """Give a table every one of these columns, in that kind and order. One that it lacks has no values."""
    dtypes = [(name, "category" if dtype_of(kind).hasobject else kind) for name, kind in kinds.items()]
    if not kinds or dtypes == [(name, dtype.name) for name, dtype in table.dtypes.items()]:
        return table
    columns = {name: _as_kind(table, name, kind) for name, kind in kinds.items()}
    return with_columns(table.drop(columns=list(kinds), errors="ignore"), columns)


def conflicting_kinds(stored: Mapping[str, str], given: Mapping[str, str]) -> Iterable[tuple[str, str, str]]:
    """Each column that would lose its meaning if they were joined, with what it holds in either."""
    for name in (name for name in given if name in stored and EMPTY not in (stored[name], given[name])):
        if _in_words(stored[name]) != _in_words(given[name]):
            yield name, _in_words(stored[name]), _in_words(given[name])


def holds_numbers(kind: str) -> bool:
    return kind not in (TEXT, TRUTH, BOOLEAN, EMPTY)


def dtype_of(kind: str) -> np.dtype:
    return np.dtype(object if kind in (TEXT, TRUTH, EMPTY) else kind)


def _kind_of(column: pd.Series) -> str:
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return str(column.dtype) if column.notna().any() else EMPTY
    some = {value.lower() for value in column.array.remove_unused_categories().categories[:9]} - {""}
    if not some:
        return EMPTY
    return TRUTH if some <= {"true", "false"} else TEXT


def _widest(kinds: set[str]) -> str:
    filled = kinds - {EMPTY}
    if len(kinds) == 1:
        return kinds.pop()
    if filled <= {TRUTH, BOOLEAN}:
        return TRUTH
    if filled & {TEXT, TRUTH, BOOLEAN}:
        return TEXT
    return "float64" if EMPTY in kinds else np.result_type(*filled).name


def _as_kind(table: pd.DataFrame, name: str, kind: str) -> Any:
    is_text = dtype_of(kind) == np.dtype(object)
    if name not in table or (isinstance(table[name].dtype, pd.CategoricalDtype) and not is_text):
        return repeated("", len(table)) if is_text else np.full(len(table), np.nan).astype(kind)
    return as_strings(table[name].array) if is_text else table[name].to_numpy(kind)


def _in_words(kind: str) -> str:
    return {TEXT: "text", TRUTH: "true and false", BOOLEAN: "true and false"}.get(kind, "numbers")
