"""Defines `UserTable`, which every tabular format is read into, and the rules for its headings."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError

MAX_COLUMNS = 10_000
TEXT_HEADINGS = ("messages", "text", "sentence", "statement", "prompt", "conversation", "conversations")
# A table without any of those may still have one of these three, each of which stands for a layout of its own.
INSTRUCTION = "instruction"
INPUT_IDS = "input_ids"
WORD = "word"
OTHER_LAYOUTS = (INSTRUCTION, INPUT_IDS, WORD)
SYSTEM_HEADINGS = ("system", "system_prompt")
ROW_OPTIONS = "chat_template_kwargs"
CHAT_CONTEXT = (*SYSTEM_HEADINGS, "tools", ROW_OPTIONS)  # the columns that a chat's template reads beside the chat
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


def layout_heading(table: pd.DataFrame, text_column: str | None) -> str | None:
    """Return the one of `OTHER_LAYOUTS` that a table is read by, or None if it is read by a column of text."""
    if text_column:
        return INPUT_IDS if plain_heading(text_column) == INPUT_IDS and INPUT_IDS in table else None
    if any(heading in table for heading in TEXT_HEADINGS):
        return None
    return next((heading for heading in OTHER_LAYOUTS if heading in table), None)


def names_in(text_column: str) -> list[str]:
    """Split `--text-column` at its commas and plus signs."""
    return [name.strip() for name in re.split("[,+]", text_column) if name.strip()]


def text_headings(text_column: str | None, paths: Iterable[str] = ()) -> list[str]:
    """Return the headings that the text may have: those in `--text-column`, or else the usual ones.

    A line that has any of these can be the header. `paths` are those of `--columns`, whose headings count too.
    """
    # A comma, a plus sign or a dot may separate two names, or be a part of one.
    names = [text_column, *names_in(text_column)] if text_column else [*TEXT_HEADINGS, "token_ids", *OTHER_LAYOUTS]
    names += paths
    names += [name.partition(".")[0] for name in names]
    return list(dict.fromkeys(map(plain_heading, names)))


def whole_numbers(rows: UserTable, heading: str) -> np.ndarray:
    """Return a column of positions as int32, and refuse any cell that is not such a number."""
    cells = rows.table[heading]
    numbers = pd.to_numeric(cells.astype(str).str.strip(), errors="coerce")
    wrong = cells[~(numbers % 1 == 0) | (numbers.abs() >= 2**31)]
    if len(wrong):
        advice = f"Rename the column {heading} if it is no position in the text."
        raise rows.error(wrong.index[0], f"{heading} must be a whole number, not {wrong.iloc[0]!r}. {advice}")
    return numbers.to_numpy(np.int32)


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
