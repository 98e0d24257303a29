"""Writes a saved probe's predictions for new text: as a table, or as an HTML page of coloured words."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.figures.curves import head_in_words
from actstore.figures.scored_text import Mark, ScoredText, lay_out
from actstore.probes.records import ProbeRecord
from actstore.query.texts import write_table
from actstore.report.html import template
from actstore.store.io.durable import write_durably

ENDINGS = (".csv", ".tsv", ".jsonl", ".parquet", ".html")
MOST_TEXTS_ON_PAGE = 2000
# `scored_text.css` has a class for each of these colours.
_MOST_CLASSES_COLOURED = 20
_DEEPEST_SHADE = 10
_GREY = "grey"


def write_scored(table: pd.DataFrame, texts: pd.Series, record: ProbeRecord, path: Path) -> None:
    """Write a table of predictions in the format of the path's ending. `texts` are the texts by their numbers."""
    if path.suffix.lower() == ".html":
        write_durably(path, [_page(table, texts, record).encode()])
    else:
        write_table(table, path)


def scored_fragment(table: pd.DataFrame, text: str, record: ProbeRecord) -> str:
    """Return the HTML of one text's predictions and their legend, for the explorer. `is_hit` marks rows to outline."""
    table = table.dropna(subset="score")
    if not len(table):
        return template("reading.html").render(legend={}, lines=[lay_out(text, [])])
    colours, legend = _colours(table, record)
    table = table.assign(colour=colours, note=[_note(row, record.kind) for row in table.to_dict("records")])
    return template("reading.html").render(legend=legend, lines=_lines(text, table, are_tokens=True))


def meaning_of_scores(record: ProbeRecord) -> str:
    """Say what the numbers beside a probe's predictions are."""
    if record.kind == "number":
        return "Each number is a prediction."
    meaning = "Each predicted label has its score in brackets."
    if record.positive is not None:
        meaning += f" That is how far the label “{record.positive}” is ahead, so it is negative where that is behind."
    return meaning


def caveats_of_scores(record: ProbeRecord, unit: str, has_labels: bool) -> list[str]:
    """List the reasons to distrust a probe's scores on rows of this unit."""
    caveats = []
    if record.example_filters:
        filters = " and ".join(record.example_filters)
        caveats.append(f"The probe was fitted only where {filters}, so its scores mean little elsewhere.")
    if record.shape == "word" and record.kind == "class" and not has_labels:
        caveats.append("Every word gets one of the probe's labels, even a word to which none applies.")
    if unit not in (record.shape, record.unit):
        caveats.append(f"The probe was tested on {record.shape}s, so its scores on {unit}s are not calibrated.")
    return caveats


def _page(table: pd.DataFrame, texts: pd.Series, record: ProbeRecord) -> str:
    """Return the HTML page of the first texts, with each scored row coloured and annotated by its prediction."""
    n_unscored = int(table["predicted"].isna().sum())
    table = table.dropna(subset="predicted")
    colours, legend = _colours(table, record)
    text_numbers = table["text"].unique()
    table = table.assign(colour=colours)[table["text"].isin(text_numbers[:MOST_TEXTS_ON_PAGE])]
    table = table.assign(note=[_note(row, record.kind) for row in table.to_dict("records")])
    unit = _unit_of(table, record)
    shown = []
    for number, rows in table.groupby("text", sort=False):
        text = texts[number]
        if unit == "text":
            whole = Mark(0, len(text), rows["colour"].iloc[0])
            shown.append((number, rows["note"].iloc[0], [lay_out(text, [whole])]))
        else:
            shown.append((number, "", list(_lines(text, rows, are_tokens=unit == "subword"))))
    site = f"{record.probe} on {record.model} {record.component}, layer {record.layer}"
    if record.head:
        site += f", {head_in_words(record.layer, record.head)}"
    return template("scored.html").render(
        record=record,
        site=site,
        meaning=meaning_of_scores(record),
        caveats=caveats_of_scores(record, unit, "label" in table),
        legend=legend,
        texts=shown,
        left_out=len(text_numbers) - len(shown),
        unscored=n_unscored,
        has_labels="label" in table,
        has_flags="flagged" in table,
    )


def _unit_of(table: pd.DataFrame, record: ProbeRecord) -> str:
    """Tell from its columns what each row of a table of predictions is about."""
    if "start" not in table:
        return "text"
    if "position" in table:
        return "subword"
    return "word" if record.shape == "text" else record.shape


def _colours(table: pd.DataFrame, record: ProbeRecord) -> tuple[list[str], dict[str, str]]:
    """Return a colour for each row, and a legend that maps words to colours.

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
    if record.kind == "class" and len(record.labels) == 2 and record.positive is not None:
        legend = {label: _shade(label == record.positive, 0.8) for label in record.labels}
        return _shades(table["predicted"] == record.positive, abs(score)), legend
    return _hue_for_each_label(table["predicted"], record)


def _hue_for_each_label(predicted: pd.Series, record: ProbeRecord) -> tuple[list[str], dict[str, str]]:
    """Return a colour for each predicted label, and their legend. Of many labels, the rarer ones are grey."""
    by_frequency = predicted.value_counts().index
    labels = list(record.labels)
    if record.kind == "set" or len(labels) > _MOST_CLASSES_COLOURED:
        labels = sorted(by_frequency[:_MOST_CLASSES_COLOURED])
    legend = {label: f"label{index}" for index, label in enumerate(labels) if label in by_frequency}
    colours = predicted.map(legend).fillna(_GREY).tolist()
    n_grey = len(by_frequency) - len(legend)
    if n_grey > 0:
        legend[f"{n_grey:,} rarer labels"] = _GREY
    return colours, legend


def _shades(is_high: pd.Series, distances: pd.Series) -> list[str]:
    """Return a shade for each row, which is deepest from the 95th percentile of the distances upward."""
    depths = (distances / (np.quantile(distances, 0.95) or 1)).clip(0, 1)
    return [_shade(high, depth) for high, depth in zip(is_high, depths, strict=True)]


def _shade(is_high: bool, depth: float) -> str:
    """Return a colour that is orange if `is_high` and otherwise blue, from pale at depth 0 to strong at 1."""
    return f"{'high' if is_high else 'low'}{round(depth * _DEEPEST_SHADE)}"


def _note(row: dict[Any, Any], kind: str) -> str:
    """Return the annotation of a row: any flag, its predicted label, its score, and how any true label compares."""
    parts = []
    if row.get("flagged") is True:
        parts.append("⚑")
    if kind != "number":
        parts.append(row["predicted"])
    if not np.isnan(row["score"]):
        parts.append(f"{row['score']:.3g}" if kind == "number" else f"({row['score']:.3g})")
    label = row.get("label")
    if label and kind == "number":
        is_numeric = re.fullmatch(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?", label)
        parts.append(f"true {float(label):.3g}" if is_numeric else f"true {label}")
    elif label:
        parts.append("✓" if label == row["predicted"] else f"✗ true {label}")
    return " ".join(filter(None, parts))


def _lines(text: str, rows: pd.DataFrame, are_tokens: bool) -> Iterator[ScoredText]:
    """Lay out the text as often as it takes to show each row on a line where it overlaps no other.

    A pair of spans gets a line of its own. Tokens all go on one line, though several can share a character.
    """
    if "role" in rows:  # the first row of each turn of a chat shows who speaks
        rows = rows.assign(opens=rows["role"].where(rows["turn"].diff() != 0, ""))
    lines: list[list[Mark]] = []
    for row in rows.sort_values("start", kind="stable").to_dict("records"):
        mark = Mark(
            row["start"], row["end"], row["colour"], row["note"], row.get("opens", ""), row.get("is_hit", False)
        )
        if "start2" in row:
            lines.append([mark, replace(mark, start=row["start2"], end=row["end2"])])
            continue
        for line in lines:
            if are_tokens or line[-1].end <= mark.start:
                line.append(mark)
                break
        else:
            lines.append([mark])
    for line in lines:
        yield lay_out(text, line)
