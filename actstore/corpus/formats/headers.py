"""Finds the header among the first lines of a CSV file or a sheet, and makes a table of the rows below it."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.rows import no_text_column_error, plain_heading, plain_headings

MAX_LINES_ABOVE_HEADER = 29


class Line(NamedTuple):
    """A line of a CSV file or a row of a sheet, split into cells."""

    number: int  # from 1, or 0 for the header that is made up for a table without one
    cells: list[str]
    separator: str = ""  # what it was split by, or "" in a sheet

    @property
    def width(self) -> int:
        """Count the cells up to the last one that is not empty."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell.strip()), default=0)


def find_header(file: DataFile, lines: Sequence[Line], headings: Collection[str]) -> Line:
    """Return the header: the first of the widest lines that have one of `headings`.

    `lines` has each of the first lines once for each possible separator, so this also chooses the separator.
    `--header-line` names the line. If it is 0, a header is made up with the names `column_1`, `column_2` and so on.
    """
    header_line = file.settings.header_line
    if header_line == 0 and lines:
        first_row = max((line for line in lines if line.number == lines[0].number), key=lambda line: line.width)
        names = [f"column_{number}" for number in range(1, len(first_row.cells) + 1)]
        return Line(0, names, first_row.separator)
    if header_line is not None:
        lines = [line for line in lines if line.number == header_line]

    candidates = [line for line in lines if any(plain_heading(cell) in headings for cell in line.cells)]
    if not candidates:
        advice = " If it has no header, add --header-line 0: its columns are then column_1, column_2 and so on."
        raise no_text_column_error(str(file.path), file.settings.text_column, _likely_headings(lines), advice)
    header = max(candidates, key=lambda line: line.width)
    if header.width > 1:
        _refuse_ambiguous_header(file, header, lines, candidates)
    return header


def _refuse_ambiguous_header(file: DataFile, header: Line, lines: Sequence[Line], candidates: Sequence[Line]) -> None:
    """Refuse a header if an earlier line is as wide, or if another separator makes as good a header of its line."""
    for line in lines:
        if line.number < header.number and line.separator == header.separator and line.width >= header.width:
            raise file.error(
                line.number,
                f"either this or line {header.number} could be the header. Say which with --header-line, "
                "and name the column that holds the text with --text-column.",
            )
        if line in candidates and line.number == header.number and line.width == header.width and line != header:
            both = f"{header.separator!r} or {line.separator!r}"
            raise file.error(line.number, f"either {both} could separate the cells. Say which with --separator.")


def table_below_header(file: DataFile, header: Line, body: Iterable[Line]) -> pd.DataFrame:
    """Make a table of strings whose index is the line numbers. Empty rows and repeats of the header are left out."""
    names = plain_headings(header.cells, lambda cause: file.error(header.number, cause))
    width = header.width
    rows = {}
    for number, cells, _ in body:
        if not "".join(cells).strip() or cells == header.cells:
            continue
        if len(cells) < width or "".join(cells[len(names) :]).strip():
            cause = f"the header has {width} columns, but this row has {len(cells)}."
            if len(cells) > width and header.separator:
                cause += f" Put quotes around a cell that holds a {header.separator!r}, or name another --separator."
            raise file.error(number, cause)
        stray = "".join(cells[width:]).strip()
        if stray:
            raise file.error(number, f"{stray!r} stands in a column that has no heading.")
        rows[number] = cells[:width]
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=names[:width], dtype=object)


def _likely_headings(lines: Sequence[Line]) -> list[str]:
    """Guess the headings, for an error message: the cells of the first line that has as many as the line below it."""
    for line in lines:
        later_lines = (later for later in lines if later.number > line.number and later.separator == line.separator)
        below = next(later_lines, line)
        if line.width > 1 and len(line.cells) == len(below.cells):
            return [cell for cell in line.cells if cell.strip()]
    return lines[0].cells if lines else []
