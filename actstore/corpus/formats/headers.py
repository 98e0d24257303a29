"""Finds the header among the first lines of a CSV file or a sheet, and makes a table of the rows below it."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.rows import no_text_column, plain_heading, plain_headings

MOST_LINES_ABOVE_HEADER = 29


class Line(NamedTuple):
    number: int
    cells: list[str]
    separator: str = ""

    @property
    def width(self) -> int:
        """Up to its last cell that is not empty."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell.strip()), default=0)


def find_header(file: DataFile, lines: Sequence[Line], wanted: Collection[str]) -> Line:
    """The first of the widest that have a wanted heading. `lines` has each line under each possible separator."""
    if (named := file.settings.header_line) is not None:
        lines = [line for line in lines if line.number == (named or lines[0].number)]
    if named == 0 and lines:
        first = max(lines, key=lambda line: line.width)
        return Line(0, [f"column_{number}" for number in range(1, len(first.cells) + 1)], first.separator)
    headers = [line for line in lines if any(plain_heading(cell) in wanted for cell in line.cells)]
    if not headers:
        advice = " If it has no header, add --header-line 0: its columns are then column_1, column_2 and so on."
        raise no_text_column(str(file.path), file.settings.text_column, _likely_headings(lines), advice)
    header = max(headers, key=lambda line: line.width)
    for line in lines if header.width > 1 else ():
        if line.number < header.number and line.separator == header.separator and line.width >= header.width:
            raise file.error(
                line.number,
                f"either this or line {header.number} could be the header. Say which with --header-line, "
                "and name the column that holds the text with --text-column.",
            )
        if line in headers and (line.number, line.width) == (header.number, header.width) and line != header:
            both = f"{header.separator!r} or {line.separator!r}"
            raise file.error(line.number, f"either {both} could separate the cells. Say which with --separator.")
    return header


def table_under(file: DataFile, header: Line, body: Iterable[Line]) -> pd.DataFrame:
    """With line numbers as its index, and without empty rows or repeats of the header."""
    names, named = plain_headings(header.cells, lambda cause: file.error(header.number, cause)), header.width
    cells = {}
    for number, row, _ in body:
        if not "".join(row).strip() or row == header.cells:
            continue
        if len(row) < named or "".join(row[len(names) :]).strip():
            cause = f"the header has {named} columns, but this row has {len(row)}."
            if len(row) > named and header.separator:
                cause += f" Put quotes around a cell that holds a {header.separator!r}, or name another --separator."
            raise file.error(number, cause)
        if stray := "".join(row[named:]).strip():
            raise file.error(number, f"{stray!r} stands in a column that has no heading.")
        cells[number] = row[:named]
    return pd.DataFrame(list(cells.values()), list(cells), names[:named], dtype=object)


def _likely_headings(lines: Sequence[Line]) -> list[str]:
    """For a message: the first line that has as many cells as the one after it."""
    for line in lines:
        below = next(
            (later for later in lines if later.number > line.number and later.separator == line.separator), line
        )
        if line.width > 1 and len(line.cells) == len(below.cells):
            return [cell for cell in line.cells if cell.strip()]
    return lines[0].cells if lines else []
