"""Draws the figures of one run's probe scores: by layer, by attention head, over training and across tasks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from actstore.figures.curves import base_model, is_per_head, main_curves, over_seeds, quantity, series_names
from actstore.figures.drawing import Plot, add_legend_entry, heatmap, label_layer_axes, legend_below, panels, shade
from actstore.figures.layout import tick_labels
from actstore.figures.styles import colours, faint, line_styles
from actstore.results.measures import TITLES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CURVES_WITH_CONTROLS = 4
_MOST_CURVES_WITH_BANDS = 8
_MOST_CHECKPOINTS_NAMED = 12
# The title and caption for each measure. These are drawn only if layers were chosen by them.
_ONLY_IF_CHOSEN = {
    "balanced_accuracy": ("Balanced accuracy", "The mean recall of the classes."),
    "macro_f1": ("Macro-F1", "The mean F1 of the classes."),
    "average_precision": ("Average precision", "Of the positive class."),
}
_FURTHER_MEASURES = {
    **_ONLY_IF_CHOSEN,
    "selectivity": (
        "Selectivity",
        "The task's score less its control task's: what memorising cannot explain.",
    ),
    "auroc": ("AUROC", "How well the probe's score ranks the positive class."),
    "compression": ("Compression", "The uniform code's length over the online code's."),
    "separability_gap": ("Linear separability gap", "The nonlinear probe's score less ridge's."),
}


def probe_figures(scores: pd.DataFrame, summary: pd.DataFrame) -> Iterator[Plot]:
    """Yield each figure that a run's scores have the data for, with its curves averaged over seeds."""
    table = over_seeds(scores)
    main = main_curves(table)
    if len(main):
        main = main.assign(series=series_names(main))
        figure = _curves_by_layer(main, "score", None)
        yield Plot("accuracy", f"{quantity(main).capitalize()} by layer", "On test examples.", figure)
        yield from _further_measures(main, chosen_by=set(scores.get("chosen_by", ())))
    yield from _head_maps(table[is_per_head(table)])
    yield from _training_curves(table[table["step"].notna() & ~is_per_head(table)])
    if len(main) and main["task"].nunique() > 2:
        yield _task_maps(main)
        yield _depth_bars(main_curves(summary))


def _further_measures(table: pd.DataFrame, chosen_by: set[str]) -> Iterator[Plot]:
    """Yield a figure by layer for each further measure that the table has. Layers were chosen by `chosen_by`."""
    for column, (title, caption) in _FURTHER_MEASURES.items():
        if column not in table or (column in _ONLY_IF_CHOSEN and column not in chosen_by):
            continue
        measured = table[table[column].notna()]
        if len(measured):
            figure = _curves_by_layer(measured, column, TITLES.get(column, title.lower()))
            yield Plot(column, f"{title} by layer", caption, figure)


def _curves_by_layer(table: pd.DataFrame, column: str, label: str | None) -> Figure:
    """Draw one column against the layers, with a panel for each task and a line for each series.

    Where the lines are few, each gets its interval, and the main score also gets its control. `label` is that of the y
    axis, and is by default the name of the main score.
    """
    styles = line_styles(table)
    tasks = table.groupby("task", sort=False)
    prefix = "" if column == "score" else f"{column}_"
    low = f"{prefix}low"
    high = f"{prefix}high"
    figure, axes_list = panels(len(tasks))
    for axes, (task, rows) in zip(axes_list, tasks, strict=False):
        label_layer_axes(axes, task, label or quantity(rows))
        has_bands = low in rows and rows[low].notna().any() and len(styles) <= _MOST_CURVES_WITH_BANDS
        has_controls = column == "score" and rows["control"].notna().any() and len(styles) <= _MOST_CURVES_WITH_CONTROLS
        for series, curve in rows.sort_values("layer", kind="stable").groupby("series", sort=False):
            style = styles[series]
            axes.plot(curve["layer"], curve[column], label=series, **style)
            if has_bands and len(curve) == 1:
                axes.vlines(curve["layer"], curve[low], curve[high], color=style["color"], alpha=0.18, linewidth=7)
            elif has_bands:
                axes.fill_between(
                    curve["layer"], curve[low], curve[high], color=style["color"], alpha=0.18, linewidth=0
                )
            if has_controls:
                axes.plot(curve["layer"], curve["control"], **faint(style))
        if has_bands:
            add_legend_entry(axes, "95% interval", color="grey", alpha=0.25, linewidth=7, solid_capstyle="butt")
        if has_controls:
            add_legend_entry(axes, "control task", **faint({"color": "grey", "marker": "o"}))
        if column == "score" and np.ptp(rows["majority_accuracy"].to_numpy(float)) < 0.005:
            _mark_majority(axes, rows["majority_accuracy"].mean())
    legend_below(figure)
    return figure


def _mark_majority(axes: Axes, accuracy: float) -> None:
    """Mark the majority class's accuracy with a line, or in words if a line so far down would flatten the curves."""
    low, high = axes.get_ylim()
    if accuracy > low - (high - low):
        axes.axhline(accuracy, linestyle=":", linewidth=1, color="grey", label="majority class")
    else:
        axes.text(0.5, 0.04, f"majority class: {accuracy:.2f}", transform=axes.transAxes, ha="center", color="grey")


def _head_maps(table: pd.DataFrame) -> Iterator[Plot]:
    """Yield heatmaps of the score by layer and attention head, if the table of single heads has any rows."""
    if not len(table):
        return
    table = table.assign(
        series=series_names(table, ("model", "task", "component", "probe", "test")), head=table["head"].astype(int)
    )
    maps = table.groupby("series", sort=False)
    figure, axes_list = panels(len(maps), columns=2, width=5.2, height=3.8)
    for axes, (series, rows) in zip(axes_list, maps, strict=False):
        title = series if table["task"].nunique() > 1 else f"{series}, {rows['task'].iloc[0]}"
        heatmap(axes, rows.pivot(index="layer", columns="head", values="score")[::-1], title, quantity(rows))
    yield Plot("heads", "Attention heads", "A probe on each head's output alone.", figure)


def _training_curves(table: pd.DataFrame) -> Iterator[Plot]:
    """Yield a figure with a curve for each checkpoint, if any model has several training steps."""
    if not len(table):
        return
    table = table.assign(base=base_model(table))
    table = table[table.groupby("base")["step"].transform("nunique") > 1]
    if not len(table):
        return
    table = table.assign(
        series=series_names(table, ("base", "component", "head", "probe", "test")) + ", " + table["task"]
    )
    groups = table.groupby("series", sort=False)
    figure, axes_list = panels(len(groups), columns=2, width=5.0, height=3.0)
    for axes, (series, rows) in zip(axes_list, groups, strict=False):
        label_layer_axes(axes, series, quantity(rows))
        checkpoints = rows.sort_values("layer").groupby(["step", "model"])
        named = set(np.linspace(0, len(checkpoints) - 1, _MOST_CHECKPOINTS_NAMED).round())
        for index, ((step, _), curve) in enumerate(checkpoints):
            colour = shade("viridis_r", 0.1 + 0.9 * index / max(len(checkpoints) - 1, 1))
            axes.plot(curve["layer"], curve["score"], color=colour, label=f"{step:,}" if index in named else "")
        axes.legend(title="step", loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7, labelspacing=0.3)
    yield Plot(
        "training", "Over training", "A curve per checkpoint, from light to dark. Other figures show the last.", figure
    )


def _task_maps(table: pd.DataFrame) -> Plot:
    """Draw a heatmap of the score by task and layer for each series, all on one colour scale."""
    maps = table.groupby("series", sort=False)
    figure, axes_list = panels(len(maps), columns=2, width=5.4, height=1.0 + 0.25 * table["task"].nunique())
    for axes, (series, rows) in zip(axes_list, maps, strict=False):
        grid = rows.pivot(index="task", columns="layer", values="score").rename_axis(index=None)
        heatmap(axes, grid, series, quantity(rows), vmin=max(table["score"].min(), 0), vmax=table["score"].max())
    return Plot("tasks", "Tasks by layer", "The same scores, on one colour scale.", figure)


def _depth_bars(summary: pd.DataFrame) -> Plot:
    """Draw each task's expected layer and centre of gravity as bars, with a panel for each series."""
    groups = summary.assign(series=series_names(summary)).groupby("series", sort=False)
    figure, axes_list = panels(len(groups), height=1.0 + 0.28 * summary["task"].nunique())
    for axes, (series, rows) in zip(axes_list, groups, strict=False):
        depths = rows.groupby("task")[["expected_layer", "center_of_gravity"]].mean().sort_values("expected_layer")
        places = np.arange(len(depths))
        first, second = colours(2)
        axes.barh(places - 0.2, depths["expected_layer"], 0.4, label="expected layer", color=first, hatch="")
        axes.barh(places + 0.2, depths["center_of_gravity"], 0.4, label="centre of gravity", color=second, hatch="///")
        axes.set(title=series, xlabel="layer", ylim=(len(depths) - 0.4, -0.6))
        axes.set_yticks(places, tick_labels(depths.index))
    legend_below(figure)
    caption = "Where a task's gains arise, and where its score is consolidated. A curve at chance has neither."
    return Plot("depths", "Expected layer and centre of gravity", caption, figure)
