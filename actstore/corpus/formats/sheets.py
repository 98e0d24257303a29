"""Reads Excel workbooks. Each visible sheet that has a text column becomes a `UserTable`."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.cells import spell
from actstore.corpus.formats.headers import MAX_LINES_ABOVE_HEADER, Line, find_header, table_below_header
from actstore.corpus.formats.rows import OTHER_LAYOUTS, UserTable, plain_heading, text_headings
from actstore.messages import ActstoreError, first_line, notify

MAX_CELLS = 50_000_000


def read_workbook(file: DataFile) -> list[UserTable]:
    """Return a table for each sheet that has a text column, and tell the user what is left out."""
    sheets = _read_sheets(file)
    headings = text_headings(file.settings.text_column, file.settings.column_paths.values())
    n_top_rows = max(MAX_LINES_ABOVE_HEADER + 1, file.settings.header_line or 0)
    top_rows = {name: rows[:n_top_rows] for name, rows in sheets.items()}
    if file.settings.header_line == 0:
        names = list(sheets)
    else:
        # A list of words beside a sheet of texts is not data.
        surest_headings = headings if file.settings.text_column else set(headings) - set(OTHER_LAYOUTS)
        names = [name for name, rows in top_rows.items() if _has_heading(rows, surest_headings)]
        names = names or [name for name, rows in top_rows.items() if _has_heading(rows, headings)]
    if not names:
        names = list(sheets)[:1]  # so that `find_header` says what the first sheet lacks

    tables = []
    for name in names:
        header = find_header(file, top_rows[name], headings)
        body = (_padded(row, len(header.cells)) for row in sheets[name] if row.number > header.number)
        table = table_below_header(file, header, body)
        empty_columns = [heading for heading in table if len(table) and not table[heading].any()]
        if empty_columns:
            advice = "A formula has a value only once a spreadsheet program has saved it."
            notify(f"{file.path}, sheet {name}: leaving out the empty columns: {', '.join(empty_columns)}. {advice}")
        sheet = name if len(names) > 1 else ""
        tables.append(UserTable(f"{file.path}, sheet {name}", "row", table, all_strings=True, sheet=sheet))
    left_out = [name for name in sheets if name not in names]
    if left_out:
        notify(f"{file.path}: leaving out the sheets that have no text column: {', '.join(left_out)}.")
    return tables


def _has_heading(rows: Sequence[Line], headings: Collection[str]) -> bool:
    return any(plain_heading(cell) in headings for row in rows for cell in row.cells)


def _padded(row: Line, n_cells: int) -> Line:
    """Add empty cells to a row that has fewer than `n_cells`."""
    return Line(row.number, row.cells + [""] * (n_cells - len(row.cells)))


def _read_sheets(file: DataFile) -> dict[str, list[Line]]:
    """Return the rows that are not empty in each visible sheet, as strings. A formula gives its saved value."""
    import openpyxl

    sheets: dict[str, list[Line]] = {}
    n_cells = 0
    try:
        # openpyxl warns of the styles that it drops.
        with open(file.path, "rb") as stream, warnings.catch_warnings(action="ignore"):
            workbook: Any = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            hidden = [sheet.title for sheet in workbook.worksheets if sheet.sheet_state != "visible"]
            if hidden:
                notify(f"{file.path}: leaving out the hidden sheets: {', '.join(hidden)}.")
            for sheet in workbook.worksheets:
                if sheet.title in hidden:
                    continue
                sheet.reset_dimensions()  # some programs write wrong ones, and rows past them would be lost
                for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
                    n_cells += len(values)
                    if n_cells > MAX_CELLS:
                        raise ValueError(f"it is over the limit of {MAX_CELLS:,} cells")
                    row = Line(number, list(map(spell, values)))
                    if row.width:
                        sheets.setdefault(sheet.title, []).append(row)
    except Exception as error:  # zip, XML and openpyxl each have their own kinds
        raise ActstoreError(f"Cannot read {file.path} as an Excel workbook: {first_line(error)}.") from error
    return sheets
