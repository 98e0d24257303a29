"""Gives each column of a user's table its type: numbers, true and false, or text."""

import json
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.formats.rows import UserTable
from actstore.corpus.tables import spell_number, spell_set
from actstore.messages import notify

# No leading zeros, and no more digits than a float holds: such cells are codes.
_NUMBER = r"[-+]?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?"
_MOST_LABELS_COMPARED = 20  # among more, such as word forms, letter case is likely meant
_WITH_COMMA, _THOUSANDS = r"-?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?", r"-?[1-9][0-9]{0,2},[0-9]{3}"


def typed_column(rows: UserTable, name: str) -> Any:
    """The same for a table in any format. `NA`, `null` and their like are text: only an empty cell has no value."""
    column = rows.table[name]
    cells = column.astype("str").str.strip() if rows.is_spelt else pd.Series(list(map(_spell, column)), dtype="str")
    filled = cells[cells != ""]
    if len(filled) == len(cells) and filled.str.lower().isin(["true", "false"]).all():
        return (cells.str.lower() == "true").to_numpy()
    with_comma = filled[filled.str.fullmatch(_WITH_COMMA)]
    is_decimal = (
        rows.decimal_comma
        and not with_comma.str.fullmatch(_THOUSANDS).all()
        and not filled.str.contains(".", regex=False).any()
    )
    numbers = cells.str.replace(",", ".") if is_decimal else cells
    if len(filled) and numbers[cells != ""].str.fullmatch(_NUMBER).all():
        values = np.array([float(cell) if cell else np.nan for cell in numbers.tolist()])
        return values.astype(np.int64) if np.all(values % 1 == 0) and np.abs(values).max() < 2**53 else values
    labels = pd.Categorical(cells)
    spellings = pd.Series(labels.categories[: _MOST_LABELS_COMPARED + 1])
    alike = spellings[spellings.str.normalize("NFKC").str.lower().str.strip().duplicated(keep=False)].tolist()
    if alike and len(spellings) <= _MOST_LABELS_COMPARED:
        notify(f"Warning: in {rows.source}, {name} has {' and '.join(map(ascii, alike[:4]))} as different values.")
    return labels


def is_missing(value: Any) -> bool:
    return (
        value is None
        or value is pd.NA
        or value is pd.NaT
        or (isinstance(value, float | np.floating) and np.isnan(value))
    )


def _spell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, float | np.floating | bool | np.bool_):
        return spell_number(value)
    if isinstance(value, list | tuple | set | np.ndarray):
        return spell_set(map(_spell, value))
    return json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, dict) else str(value)
