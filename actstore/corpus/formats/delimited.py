"""CSV and TSV, as people and spreadsheets save them."""

import csv
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

import pandas as pd

from actstore.corpus.datafile import MAX_LINE_CHARACTERS, DataFile
from actstore.corpus.formats.rows import TEXT_HEADINGS, UserTable, no_text_column, plain_heading, plain_headings
from actstore.messages import ActstoreError

_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 30
_Numbered = list[tuple[int, list[str]]]


def looks_like_delimited(lines: Sequence[str]) -> bool:
    cells = lines[0].split("\t") if lines else []
    return len(cells) > 1 and any(plain_heading(cell) in TEXT_HEADINGS for cell in cells)


def read_rows(file: DataFile, headings: Collection[str] | None = None) -> UserTable:
    """The table under the first widest line that has one of `headings`: by default, that of the text column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    wanted = headings or ([plain_heading(file.text_column)] if file.text_column else TEXT_HEADINGS)
    header_line, separator = _find_header(file, wanted)
    lines = [line for number, line in file.lines() if number >= header_line]
    (_, header), *body = _parse_table(file, lines, header_line, separator)
    names = plain_headings(header, lambda cause: file.error(header_line, cause))
    named = max(index for index, heading in enumerate(header) if heading.strip()) + 1
    cells = {}
    for number, row in body:
        if not "".join(row).strip() or row == header:
            continue
        if len(row) < named or "".join(row[len(header) :]).strip():
            advice = f" Put quotes around a cell that holds a {separator!r}." if len(row) > named else ""
            raise file.error(number, f"the header has {named} columns, but this row has {len(row)}.{advice}")
        cells[number] = (row + [""] * len(header))[: len(header)]
    table = pd.DataFrame(list(cells.values()), list(cells), names, dtype=object)
    for name in names[named:]:
        if len(stray := table.pop(name).loc[lambda column: column.str.strip() != ""]):
            raise file.error(stray.index[0], f"{stray.iloc[0]!r} stands in a column that has no heading.")
    return UserTable(str(file.path), "line", table, is_spelt=True, decimal_comma=separator != ",")


def _find_header(file: DataFile, wanted: Collection[str]) -> tuple[int, str]:
    lines = list(
        islice(((number, line) for number, line in file.lines() if line.strip(f" {_SEPARATORS}")), _LINES_ABOVE_HEADER)
    )
    separators = sorted(_SEPARATORS, key=lambda separator: separator != "\t" or not file.plain_name.endswith(".tsv"))
    candidates = [
        (
            number,
            separator,
            [cell for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if cell.strip()],
        )
        for number, line in lines
        for separator in separators
    ]
    headers = [line for line in candidates if any(plain_heading(cell) in wanted for cell in line[2])]
    if not headers:
        widest = max(candidates[: 3 * len(separators)], key=lambda line: len(line[2]), default=(0, "", []))
        raise no_text_column(str(file.path), file.text_column, widest[2])
    number, separator, _ = max(headers, key=lambda line: len(line[2]))
    return number, separator


def _parse_table(file: DataFile, lines: list[str], first: int, separator: str) -> _Numbered:
    if separator != "\t":
        return _parse(file, lines, first, delimiter=separator, skipinitialspace=True)
    # Many TSV files never quote, and then a cell may well start with a quotation mark.
    plain = _parse(file, lines, first, delimiter=separator, quoting=csv.QUOTE_NONE)
    is_regular = len({len(row) for _, row in plain if "".join(row).strip()}) == 1
    try:
        quoted = _parse(file, lines, first, delimiter=separator)
    except ActstoreError:
        return plain
    return plain if is_regular and [len(row) for _, row in quoted] != [len(row) for _, row in plain] else quoted


def _parse(file: DataFile, lines: Iterable[str], first: int, **dialect: Any) -> _Numbered:
    reader = csv.reader((line.rstrip(" ") + "\n" for line in lines), strict=True, **dialect)
    rows, start = [], first
    try:
        for row in reader:
            rows.append((start, row))
            start = first + reader.line_num
    except csv.Error as error:
        raise file.error(
            start, f"a quoted cell is not closed as CSV requires ({error}). Write a quote inside one twice."
        ) from error
    return rows
