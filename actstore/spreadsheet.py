"""Keeps users' text from being run as a formula when a CSV file is opened in a spreadsheet."""

import pandas as pd

_FORMULA = r"(?s)'*(?:[=+\-@\t\r].+)"
_NUMBER = r"[+-][0-9]+(?:\.[0-9]+)?"


def as_text(cells: pd.Series) -> pd.Series:
    """Put an apostrophe, the spreadsheets' own mark for text, before whatever would be taken for a formula."""
    return cells.mask(cells.str.fullmatch(_FORMULA, na=False) & ~cells.str.fullmatch(_NUMBER, na=False), "'" + cells)


def from_text(cells: pd.Series) -> pd.Series:
    return cells.mask(cells.str.startswith("'") & cells.str.fullmatch(_FORMULA, na=False), cells.str[1:])
