"""Keeps one column's value for each selected subword, word or text in a temporary file, for `Batches`.

A buffer of shuffled rows comes from all over a store, so looking its values up there would read every table each time.
"""

import os
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError
from actstore.query.reading.row_index import RowIndex
from actstore.query.selecting.segments import SegmentTables
from actstore.query.selecting.selection import UnitChoice
from actstore.query.selecting.units import Columns
from actstore.store.corpus.manifest import Needed


class ColumnOnDisk:
    """A column that is appended to in order, and then read at any positions. Only distinct strings stay in memory."""

    def __init__(self) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="actstore-column-")
        os.close(descriptor)
        weakref.finalize(self, _delete, self._path, os.getpid())
        self._dtype: Any = None  # that of the first values
        self._codes: dict[Any, int] = {}  # of its strings, if it has any
        self._strings: np.ndarray | None = None  # by code, once it has been read

    def append(self, values: Any) -> None:
        """Add a NumPy array or a pandas categorical to the end. Strings are written as codes."""
        if isinstance(values, pd.Categorical) or values.dtype.kind in "OU":
            local_codes, distinct = pd.factorize(values, use_na_sentinel=False)
            codes = [self._codes.setdefault(value, len(self._codes)) for value in distinct]
            values = np.array(codes, np.int32)[local_codes]
        if self._dtype is None:
            self._dtype = values.dtype
        with open(self._path, "ab") as file:
            values.astype(self._dtype, casting="safe").tofile(file)

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Return the values at these positions. Strings come as an array of objects."""
        values = np.asarray(np.memmap(self._path, self._dtype, "r")[positions])
        if not self._codes:
            return values
        if self._strings is None:
            self._strings = np.array(list(self._codes), object)
        return self._strings[values]


def write_columns(choice: UnitChoice, names: Sequence[str], units: RowIndex) -> dict[str, ColumnOnDisk]:
    """Look up columns for the chosen units, a group of segments at a time, and return each by the name given for it."""
    written = {name: ColumnOnDisk() for name in names}
    for group, store_items in units.items_by_group():
        tables = SegmentTables(choice.source, group, names, Needed(words=["text"] if choice.unit == "word" else []))
        tokens = tables.table(choice.plan, "tokens")
        columns = Columns(tables.corpus(), tokens, choice.unit)
        items = store_items - tables.first_item(choice.plan, choice.unit)
        for name, column in written.items():
            _, level = columns.resolve(name)
            values = columns.values(name, **{level: _rows_at_level(tables, choice, items, name, level)})
            is_of_word = level == "word" and choice.unit == "subword"
            if is_of_word and not isinstance(values, pd.Categorical) and values.dtype.kind in "biuf":
                values = values.astype(np.float64)  # in every group, since a token outside any word has NaN
            column.append(values)
    return written


def _rows_at_level(tables: SegmentTables, choice: UnitChoice, items: np.ndarray, name: str, level: str) -> np.ndarray:
    """Return the row, in the table of `level`, that each unit belongs to. A token outside any word gets -1."""
    if level == choice.unit:
        return items
    if level == "text":
        own_table = tables.corpus().words if choice.unit == "word" else tables.table(choice.plan, "tokens")
        return own_table["text"].to_numpy()[items]
    if choice.unit != "subword":
        raise ActstoreError(f"{name} is a column of {level}s, so a {choice.unit} has no one value in it.")
    alignment = tables.alignment(choice.plan)
    in_words = alignment.tokens_of_words(np.arange(len(alignment.words)))
    tokens, first_use = np.unique(in_words.members, return_index=True)  # a token of several words takes the first
    word_of_token = np.full(len(alignment.tokens), -1)
    word_of_token[tokens] = in_words.owners[first_use]
    return word_of_token[items]


def _delete(path: str, owner: int) -> None:
    """Delete a file, unless this is a forked worker of the process that made it."""
    if os.getpid() == owner and os.path.exists(path):
        os.remove(path)
