"""Reads CSV and TSV files into a `UserTable`, allowing for the ways in which people and spreadsheets save them."""

import csv
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

from actstore.corpus.datafile import MAX_LINE_CHARACTERS, DataFile
from actstore.corpus.formats.headers import MAX_LINES_ABOVE_HEADER, Line, find_header, table_below_header
from actstore.corpus.formats.rows import (
    OTHER_LAYOUTS,
    SPAN_HEADINGS,
    TEXT_HEADINGS,
    UserTable,
    plain_heading,
    text_headings,
)
from actstore.messages import ActstoreError

_SEPARATORS = ",\t;|"


def looks_like_delimited(lines: Sequence[str]) -> bool:
    """Tell whether a file's first line is a tab-separated header with one of the usual names of a text column."""
    cells = lines[0].split("\t") if lines else []
    return len(cells) > 1 and any(plain_heading(cell) in (*TEXT_HEADINGS, *OTHER_LAYOUTS) for cell in cells)


def read_rows(file: DataFile, headings: Collection[str] | None = None) -> UserTable:
    """Read the table below the line that has one of `headings`, which by default are the text column's names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    headings = headings or text_headings(file.settings.text_column, file.settings.column_paths.values())
    header = find_header(file, _header_candidates(file), headings)
    lines = [line for number, line in file.lines_with_endings() if number >= header.number]

    # Offsets count every character of a cell. Without them, spaces around cells and the kind of line ending are noise.
    names = set(map(plain_heading, header.cells))
    has_offsets = any(set(pair) <= names for pair in SPAN_HEADINGS)
    skip_initial_space = not has_offsets or f"{header.separator} " in lines[0]
    if not has_offsets:
        lines = [line.rstrip("\r\n").rstrip(" ") + "\n" for line in lines]

    rows = _parse_table(file, lines, max(header.number, 1), header.separator, skip_initial_space)
    if header.number:  # it is 0 if the file has no header
        header = header._replace(cells=rows.pop(0).cells)
    if has_offsets and lines[0].endswith("\r\n"):
        _refuse_crlf_in_cells(file, rows)
    table = table_below_header(file, header, rows)
    return UserTable(str(file.path), "line", table, all_strings=True, decimal_comma=header.separator != ",")


def _header_candidates(file: DataFile) -> list[Line]:
    """Return each of the first lines that are not blank, split once by each separator that the file might have."""
    if file.settings.separator:
        separators = [file.settings.separator]
    elif file.plain_name.endswith((".tsv", ".txt")):
        separators = ["\t", *_SEPARATORS.replace("\t", "")]  # the first one wins a tie
    else:
        separators = list(_SEPARATORS)
    first = file.settings.header_line or 1
    filled = ((number, line) for number, line in file.lines() if number >= first and line.strip(f" {_SEPARATORS}"))
    lines = list(islice(filled, MAX_LINES_ABOVE_HEADER + 1))
    if file.settings.header_line == 0:
        # No heading shows which separator is right, so take the first that every line has.
        for separator in separators:
            if all(separator in line for _, line in lines):
                separators = [separator]
                break
        else:
            separators = separators[:1]

    candidates = []
    for number, line in lines:
        for separator in separators:
            reader = csv.reader([line], delimiter=separator, skipinitialspace=True, **_quoting(file, separator))
            candidates.append(Line(number, next(reader), separator))
    return candidates


def _quoting(file: DataFile, separator: str) -> dict[str, Any]:
    """Return the options for `csv.reader` that turn quoting off for a TSV file without a header."""
    return {"quoting": csv.QUOTE_NONE} if separator == "\t" and file.settings.header_line == 0 else {}


def _parse_table(
    file: DataFile, lines: list[str], first_line: int, separator: str, skip_initial_space: bool
) -> list[Line]:
    """Split lines into rows of cells.

    Many TSV files never quote, and then a cell may well start with a quotation mark. So TSV is parsed both ways.
    Quotes are ignored if they are malformed, or if they would change the shape of an otherwise regular table.
    """
    if separator != "\t":
        return _parse(file, lines, first_line, delimiter=separator, skipinitialspace=skip_initial_space)
    unquoted = _parse(file, lines, first_line, delimiter=separator, quoting=csv.QUOTE_NONE)
    try:
        quoted = _parse(file, lines, first_line, delimiter=separator)
    except ActstoreError:
        return unquoted
    is_regular = len({len(row.cells) for row in unquoted if "".join(row.cells).strip()}) == 1
    has_same_shape = [len(row.cells) for row in quoted] == [len(row.cells) for row in unquoted]
    return quoted if has_same_shape or not is_regular else unquoted


def _parse(file: DataFile, lines: Iterable[str], first_line: int, **dialect: Any) -> list[Line]:
    """Parse lines with `csv.reader`, and number each row by the line of the file that it starts on."""
    reader = csv.reader(lines, strict=True, **dialect)
    rows = []
    number = first_line
    try:
        for cells in reader:
            rows.append(Line(number, cells))
            number = first_line + reader.line_num
    except csv.Error as error:
        cause = f"a quoted cell is not closed as CSV requires ({error}). Write a quote inside one twice."
        raise file.error(number, cause) from error
    return rows


def _refuse_crlf_in_cells(file: DataFile, rows: Iterable[Line]) -> None:
    """Refuse a cell with CRLF in it. A program may have added the CR after the table's offsets were counted."""
    for row in rows:
        if any("\r\n" in cell for cell in row.cells):
            raise file.error(
                row.number,
                "a cell holds CRLF, as the file's own lines do, so its offsets may or may not count the CR. "
                "Save the table as JSON lines or Parquet, or with LF line endings.",
            )
