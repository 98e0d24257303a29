"""Figures that compare probes' scores: over mixed layers, between corpora, and between models."""

from collections.abc import Iterator, Mapping

import pandas as pd

from actstore.figures.curves import main_curves, over_seeds, quantity, series_names
from actstore.figures.drawing import Plot, heatmap, label_layer_axes, legend_below, panels
from actstore.figures.styles import line_styles
from actstore.results.summary import model_correlations

_HATCHES = ("", "////", "....", "xxxx", "----")


def mixing_figures(mixing: pd.DataFrame, scores: pd.DataFrame) -> Iterator[Plot]:
    if not len(mixing):
        return
    mixing = mixing.assign(series=series_names(mixing))
    full = mixing[mixing["layer"] == mixing.groupby(["series", "task"])["layer"].transform("max")]
    cumulative = over_seeds(scores[scores["probe"].isin(mixing["probe"]) & (scores["test"] == scores["test"].iloc[0])])
    cumulative = cumulative.assign(series=series_names(cumulative))
    styles = line_styles(full)
    tasks = full.groupby("task", sort=False)
    figure, axes_list = panels(2 * len(tasks), columns=2, width=4.8, height=2.4)
    for weights, deltas, (task, rows) in zip(axes_list[::2], axes_list[1::2], tasks, strict=False):
        label_layer_axes(weights, f"{task}: weights of the full mix", "weight")
        label_layer_axes(deltas, f"{task}: gain from adding a layer", f"change in {quantity(cumulative)}")
        width = 0.8 / len(styles)
        for index, (series, style) in enumerate(styles.items()):
            bars = {
                "color": style["color"],
                "hatch": _HATCHES[index % len(_HATCHES)],
                "edgecolor": "white",
                "linewidth": 0,
            }
            shift = (index + 0.5) * width - 0.4
            shares = rows[rows["series"] == series].groupby("mixed_layer")["weight"].mean()
            weights.bar(shares.index + shift, shares, width, label=series, **bars)
            gains = cumulative[(cumulative["series"] == series) & (cumulative["task"] == task)]
            deltas.bar(gains["layer"] + shift, gains["delta"], width, **bars)
        deltas.set_xlim(weights.get_xlim())
    legend_below(figure)
    yield Plot("mixing", "Scalar mixing", "A mix at a layer uses that layer and all below it.", figure, mixing)


def transfer_figures(summaries: pd.DataFrame, settings: Mapping[str, str]) -> Iterator[Plot]:
    """Over every run that has several test sets. `settings` say in words how each run differs."""
    table = (
        main_curves(summaries[summaries.groupby("run")["test"].transform("nunique") > 1])
        if len(summaries)
        else summaries
    )
    if not len(table):
        return
    table = table.assign(
        series=series_names(table, ("model", "component", "head", "probe")) + ", " + table["task"],
        score=table["accuracy"].fillna(table["r2"]),
        tested=table["test"].mask(table["test"] == "test", table["corpus"]),
        trained=table["corpus"].mask(
            table.groupby("corpus")["run"].transform("nunique") > 1, table["corpus"] + " " + table["run"].map(settings)
        ),
    )
    table = table[table["seed"] == table.groupby(["run", "series"])["seed"].transform("min")]
    maps = [
        (series, rows, column)
        for series, rows in table.groupby("series", sort=False)
        for column in ("score", "auroc")
        if rows[column].notna().any()
    ]
    width, height = max(5.0, 2 + 0.6 * table["tested"].nunique()), 2.0 + 0.4 * table["trained"].nunique()
    figure, axes_list = panels(len(maps), columns=2, width=width, height=height)
    for axes, (series, rows, column) in zip(axes_list, maps, strict=False):
        cells = rows.set_index(["trained", "tested"]).rename_axis(["trained on", "tested on"])
        notes = ("layer " + cells["best_layer"].astype(str)).unstack()
        heatmap(
            axes,
            cells[column].unstack(),
            str(series),
            quantity(rows) if column == "score" else "AUROC",
            notes=notes,
            vmin=0,
            vmax=1,
        )
    yield Plot("transfer", "Transfer", "Each probe at its best layer, with its first seed.", figure, table)


def correlation_figures(scores: pd.DataFrame) -> Iterator[Plot]:
    table = model_correlations(main_curves(scores)).dropna(subset="pearson")
    alike = table.groupby(series_names(table, ("probe", "component", "head", "test")), sort=False)
    maps = [(series, rows) for series, rows in alike if rows["model"].nunique() > 1]
    if not maps or scores["task"].nunique() < 2:
        return
    side = 2.4 + 0.2 * table["model"].nunique()
    figure, axes_list = panels(len(maps), columns=2, width=side + 1.5, height=side)
    for axes, (series, rows) in zip(axes_list, maps, strict=False):
        grid = rows.pivot(index="model", columns="other_model", values="pearson").rename_axis(index=None, columns=None)
        heatmap(axes, grid, series, "Pearson's r", cmap="RdBu_r", vmin=-1, vmax=1)
    yield Plot(
        "correlations", "Correlation between models", "Of their scores over tasks and relative depths.", figure, table
    )
