"""Draws the figures of one run's probe scores: by layer, by attention head, over training and across tasks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from actstore.figures.curves import (
    base_model,
    by_layer_in_papers,
    is_per_head,
    main_curves,
    over_seeds,
    plotted,
    quantity,
    series_names,
)
from actstore.figures.drawing import (
    Plot,
    add_legend_entry,
    draw_band,
    head_map_size,
    heatmap,
    label_layer_axes,
    legend_below,
    panels,
    shade,
)
from actstore.figures.layout import inches, tick_labels, width_beside
from actstore.figures.listing import Listing
from actstore.figures.styles import colours, faint, line_styles
from actstore.results.measures import TITLES
from actstore.results.summary import best_row, is_at_chance, main_score

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CURVES_WITH_CONTROLS = 4
_MOST_CURVES_WITH_BANDS = 8
_MOST_CHECKPOINTS_NAMED = 12
_SCORE_COLUMNS = ("accuracy", "accuracy_low", "accuracy_high", "r2", "r2_low", "r2_high")
_BASELINE_DASHES = [(0, (5, 2)), (0, (5, 1.5, 1, 1.5)), (0, (2, 2)), (0, (8, 2, 2, 2))]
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


def probe_figures(
    scores: pd.DataFrame, summary: pd.DataFrame, baselines: pd.DataFrame | None = None
) -> Iterator[Plot | Listing]:
    """Yield each figure that a run's scores have the data for, with its curves averaged over seeds."""
    table = over_seeds(scores).drop(columns="seed", errors="ignore")
    main = main_curves(table)
    if len(main):
        main = _with_baselines(main.assign(series=series_names(main)), baselines)
        figure = _curves_by_layer(main, "score", None)
        controls = ("control_accuracy", "control_r2", "majority_accuracy")
        numbers = plotted(main, *_SCORE_COLUMNS, *controls, *_baseline_columns(main, "score"))
        yield Plot("accuracy", f"{quantity(main).capitalize()} by layer", "On test examples.", figure, numbers)
        yield from _further_measures(main, chosen_by=set(scores.get("chosen_by", ())))
    yield from _head_maps(table[is_per_head(table)])
    yield from _training_curves(table[table["step"].notna() & ~is_per_head(table)])
    if len(main) and main["task"].nunique() > 2:
        yield _task_maps(main)
        yield _depth_bars(main_curves(summary), main_curves(scores))


def _with_baselines(table: pd.DataFrame, baselines: pd.DataFrame | None) -> pd.DataFrame:
    """Add a column `MEASURE of BASELINE` for each baseline that sees no activations, and each measure that is drawn."""
    beats_majority = table["type_accuracy"] > table["majority_accuracy"]
    table = table.assign(**{"score of each form's most frequent label": table["type_accuracy"].where(beats_majority)})
    if baselines is None or not len(baselines):
        return table
    baselines = baselines.assign(score=main_score(baselines.reindex(columns=["accuracy", "r2"])))
    measures = [name for name in ("score", "auroc", *_ONLY_IF_CHOSEN) if name in baselines]
    for name, rows in baselines.groupby("baseline", sort=False):
        means = rows.groupby(["task", "test"])[measures].mean()
        table = table.join(means.add_suffix(f" of {str(name).replace('ngrams', 'n-grams')}"), on=["task", "test"])
    return table


def _baseline_columns(table: pd.DataFrame, measure: str) -> list[str]:
    return [name for name in table if str(name).startswith(f"{measure} of ")]


def _further_measures(table: pd.DataFrame, chosen_by: set[str]) -> Iterator[Plot]:
    """Yield a figure by layer for each further measure that the table has. Layers were chosen by `chosen_by`."""
    for column, (title, caption) in _FURTHER_MEASURES.items():
        if column not in table or (column in _ONLY_IF_CHOSEN and column not in chosen_by):
            continue
        measured = table[table[column].notna()]
        if len(measured):
            figure = _curves_by_layer(measured, column, TITLES.get(column, title.lower()))
            numbers = plotted(measured, column, f"{column}_low", f"{column}_high", *_baseline_columns(table, column))
            yield Plot(column, f"{title} by layer", caption, figure, numbers)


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
    has_long_titles = max(map(inches, table["task"].unique())) > 1.4
    figure, axes_list = panels(len(tasks), columns=2 if has_long_titles else 3)
    for axes, (task, rows) in zip(axes_list, tasks, strict=False):
        label_layer_axes(axes, task, label or quantity(rows))
        has_bands = low in rows and rows[low].notna().any() and len(styles) <= _MOST_CURVES_WITH_BANDS
        has_controls = column == "score" and rows["control"].notna().any() and len(styles) <= _MOST_CURVES_WITH_CONTROLS
        for series, curve in rows.sort_values("layer", kind="stable").groupby("series", sort=False):
            style = styles[series]
            axes.plot(curve["layer"], curve[column], label=series, **style)
            if has_bands:
                draw_band(axes, curve["layer"], curve[low], curve[high], style["color"])
            if has_controls:
                axes.plot(curve["layer"], curve["control"], **faint(style))
        if has_bands:
            add_legend_entry(axes, "95% interval", color="grey", alpha=0.25, linewidth=7, solid_capstyle="butt")
        if has_controls:
            add_legend_entry(axes, "control task", **faint({"color": "grey", "marker": "o"}))
        _mark_baselines(axes, rows, column)
        if column == "score" and np.ptp(rows["majority_accuracy"].to_numpy(float)) < 0.005:
            _mark_majority(axes, rows["majority_accuracy"].mean())
    legend_below(figure)
    return figure


def _mark_baselines(axes: Axes, rows: pd.DataFrame, measure: str) -> None:
    """Draw a level line for each baseline of one task, on its first test set."""
    first = rows.iloc[0]
    for index, column in enumerate(_baseline_columns(rows, measure)):
        if pd.notna(first[column]):
            label = column.partition(" of ")[2]
            if rows["test"].nunique() > 1:
                label += f", on {first['test']}"
            dashes = _BASELINE_DASHES[index % len(_BASELINE_DASHES)]
            axes.axhline(first[column], linestyle=dashes, linewidth=0.9, color="black", label=label)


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
    figure, axes_list = panels(len(maps), **head_map_size(table))
    for axes, (series, rows) in zip(axes_list, maps, strict=False):
        title = series if table["task"].nunique() > 1 else f"{series}, {rows['task'].iloc[0]}"
        grid = by_layer_in_papers(rows.pivot(index="layer", columns="head", values="score")[::-1])
        heatmap(axes, grid, title, quantity(rows))
    numbers = plotted(table.astype({"head": str}), "accuracy", "r2")
    yield Plot("heads", "Attention heads", "A probe on each head's output alone.", figure, numbers)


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
    figure, axes_list = panels(len(groups), columns=2, width=5.0, height=2.6)
    for axes, (series, rows) in zip(axes_list, groups, strict=False):
        label_layer_axes(axes, series, quantity(rows))
        checkpoints = rows.sort_values("layer").groupby(["step", "model"])
        named = set(np.linspace(0, len(checkpoints) - 1, _MOST_CHECKPOINTS_NAMED).round())
        for index, ((step, _), curve) in enumerate(checkpoints):
            colour = shade("viridis_r", 0.1 + 0.9 * index / max(len(checkpoints) - 1, 1))
            axes.plot(curve["layer"], curve["score"], color=colour, label=f"{step:,}" if index in named else "")
        axes.legend(title="step", loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7, labelspacing=0.3)
    caption = "A curve per checkpoint, from light to dark. Other figures show the last."
    yield Plot("training", "Over training", caption, figure, plotted(table, "accuracy", "r2"))


def _task_maps(table: pd.DataFrame) -> Plot:
    """Draw a heatmap of the score by task and layer for each series, all on one colour scale."""
    maps = table.groupby("series", sort=False)
    figure, axes_list = panels(len(maps), columns=2, width=6.5, height=0.8 + 0.22 * table["task"].nunique())
    for axes, (series, rows) in zip(axes_list, maps, strict=False):
        grid = rows.pivot(index="task", columns="layer", values="score").rename_axis(index=None)
        heatmap(axes, grid, series, quantity(rows), vmin=max(table["score"].min(), 0), vmax=table["score"].max())
    return Plot(
        "tasks", "Tasks by layer", "The same scores, on one colour scale.", figure, plotted(table, "accuracy", "r2")
    )


def _depth_bars(summary: pd.DataFrame, scores: pd.DataFrame) -> Plot | Listing:
    """Draw each task's expected layer and centre of gravity as bars, or say why it has none, for each series."""
    title = "Expected layer and centre of gravity"
    columns = ["expected_layer", "center_of_gravity"]
    named = summary.assign(series=series_names(summary))
    depths = named.groupby(["series", "task"], sort=False, as_index=False)[columns].mean()
    curves = scores.groupby([series_names(scores), "task"], sort=False)
    depths["missing_because"] = [
        _why_no_depth(curves.get_group((row.series, row.task))) if pd.isna(row.expected_layer) else ""
        for row in depths.itertuples()
    ]
    if depths["expected_layer"].isna().all():
        cells = depths[["series", "task", "missing_because"]].set_axis(["probe", "task", "reason"], axis=1)
        return Listing(title, "No curve has these.", cells, is_folded=True)

    groups = depths.groupby("series", sort=False)
    width = width_beside(tick_labels(depths["task"].unique()))
    figure, axes_list = panels(len(groups), width=width, height=0.8 + 0.28 * depths["task"].nunique())
    for axes, (series, rows) in zip(axes_list, groups, strict=False):
        rows = rows.sort_values("expected_layer")
        places = np.arange(len(rows))
        first, second = colours(2)
        axes.barh(places - 0.2, rows["expected_layer"], 0.4, label="expected layer", color=first, hatch="")
        axes.barh(places + 0.2, rows["center_of_gravity"], 0.4, label="centre of gravity", color=second, hatch="///")
        axes.set(title=series, xlabel="layer", xlim=(0, max(scores["layer"].max(), 1)), ylim=(len(rows) - 0.4, -0.6))
        axes.set_yticks(places, tick_labels(rows["task"]))
        for place, reason in enumerate(rows["missing_because"]):
            axes.text(0, place, f" {reason}", va="center", color="#555555", in_layout=False)
    legend_below(figure)
    return Plot("depths", title, "Where a task's gains arise, and where its score is consolidated.", figure, depths)


def _why_no_depth(scores: pd.DataFrame) -> str:
    """Say why a curve has no expected layer, from its scores at its first seed."""
    curve = scores[scores["seed"] == scores["seed"].min()]
    if is_at_chance(best_row(curve), len(curve)):
        return "no better than chance"
    return "only one layer" if len(curve) == 1 else f"never rises above layer {curve['layer'].min()}"
