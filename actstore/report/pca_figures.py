"""Figures of one run's principal components."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from actstore.report.curves import is_per_head, main_curves, series_names
from actstore.report.drawing import Plot, by_layer, colours, heatmap, legend_below, panels

_SERIES = ("model", "component", "head", "task")
_CURVE_POINTS = 120


def pca_figures(dimensionality: pd.DataFrame, variance: pd.DataFrame) -> Iterator[Plot]:
    main = dimensionality[~is_per_head(dimensionality)]
    if len(main):
        yield _dimensionality(main.assign(series=series_names(main, _SERIES)))
        yield _variance(main_curves(dimensionality), variance)
    heads = dimensionality[is_per_head(dimensionality)]
    if len(heads):
        maps = heads.assign(head=heads["head"].astype(int)).groupby(series_names(heads, ("model", "task")), sort=False)
        figure, axes_list = panels(len(maps), columns=2, width=5.2, height=3.8)
        for axes, (series, rows) in zip(axes_list, maps, strict=False):
            heatmap(axes, rows.pivot(index="layer", columns="head", values="id90")[::-1], series, "ID90", digits=0)
        yield Plot("head-dimensionality", "Dimensionality of each head", "Components for 90% of the variance.", figure)


def _dimensionality(table: pd.DataFrame) -> Plot:
    curves = table.sort_values("layer", kind="stable").groupby("series", sort=False)
    figure, axes_list = panels(3)
    for axes, percent in zip(axes_list, (50, 70, 90), strict=True):
        by_layer(axes, f"ID{percent}", "components")
        for colour, (series, curve) in zip(colours(len(curves)), curves, strict=True):
            axes.plot(curve["layer"], curve[f"id{percent}"], marker="o", color=colour, label=series)
            if curve["outlier_rows"].any():
                label = f"{series} without outliers"
                axes.plot(
                    curve["layer"], curve[f"id{percent}_without_outliers"], linestyle="--", color=colour, label=label
                )
        axes.set_ylim(bottom=0)
    legend_below(figure)
    caption = "Components for 50%, 70% and 90% of the variance. Outliers have over ten times the median norm."
    return Plot("dimensionality", "Intrinsic dimensionality by layer", caption, figure)


def _variance(shown: pd.DataFrame, variance: pd.DataFrame) -> Plot:
    shown = shown.assign(series=series_names(shown, _SERIES))[[*_SERIES, "series"]].drop_duplicates()
    groups = variance.merge(shown).groupby("series", sort=False)
    figure, axes_list = panels(len(groups))
    for axes, (series, rows) in zip(axes_list, groups, strict=False):
        scale = ScalarMappable(Normalize(rows["layer"].min(), max(rows["layer"].max(), 1)), colormaps["viridis"])
        drawn = rows[rows["n_components"].isin(np.geomspace(1, rows["n_components"].max(), _CURVE_POINTS).round())]
        for layer, curve in drawn.groupby("layer"):
            axes.plot(curve["n_components"], curve["cumulative"], color=scale.to_rgba(layer), linewidth=1)
        axes.set(title=series, xscale="log", xlabel="components", ylabel="share of variance", ylim=(0, 1.02))
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.minorticks_off()
        figure.colorbar(scale, ax=axes, label="layer", ticks=MaxNLocator(integer=True), aspect=30)
    return Plot("variance", "Variance explained", "Cumulative, with all rows.", figure)
