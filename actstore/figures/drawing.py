"""Provides what all figures share: the style, a grid of panels, lines by layer, legends and heatmaps."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.figures.curves import series_names
from actstore.figures.layout import PAGE_INCHES, inches, tick_labels, wrapped
from actstore.figures.listing import number
from actstore.figures.styles import faint, line_styles

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3,
    "text.parse_math": False,  # labels are users' text
    "font.family": ["DejaVu Sans", "sans-serif"],
    "svg.fonttype": "none",
    "svg.hashsalt": "actstore",
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}
MOST_PANELS = 48
ROW_SERIES = ("model", "component", "head", "task")
SMALLEST_TEXT = 7  # in points
_MOST_TICK_LABELS = 80
_MOST_NUMBERED_ROWS = 17
_TICK_INCHES = 0.11  # what a label takes that is turned on its side
_DIGIT_INCHES = 0.062
_MOST_WRITTEN_CELLS = 280
_LUMA_WEIGHTS = (0.3, 0.59, 0.11)  # of red, green and blue


@dataclass(frozen=True)
class Plot:
    """A figure, with the words that the report shows beside it."""

    name: str  # starts the names of its files
    title: str
    caption: str
    figure: Figure
    numbers: pd.DataFrame | None = None  # the values that it plots, if those are not its run's main table


def panels(
    count: int, *, columns: int = 3, width: float = 2.15, height: float = 2.1, page: float = PAGE_INCHES
) -> tuple[Figure, list[Axes]]:
    """Return a new figure with a grid of `count` panels, and the panels' axes.

    The figure is at most `page` inches wide, so that a paper can print it at its own size. It has as many columns, up
    to `columns`, as leave each panel `width` inches. At most `MOST_PANELS` are made, and the figure then says so.
    """
    from matplotlib.figure import Figure

    n_drawn = min(count, MOST_PANELS)
    if n_drawn == 4 and columns == 3:
        columns = 2  # a square looks better than three and one
    columns = max(1, min(columns, n_drawn, int(page / width)))
    rows = math.ceil(n_drawn / columns)
    figure_width = min(columns * max(width, PAGE_INCHES / 2), page)
    figure = Figure(figsize=(max(figure_width, 4.2), height * rows + 0.3), layout="constrained")
    if count > n_drawn:
        figure.suptitle(f"The first {n_drawn} of {count:,} panels. The table has them all.", size=8)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(n_drawn)]


def head_map_size(table: pd.DataFrame) -> dict[str, Any]:
    """Return the options of `panels` for heatmaps of a table's layers by its heads."""
    width = min(1.7 + 0.3 * table["head"].nunique(), PAGE_INCHES)
    return {"columns": 2, "width": max(width, PAGE_INCHES / 2), "height": 0.9 + 0.18 * table["layer"].nunique()}


def shade(colour_map: str, share: Any) -> Any:
    """Return the colour at a share, from 0 to 1, of the way along one of Matplotlib's colour maps."""
    from matplotlib import colormaps

    return colormaps[colour_map](share)


def lines_by_layer(table: pd.DataFrame, titles: Mapping[str, str], quantity: str) -> Figure:
    """Draw columns of a table against its layers, with a line for each model, component, head and task.

    `titles` maps each column to the title of its panel, and `quantity` labels the y axis. If the table also has
    `COLUMN_without_outliers` and that differs, it is drawn as a fainter line.
    """
    table = table.assign(series=series_names(table, ROW_SERIES))
    curves = table.sort_values("layer", kind="stable").groupby("series", sort=False)
    styles = line_styles(table)
    figure, axes_list = panels(len(titles))
    for axes, (column, title) in zip(axes_list, titles.items(), strict=True):
        label_layer_axes(axes, title, quantity)
        for series, curve in curves:
            axes.plot(curve["layer"], curve[column], label=series, **styles[series])
            without_outliers = curve.get(f"{column}_without_outliers", curve[column])
            if not without_outliers.equals(curve[column]):
                axes.plot(curve["layer"], without_outliers, **faint(styles[series]))
                add_legend_entry(axes, "without outliers", **faint({"color": "grey", "marker": "o"}))
        if table[column].min() >= 0:
            axes.set_ylim(bottom=0)
    legend_below(figure)
    return figure


def draw_band(axes: Axes, x: Any, low: Any, high: Any, colour: str, alpha: float = 0.18, **options: Any) -> None:
    """Shade the band between two curves. At a single point, where a band would have no width, draw a thick bar."""
    if len(x) == 1:
        axes.vlines(x, low, high, color=colour, alpha=alpha, linewidth=9, **options)
    else:
        axes.fill_between(x, low, high, color=colour, alpha=alpha, linewidth=0, **options)


def add_legend_entry(axes: Axes, label: str, **style: Any) -> None:
    """Add an entry to the legend without drawing anything, for a kind of line that every series has."""
    axes.plot([], [], label=label, **style)


def label_layer_axes(axes: Axes, title: str, quantity: str) -> None:
    """Set up a panel that has layers along its x axis and `quantity` up its y axis."""
    from matplotlib.ticker import MaxNLocator

    axes.set(title=title, xlabel="layer", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
    axes.grid(axis="y")


def legend_below(figure: Figure) -> None:
    """Put one legend for all the panels below them, in as many columns as fit, and make the figure taller for it."""
    handles = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles[label] = handle
    if not handles:
        return
    labels = [wrapped(label, figure.get_figwidth() - 0.9) for label in handles]
    lines = [line for label in labels for line in label.splitlines()]
    column_width = 0.65 + max(map(inches, lines))
    columns = min(len(labels), max(1, int(figure.get_figwidth() / column_width)))
    figure.set_figheight(figure.get_figheight() + 0.18 * (len(lines) // columns))
    figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns, handlelength=2.6)


def heatmap(
    axes: Axes,
    table: pd.DataFrame,
    title: str,
    quantity: str,
    *,
    digits: int = 2,
    write: bool = True,
    notes: pd.DataFrame | None = None,
    **image: Any,
) -> None:
    """Draw a table as a heatmap, with its index running down, its columns across, and a colour bar for `quantity`.

    If `write` is set and there is room, each cell shows its value to `digits` decimals, above its entry in `notes`.
    `image` are further options of `imshow`.
    """
    values = table.to_numpy(float)
    drawn = axes.imshow(values, **{"cmap": "viridis", **image}, aspect="auto", interpolation="none")
    axes.figure.colorbar(drawn, ax=axes, label=quantity, aspect=30, pad=0.02)
    axes.set(title=title, xlabel=table.columns.name or "", ylabel=table.index.name or "")
    grid: Any = axes.get_subplotspec()
    figure: Any = axes.figure
    row_labels = tick_labels(table.index)
    column_labels = tick_labels(table.columns)
    room = max(figure.get_figwidth() / grid.get_geometry()[1] - 1 - max(map(inches, row_labels)), 1.5)
    cell_inches = room / len(column_labels)
    label_inches = max(map(inches, column_labels)) + 0.05
    are_numbers = all(label.isdecimal() for label in column_labels)
    is_rotated = not are_numbers and label_inches > cell_inches
    stride = math.ceil((_TICK_INCHES if is_rotated else label_inches) / cell_inches)
    places = range(0, len(column_labels), stride)
    axes.set_xticks(places, column_labels[::stride], rotation=90 if is_rotated else 0, fontsize=SMALLEST_TEXT)
    most_rows = _MOST_NUMBERED_ROWS if all(label.isdecimal() for label in row_labels) else _MOST_TICK_LABELS
    stride = math.ceil(len(row_labels) / most_rows)
    axes.set_yticks(range(0, len(row_labels), stride), row_labels[::stride], fontsize=SMALLEST_TEXT)
    axes.spines[:].set_visible(False)
    if write and values.size <= _MOST_WRITTEN_CELLS:
        _write_cells(axes, drawn, values, digits, notes, int(cell_inches / _DIGIT_INCHES))


def _write_cells(
    axes: Axes, image: AxesImage, values: np.ndarray, digits: int, notes: pd.DataFrame | None, most_characters: int
) -> None:
    """Write each finite value, and its note, in its cell of a heatmap, unless some value would not fit."""
    texts = {place: number(value, f".{digits}f") for place, value in np.ndenumerate(values) if np.isfinite(value)}
    if any(len(text) > most_characters for text in texts.values()):
        texts = {place: re.sub(r"^(-?)0\.", r"\1.", text) for place, text in texts.items()}
    if any(len(text) > most_characters for text in texts.values()):
        return
    for (row, column), text in texts.items():
        value = values[row, column]
        if notes is not None:
            text += f"\n{notes.iloc[row, column]}"
        is_dark = np.dot(image.to_rgba(value)[:3], _LUMA_WEIGHTS) < 0.5
        colour = "white" if is_dark else "black"
        axes.text(column, row, text, ha="center", va="center", size=SMALLEST_TEXT, color=colour, in_layout=False)
