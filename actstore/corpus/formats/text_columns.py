"""Which columns of a user's table hold its texts: one, several that give a text each, or the two of a pair."""

from dataclasses import replace

import numpy as np

from actstore.corpus.formats.cells import spell
from actstore.corpus.formats.rows import TEXT_HEADINGS, UserTable, no_text_column, plain_heading
from actstore.corpus.tables import SOURCE_COLUMN, SOURCE_ROW, with_columns
from actstore.messages import ActstoreError, notify


def with_a_text_per_row(rows: UserTable, text_column: str | None) -> tuple[UserTable, list[str]]:
    """And the heading of that text, or the two of a pair. A row with several texts is repeated for each."""
    sources = _named(rows, text_column) if text_column else [[_usual_heading(rows)]]
    if len(sources) == 1:
        return rows, sources[0]
    table, n_rows = rows.table, len(rows.table)
    if taken := [name for name in (SOURCE_ROW, SOURCE_COLUMN) if name in table]:
        raise ActstoreError(f"{rows.source} has a column {taken[0]}, which several text columns need. Rename it.")
    cells = np.stack([table[headings].to_numpy(object) for headings in sources], axis=1).reshape(-1, len(sources[0]))
    row, source = np.divmod(np.arange(len(cells)), len(sources))
    is_filled = np.array([any(spell(cell).strip() for cell in of_text) for of_text in cells])
    if len(unfilled := np.setdiff1d(np.arange(n_rows), row[is_filled])):
        raise rows.error(table.index[unfilled[0]], "every text column is empty. Fill one in or delete the row.")
    if not is_filled.all():
        notify(
            f"{rows.source}: {np.count_nonzero(~is_filled):,} cells of the text columns are empty, and give no text."
        )
    text_names = [f"text from {' or '.join(headings)}" for headings in zip(*sources, strict=True)]
    added = dict(zip(text_names, cells[is_filled].T, strict=True))
    added[SOURCE_COLUMN] = np.array(["+".join(headings) for headings in sources], object)[source[is_filled]]
    added[SOURCE_ROW] = row[is_filled].astype(str).astype(object)
    others = table.drop(columns=[heading for headings in sources for heading in headings]).iloc[row[is_filled]]
    repeated = with_columns(others.reset_index(drop=True), added).set_axis(others.index)
    return replace(rows, table=repeated), text_names


def _named(rows: UserTable, text_column: str) -> list[list[str]]:
    """For each text of a row, its one or two headings."""
    if plain_heading(text_column) in rows.table:
        return [[plain_heading(text_column)]]
    named = [tuple(map(plain_heading, part.split("+"))) for part in text_column.split(",") if part.strip()]
    for heading in [heading for headings in named for heading in headings] or [text_column]:
        if heading not in rows.table:
            raise no_text_column(rows.source, heading, rows.table.columns)
    if {len(headings) for headings in named} not in ({1}, {2}) or any(len(set(two)) < len(two) for two in named):
        raise ActstoreError(f"Cannot read --text-column {text_column}. Write a,b for a text each, or a+b for a pair.")
    return list(map(list, dict.fromkeys(named)))


def _usual_heading(rows: UserTable) -> str:
    found = [name for name in TEXT_HEADINGS if name in rows.table]
    if not found:
        raise no_text_column(rows.source, None, rows.table.columns)
    if len(found) > 1 and found[0] not in TEXT_HEADINGS[:2]:
        raise ActstoreError(f"{rows.source} has the columns {' and '.join(found)}. Choose one with --text-column.")
    if len(found) > 1:
        notify(f"{rows.source}: reading the column {found[0]}, not {found[1]}. --text-column chooses another.")
    return found[0]
