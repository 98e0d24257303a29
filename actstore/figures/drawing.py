"""What all figures share: style, panels, lines by layer and heatmaps."""

from __future__ import annotations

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
_MOST_TICK_LABELS, _MOST_WRITTEN_CELLS = 80, 280


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    figure: Figure
    numbers: pd.DataFrame | None = None  # where they are not in its run's table


def panels(count: int, *, columns: int = 3, width: float = 3.5, height: float = 2.7) -> tuple[Figure, list[Axes]]:
    from matplotlib.figure import Figure

    wanted, count = count, min(count, MOST_PANELS)
    columns = 2 if count == 4 and columns == 3 else min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(width * columns, 4.8), height * rows + 0.3), layout="constrained")
    if wanted > count:
        figure.suptitle(f"The first {count} of {wanted:,} panels. The table has them all.", size=9)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def shade(colour_map: str, share: Any) -> Any:
    """The colour at a share of the way along one of Matplotlib's maps."""
    from matplotlib import colormaps

    return colormaps[colour_map](share)


def lines_by_layer(table: pd.DataFrame, titles: Mapping[str, str], quantity: str) -> Figure:
    """A panel for each column that has a title, with a line per model and whatever else tells rows apart."""
    table = table.assign(series=series_names(table, ROW_SERIES))
    curves, styles = table.sort_values("layer", kind="stable").groupby("series", sort=False), line_styles(table)
    figure, axes_list = panels(len(titles))
    for axes, (column, title) in zip(axes_list, titles.items(), strict=True):
        label_layer_axes(axes, title, quantity)
        for series, curve in curves:
            axes.plot(curve["layer"], curve[column], label=series, **styles[series])
            if not (rest := curve.get(f"{column}_without_outliers", curve[column])).equals(curve[column]):
                axes.plot(curve["layer"], rest, **faint(styles[series]))
                explain(axes, "without outliers", **faint({"color": "grey", "marker": "o"}))
        if table[column].min() >= 0:
            axes.set_ylim(bottom=0)
    legend_below(figure)
    return figure


def explain(axes: Axes, label: str, **style: Any) -> None:
    """A legend entry for a kind of line that every series has."""
    axes.plot([], [], label=label, **style)


def label_layer_axes(axes: Axes, title: str, quantity: str) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.set(title=title, xlabel="layer", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
    axes.grid(axis="y")


def legend_below(figure: Figure) -> None:
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        labels = [wrapped(label, figure.get_figwidth() - 0.9) for label in entries]
        lines = [line for label in labels for line in label.splitlines()]
        columns = min(len(labels), max(1, int(figure.get_figwidth() / (0.75 + max(map(inches, lines))))))
        figure.set_figheight(figure.get_figheight() + 0.2 * (len(lines) // columns))
        figure.legend(entries.values(), labels, loc="outside lower center", ncols=columns, handlelength=2.6)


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
    """The table's index runs down and its columns across, each labelled with its name. `notes` go under the values."""
    values = table.to_numpy(float)
    drawn = axes.imshow(values, **{"cmap": "viridis", **image}, aspect="auto", interpolation="none")
    axes.figure.colorbar(drawn, ax=axes, label=quantity, aspect=30, pad=0.02)
    axes.set(title=title, xlabel=table.columns.name or "", ylabel=table.index.name or "")
    for axis, labels in ((axes.xaxis, table.columns), (axes.yaxis, table.index)):
        spelt = tick_labels(labels)
        across = axis is axes.xaxis
        upright = across and max(map(len, spelt)) > 3
        are_numbers = all(label.isdecimal() for label in spelt)
        every = -(-len(spelt) // (17 if are_numbers else _MOST_TICK_LABELS))
        axis.set_ticks(range(0, len(spelt), every), spelt[::every], rotation=90 if upright else 0, fontsize=8)
    axes.spines[:].set_visible(False)
    if write and values.size <= _MOST_WRITTEN_CELLS and values.shape[1] <= 17:
        for (row, column), value in np.ndenumerate(values):
            if np.isfinite(value):
                is_dark = np.dot(drawn.to_rgba(value)[:3], (0.3, 0.59, 0.11)) < 0.5
                text = f"{value:.{digits}f}".removeprefix("0" if digits and values.shape[1] > 8 else "")
                text += "" if notes is None else f"\n{notes.iloc[row, column]}"
                axes.text(
                    column,
                    row,
                    text,
                    ha="center",
                    va="center",
                    size=6.5,
                    color="white" if is_dark else "black",
                    in_layout=False,
                )
