"""Figures of one run's scores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from actstore.figures.curves import base_model, is_per_head, main_curves, over_seeds, quantity, series_names
from actstore.figures.drawing import Plot, explain, heatmap, label_layer_axes, legend_below, panels, shade
from actstore.figures.layout import tick_labels
from actstore.figures.styles import colours, faint, line_styles
from actstore.results.measures import TITLES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CURVES_WITH_CONTROLS, _MOST_CURVES_WITH_BANDS = 4, 8
_MOST_CHECKPOINTS_NAMED = 12
_ONLY_IF_CHOSEN = {
    "balanced_accuracy": ("Balanced accuracy", "The mean recall of the classes."),
    "macro_f1": ("Macro-F1", "The mean F1 of the classes."),
    "average_precision": ("Average precision", "Of the positive class."),
}
_FURTHER = {
    **_ONLY_IF_CHOSEN,
    "selectivity": ("Selectivity", "The task's score less its control task's: what memorising cannot explain."),
    "auroc": ("AUROC", "How well the probe's score ranks the positive class."),
    "compression": ("Compression", "The uniform code's length over the online code's."),
    "separability_gap": ("Linear separability gap", "The nonlinear probe's score less ridge's."),
}


def probe_figures(scores: pd.DataFrame, summary: pd.DataFrame) -> Iterator[Plot]:
    table = over_seeds(scores)
    main = main_curves(table)
    if len(main):
        main = main.assign(series=series_names(main))
        yield Plot(
            "accuracy", f"{quantity(main).capitalize()} by layer", "On test examples.", _lines(main, "score", None)
        )
        chosen = set(scores.get("chosen_by", ()))
        for column, (title, caption) in _FURTHER.items():
            is_shown = column in main and (column in chosen or column not in _ONLY_IF_CHOSEN)
            if is_shown and len(measured := main[main[column].notna()]):
                yield Plot(
                    column, f"{title} by layer", caption, _lines(measured, column, TITLES.get(column, title.lower()))
                )
    yield from _head_maps(table[is_per_head(table)])
    yield from _training(table[table["step"].notna() & ~is_per_head(table)])
    if len(main) and main["task"].nunique() > 2:
        yield _task_maps(main)
        yield _depths(main_curves(summary))


def _lines(table: pd.DataFrame, column: str, label: str | None) -> Figure:
    styles, tasks = line_styles(table), table.groupby("task", sort=False)
    low, high = ("low", "high") if column == "score" else (f"{column}_low", f"{column}_high")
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
            explain(axes, "95% interval", color="grey", alpha=0.25, linewidth=7, solid_capstyle="butt")
        if has_controls:
            explain(axes, "control task", **faint({"color": "grey", "marker": "o"}))
        if column == "score" and np.ptp(rows["majority_accuracy"].to_numpy(float)) < 0.005:
            _mark_majority(axes, rows["majority_accuracy"].mean())
    legend_below(figure)
    return figure


def _mark_majority(axes: Axes, accuracy: float) -> None:
    """A line far below the curves would flatten them, so there it is given in words."""
    low, high = axes.get_ylim()
    if accuracy > low - (high - low):
        axes.axhline(accuracy, linestyle=":", linewidth=1, color="grey", label="majority class")
    else:
        axes.text(0.5, 0.04, f"majority class: {accuracy:.2f}", transform=axes.transAxes, ha="center", color="grey")


def _head_maps(table: pd.DataFrame) -> Iterator[Plot]:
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


def _training(table: pd.DataFrame) -> Iterator[Plot]:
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
    maps = table.groupby("series", sort=False)
    figure, axes_list = panels(len(maps), columns=2, width=5.4, height=1.0 + 0.25 * table["task"].nunique())
    for axes, (series, rows) in zip(axes_list, maps, strict=False):
        grid = rows.pivot(index="task", columns="layer", values="score").rename_axis(index=None)
        heatmap(axes, grid, series, quantity(rows), vmin=max(table["score"].min(), 0), vmax=table["score"].max())
    return Plot("tasks", "Tasks by layer", "The same scores, on one colour scale.", figure)


def _depths(summary: pd.DataFrame) -> Plot:
    groups = summary.assign(series=series_names(summary)).groupby("series", sort=False)
    figure, axes_list = panels(len(groups), height=1.0 + 0.28 * summary["task"].nunique())
    for axes, (series, rows) in zip(axes_list, groups, strict=False):
        depths = rows.groupby("task")[["expected_layer", "center_of_gravity"]].mean().sort_values("expected_layer")
        places = np.arange(len(depths))
        for shift, column, label, colour in zip(
            (-0.2, 0.2), depths, ("expected layer", "centre of gravity"), colours(2), strict=True
        ):
            axes.barh(places + shift, depths[column], 0.4, label=label, color=colour, hatch="///" * (shift > 0))
        axes.set(title=series, xlabel="layer", ylim=(len(depths) - 0.4, -0.6))
        axes.set_yticks(places, tick_labels(depths.index))
    legend_below(figure)
    caption = "Where a task's gains arise, and where its score is consolidated. A curve at chance has neither."
    return Plot("depths", "Expected layer and centre of gravity", caption, figure)
