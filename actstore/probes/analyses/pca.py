"""Principal components and intrinsic dimensionality of each layer, with and without its outlier rows.

ID50, ID70 and ID90 are the fewest components that explain 50%, 70% and 90% of the variance. An outlier row has over
`OUTLIER_FACTOR` times the median norm. `probes/fitting/statistics/spectra.py` does the decomposition itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.analysis.base import Output, PlannedResult, SavedArrays, table_with_key
from actstore.analysis.driver import analyse_store
from actstore.compute.jobs import Job
from actstore.figures.curves import (
    by_layer_in_papers,
    head_in_words,
    is_per_head,
    main_curves,
    names_in_papers,
    plotted,
    series_names,
)
from actstore.figures.drawing import ROW_SERIES, Plot, head_map_size, heatmap, lines_by_layer, panels
from actstore.figures.listing import Listing
from actstore.messages import ActstoreError
from actstore.options import format_numbers
from actstore.probes.data.pieces import Piece
from actstore.probes.data.sites import describe_model
from actstore.probes.fitting.bases.by_layer import LayerAnalysis, LayerRows
from actstore.probes.fitting.statistics.covariance import CovariancePass
from actstore.probes.fitting.statistics.passes import estimate_centre
from actstore.probes.fitting.statistics.spectra import PERCENTS, Decomposition, Spectrum, decompose, decompose_few_rows
from actstore.query.reading.features import Subset
from actstore.query.reading.kept import LayerReads
from actstore.query.reading.outliers import OUTLIER_FACTOR
from actstore.query.store import Store
from actstore.results.saved import components_path
from actstore.results.view import Results
from actstore.spellings import singular_or_plural
from actstore.store.io.files import Location

_OUTLIERS_NAMED = 5
_POINTS_PER_CURVE = 120


@singular_or_plural
def fit_pca(
    store: Store | Location, task: str | None = None, *, out: Location | None = None, **selection: Any
) -> Results:
    """Fit a centred PCA to every selected model and layer. `results.dimensionality` has ID50, ID70 and ID90.

    Args:
        store: A store, or its path or URL.
        task: Use this task's examples. Default: every word, or every text where only texts were stored.
        out: A results folder to add to, which also gets the leading components. Default: a temporary one.
        **selection: Any field of `Selection`.
    """
    return analyse_store(Pca, store, out, task=task, **selection)


class Pca(LayerAnalysis):
    """The analysis behind `fit_pca` and `actstore pca`."""

    name = "pca"
    title = "Dimensionality"
    table = "dimensionality"
    detail_tables = ("variance",)

    def job(self, rows: LayerRows, gpu: int | None, spread: int) -> Job[Decomposition]:
        """Make the job that decomposes one layer. Up to `spread` workers each sum the covariance of some of its rows.

        If there are fewer rows than dimensions, the job decomposes the rows' smaller Gram matrix instead.
        """
        (pieces,) = rows.population.split_among_workers(1)
        first_subset = _first_rows(pieces, rows.site.plan.label)
        covariance = CovariancePass(rows.features, estimate_centre(rows.features, first_subset))
        pass_memory = covariance.moment_pass(first_subset).memory
        reads = LayerReads(rows.features, [first_subset] if len(pieces) == 1 else [])
        if len(pieces) == 1 and len(first_subset) < rows.features.width(first_subset):
            return Job(partial(decompose_few_rows, covariance, pieces[0], gpu), memory=pass_memory, reads=reads)
        pieces_by_worker = rows.population.split_among_workers(spread)
        shares = []
        if len(pieces_by_worker) > 1:
            shares = [partial(covariance.on_host, gpu, worker_pieces) for worker_pieces in pieces_by_worker]
        return Job(partial(decompose, covariance, pieces, gpu), shares, 2 * pass_memory, reads=reads)

    def output(self, planned: PlannedResult[LayerRows], result: Decomposition) -> Output:
        """Record each view's row of `dimensionality`, its curve of cumulative `variance`, and its components."""
        rows = planned.subject
        outliers = rows.population.places(result.outliers)
        outlier_forms = rows.population.forms(result.outliers[:_OUTLIERS_NAMED])
        numbers = [
            _dimensionality_row(spectrum, without_outliers, outliers, outlier_forms, result.n_rows)
            for spectrum, without_outliers in result.views
        ]
        output = super().output(planned, numbers)
        output.tables["variance"] = []
        for key, (spectrum, without_outliers) in zip(planned.keys, result.views, strict=True):
            curves = {
                "n_components": np.arange(len(spectrum.variance)) + 1,
                "cumulative": spectrum.cumulative,
                "cumulative_without_outliers": without_outliers.cumulative,
            }
            output.tables["variance"].append(table_with_key(key, curves))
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

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        """Give the range of each site's dimensionality."""
        for series, site_rows in rows.groupby(series_names(rows, ("model", "component", "task")), sort=False):
            ends = []
            for index in (site_rows["id90"].idxmin(), site_rows["id90"].idxmax()):
                row = site_rows.loc[index]
                head = f", {head_in_words(row['layer'], row['head'])}" if row["head"] else ""
                ends.append(f"{row['id90']:,} at layer {row['layer']}{head}")
            width = site_rows["width"].iloc[0]
            yield f"{series}: of {width:,} components, 90% of the variance takes {', and '.join(dict.fromkeys(ends))}."

    @classmethod
    def caveats(cls, rows: pd.DataFrame, settings: Mapping[str, Any]) -> Iterator[str]:
        """Tell of each model and component that has outlier rows."""
        for (model, component), found in rows[rows["outlier_rows"] > 0].groupby(["model", "component"]):
            worst = found.loc[found["outlier_rows"].idxmax()]
            message = (
                f"{model} {component} layers {format_numbers(set(found['layer']))}: up to {worst['outlier_rows']:,} of "
                f"{worst['n_rows']:,} rows have over {OUTLIER_FACTOR} times the median norm "
                f"({worst['outlier_examples']}). Figures without them are given too."
            )
            share_first = worst["outliers_first_in_text"]
            if share_first > 0.5:
                message += f" {share_first:.0%} of them open their text: extracting with --bos avoids that."
            yield message

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        """Plot whole layers' dimensionality and explained variance, and a heatmap for any results of single heads."""
        table = results.table(cls.table, run=run)
        layer_rows = table[~is_per_head(table)]
        head_rows = table[is_per_head(table)]
        if len(layer_rows):
            figure = lines_by_layer(layer_rows, {f"id{percent}": f"ID{percent}" for percent in PERCENTS}, "components")
            caption = "Components for 50%, 70% and 90% of the variance. Outliers have over ten times the median norm."
            numbers = plotted(layer_rows, *layer_rows.filter(regex="^id[0-9]").columns)
            yield Plot("dimensionality", "Intrinsic dimensionality by layer", caption, figure, numbers)
            yield _plot_variance(main_curves(table), results.table("variance", run=run))
        if len(head_rows):
            yield _plot_heads(head_rows)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        """List the dimensionality by layer for each model, component and task, and also without any outliers."""
        for (model, component, task), site_rows in rows.groupby(["model", "component", "task"], sort=False):
            cells = {"layer": site_rows["layer"].astype(str)}
            if site_rows["head"].ne("").any():
                cells |= {"head": site_rows["head"], **names_in_papers(site_rows)}
            headings = {"id50": "ID50", "id70": "ID70", "id90": "ID90", "outlier_rows": "outlier rows"}
            cells |= {heading: site_rows[column].astype(str) for column, heading in headings.items()}
            if site_rows["outlier_rows"].any():
                without_outliers = site_rows[[f"id{percent}_without_outliers" for percent in PERCENTS]]
                cells["without them"] = without_outliers.astype(str).agg(" / ".join, axis=1)

            first = site_rows.iloc[0]
            caption = f"{first['n_rows']:,} rows of width {first['width']:,}"
            if first["extraction_where"]:
                caption += f"; extracted where {first['extraction_where']}"
            title = f"Dimensionality of {model} {component}"
            if task:
                title += f", {task} examples"
            yield Listing(title, caption, pd.DataFrame(cells))


def _first_rows(pieces: Sequence[Piece], model: str) -> Subset:
    """Return the rows of the first piece that has any. Refuse if all the pieces together have fewer than two."""
    first = None
    n_rows = 0
    for piece in pieces:
        subset, _ = piece.load()
        n_rows += len(subset)
        if first is None and len(subset):
            first = subset
        if first is not None and n_rows >= 2:
            return first
    raise ActstoreError(f"PCA needs at least 2 rows, and {model} has {n_rows} here.")


def _dimensionality_row(
    spectrum: Spectrum, without_outliers: Spectrum, outliers: pd.DataFrame, outlier_forms: Sequence[str], n_rows: int
) -> dict[str, Any]:
    """Return one view's numbers for `dimensionality.csv`.

    `outliers` has each outlier's `text` and, unless it is a whole text, its `start`. `outlier_forms` are the strings of
    the first few.
    """
    share_first_in_text = np.nan
    if "start" in outliers and len(outliers):
        share_first_in_text = (outliers["start"] == 0).mean()
    examples = [f"text {text}: {form[:40]}" for text, form in zip(outliers["text"], outlier_forms, strict=False)]
    return {
        **{f"id{percent}": spectrum.dimensionality(percent) for percent in PERCENTS},
        "outlier_rows": len(outliers),
        **{f"id{percent}_without_outliers": without_outliers.dimensionality(percent) for percent in PERCENTS},
        "outliers_first_in_text": share_first_in_text,
        "outlier_examples": "; ".join(examples),
        "n_rows": n_rows,
        "width": len(spectrum.variance),
    }


def _plot_heads(head_rows: pd.DataFrame) -> Plot:
    """Draw a heatmap of ID90 by layer and head, for each model and task."""
    series_of_rows = series_names(head_rows, ("model", "task"))
    groups = head_rows.assign(head=head_rows["head"].astype(int)).groupby(series_of_rows, sort=False)
    figure, axes_list = panels(len(groups), **head_map_size(head_rows))
    for axes, (series, rows) in zip(axes_list, groups, strict=False):
        grid = rows.pivot(index="layer", columns="head", values="id90")[::-1]
        heatmap(axes, by_layer_in_papers(grid), series, "ID90", digits=0)
    caption = "Components for 90% of the variance."
    return Plot("head-dimensionality", "Dimensionality of each head", caption, figure, plotted(head_rows, "id90"))


def _plot_variance(dimensionality: pd.DataFrame, variance: pd.DataFrame) -> Plot:
    """Plot cumulative variance against the number of components, with a line for each layer.

    There is a panel for each site and task that has rows in `dimensionality`.
    """
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.ticker import MaxNLocator

    named = dimensionality.assign(series=series_names(dimensionality, ROW_SERIES))
    sites = named[[*ROW_SERIES, "series"]].drop_duplicates()
    groups = variance.merge(sites).groupby("series", sort=False)
    figure, axes_list = panels(len(groups), columns=2)
    numbers = []
    for axes, (series, rows) in zip(axes_list, groups, strict=False):
        layer_colours = ScalarMappable(Normalize(rows["layer"].min(), max(rows["layer"].max(), 1)), "viridis")
        # The axis is logarithmic, so evenly spaced points on it are enough.
        drawn_counts = np.geomspace(1, rows["n_components"].max(), _POINTS_PER_CURVE).round()
        drawn = rows[rows["n_components"].isin(drawn_counts)]
        numbers.append(plotted(drawn, "n_components", "cumulative"))
        for layer, curve in drawn.groupby("layer"):
            axes.plot(curve["n_components"], curve["cumulative"], color=layer_colours.to_rgba(layer), linewidth=1)
        axes.set(title=series, xscale="log", xlabel="components", ylabel="share of variance", ylim=(0, 1.02))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        figure.colorbar(layer_colours, ax=axes, label="layer", ticks=MaxNLocator(integer=True), aspect=30)
    return Plot("variance", "Variance explained", "Cumulative, with all rows.", figure, pd.concat(numbers))
