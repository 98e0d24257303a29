"""Figures of mixing, transfer, correlation, similarity, steering and analogies."""

from collections.abc import Iterator

import pandas as pd
from matplotlib import colormaps

from actstore.report.curves import is_per_head, main_curves, over_seeds, quantity, series_names
from actstore.report.drawing import Plot, by_layer, colours, heatmap, legend_below, panels, shortened
from actstore.results.summary import model_correlations

_MOST_SIDES = 8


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
            own = cumulative[(cumulative["series"] == series) & (cumulative["task"] == task)]
            deltas.bar(own["layer"] + shift, own["delta"], width, color=colour)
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


def similarity_figures(table: pd.DataFrame) -> Iterator[Plot]:
    other = table[["other_model", "other_component", "other_head"]].set_axis(["model", "component", "head"], axis=1)
    table = table.assign(side=series_names(table), other_side=series_names(other))
    sides = table["side"].unique().tolist()[:_MOST_SIDES]
    pairs = [(one, other) for index, one in enumerate(sides) for other in sides[index:]]
    maps = {
        pair: own for pair in pairs if len(own := table[(table["side"] == pair[0]) & (table["other_side"] == pair[1])])
    }
    figure, axes_list = panels(len(maps), width=3.7, height=3.1)
    for axes, ((one, other), rows) in zip(axes_list, maps.items(), strict=False):
        grid = rows.pivot_table("cka", "layer", "other_layer", dropna=False)[::-1]
        heatmap(
            axes,
            grid.rename_axis(index=f"layer of {one}", columns=f"layer of {other}"),
            "",
            "CKA",
            write=False,
            cmap="magma",
            vmin=0,
            vmax=1,
        )
    yield Plot("similarity", "Linear CKA", f"Over {table['n_rows'].iloc[0]:,} rows.", figure)


def steering_figures(table: pd.DataFrame) -> Iterator[Plot]:
    table = table[~is_per_head(table)]
    if not len(table):
        return
    groups = table.groupby([series_names(table, ("model", "component", "head", "task")), "method"], sort=False)
    figure, axes_list = panels(2 * len(groups), columns=4, width=2.7, height=2.4)
    for changes, flips, ((series, method), rows) in zip(axes_list[::2], axes_list[1::2], groups, strict=False):
        for axes, column in ((changes, "probability_change"), (flips, "flip_rate")):
            by_layer(axes, f"{series}: {method}", column.replace("_", " "))
            curves = rows.pivot_table(column, "layer", "strength")
            for index, (strength, curve) in enumerate(curves.items()):
                axes.plot(
                    curve, marker="o", color=colormaps["plasma_r"](0.15 + 0.2 * index), label=f"strength {strength}"
                )
            axes.set_ylim(min(0, curves.min().min()) - 0.03, 1.03)
    legend_below(figure)
    caption = "Of the class steered toward, as judged by a perceptron on the same layer."
    yield Plot("steering", "Steering", caption, figure)


def analogy_figures(table: pd.DataFrame) -> Iterator[Plot]:
    models = table.dropna(subset=["rank_whole_words", "rank_subwords"]).groupby("model", sort=False)
    figure, (axes,) = panels(1, width=5, height=4)
    for colour, (model, rows) in zip(colours(len(models)), models, strict=True):
        axes.scatter(rows["rank_whole_words"], rows["rank_subwords"], 22, [colour], alpha=0.7, label=model)
    axes.axline((1, 1), (10, 10), color="grey", linewidth=1)
    axes.set(xscale="log", yscale="log", xlabel="rank with whole-word tokens", ylabel="rank with averaged subwords")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    legend_below(figure)
    yield Plot("analogies", "Analogies", "Above the line, averaging subwords ranks the answer worse.", figure)
