"""Renders short HTML tables, for the `_repr_html_` of objects that a notebook shows. All text in them is escaped."""

from collections.abc import Iterable, Mapping
from html import escape

import pandas as pd

_MOST_ROWS = 12
_MOST_COLUMNS = 16


def as_html(title: str, tables: Mapping[str, pd.DataFrame], notes: Iterable[str] = ()) -> str:
    """Render a title, tables under their names, and notes. Empty columns and `superseded` are left out."""
    parts = [f"<p><b>{escape(title.strip('<>'))}</b></p>"]
    for name, table in tables.items():
        if name:
            parts.append(f"<p>{escape(name)}</p>")
        has_values = (table.notna() & table.ne("")).any()
        shown = table.loc[:, has_values].drop(columns="superseded", errors="ignore")
        limits = {"max_rows": _MOST_ROWS, "max_cols": _MOST_COLUMNS, "show_dimensions": "truncate"}
        parts.append(shown.to_html(index=False, float_format="{:.3f}".format, na_rep="", **limits))
    parts.extend(f"<p>{escape(note)}</p>" for note in notes)
    return "".join(parts)
