"""Chooses the colours, markers and dashes of lines.

A series is one line of a figure. A model keeps its colour throughout a report, and series can also be told apart
without colour.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import pandas as pd

_COLOUR_BLIND_SAFE = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#555555",
    "#8c6d31",
]
_FURTHER_COLOURS = [
    *("#332288", "#88ccaa", "#aa3377", "#999933", "#ee6677", "#117733", "#b39ddb", "#661100", "#00a5b5", "#f4a582"),
    *("#7b3294", "#a6c63c", "#000000", "#c51b7d", "#6699cc", "#b2182b", "#9e9e9e"),
]
_MARKERS = "os^DvP*X<>h"
_DASHES: list[Any] = ["-", "-.", (0, (1, 1)), (0, (6, 1, 1, 1, 1, 1)), (0, (9, 2))]
_MOST_MARKERS_PER_LINE = 16
_models: ContextVar[tuple[str, ...]] = ContextVar("the models of a report, in order", default=())


@contextmanager
def with_models(labels: Iterable[str]) -> Iterator[None]:
    """Make the figures that are drawn in this context colour these models by their order in `labels`."""
    token = _models.set(tuple(labels))
    try:
        yield
    finally:
        _models.reset(token)


def colours(count: int) -> list[str]:
    """Return this many colours from the palette, which repeats once it runs out."""
    palette = _COLOUR_BLIND_SAFE + _FURTHER_COLOURS
    return [palette[index % len(palette)] for index in range(count)]


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def line_styles(table: pd.DataFrame) -> dict[Any, dict[str, Any]]:
    """Return Matplotlib's line options for each value of the table's `series` column.

    A `model`'s first series has its colour. Its others differ in their dashes and markers and, if the figure has few,
    take colours that no model has.
    """
    series = table.drop_duplicates("series")
    models = list(dict.fromkeys([*_models.get(), *series["model"]]))
    palette = colours(len(models) + len(series))
    spare_colours = iter(palette[len(models) :])
    has_few_series = len(series) <= len(_COLOUR_BLIND_SAFE)
    variants = series.groupby("model").cumcount()  # each series' index among those of its model
    marker_spacing = math.ceil(table["layer"].nunique() / _MOST_MARKERS_PER_LINE) if "layer" in table else 1
    styles = {}
    for index, (name, model, variant) in enumerate(zip(series["series"], series["model"], variants, strict=True)):
        model_index = models.index(model)
        marker_index = index if variants.any() else model_index
        # Once the markers repeat, the dashes change.
        dashes = _DASHES[(variant + marker_index // len(_MARKERS)) % len(_DASHES)]
        styles[name] = {
            "color": next(spare_colours) if variant and has_few_series else palette[model_index],
            "marker": marker(marker_index),
            "linestyle": dashes,
            "markevery": marker_spacing,
        }
    return styles


def faint(style: dict[str, Any]) -> dict[str, Any]:
    """Return a thin, dashed form of a line's style, for a line that goes with it, such as its control."""
    return style | {"linestyle": "--", "linewidth": 0.9, "markerfacecolor": "white", "markeredgewidth": 0.7}
