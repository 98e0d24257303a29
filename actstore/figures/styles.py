"""How series are told apart: a model by its colour throughout a report, and every series also without colour."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import pandas as pd

_SAFE = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#555555",
    "#8c6d31",
]  # for colour-blind eyes
_FURTHER = [
    *("#332288", "#88ccaa", "#aa3377", "#999933", "#ee6677", "#117733", "#b39ddb", "#661100", "#00a5b5", "#f4a582"),
    *("#7b3294", "#a6c63c", "#000000", "#c51b7d", "#6699cc", "#b2182b", "#9e9e9e"),
]
_MARKERS = "os^DvP*X<>h"
_DASHES: list[Any] = ["-", "-.", (0, (1, 1)), (0, (6, 1, 1, 1, 1, 1)), (0, (9, 2))]
_MOST_MARKS = 16
_models: ContextVar[tuple[str, ...]] = ContextVar("the models of a report, in order", default=())


@contextmanager
def with_models(labels: Iterable[str]) -> Iterator[None]:
    """Figures that are made meanwhile colour these models by their place."""
    token = _models.set(tuple(labels))
    try:
        yield
    finally:
        _models.reset(token)


def colours(count: int) -> list[str]:
    palette = _SAFE + _FURTHER
    return [palette[index % len(palette)] for index in range(count)]


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def line_styles(table: pd.DataFrame) -> dict[Any, dict[str, Any]]:
    """By `series`. Those of one `model` share its colour, and differ in their dashes and markers."""
    series = table.drop_duplicates("series")
    order = list(dict.fromkeys([*_models.get(), *series["model"]]))
    variants, palette = series.groupby("model").cumcount(), colours(len(order))
    spacing = -(-table["layer"].nunique() // _MOST_MARKS) if "layer" in table else 1
    styles = {}
    for index, (name, model, variant) in enumerate(zip(series["series"], series["model"], variants, strict=True)):
        place = order.index(model)
        shape = index if variants.any() else place
        dashes = _DASHES[(variant + shape // len(_MARKERS)) % len(_DASHES)]
        styles[name] = {"color": palette[place], "marker": marker(shape), "linestyle": dashes, "markevery": spacing}
    return styles


def faint(style: dict[str, Any]) -> dict[str, Any]:
    """For the line that goes with a series, such as its control."""
    return style | {"linestyle": "--", "linewidth": 0.9, "markerfacecolor": "white", "markeredgewidth": 0.7}
