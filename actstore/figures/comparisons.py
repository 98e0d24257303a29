"""Draws the figures that compare probes' scores: over mixed layers, between corpora, and between models."""

from collections.abc import Iterator, Mapping

import pandas as pd

from actstore.figures.curves import main_curves, over_seeds, plotted, quantity, series_names
from actstore.figures.drawing import Plot, heatmap, label_layer_axes, legend_below, panels
from actstore.figures.layout import inches
from actstore.figures.styles import line_styles
from actstore.results.summary import model_correlations

_HATCHES = ("", "////", "....", "xxxx", "----")


def mixing_figures(mixing: pd.DataFrame, scores: pd.DataFrame) -> Iterator[Plot]:
    """Yield the figure of scalar-mix probes, if there are any. `mixing` is the table of their weights for each layer.

    Each task has two panels: the weights of the mix of all layers, and the gain in score from adding each layer.
    """
    if not len(mixing):
        return
    mixing = mixing.assign(series=series_names(mixing))
    full_mix = mixing[mixing["layer"] == mixing.groupby(["series", "task"])["layer"].transform("max")]
    is_mix = scores["probe"].isin(mixing["probe"])
    is_first_test_set = scores["test"] == scores["test"].iloc[0]
    cumulative = over_seeds(scores[is_mix & is_first_test_set])
    cumulative = cumulative.assign(series=series_names(cumulative))
    styles = line_styles(full_mix)
    tasks = full_mix.groupby("task", sort=False)
    figure, axes_list = panels(2 * len(tasks), columns=2)
    for weight_axes, gain_axes, (task, rows) in zip(axes_list[::2], axes_list[1::2], tasks, strict=False):
        label_layer_axes(weight_axes, f"{task}: weights of the full mix", "weight")
        label_layer_axes(gain_axes, f"{task}: gain from adding a layer", f"change in {quantity(cumulative)}")
        bar_width = 0.8 / len(styles)
        for index, (series, style) in enumerate(styles.items()):
            bar_style = {
                "color": style["color"],
                "hatch": _HATCHES[index % len(_HATCHES)],
                "edgecolor": "white",
                "linewidth": 0,
            }
            shift = (index + 0.5) * bar_width - 0.4
            weights = rows[rows["series"] == series].groupby("mixed_layer")["weight"].mean()
            weight_axes.bar(weights.index + shift, weights, bar_width, label=series, **bar_style)
            gains = cumulative[(cumulative["series"] == series) & (cumulative["task"] == task)]
            gain_axes.bar(gains["layer"] + shift, gains["delta"], bar_width, **bar_style)
        gain_axes.set_xlim(weight_axes.get_xlim())
    legend_below(figure)
    site = ["model", "component", "head", "task", "probe"]
    mean_weights = full_mix.groupby([*site, "mixed_layer"], as_index=False, sort=False)["weight"].mean()
    gains_by_layer = cumulative[[*site, "layer", "delta"]]
    numbers = mean_weights.rename(columns={"mixed_layer": "layer"}).merge(gains_by_layer, how="outer")
    yield Plot("mixing", "Scalar mixing", "A mix at a layer uses that layer and all below it.", figure, numbers)


def transfer_figures(summaries: pd.DataFrame, settings: Mapping[str, str]) -> Iterator[Plot]:
    """Yield heatmaps of scores by training corpus and test corpus, from every run that has several test sets.

    `settings` has words for each run's settings, which tell apart runs that were trained on the same corpus.
    """
    if not len(summaries):
        return
    has_several_tests = summaries.groupby("run")["test"].transform("nunique") > 1
    table = main_curves(summaries[has_several_tests])
    if not len(table):
        return
    shares_corpus = table.groupby("corpus")["run"].transform("nunique") > 1
    table = table.assign(
        series=series_names(table, ("model", "component", "head", "probe")) + ", " + table["task"],
        score=table["accuracy"].fillna(table["r2"]),
        tested=table["test"].mask(table["test"] == "test", table["corpus"]),
        trained=table["corpus"].mask(shares_corpus, table["corpus"] + " " + table["run"].map(settings)),
    )
    table = table[table["seed"] == table.groupby(["run", "series"])["seed"].transform("min")]
    maps = []
    for series, rows in table.groupby("series", sort=False):
        maps += [(series, rows, column) for column in ("score", "auroc") if rows[column].notna().any()]
    width = max(5.0, 2 + 0.6 * table["tested"].nunique())
    height = 1.4 + 0.4 * table["trained"].nunique()
    figure, axes_list = panels(len(maps), columns=2, width=width, height=height)
    for axes, (series, rows, column) in zip(axes_list, maps, strict=False):
        cells = rows.set_index(["trained", "tested"]).rename_axis(["trained on", "tested on"])
        notes = ("layer " + cells["best_layer"].astype(str)).unstack()
        label = quantity(rows) if column == "score" else "AUROC"
        heatmap(axes, cells[column].unstack(), str(series), label, notes=notes, vmin=0, vmax=1)
    numbers = plotted(table, "trained", "tested", "best_layer", "accuracy", "r2", "auroc")
    yield Plot("transfer", "Transfer", "Each probe at its best layer, with its first seed.", figure, numbers)


def correlation_figures(scores: pd.DataFrame) -> Iterator[Plot]:
    """Yield heatmaps of the correlation between models' scores, if there are several models and tasks."""
    table = model_correlations(main_curves(scores)).dropna(subset="pearson")
    comparable = table.groupby(series_names(table, ("probe", "component", "head", "test")), sort=False)
    maps = [(series, rows) for series, rows in comparable if rows["model"].nunique() > 1]
    if not maps or scores["task"].nunique() < 2:
        return
    side = min(1.6 + 0.2 * table["model"].nunique(), 6)
    figure, axes_list = panels(
        len(maps), columns=2, width=side + 1 + max(map(inches, table["model"].unique())), height=side
    )
    for axes, (series, rows) in zip(axes_list, maps, strict=False):
        grid = rows.pivot(index="model", columns="other_model", values="pearson").rename_axis(index=None, columns=None)
        heatmap(axes, grid, series, "Pearson's r", cmap="RdBu_r", vmin=-1, vmax=1)
    yield Plot(
        "correlations", "Correlation between models", "Of their scores over tasks and relative depths.", figure, table
    )
