"""Writes what a saved probe made of new text: as a table, or as a page of coloured words."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.query.texts import write_table
from actstore.report.html import template
from actstore.store.durable import write_durably

ENDINGS = (".csv", ".tsv", ".jsonl", ".parquet", ".html")
MOST_TEXTS_ON_PAGE, _MOST_CLASSES_COLOURED = 2000, 20


def write_scored(table: pd.DataFrame, texts: pd.Series, about: dict[str, Any], path: Path) -> None:
    if path.suffix.lower() == ".html":
        write_durably(path, [_page(table, texts, about).encode()])
    else:
        write_table(table, path)


def _page(table: pd.DataFrame, texts: pd.Series, about: dict[str, Any]) -> str:
    table = table.dropna(subset="predicted")
    if about["positive"] is not None or about["kind"] == "number":
        zero = table["score"].median() if about["kind"] == "number" else about["threshold"] or 0
        strength = ((table["score"] - zero) / (np.quantile(abs(table["score"] - zero), 0.95) or 1)).clip(-1, 1)
        colours = [f"hsl({20 if share > 0 else 205} 90% {100 - 32 * abs(share):.0f}%)" for share in strength]
        named = about["positive"] or "the number"
        legend = {f"{named}: score above {zero:.3g}": "hsl(20 90% 72%)", "below": "hsl(205 90% 72%)"}
    else:
        frequent = table["predicted"].value_counts().index[:_MOST_CLASSES_COLOURED]
        legend = {
            label: f"hsl({index * 137.5 % 360:.0f} 75% {84 - 10 * (index // 8):.0f}%)"
            for index, label in enumerate(frequent)
        }
        colours = table["predicted"].map(legend).fillna("#eee").tolist()
    by_text = table.assign(colour=colours).groupby("text")
    shown = [
        list(_lines(texts[text], rows)) for (text, rows), _ in zip(by_text, range(MOST_TEXTS_ON_PAGE), strict=False)
    ]
    return template("scored.html").render(about=about, legend=legend, texts=shown, left_out=len(by_text) - len(shown))


def _lines(text: str, rows: pd.DataFrame) -> Iterator[list[tuple[str, Any]]]:
    """The text in pieces, each with its row if it has one. Ranges that overlap, and pairs, get lines of their own."""
    if "start" not in rows:
        rows = rows.assign(start=0, end=len(text))
    lines: list[list[tuple[int, int, Any]]] = []
    for row in rows.sort_values("start", kind="stable").itertuples():
        if "start2" in rows:
            lines.append(sorted([(row.start, row.end, row), (row.start2, row.end2, row)], key=lambda piece: piece[:2]))
        elif (line := next((earlier for earlier in lines if earlier[-1][1] <= row.start), None)) is not None:
            line.append((row.start, row.end, row))
        else:
            lines.append([(row.start, row.end, row)])
    for line in lines:
        pieces, place = [], 0
        for start, end, row in line:
            pieces += [(text[place:start], None), (text[max(start, place) : end], row)]
            place = max(place, end)
        yield [*pieces, (text[place:], None)]
