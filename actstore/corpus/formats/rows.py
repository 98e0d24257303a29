"""A user's table, from whatever file or object, before its layout is known."""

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
    """`table` has headings in their plain form, and line or row numbers as its index."""

    source: str
    counted_in: str  # "line" or "row"
    table: pd.DataFrame
    is_spelt: bool = False  # every cell is a string, whatever it stands for
    decimal_comma: bool = False
    sheet: str = ""  # where its file has several

    def error(self, number: int, cause: str) -> ActstoreError:
        return ActstoreError(f"{self.source}, {self.counted_in} {number}: {cause}")


def plain_heading(heading: object) -> str:
    """`Target Index` as `target_index`."""
    return re.sub(r"\W+", "_", unicodedata.normalize("NFKC", str(heading)).lower()).strip("_")


def text_headings(text_column: str | None) -> list[str]:
    """Any of these shows that a line is the header."""
    if not text_column:
        return [*TEXT_HEADINGS, "token_ids"]
    return [plain_heading(part) for part in (text_column, *re.split("[,+]", text_column)) if part.strip()]


def plain_headings(headings: Iterable[object], error: Callable[[str], ActstoreError]) -> list[str]:
    names: dict[str, object] = {}
    for number, heading in enumerate(headings, start=1):
        name = plain_heading(heading) or f"unnamed_{number}"
        if name in names:
            raise error(f"the columns {names[name]!r} and {heading!r} would both be named {name}. Rename one.")
        if number > MAX_COLUMNS:
            raise error(f"the table is over the limit of {MAX_COLUMNS:,} columns.")
        names[name] = heading
    return list(names)


def no_text_column(source: str, wanted: str | None, headings: Iterable[object], advice: str = "") -> ActstoreError:
    listed = ", ".join(repr(str(heading)[:40]) for heading in list(headings)[:30])
    if not listed:
        return ActstoreError(f"There is no text in {source}.")
    cause = f"has no column {wanted!r}" if wanted else f"has no column named any of {', '.join(TEXT_HEADINGS[:5])}"
    return ActstoreError(
        f"{source} {cause}. Its columns: {listed}. Name the one that holds the text with --text-column.{advice}"
    )
