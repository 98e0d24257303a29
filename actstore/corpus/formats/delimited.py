"""CSV and TSV, as people and spreadsheets save them."""

import csv
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

from actstore.corpus.datafile import MAX_LINE_CHARACTERS, DataFile
from actstore.corpus.formats.headers import MOST_LINES_ABOVE_HEADER, Line, find_header, table_under
from actstore.corpus.formats.rows import SPAN_HEADINGS, TEXT_HEADINGS, UserTable, plain_heading, text_headings
from actstore.messages import ActstoreError

_SEPARATORS = ",\t;|"


def looks_like_delimited(lines: Sequence[str]) -> bool:
    cells = lines[0].split("\t") if lines else []
    return len(cells) > 1 and any(plain_heading(cell) in TEXT_HEADINGS for cell in cells)


def read_rows(file: DataFile, headings: Collection[str] | None = None) -> UserTable:
    """The table whose header has one of `headings`: by default, that of the text column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    header = find_header(file, _first_lines(file), headings or text_headings(file.settings.text_column))
    lines = [line for number, line in file.lines_with_endings() if number >= header.number]
    has_offsets = any(set(pair) <= set(map(plain_heading, header.cells)) for pair in SPAN_HEADINGS)
    # Offsets count every character of a cell. Without them, spaces around cells and the kind of line ending are noise.
    is_spaced = not has_offsets or f"{header.separator} " in lines[0]
    if not has_offsets:
        lines = [line.rstrip("\r\n").rstrip(" ") + "\n" for line in lines]
    rows = _parse_table(file, lines, max(header.number, 1), header.separator, is_spaced)
    if header.number:
        header = header._replace(cells=rows.pop(0).cells)
    if has_offsets and lines[0].endswith("\r\n"):
        _refuse_converted_line_breaks(file, rows)
    table = table_under(file, header, rows)
    return UserTable(str(file.path), "line", table, is_spelt=True, decimal_comma=header.separator != ",")


def _first_lines(file: DataFile) -> list[Line]:
    separators = file.settings.separator or sorted(
        _SEPARATORS, key=lambda separator: separator != "\t" or not file.plain_name.endswith((".tsv", ".txt"))
    )
    first = file.settings.header_line or 1
    filled = ((number, line) for number, line in file.lines() if number >= first and line.strip(f" {_SEPARATORS}"))
    lines = list(islice(filled, MOST_LINES_ABOVE_HEADER + 1))
    if file.settings.header_line == 0:  # no heading shows the separator, so it must be one that every line has
        separators = [mark for mark in separators if all(mark in line for _, line in lines)][:1] or separators[:1]
    return [
        Line(
            number,
            next(csv.reader([line], delimiter=separator, skipinitialspace=True, **_quoting(file, separator))),
            separator,
        )
        for number, line in lines
        for separator in separators
    ]


def _quoting(file: DataFile, separator: str) -> dict[str, Any]:
    return {"quoting": csv.QUOTE_NONE} if separator == "\t" and file.settings.header_line == 0 else {}


def _parse_table(file: DataFile, lines: list[str], first: int, separator: str, is_spaced: bool) -> list[Line]:
    if separator != "\t":
        return _parse(file, lines, first, delimiter=separator, skipinitialspace=is_spaced)
    # Many TSV files never quote, and then a cell may well start with a quotation mark.
    plain = _parse(file, lines, first, delimiter=separator, quoting=csv.QUOTE_NONE)
    is_regular = len({len(row.cells) for row in plain if "".join(row.cells).strip()}) == 1
    try:
        quoted = _parse(file, lines, first, delimiter=separator)
    except ActstoreError:
        return plain
    keeps_rows = [len(row.cells) for row in quoted] == [len(row.cells) for row in plain]
    return quoted if keeps_rows or not is_regular else plain


def _parse(file: DataFile, lines: Iterable[str], first: int, **dialect: Any) -> list[Line]:
    reader = csv.reader(lines, strict=True, **dialect)
    rows, start = [], first
    try:
        for cells in reader:
            rows.append(Line(start, cells))
            start = first + reader.line_num
    except csv.Error as error:
        raise file.error(
            start, f"a quoted cell is not closed as CSV requires ({error}). Write a quote inside one twice."
        ) from error
    return rows


def _refuse_converted_line_breaks(file: DataFile, rows: Iterable[Line]) -> None:
    for row in rows:
        if any("\r\n" in cell for cell in row.cells):
            raise file.error(
                row.number,
                "a cell holds CRLF, as the file's own lines do, so its offsets may or may not count the CR. "
                "Save the table as JSON lines or Parquet, or with LF line endings.",
            )
