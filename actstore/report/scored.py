"""Writes a saved probe's predictions for new text: as a table, or as an HTML page of coloured words."""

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
MOST_TEXTS_ON_PAGE = 2000
_MOST_CLASSES_COLOURED = 20
_GOLDEN_ANGLE = 137.5  # in degrees; stepping by it keeps any number of hues apart
_GREY = "#e8e8e8"


def write_scored(table: pd.DataFrame, texts: pd.Series, record: ProbeRecord, path: Path) -> None:
    """Write a table of predictions in the format of the path's ending. `texts` are the texts by their numbers."""
    if path.suffix.lower() == ".html":
        write_durably(path, [_page(table, texts, record).encode()])
    else:
        write_table(table, path)


def _page(table: pd.DataFrame, texts: pd.Series, record: ProbeRecord) -> str:
    """Return the HTML page of the first texts, with each scored row coloured and annotated by its prediction."""
    n_unscored = int(table["predicted"].isna().sum())
    table = table.dropna(subset="predicted")
    colours, legend = _colours(table, record)
    text_numbers = table["text"].unique()
    table = table.assign(colour=colours)[table["text"].isin(text_numbers[:MOST_TEXTS_ON_PAGE])]
    table = table.assign(note=[_note(row, record.kind) for row in table.to_dict("records")])
    shown = [(text, list(_lines(texts[text], rows))) for text, rows in table.groupby("text", sort=False)]
    return template("scored.html").render(
        record=record,
        legend=legend,
        texts=shown,
        direction_of=_direction,
        left_out=len(text_numbers) - len(shown),
        unscored=n_unscored,
        is_whole="start" not in table,
        has_labels="label" in table,
        has_flags="flagged" in table,
    )


def _colours(table: pd.DataFrame, record: ProbeRecord) -> tuple[list[str], dict[str, str]]:
    """Return a CSS colour for each row, and a legend that maps words to colours.

    A number is orange above the median and blue below it, and two classes are orange and blue likewise. Both deepen
    with the distance from the middle. More classes get a hue each.
    """
    score = table["score"]
    if record.kind == "number":
        low, middle, high = score.quantile([0, 0.5, 1])
        legend = {
            f"lowest: {low:.3g}": _shade(False, 1),
            f"median: {middle:.3g}": _shade(True, 0),
            f"highest: {high:.3g}": _shade(True, 1),
        }
        return _shades(score >= middle, abs(score - middle)), legend
    if record.kind == "class" and len(record.labels) == 2:
        legend = {label: _shade(label == record.positive, 0.8) for label in record.labels}
        return _shades(table["predicted"] == record.positive, abs(score)), legend
    return _hue_for_each_label(table["predicted"], record)


def _hue_for_each_label(predicted: pd.Series, record: ProbeRecord) -> tuple[list[str], dict[str, str]]:
    """Return a colour for each predicted label, and their legend. Of many labels, the rarer ones are grey."""
    by_frequency = predicted.value_counts().index
    labels = list(record.labels)
    if record.kind == "set" or len(labels) > _MOST_CLASSES_COLOURED:
        labels = sorted(by_frequency[:_MOST_CLASSES_COLOURED])
    legend = {}
    for index, label in enumerate(labels):
        if label in by_frequency:
            hue = index * _GOLDEN_ANGLE % 360
            lightness = 86 - 8 * (index // 8)
            legend[label] = f"hsl({hue:.0f} 75% {lightness:.0f}%)"
    colours = predicted.map(legend).fillna(_GREY).tolist()
    n_grey = len(by_frequency) - len(legend)
    if n_grey > 0:
        legend[f"{n_grey:,} rarer labels"] = _GREY
    return colours, legend


def _shades(is_high: pd.Series, distances: pd.Series) -> list[str]:
    """Return a shade for each row, which is deepest from the 95th percentile of the distances upward."""
    depths = (distances / (np.quantile(distances, 0.95) or 1)).clip(0, 1)
    return [_shade(high, depth) for high, depth in zip(is_high, depths, strict=True)]


def _direction(piece: str) -> str:
    """Return `ltr` or `rtl` for the writing direction of a piece's first letter, or "" if it has no letter.

    A browser takes an annotated word for one without a direction, and would otherwise reverse phrases.
    """
    for character in piece:
        kind = unicodedata.bidirectional(character)
        if kind == "L":
            return "ltr"
        if kind in ("R", "AL"):
            return "rtl"
    return ""


def _shade(is_high: bool, depth: float) -> str:
    """Return a CSS colour that is orange if `is_high` and otherwise blue, from pale at depth 0 to strong at 1."""
    return f"hsl({20 if is_high else 205} 90% {93 - 25 * depth:.0f}%)"


def _note(row: dict[Any, Any], kind: str) -> str:
    """Return the annotation of a row: any flag, its predicted label, its score, and how any true label compares."""
    parts = []
    if row.get("flagged") is True:
        parts.append("⚑")
    if kind != "number":
        parts.append(row["predicted"])
    if not np.isnan(row["score"]):
        parts.append(f"{row['score']:.3g}")
    label = row.get("label")
    if label and kind == "number":
        is_numeric = re.fullmatch(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?", label)
        parts.append(f"true {float(label):.3g}" if is_numeric else f"true {label}")
    elif label:
        parts.append("✓" if label == row["predicted"] else f"✗ true {label}")
    return " ".join(filter(None, parts))


def _lines(text: str, rows: pd.DataFrame) -> Iterator[list[tuple[str, Any]]]:
    """Yield the lines that show one text's scored rows. Each is the whole text, cut into `(piece, row)` pairs.

    The row is None for a piece that lies between the scored ones.
    """
    if "start" not in rows:
        rows = rows.assign(start=0, end=len(text))
    if "role" in rows:  # the first row of each turn of a chat shows who speaks
        rows = rows.assign(opens=rows["role"].where(rows["turn"].diff() != 0, ""))
    for line in _spans_by_line(rows):
        pieces = []
        position = 0
        for start, end, row in line:
            pieces += [(text[position:start], None), (text[max(start, position) : end], row)]
            position = max(position, end)
        yield [*pieces, (text[position:], None)]


def _spans_by_line(rows: pd.DataFrame) -> list[list[tuple[int, int, Any]]]:
    """Share out the rows' `(start, end, row)` spans among lines, each to the first line where it overlaps no other.

    A pair of spans gets a line of its own. Tokens all go on one line, though several can share a character.
    """
    are_tokens = "position" in rows
    lines: list[list[tuple[int, int, Any]]] = []
    for row in rows.sort_values("start", kind="stable").itertuples():
        span = (row.start, row.end, row)
        if "start2" in rows:
            lines.append(sorted([span, (row.start2, row.end2, row)], key=lambda span: span[:2]))
            continue
        for line in lines:
            _, last_end, _ = line[-1]
            if are_tokens or last_end <= row.start:
                line.append(span)
                break
        else:
            lines.append([span])
    return lines
