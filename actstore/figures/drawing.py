"""Provides what all figures share: the style, a grid of panels, lines by layer, legends and heatmaps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.figures.curves import series_names
from actstore.figures.layout import inches, tick_labels, wrapped
from actstore.figures.styles import faint, line_styles

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 3.5,
    "text.parse_math": False,  # labels are users' text
    "font.family": ["DejaVu Sans", "sans-serif"],
    "svg.fonttype": "none",
    "svg.hashsalt": "actstore",
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}
MOST_PANELS = 48
ROW_SERIES = ("model", "component", "head", "task")
_MOST_TICK_LABELS = 80
_MOST_NUMBERS_ACROSS = 17  # side by side in one panel
_MOST_WRITTEN_CELLS = 280
_LUMA_WEIGHTS = (0.3, 0.59, 0.11)  # of red, green and blue


@dataclass(frozen=True)
class Plot:
    """A figure, with the words that the report shows beside it."""

    name: str  # starts the names of its files
    title: str
    caption: str
    figure: Figure
    numbers: pd.DataFrame | None = None  # what it shows, if that is not its run's main table


def panels(count: int, *, columns: int = 3, width: float = 3.5, height: float = 2.7) -> tuple[Figure, list[Axes]]:
    """Return a new figure with a grid of `count` panels, each `width` by `height` inches, and the panels' axes.

    At most `MOST_PANELS` are made, and the figure then says so.
    """
    from matplotlib.figure import Figure

    n_drawn = min(count, MOST_PANELS)
    if n_drawn == 4 and columns == 3:
        columns = 2  # a square looks better than three and one
    columns = min(columns, n_drawn)
    rows = math.ceil(n_drawn / columns)
    figure = Figure(figsize=(max(width * columns, 4.8), height * rows + 0.3), layout="constrained")
    if count > n_drawn:
        figure.suptitle(f"The first {n_drawn} of {count:,} panels. The table has them all.", size=9)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(n_drawn)]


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
    column_width = 0.75 + max(map(inches, lines))
    columns = min(len(labels), max(1, int(figure.get_figwidth() / column_width)))
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(lines) // columns))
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
    for axis, names in ((axes.xaxis, table.columns), (axes.yaxis, table.index)):
        labels = tick_labels(names)
        is_rotated = axis is axes.xaxis and max(map(len, labels)) > 3
        are_numbers = all(label.isdecimal() for label in labels)
        stride = math.ceil(len(labels) / (_MOST_NUMBERS_ACROSS if are_numbers else _MOST_TICK_LABELS))
        axis.set_ticks(range(0, len(labels), stride), labels[::stride], rotation=90 if is_rotated else 0, fontsize=8)
    axes.spines[:].set_visible(False)
    if write and values.size <= _MOST_WRITTEN_CELLS and values.shape[1] <= _MOST_NUMBERS_ACROSS:
        _write_cells(axes, drawn, values, digits, notes)


def _write_cells(axes: Axes, image: AxesImage, values: np.ndarray, digits: int, notes: pd.DataFrame | None) -> None:
    """Write each finite value, and its note, in its cell of a heatmap: in white on dark cells, and else in black."""
    for (row, column), value in np.ndenumerate(values):
        if not np.isfinite(value):
            continue
        text = f"{value:.{digits}f}"
        if digits and values.shape[1] > 8:
            text = text.removeprefix("0")  # the cells are narrow
        if notes is not None:
            text += f"\n{notes.iloc[row, column]}"
        is_dark = np.dot(image.to_rgba(value)[:3], _LUMA_WEIGHTS) < 0.5
        colour = "white" if is_dark else "black"
        axes.text(column, row, text, ha="center", va="center", size=6.5, color=colour, in_layout=False)
