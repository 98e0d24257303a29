"""Figures that compare probes' scores: over mixed layers, between corpora, and between models."""

from collections.abc import Iterator

import pandas as pd

from actstore.figures.curves import main_curves, over_seeds, quantity, series_names
from actstore.figures.drawing import Plot, by_layer, colours, heatmap, legend_below, panels, shortened
from actstore.results.summary import model_correlations


def mixing_figures(mixing: pd.DataFrame, scores: pd.DataFrame) -> Iterator[Plot]:
    if not len(mixing):
        return
    mixing = mixing.assign(series=series_names(mixing))
    full = mixing[mixing["layer"] == mixing.groupby(["series", "task"])["layer"].transform("max")]
    cumulative = over_seeds(scores[scores["probe"].isin(mixing["probe"]) & (scores["test"] == scores["test"].iloc[0])])
    cumulative = cumulative.assign(series=series_names(cumulative))
    colour_of = dict(zip(full["series"].unique(), colours(full["series"].nunique()), strict=True))
    tasks = full.groupby("task", sort=False)
    figure, axes_list = panels(2 * len(tasks), columns=2, width=4.8, height=2.4)
    for weights, deltas, (task, rows) in zip(axes_list[::2], axes_list[1::2], tasks, strict=False):
        by_layer(weights, f"{shortened(task)}: weights of the full mix", "weight")
        by_layer(deltas, f"{shortened(task)}: gain from adding a layer", f"change in {quantity(cumulative)}")
        width = 0.8 / len(colour_of)
        for index, (series, colour) in enumerate(colour_of.items()):
            shift = (index + 0.5) * width - 0.4
            shares = rows[rows["series"] == series].groupby("mixed_layer")["weight"].mean()
            weights.bar(shares.index + shift, shares, width, color=colour, label=series)
            gains = cumulative[(cumulative["series"] == series) & (cumulative["task"] == task)]
            deltas.bar(gains["layer"] + shift, gains["delta"], width, color=colour)
        deltas.set_xlim(weights.get_xlim())
    legend_below(figure)
    yield Plot("mixing", "Scalar mixing", "A mix at a layer uses that layer and all below it.", figure)


def transfer_figures(summaries: pd.DataFrame) -> Iterator[Plot]:
    """Over every run that has several test sets."""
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
            table.groupby("corpus")["run"].transform("nunique") > 1, table["corpus"] + " " + table["run"]
        ),
    )
    maps = table.groupby("series", sort=False)
    figure, axes_list = panels(len(maps), columns=2, width=5.0, height=2.0 + 0.35 * table["trained"].nunique())
    for axes, (series, rows) in zip(axes_list, maps, strict=False):
        grid = rows.pivot_table("score", "trained", "tested").rename_axis(index="trained on", columns="tested on")
        heatmap(axes, grid, series, quantity(rows))
    yield Plot("transfer", "Transfer", "Each probe at its best layer.", figure)


def correlation_figures(scores: pd.DataFrame) -> Iterator[Plot]:
    table = model_correlations(main_curves(scores)).dropna(subset="pearson")
    if table["model"].nunique() < 2 or scores["task"].nunique() < 2:
        return
    maps = table.groupby(series_names(table, ("probe", "component", "head", "test")), sort=False)
    side = 2.4 + 0.22 * table["model"].nunique()
    figure, axes_list = panels(len(maps), columns=2, width=side + 1.5, height=side)
    for axes, (series, rows) in zip(axes_list, maps, strict=False):
        grid = rows.pivot(index="model", columns="other_model", values="pearson").rename_axis(index=None, columns=None)
        heatmap(axes, grid, series, "Pearson's r", cmap="RdBu_r", vmin=-1, vmax=1)
    yield Plot("correlations", "Correlation between models", "Of their scores over tasks and relative depths.", figure)
