"""Excel workbooks. Each sheet that has a text column is a table."""

import warnings
from typing import Any

from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.cells import spell
from actstore.corpus.formats.headers import MOST_LINES_ABOVE_HEADER, Line, find_header, table_under
from actstore.corpus.formats.rows import UserTable, plain_heading, text_headings
from actstore.messages import ActstoreError, first_line, notify

MAX_CELLS = 50_000_000


def read_workbook(file: DataFile) -> list[UserTable]:
    sheets, wanted = _filled_rows(file), text_headings(file.settings.text_column)
    tops = {
        name: rows[: max(MOST_LINES_ABOVE_HEADER + 1, file.settings.header_line or 0)] for name, rows in sheets.items()
    }
    names = [
        name for name, top in tops.items() if any(plain_heading(cell) in wanted for row in top for cell in row.cells)
    ]
    names = list(sheets) if file.settings.header_line == 0 else names or list(sheets)[:1]
    tables = []
    for name in names:
        header = find_header(file, tops[name], wanted)
        body = (
            Line(row.number, row.cells + [""] * (len(header.cells) - len(row.cells)))
            for row in sheets[name]
            if row.number > header.number
        )
        table, sheet = table_under(file, header, body), name if len(names) > 1 else ""
        if empty := [heading for heading in table if len(table) and not table[heading].any()]:
            advice = "A formula has a value only once a spreadsheet program has saved it."
            notify(f"{file.path}, sheet {name}: leaving out the empty columns: {', '.join(empty)}. {advice}")
        tables.append(UserTable(f"{file.path}, sheet {name}", "row", table, is_spelt=True, sheet=sheet))
    if others := [name for name in sheets if name not in names]:
        notify(f"{file.path}: leaving out the sheets that have no text column: {', '.join(others)}.")
    return tables


def _filled_rows(file: DataFile) -> dict[str, list[Line]]:
    """By sheet. A formula gives the value that was saved with it."""
    import openpyxl

    sheets: dict[str, list[Line]] = {}
    n_cells = 0
    try:
        with open(file.path, "rb") as stream, warnings.catch_warnings(action="ignore"):  # of styles that it drops
            workbook: Any = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            if hidden := [sheet.title for sheet in workbook.worksheets if sheet.sheet_state != "visible"]:
                notify(f"{file.path}: leaving out the hidden sheets: {', '.join(hidden)}.")
            for sheet in (sheet for sheet in workbook.worksheets if sheet.title not in hidden):
                sheet.reset_dimensions()  # some programs write wrong ones, and rows past them would be lost
                for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
                    if (n_cells := n_cells + len(values)) > MAX_CELLS:
                        raise ValueError(f"it is over the limit of {MAX_CELLS:,} cells")
                    if (row := Line(number, list(map(spell, values)))).width:
                        sheets.setdefault(sheet.title, []).append(row)
    except Exception as error:  # zip, XML and openpyxl each have their own
        raise ActstoreError(f"Cannot read {file.path} as an Excel workbook: {first_line(error)}.") from error
    return sheets
