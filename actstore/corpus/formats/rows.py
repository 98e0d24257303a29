"""Defines `UserTable`, which every tabular format is read into, and the rules for its headings."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pandas as pd

from actstore.messages import ActstoreError

MAX_COLUMNS = 10_000
TEXT_HEADINGS = ("messages", "text", "sentence", "statement", "prompt", "conversation", "conversations")
SPAN_HEADINGS = [("start", "end"), ("span_start", "span_end"), ("char_start", "char_end"), ("start_char", "end_char")]


@dataclass(frozen=True)
class UserTable:
    """A user's table, from whatever file or object, before it is known what its columns mean."""

    source: str  # what messages call it, such as the file's path
    row_noun: str  # what messages call a row: "line" or "row"
    table: pd.DataFrame  # its columns are named by `plain_heading`, and its index is the numbers of its lines or rows
    all_strings: bool = False  # every cell is a string, whatever it stands for, as in a CSV file
    decimal_comma: bool = False  # its numbers may have a decimal comma
    sheet: str = ""  # the name of its sheet, if its workbook has several tables

    def error(self, number: int, cause: str) -> ActstoreError:
        """Return an error that names this table and a line or row of it, for the caller to raise."""
        return ActstoreError(f"{self.source}, {self.row_noun} {number}: {cause}")


def plain_heading(heading: object) -> str:
    """Normalise a heading, so that `Target Index` becomes `target_index`."""
    return re.sub(r"\W+", "_", unicodedata.normalize("NFKC", str(heading)).lower()).strip("_")


def text_headings(text_column: str | None) -> list[str]:
    """Return the headings that the text may have: those in `--text-column`, or else the usual ones.

    A line that has any of these can be the header.
    """
    if not text_column:
        return [*TEXT_HEADINGS, "token_ids"]
    # A comma or a plus sign may separate two headings, or be a part of one.
    names = [text_column, *re.split("[,+]", text_column)]
    return [plain_heading(name) for name in names if name.strip()]


def plain_headings(headings: Iterable[object], error: Callable[[str], ActstoreError]) -> list[str]:
    """Normalise a table's headings, and name the blank ones. If two clash or there are too many, raise `error`."""
    original_of: dict[str, object] = {}
    for number, heading in enumerate(headings, start=1):
        name = plain_heading(heading) or f"unnamed_{number}"
        if name in original_of:
            raise error(f"the columns {original_of[name]!r} and {heading!r} would both be named {name}. Rename one.")
        if number > MAX_COLUMNS:
            raise error(f"the table is over the limit of {MAX_COLUMNS:,} columns.")
        original_of[name] = heading
    return list(original_of)


def no_text_column_error(
    source: str, text_column: str | None, headings: Iterable[object], advice: str = ""
) -> ActstoreError:
    """Return the error for a table with these headings, which lacks `text_column` or any usual text column."""
    listed = ", ".join(repr(str(heading)[:40]) for heading in list(headings)[:30])
    if not listed:
        return ActstoreError(f"There is no text in {source}.")
    if text_column:
        cause = f"has no column {text_column!r}"
    else:
        cause = f"has no column named any of {', '.join(TEXT_HEADINGS[:5])}"
    return ActstoreError(
        f"{source} {cause}. Its columns: {listed}. Name the one that holds the text with --text-column.{advice}"
    )
