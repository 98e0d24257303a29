"""Converts the cells of users' tables to strings, and then infers each column's type from those strings.

Going through strings makes a table read alike in every format. A column's type is inferred over all the tables
together, and is numbers, booleans or text.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import NUMBER, map_categories, spell_number, spell_set, strays_among_numbers
from actstore.messages import notify

_MAX_LABELS_COMPARED = 20  # among more, such as word forms, a difference in letter case is likely meant
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?")
_THOUSANDS_COMMA = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_DIGITS_AND_MARKS = re.compile(r"[-+]?[0-9][0-9.,\s]*")
_MARK_IN_NUMBER = re.compile(r"[,\s][0-9]")
_BOOLEANS = {"true": True, "false": False}


def string_column(cells: Iterable[Any], all_strings: bool) -> pd.Categorical:
    """Convert cells to categorical strings. If the format has only strings, as CSV does, they are just stripped.

    Only an empty cell is a missing value. `NA`, `null` and their like are kept as text.
    """
    strings = [cell.strip() for cell in cells] if all_strings else _spell_column(list(cells))
    code_of = {value: code for code, value in enumerate(sorted(set(strings)))}
    codes = [code_of[value] for value in strings]
    return pd.Categorical.from_codes(codes, pd.Index(list(code_of), "str"), validate=False)


def representative_values(values: Iterable[str]) -> dict[object, str]:
    """Keep one value of each sort that `infer_column_type` tells apart, under a key that stands for that sort."""

    def type_key(value: str) -> object:
        """Return a key that is equal for values that have the same effect on a column's type."""
        if not value or value.lower() in _BOOLEANS:
            return value
        with_point = value.replace(",", ".")
        if not NUMBER.fullmatch(with_point):
            return None  # any other text
        number = float(with_point)
        is_whole = number % 1 == 0 and abs(number) < 2**53
        may_be_decimal_comma = bool(_DECIMAL_COMMA.fullmatch(value))
        may_be_thousands_comma = bool(_THOUSANDS_COMMA.fullmatch(value))
        return is_whole, "." in value, "," in value, may_be_decimal_comma, may_be_thousands_comma

    return {type_key(value): value for value in values}


def infer_column_type(
    name: str, column: pd.Categorical, decimal_commas: Sequence[bool], representatives: Sequence[str]
) -> Any:
    """Convert a column of strings to booleans or numbers if every value allows it, and else keep it as strings.

    Args:
        name: The column's name, for warnings.
        column: The strings, which may be only a part of the whole column.
        decimal_commas: Whether the numbers may have a decimal comma, for the tables that the column comes from.
        representatives: The `representative_values` of the whole column, so that every part gets the same type.
    """
    # The column's own categories come first, so its codes also index this list.
    distinct = list(dict.fromkeys([*column.categories.tolist(), *representatives]))
    filled = [value for value in distinct if value]
    if all(value.lower() in _BOOLEANS for value in filled):
        if len(filled) == len(distinct):
            return np.array([_BOOLEANS[value.lower()] for value in distinct])[column.codes]
        # Booleans cannot be missing, so the column stays as strings.
        has_mixed_case = len({value.lower() for value in filled}) < len(filled)
        return map_categories(column, str.capitalize) if has_mixed_case else column

    if _has_decimal_commas(filled, decimal_commas):
        distinct = [value.replace(",", ".") for value in distinct]
    if all(NUMBER.fullmatch(value) for value in distinct if value):
        numbers = np.array([float(value) if value else np.nan for value in distinct])
        if np.all(numbers % 1 == 0) and np.abs(numbers).max() < 2**53:
            numbers = numbers.astype(np.int64)
        return numbers[column.codes]

    _warn_of_likely_mistakes(name, filled)
    return column


def is_missing(value: Any) -> bool:
    """Tell whether a cell is None, NaN, or one of pandas' missing values."""
    if value is None or value is pd.NA or value is pd.NaT:
        return True
    return isinstance(value, float | np.floating) and np.isnan(value)


def spell(value: Any) -> str:
    """Write a cell of any type as a string. A missing value becomes "", and a list becomes a set of labels."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, float | np.floating | bool | np.bool_):
        return spell_number(value)
    if isinstance(value, list | tuple | set | np.ndarray):
        return spell_set(map(spell, value))
    if isinstance(value, dict):
        return json.dumps(value, default=str, ensure_ascii=False)
    return str(value)


def _spell_column(cells: Sequence[Any]) -> list[str]:
    """Spell a column's cells. If any list has a fraction, the lists are measurements, and they keep their order."""
    lists = [cell for cell in cells if isinstance(cell, list | tuple | np.ndarray)]
    has_fraction = any(isinstance(member, float | np.floating) and member % 1 > 0 for cell in lists for member in cell)
    return list(map(_spell_vector if has_fraction else spell, cells))


def _spell_vector(cell: Any) -> str:
    """Write a list of numbers as a JSON list in the same order, and any other cell as `spell` does."""
    if isinstance(cell, list | tuple | np.ndarray) and not any(isinstance(member, str) for member in cell):
        with suppress(ValueError, TypeError):
            return json.dumps(np.asarray(cell, np.float64).tolist())
    return spell(cell)


def _has_decimal_commas(values: Sequence[str], allowed: Sequence[bool]) -> bool:
    """Tell whether a column's commas are surely decimal ones, and cannot be separators of thousands.

    `allowed` says whether the tables that it comes from may have decimal commas.
    """
    if not any(allowed):
        return False
    with_comma = [value for value in values if _DECIMAL_COMMA.fullmatch(value)]
    if all(_THOUSANDS_COMMA.fullmatch(value) for value in with_comma):
        return False
    # A point beside the commas is explained only if some table is of a format that has decimal points.
    has_unexplained_point = all(allowed) and any("." in value for value in values)
    return not has_unexplained_point


def _warn_of_likely_mistakes(name: str, values: Sequence[str]) -> None:
    """Warn if a column of text, with these distinct values, was likely meant as numbers or has misspelt labels."""
    strays = strays_among_numbers(values)
    if strays:
        notify(
            f"Warning: {name} holds numbers, but also {' and '.join(map(repr, strays[:3]))}, so it is kept as text. "
            "Leave a cell empty where there is no number."
        )
        return
    if all(_DIGITS_AND_MARKS.fullmatch(value) for value in values):
        unclear = [value for value in values if _MARK_IN_NUMBER.search(value)]
        if unclear:
            notify(
                f"Warning: {name} is kept as text, since {max(unclear, key=len)!r} is not plainly one number. "
                "Write numbers with a decimal point, and with nothing between thousands."
            )
            return
    if len(values) <= _MAX_LABELS_COMPARED:
        _warn_of_near_duplicates(name, values)


def _warn_of_near_duplicates(name: str, labels: Sequence[str]) -> None:
    """Warn of labels that differ only in letter case, outer spaces, Unicode form or the way a number is written."""
    variants = defaultdict(list)
    for label in labels:
        normalised = spell_number(float(label)) if NUMBER.fullmatch(label) else unicodedata.normalize("NFKC", label)
        variants[normalised.lower().strip()].append(label)
    alike = []
    for group in variants.values():
        if len(group) > 1:
            alike += group
    if alike:
        notify(f"Warning: {name} has {' and '.join(map(ascii, alike[:4]))} as different values.")
