"""Finds the columns of a user's table that hold its texts, as `--text-column` names them.

That is one column, or two that make a pair of sentences (`a+b`), or several of either that give a text each (`a,b`).
"""

from dataclasses import replace

import numpy as np

from actstore.corpus.formats.cells import spell
from actstore.corpus.formats.nested import nested_paths
from actstore.corpus.formats.rows import TEXT_HEADINGS, UserTable, no_text_column_error, plain_heading
from actstore.corpus.tables import SOURCE_COLUMN, SOURCE_ROW, with_columns
from actstore.messages import ActstoreError, notify


def with_a_text_per_row(rows: UserTable, text_column: str | None) -> tuple[UserTable, list[str]]:
    """Return a table with one text in each row, and the heading of that text or the two headings of a pair.

    A row with several texts is repeated for each that is not empty, as `DataFrame.melt` would do. The new columns
    `source_row` and `source_column` then say where each text was.
    """
    groups = _parse_text_column(rows, text_column) if text_column else [[_default_heading(rows)]]
    if len(groups) == 1:
        return rows, groups[0]
    table = rows.table
    for name in (SOURCE_ROW, SOURCE_COLUMN):
        if name in table:
            raise ActstoreError(f"{rows.source} has a column {name}, which several text columns need. Rename it.")

    # `cells` has a row for each text, in the order of the table's rows, and a column for each sentence of a text.
    cells = np.stack([table[headings].to_numpy(object) for headings in groups], axis=1).reshape(-1, len(groups[0]))
    row_of_text, group_of_text = np.divmod(np.arange(len(cells)), len(groups))
    is_filled = np.array([_has_text(sentences) for sentences in cells])
    kept_rows = row_of_text[is_filled]
    empty_rows = np.setdiff1d(np.arange(len(table)), kept_rows)
    if len(empty_rows):
        raise rows.error(table.index[empty_rows[0]], "every text column is empty. Fill one in or delete the row.")
    n_empty = np.count_nonzero(~is_filled)
    if n_empty:
        notify(f"{rows.source}: {n_empty:,} cells of the text columns are empty, and give no text.")

    new_headings = [f"text from {' or '.join(headings)}" for headings in zip(*groups, strict=True)]
    group_names = np.array(["+".join(headings) for headings in groups], object)
    new_columns = dict(zip(new_headings, cells[is_filled].T, strict=True))
    new_columns[SOURCE_COLUMN] = group_names[group_of_text[is_filled]]
    new_columns[SOURCE_ROW] = kept_rows.astype(str).astype(object)
    old_headings = [heading for headings in groups for heading in headings]
    labels = table.drop(columns=old_headings).iloc[kept_rows]
    melted = with_columns(labels.reset_index(drop=True), new_columns).set_axis(labels.index)
    return replace(rows, table=melted), new_headings


def _has_text(cells: np.ndarray) -> bool:
    return any(spell(cell).strip() for cell in cells)


def _parse_text_column(rows: UserTable, text_column: str) -> list[list[str]]:
    """Parse `--text-column`. Return a list for each text of a row, with its heading or the two headings of a pair."""
    if plain_heading(text_column) in rows.table:
        return [[plain_heading(text_column)]]
    groups = [tuple(map(plain_heading, part.split("+"))) for part in text_column.split(",") if part.strip()]
    all_headings = [heading for headings in groups for heading in headings]
    for heading in all_headings or [text_column]:
        if heading not in rows.table:
            raise no_text_column_error(rows.source, heading, rows.table.columns)
    sizes = {len(headings) for headings in groups}
    pairs_a_column_with_itself = any(len(set(headings)) < len(headings) for headings in groups)
    if sizes not in ({1}, {2}) or pairs_a_column_with_itself:
        raise ActstoreError(f"Cannot read --text-column {text_column}. Write a,b for a text each, or a+b for a pair.")
    return [list(headings) for headings in dict.fromkeys(groups)]


def _default_heading(rows: UserTable) -> str:
    """Find the text column among the usual names. If there are several, only `messages` or `text` wins unasked."""
    found = [name for name in TEXT_HEADINGS if name in rows.table]
    if not found:
        nested = nested_paths(rows.table)
        advice = f" That may also be a nested field: {', '.join(nested)}." if nested else ""
        raise no_text_column_error(rows.source, None, rows.table.columns, advice)
    if len(found) > 1:
        if found[0] not in ("messages", "text"):
            raise ActstoreError(f"{rows.source} has the columns {' and '.join(found)}. Choose one with --text-column.")
        notify(f"{rows.source}: reading the column {found[0]}, not {found[1]}. --text-column chooses another.")
    return found[0]
