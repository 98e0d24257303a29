"""Short tables for a notebook to show. All text in them is escaped."""

from collections.abc import Iterable, Mapping
from html import escape

import pandas as pd

_MOST_ROWS, _MOST_COLUMNS = 12, 16


def as_html(title: str, tables: Mapping[str, pd.DataFrame], notes: Iterable[str] = ()) -> str:
    parts = [f"<p><b>{escape(title.strip('<>'))}</b></p>"]
    for name, table in tables.items():
        filled = table.loc[:, (table.notna() & table.ne("")).any()].drop(columns="superseded", errors="ignore")
        parts.append(f"<p>{escape(name)}</p>" if name else "")
        shortened = {"max_rows": _MOST_ROWS, "max_cols": _MOST_COLUMNS, "show_dimensions": "truncate"}
        parts.append(filled.to_html(index=False, float_format="{:.3f}".format, na_rep="", **shortened))
    return "".join([*parts, *(f"<p>{escape(note)}</p>" for note in notes)])
