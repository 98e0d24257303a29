"""Gives each column of users' tables its type, over all of them together: numbers, true and false, or text."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import NUMBER, map_categories, spell_number, spell_set, strays_among_numbers
from actstore.messages import notify

_MOST_LABELS_COMPARED = 20  # among more, such as word forms, letter case is likely meant
_WITH_COMMA, _THOUSANDS = re.compile(r"-?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?"), re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_DIGITS_AND_MARKS, _MARK_IN_NUMBER = re.compile(r"[-+]?[0-9][0-9.,\s]*"), re.compile(r"[,\s][0-9]")
_TRUTH = {"true": True, "false": False}


def spelt_column(cells: Iterable[Any], is_spelt: bool) -> pd.Categorical:
    """The same for a table in any format. `NA`, `null` and their like are text: only an empty cell has no value."""
    spelt = [cell.strip() for cell in cells] if is_spelt else list(map(spell, cells))
    codes = {value: code for code, value in enumerate(sorted(set(spelt)))}
    return pd.Categorical.from_codes([codes[value] for value in spelt], pd.Index(list(codes), "str"), validate=False)


def specimens(values: Iterable[str]) -> dict[object, str]:
    """One value of each sort that `typed_column` tells apart."""

    def sort_of(value: str) -> object:
        if not value or value.lower() in _TRUTH:
            return value
        if not NUMBER.fullmatch(pointed := value.replace(",", ".")):
            return None
        is_whole = float(pointed) % 1 == 0 and abs(float(pointed)) < 2**53
        return is_whole, "." in value, "," in value, bool(_THOUSANDS.fullmatch(value))

    return {sort_of(value): value for value in values}


def typed_column(name: str, column: pd.Categorical, decimal_commas: Sequence[bool], elsewhere: Sequence[str]) -> Any:
    """`decimal_commas` says whether tables' numbers may have one. `elsewhere` are specimens of the whole column."""
    distinct = list(dict.fromkeys([*column.categories.tolist(), *elsewhere]))
    filled = [value for value in distinct if value]
    if all(value.lower() in _TRUTH for value in filled):
        if len(filled) == len(distinct):
            return np.array([_TRUTH[value.lower()] for value in distinct])[column.codes]
        is_mixed = len({value.lower() for value in filled}) < len(filled)
        return map_categories(column, str.capitalize) if is_mixed else column
    if _has_decimal_commas(filled, decimal_commas):
        distinct = [value.replace(",", ".") for value in distinct]
    if all(NUMBER.fullmatch(value) for value in distinct if value):
        values = np.array([float(value) if value else np.nan for value in distinct])
        are_whole = np.all(values % 1 == 0) and np.abs(values).max() < 2**53
        return (values.astype(np.int64) if are_whole else values)[column.codes]
    if strays := strays_among_numbers(filled):
        notify(
            f"Warning: {name} holds numbers, but also {' and '.join(map(repr, strays[:3]))}, so it is kept as text. "
            "Leave a cell empty where there is no number."
        )
    elif all(map(_DIGITS_AND_MARKS.fullmatch, filled)) and (odd := list(filter(_MARK_IN_NUMBER.search, filled))):
        notify(
            f"Warning: {name} is kept as text, since {max(odd, key=len)!r} is not plainly one number. "
            "Write numbers with a decimal point, and with nothing between thousands."
        )
    elif len(filled) <= _MOST_LABELS_COMPARED:
        _mention_near_twins(name, filled)
    return column


def is_missing(value: Any) -> bool:
    return (
        value is None
        or value is pd.NA
        or value is pd.NaT
        or (isinstance(value, float | np.floating) and np.isnan(value))
    )


def spell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, float | np.floating | bool | np.bool_):
        return spell_number(value)
    if isinstance(value, list | tuple | set | np.ndarray):
        return spell_set(map(spell, value))
    return json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, dict) else str(value)


def _has_decimal_commas(values: Sequence[str], allowed: Sequence[bool]) -> bool:
    with_comma = [value for value in values if _WITH_COMMA.fullmatch(value)] if any(allowed) else []
    may_be_thousands = all(map(_THOUSANDS.fullmatch, with_comma)) or (
        all(allowed) and any("." in value for value in values)
    )
    return not may_be_thousands


def _mention_near_twins(name: str, labels: Sequence[str]) -> None:
    spellings = defaultdict(list)
    for label in labels:
        plain = spell_number(float(label)) if NUMBER.fullmatch(label) else unicodedata.normalize("NFKC", label)
        spellings[plain.lower().strip()].append(label)
    if alike := [label for twins in spellings.values() if len(twins) > 1 for label in twins]:
        notify(f"Warning: {name} has {' and '.join(map(ascii, alike[:4]))} as different values.")
