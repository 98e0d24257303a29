"""Writes what a saved probe made of new text: as a table, or as a page of coloured words."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.probes.records import ProbeRecord
from actstore.query.texts import write_table
from actstore.report.html import template
from actstore.store.io.durable import write_durably

ENDINGS = (".csv", ".tsv", ".jsonl", ".parquet", ".html")
MOST_TEXTS_ON_PAGE, _MOST_CLASSES_COLOURED = 2000, 20
_GREY = "#e8e8e8"


def write_scored(table: pd.DataFrame, texts: pd.Series, about: ProbeRecord, path: Path) -> None:
    if path.suffix.lower() == ".html":
        write_durably(path, [_page(table, texts, about).encode()])
    else:
        write_table(table, path)


def _page(table: pd.DataFrame, texts: pd.Series, about: ProbeRecord) -> str:
    unscored, table = int(table["predicted"].isna().sum()), table.dropna(subset="predicted")
    colours, legend = _colours(table, about)
    numbers = table["text"].unique()
    table = table.assign(colour=colours)[table["text"].isin(numbers[:MOST_TEXTS_ON_PAGE])]
    table = table.assign(note=[_note(row, about.kind) for row in table.to_dict("records")])
    shown = [(text, list(_lines(texts[text], rows))) for text, rows in table.groupby("text", sort=False)]
    counts = {"left_out": len(numbers) - len(shown), "unscored": unscored}
    has = {"is_whole": "start" not in table, "has_labels": "label" in table, "has_flags": "flagged" in table}
    return template("scored.html").render(
        about=about, legend=legend, texts=shown, direction_of=_direction, **counts, **has
    )


def _colours(table: pd.DataFrame, about: ProbeRecord) -> tuple[list[str], dict[str, str]]:
    """Each row's, and the legend's. A hue is a predicted label. Of two labels, depth is the size of the score."""

    def shades(is_high: Any, distance: pd.Series) -> list[str]:
        depths = (distance / (np.quantile(distance, 0.95) or 1)).clip(0, 1)
        return [_shade(high, depth) for high, depth in zip(is_high, depths, strict=True)]

    score = table["score"]
    if about.kind == "number":
        low, middle, high = score.quantile([0, 0.5, 1])
        legend = {f"lowest: {low:.3g}": _shade(False, 1), f"median: {middle:.3g}": _shade(True, 0)}
        return shades(score >= middle, abs(score - middle)), legend | {f"highest: {high:.3g}": _shade(True, 1)}
    if about.kind == "class" and len(about.labels) == 2:
        legend = {label: _shade(label == about.positive, 0.8) for label in about.labels}
        return shades(table["predicted"] == about.positive, abs(score)), legend
    frequent, order = table["predicted"].value_counts().index, list(about.labels)
    if about.kind == "set" or len(order) > _MOST_CLASSES_COLOURED:
        order = sorted(frequent[:_MOST_CLASSES_COLOURED])
    legend = {
        label: f"hsl({index * 137.5 % 360:.0f} 75% {86 - 8 * (index // 8):.0f}%)"
        for index, label in enumerate(order)
        if label in frequent
    }
    others = {f"{len(frequent) - len(legend):,} rarer labels": _GREY} if len(frequent) > len(legend) else {}
    return table["predicted"].map(legend).fillna(_GREY).tolist(), legend | others


def _direction(piece: str) -> str:
    """Of its first letter. A browser takes an annotated word for one without a direction, and would reverse phrases."""
    kinds = (kind for kind in map(unicodedata.bidirectional, piece) if kind in ("L", "R", "AL"))
    return {"": "", "L": "ltr"}.get(next(kinds, ""), "rtl")


def _shade(is_high: bool, depth: float) -> str:
    return f"hsl({20 if is_high else 205} 90% {93 - 25 * depth:.0f}%)"


def _note(row: dict[Any, Any], kind: str) -> str:
    """What is printed with a row: its label and score, and any true label."""
    score, label = "" if np.isnan(row["score"]) else f"{row['score']:.3g}", row.get("label")
    parts = ["⚑" * (row.get("flagged") is True), "" if kind == "number" else row["predicted"], score]
    if label and kind == "number":
        parts.append(
            f"true {float(label):.3g}" if re.fullmatch(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?", label) else f"true {label}"
        )
    elif label:
        parts.append("✓" if label == row["predicted"] else f"✗ true {label}")
    return " ".join(filter(None, parts))


def _lines(text: str, rows: pd.DataFrame) -> Iterator[list[tuple[str, Any]]]:
    """The text in pieces, each with its row if it has one. Spans that overlap, and pairs, get lines of their own."""
    if "start" not in rows:
        rows = rows.assign(start=0, end=len(text))
    if "role" in rows:
        rows = rows.assign(opens=rows["role"].where(rows["turn"].diff() != 0, ""))
    are_tokens = "position" in rows  # of which several can share one character
    lines: list[list[tuple[int, int, Any]]] = []
    for row in rows.sort_values("start", kind="stable").itertuples():
        if "start2" in rows:
            lines.append(sorted([(row.start, row.end, row), (row.start2, row.end2, row)], key=lambda piece: piece[:2]))
        elif (
            line := next((earlier for earlier in lines if are_tokens or earlier[-1][1] <= row.start), None)
        ) is not None:
            line.append((row.start, row.end, row))
        else:
            lines.append([(row.start, row.end, row)])
    for line in lines:
        pieces, place = [], 0
        for start, end, row in line:
            pieces += [(text[place:start], None), (text[max(start, place) : end], row)]
            place = max(place, end)
        yield [*pieces, (text[place:], None)]
