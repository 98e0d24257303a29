"""Gives a user's table the columns that `--text-column` and `--columns` name by a path, such as `body.messages`.

A path starts with a heading. Each later step, after a dot, is a key of an object or a position in a list.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.formats.cells import is_missing
from actstore.corpus.formats.rows import CHAT_CONTEXT, UserTable, names_in, plain_heading
from actstore.corpus.settings import FileSettings
from actstore.messages import ActstoreError

_MOST_PATHS_SHOWN = 30
_DEEPEST_PATH_SHOWN = 4


def with_named_columns(rows: UserTable, settings: FileSettings) -> UserTable:
    """Return the table with a column for each path that the settings name, in place of the columns that they start at.

    A nested text brings along the fields beside it that a chat's template needs, such as `body.tools`.
    """
    table = rows.table
    if not len(table):
        return rows
    paths = settings.column_paths
    columns = {plain_heading(name): _required_column(rows, path) for name, path in paths.items()}
    used_paths = list(paths.values())

    for path in _nested_text_paths(table, settings.text_column):
        columns[plain_heading(path)] = _required_column(rows, path)
        used_paths.append(path)
    for path in used_paths:
        parent, _, field = path.rpartition(".")
        if not parent or plain_heading(field) not in ("messages", "conversations", "prompt"):
            continue
        for name in CHAT_CONTEXT:
            cells = _cells_at(table, f"{parent}.{name}")
            if name not in table and name not in columns and cells.notna().any():
                columns[name] = cells

    if not columns:
        return rows
    used_headings = {_split_path(table, path)[0] for path in used_paths}
    return replace(rows, table=table.drop(columns=list(used_headings)).assign(**columns))


def nested_paths(table: pd.DataFrame) -> list[str]:
    """List the paths of the fields that are nested in a table's first row, for an error message."""
    if not len(table):
        return []
    paths: list[str] = []
    for heading, cell in table.iloc[0].items():
        if isinstance(cell, Mapping):
            paths += _paths_within(cell, str(heading))
    return paths[:_MOST_PATHS_SHOWN]


def _paths_within(value: Any, path: str) -> Iterator[str]:
    """Yield the path of each field of an object that is not itself an object."""
    if not isinstance(value, Mapping) or path.count(".") >= _DEEPEST_PATH_SHOWN:
        yield path
        return
    for key, member in value.items():
        yield from _paths_within(member, f"{path}.{key}")


def _nested_text_paths(table: pd.DataFrame, text_column: str | None) -> list[str]:
    """List the names in `--text-column` that are no headings, but paths into a column."""
    if not text_column or plain_heading(text_column) in table:
        return []
    paths = []
    for name in names_in(text_column):
        heading, steps = _split_path(table, name)
        if steps and heading in table:
            paths.append(name)
    return paths


def _required_column(rows: UserTable, path: str) -> pd.Series:
    """Return each row's value at a path. Refuse a path that no row has."""
    cells = _cells_at(rows.table, path)
    if cells.isna().all():
        known = ", ".join([*rows.table.columns[:_MOST_PATHS_SHOWN], *nested_paths(rows.table)])
        raise ActstoreError(f"{rows.source} has no field {path!r}. It has: {known}.")
    return cells


def _cells_at(table: pd.DataFrame, path: str) -> pd.Series:
    """Return each row's value at a path, or None where the row has none."""
    heading, steps = _split_path(table, path)
    cells = table[heading].tolist() if heading in table else [None] * len(table)
    for step in steps:
        cells = [_member(cell, step) for cell in cells]
    return pd.Series(cells, table.index, dtype=object)


def _split_path(table: pd.DataFrame, path: str) -> tuple[str, list[str]]:
    """Return a path's heading and its further steps. A heading may itself have dots, as in a flattened export."""
    if plain_heading(path) in table:
        return plain_heading(path), []
    heading, *steps = path.split(".")
    return plain_heading(heading), steps


def _member(cell: Any, step: str) -> Any:
    """Return the member of an object or a list that one step of a path names, or None. The cell may be JSON."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    member = None
    if isinstance(cell, Mapping):
        by_plain_name = {plain_heading(key): value for key, value in cell.items()}
        member = cell.get(step, by_plain_name.get(plain_heading(step)))
    elif isinstance(cell, list | tuple | np.ndarray):
        with suppress(ValueError, IndexError):
            member = cell[int(step)]
    return None if is_missing(member) else member
