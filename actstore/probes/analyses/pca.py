"""Principal components and intrinsic dimensionality, with and without massive rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.analysis.base import Output, PlannedResult, SavedArrays, table_with_key
from actstore.analysis.driver import analyse_store
from actstore.compute.jobs import Job
from actstore.figures.curves import is_per_head, main_curves, series_names
from actstore.figures.drawing import ROW_SERIES, Plot, heatmap, lines_by_layer, panels
from actstore.figures.listing import Listing
from actstore.messages import ActstoreError, notify
from actstore.options import format_numbers
from actstore.probes.data.sites import describe_model
from actstore.probes.fitting.bases.by_layer import LayerAnalysis, LayerRows
from actstore.probes.fitting.statistics.covariance import CovariancePass
from actstore.probes.fitting.statistics.passes import estimate_centre
from actstore.probes.fitting.statistics.spectra import PERCENTS, Decomposition, Spectrum, decompose, decompose_few_rows
from actstore.query.reading.outliers import OUTLIER_FACTOR
from actstore.query.store import Store
from actstore.results.saved import components_path
from actstore.results.view import Results
from actstore.store.io.files import Location

_OUTLIERS_NAMED, _CURVE_POINTS = 5, 120


def fit_pca(
    store: Store | Location, task: str | None = None, *, out: Location | None = None, **selection: Any
) -> Results:
    """Centred PCA of every selected model and layer. `results.dimensionality` has ID50, ID70 and ID90.

    Args:
        store: A store, or its path or URL.
        task: Use this task's examples. Default: every word, or every text where only texts were stored.
        out: A results folder to add to, which also gets the leading components. Default: a temporary one.
        **selection: Any field of `Selection`.
    """
    return analyse_store(Pca, store, out, task=task, **selection)


class Pca(LayerAnalysis):
    name, title = "pca", "Dimensionality"
    table, detail_tables = "dimensionality", ("variance",)

    def job(self, rows: LayerRows, gpu: int | None, spread: int) -> Job[Decomposition]:
        (pieces,) = rows.population.split_among_workers(1)
        subsets = (subset for subset, _ in (piece.load() for piece in pieces) if len(subset))
        first = next(subsets, None)
        if first is None or (len(first) < 2 and next(subsets, None) is None):
            raise ActstoreError(f"PCA needs at least 2 rows, and {rows.site.plan.label} has {len(first or ())} here.")
        sweep = CovariancePass(rows.features, estimate_centre(rows.features, first))
        memory, shares = 2 * sweep.moment_pass(first).memory, rows.population.split_among_workers(spread)
        if len(pieces) == 1 and len(first) < rows.features.width(first):
            return Job(partial(decompose_few_rows, sweep, pieces[0], gpu), memory=memory // 2)
        on_workers = [partial(sweep.on_host, gpu, share) for share in shares if len(shares) > 1]
        return Job(partial(decompose, sweep, pieces, gpu), on_workers, memory)

    def output(self, wanted: PlannedResult[LayerRows], result: Decomposition) -> Output:
        rows = wanted.subject
        outliers, forms = (
            rows.population.places(result.outliers),
            rows.population.forms(result.outliers[:_OUTLIERS_NAMED]),
        )
        output = super().output(
            wanted, [_numbers(*spectra, outliers, forms, result.n_rows) for spectra in result.views]
        )
        output.tables["variance"] = []
        for key, (spectrum, without) in zip(wanted.keys, result.views, strict=True):
            curves = {"cumulative": spectrum.cumulative, "cumulative_without_outliers": without.cumulative}
            output.tables["variance"].append(
                table_with_key(key, {"n_components": np.arange(len(spectrum.variance)) + 1, **curves})
            )
            arrays = {
                "mean": spectrum.mean,
                "components": spectrum.components.astype(np.float32),
                "explained_variance": spectrum.variance,
                "outliers": np.ascontiguousarray(outliers.to_numpy(np.int64)),
            }
            description = {**key, **describe_model(rows.site, [key["layer"]])}
            output.files.append(SavedArrays(components_path(key), arrays, description))
        return output

    def saved_files(self, key: dict[str, Any]) -> list[Path]:
        return [components_path(key)]

    def remark_on(self, results: Results) -> None:
        table = results.dimensionality
        for (model, component), rows in table[table["outlier_rows"] > 0].groupby(["model", "component"]):
            worst = rows.loc[rows["outlier_rows"].idxmax()]
            first = worst["outliers_first_in_text"]
            advice = f" {first:.0%} of them open their text: extracting with --bos avoids that." if first > 0.5 else ""
            notify(
                f"{model} {component} layers {format_numbers(set(rows['layer']))}: up to {worst['outlier_rows']:,} of "
                f"{worst['n_rows']:,} rows have over {OUTLIER_FACTOR} times the median norm "
                f"({worst['outlier_examples']}). Figures without them are given too.{advice}"
            )

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        table = results.table(cls.table, run=run)
        if len(whole := table[~is_per_head(table)]):
            figure = lines_by_layer(whole, {f"id{percent}": f"ID{percent}" for percent in PERCENTS}, "components")
            caption = "Components for 50%, 70% and 90% of the variance. Outliers have over ten times the median norm."
            yield Plot("dimensionality", "Intrinsic dimensionality by layer", caption, figure)
            yield _variance_plot(main_curves(table), results.table("variance", run=run))
        if len(heads := table[is_per_head(table)]):
            maps = heads.assign(head=heads["head"].astype(int)).groupby(
                series_names(heads, ("model", "task")), sort=False
            )
            figure, axes_list = panels(len(maps), columns=2, width=5.2, height=3.8)
            for axes, (series, rows) in zip(axes_list, maps, strict=False):
                heatmap(axes, rows.pivot(index="layer", columns="head", values="id90")[::-1], series, "ID90", digits=0)
            yield Plot(
                "head-dimensionality", "Dimensionality of each head", "Components for 90% of the variance.", figure
            )

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        for (model, component, task), of_site in rows.groupby(["model", "component", "task"], sort=False):
            columns = {"layer": "layer", **({"head": "head"} if of_site["head"].ne("").any() else {})}
            columns |= {"id50": "ID50", "id70": "ID70", "id90": "ID90", "outlier_rows": "outlier rows"}
            cells = {title: of_site[name].astype(str) for name, title in columns.items()}
            if of_site["outlier_rows"].any():
                without = of_site[[f"id{percent}_without_outliers" for percent in PERCENTS]]
                cells["without them"] = without.astype(str).agg(" / ".join, axis=1)
            first = of_site.iloc[0]
            caption = f"{first['n_rows']:,} rows of width {first['width']:,}"
            if first["extraction_where"]:
                caption += f"; extracted where {first['extraction_where']}"
            title = f"Dimensionality of {model} {component}"
            yield Listing(f"{title}, {task} examples" if task else title, caption, pd.DataFrame(cells))


def _numbers(
    spectrum: Spectrum, without: Spectrum, outliers: pd.DataFrame, forms: Sequence[str], n_rows: int
) -> dict[str, Any]:
    """`forms` are of the first few outliers."""
    first_in_text = outliers["start"] == 0 if "start" in outliers else np.zeros(0)
    return {
        **{f"id{percent}": spectrum.dimensionality(percent) for percent in PERCENTS},
        "outlier_rows": len(outliers),
        **{f"id{percent}_without_outliers": without.dimensionality(percent) for percent in PERCENTS},
        "outliers_first_in_text": first_in_text.mean() if len(first_in_text) else np.nan,
        "outlier_examples": "; ".join(
            f"text {text}: {form[:40]}" for text, form in zip(outliers["text"], forms, strict=False)
        ),
        "n_rows": n_rows,
        "width": len(spectrum.variance),
    }


def _variance_plot(shown: pd.DataFrame, variance: pd.DataFrame) -> Plot:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.ticker import MaxNLocator

    shown = shown.assign(series=series_names(shown, ROW_SERIES))[[*ROW_SERIES, "series"]].drop_duplicates()
    groups = variance.merge(shown).groupby("series", sort=False)
    figure, axes_list = panels(len(groups))
    for axes, (series, rows) in zip(axes_list, groups, strict=False):
        scale = ScalarMappable(Normalize(rows["layer"].min(), max(rows["layer"].max(), 1)), "viridis")
        drawn = rows[rows["n_components"].isin(np.geomspace(1, rows["n_components"].max(), _CURVE_POINTS).round())]
        for layer, curve in drawn.groupby("layer"):
            axes.plot(curve["n_components"], curve["cumulative"], color=scale.to_rgba(layer), linewidth=1)
        axes.set(title=series, xscale="log", xlabel="components", ylabel="share of variance", ylim=(0, 1.02))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        figure.colorbar(scale, ax=axes, label="layer", ticks=MaxNLocator(integer=True), aspect=30)
    return Plot("variance", "Variance explained", "Cumulative, with all rows.", figure)
