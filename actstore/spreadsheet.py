"""Keeps users' text from being run as a formula when a CSV file is opened in a spreadsheet."""

import pandas as pd

# Text that already starts with apostrophes counts too, so that `from_text` can undo exactly what `as_text` did.
_FORMULA = r"(?s)'*(?:[=+\-@\t\r].+)"
_NUMBER = r"[+-][0-9]+(?:\.[0-9]+)?"


def as_text(cells: pd.Series) -> pd.Series:
    """Put an apostrophe, the spreadsheets' own mark for text, before whatever would be taken for a formula."""
    is_formula = cells.str.fullmatch(_FORMULA, na=False) & ~cells.str.fullmatch(_NUMBER, na=False)
    return cells.mask(is_formula, "'" + cells)


def from_text(cells: pd.Series) -> pd.Series:
    """Remove the apostrophes that `as_text` added."""
    is_escaped = cells.str.startswith("'") & cells.str.fullmatch(_FORMULA, na=False)
    return cells.mask(is_escaped, cells.str[1:])
