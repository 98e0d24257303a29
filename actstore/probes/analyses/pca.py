"""Principal components and intrinsic dimensionality, with and without massive rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.compute.arrays import ArrayBackend, array_backend
from actstore.compute.jobs import Job
from actstore.figures.curves import is_per_head, main_curves, series_names
from actstore.figures.drawing import ROW_SERIES, Plot, heatmap, lines_by_layer, panels
from actstore.figures.listing import Listing
from actstore.messages import ActstoreError, notify
from actstore.options import format_numbers
from actstore.probes.analyses import analyse
from actstore.probes.data.pieces import Piece
from actstore.probes.data.sites import describe_model
from actstore.probes.fitting.analysis import Output, SavedArrays, Wanted, keyed
from actstore.probes.fitting.by_layer import LayerAnalysis, LayerRows
from actstore.probes.fitting.moments import Moments
from actstore.probes.fitting.passes import origin_of
from actstore.probes.fitting.sweeps import Sweep, Swept
from actstore.query.outliers import OUTLIER_FACTOR
from actstore.query.store import Store
from actstore.results.saved import components_path
from actstore.results.view import Results
from actstore.store.files import Location

SAVED_COMPONENTS = 50
_PERCENTS = (50, 70, 90)
_OUTLIERS_NAMED, _CURVE_POINTS = 5, 120


@dataclass(frozen=True)
class Spectrum:
    mean: np.ndarray
    variance: np.ndarray  # of every component, largest first
    components: np.ndarray

    @property
    def cumulative(self) -> np.ndarray:
        total = self.variance.sum()
        return np.cumsum(self.variance) / total if total > 0 else np.full(len(self.variance), np.nan)

    def dimensionality(self, percent: int) -> int:
        """The fewest components that reach this share of the variance: none where rows do not vary."""
        return int(np.searchsorted(self.cumulative, percent / 100 - 1e-12)) + 1 if self.variance.any() else 0


@dataclass(frozen=True)
class _Decomposition:
    n_rows: int
    outliers: np.ndarray  # as the population numbers them
    views: list[tuple[Spectrum, Spectrum]]  # with and without the outliers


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
    return analyse(Pca.name, store, out, task=task, **selection)


class Pca(LayerAnalysis):
    name, title = "pca", "Dimensionality"
    table, detail_tables = "dimensionality", ("variance",)

    def job(self, rows: LayerRows, gpu: int | None, spread: int) -> Job[_Decomposition]:
        (pieces,) = rows.population.shared_out(1)
        first = next((subset for subset, _ in (piece.load() for piece in pieces) if len(subset)), None)
        if first is None:
            raise _too_few_rows(rows.site.plan.label, 0)
        sweep, shares = Sweep(rows.features, origin_of(rows.features, first)), rows.population.shared_out(spread)
        finish = partial(_decompose, sweep, rows.site.plan.label, [] if len(shares) > 1 else pieces, gpu)
        on_workers = [partial(sweep.on_host, gpu, share) for share in shares if len(shares) > 1]
        return Job(finish, on_workers, 2 * sweep.moment_pass(first).memory)

    def output(self, wanted: Wanted[LayerRows], result: _Decomposition) -> Output:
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
                keyed(key, {"n_components": np.arange(len(spectrum.variance)) + 1, **curves})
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
            figure = lines_by_layer(whole, {f"id{percent}": f"ID{percent}" for percent in _PERCENTS}, "components")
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
                without = of_site[[f"id{percent}_without_outliers" for percent in _PERCENTS]]
                cells["without them"] = without.astype(str).agg(" / ".join, axis=1)
            first = of_site.iloc[0]
            caption = f"{first['n_rows']:,} rows of width {first['width']:,}"
            if first["extraction_where"]:
                caption += f"; extracted where {first['extraction_where']}"
            title = f"Dimensionality of {model} {component}"
            yield Listing(f"{title}, {task} examples" if task else title, caption, pd.DataFrame(cells))


def _decompose(sweep: Sweep, label: str, pieces: Sequence[Piece], gpu: int | None, *shares: Swept) -> _Decomposition:
    with array_backend(gpu) as backend:
        swept = sweep.gathered(backend, shares) if shares else sweep.over(backend, pieces)
        accumulator, rest, outliers = swept.accumulator, None, [np.zeros(0, np.int64)]
        if accumulator.count < 2:
            raise _too_few_rows(label, accumulator.count)
        for subset, numbers in sweep.outliers(backend, swept):
            rest = rest or accumulator.copied(backend.xp.array)
            rest.remove(sweep.moment_pass(subset).over(backend, slice(None)).accumulator)
            outliers.append(numbers)
        without = _spectra(backend, rest.finish(backend), n_components=0) if rest else None
        spectra = _spectra(backend, accumulator.finish(backend), SAVED_COMPONENTS)
    views = list(zip(spectra, without or spectra, strict=True))
    return _Decomposition(accumulator.count, np.sort(np.concatenate(outliers)), views)


def _too_few_rows(label: str, count: int) -> ActstoreError:
    return ActstoreError(f"PCA needs at least 2 rows, and {label} has {count} here.")


def _spectra(backend: ArrayBackend, moments: Moments, n_components: int) -> list[Spectrum]:
    spectra = []
    for scatter, mean in zip(
        moments.scatters, np.split(backend.to_host(moments.mean), len(moments.scatters)), strict=True
    ):
        values, components = backend.eigen(scatter, min(n_components, len(scatter)))
        # An eigenvector's sign is arbitrary: make its largest entry positive, as scikit-learn does.
        components *= np.sign(np.take_along_axis(components, np.abs(components).argmax(axis=1)[:, None], axis=1))
        spectra.append(Spectrum(mean, values.clip(0) / max(moments.count - 1, 1), components))
    return spectra


def _numbers(
    spectrum: Spectrum, without: Spectrum, outliers: pd.DataFrame, forms: Sequence[str], n_rows: int
) -> dict[str, Any]:
    """`forms` are of the first few outliers."""
    first_in_text = outliers["start"] == 0 if "start" in outliers else np.zeros(0)
    return {
        **{f"id{percent}": spectrum.dimensionality(percent) for percent in _PERCENTS},
        "outlier_rows": len(outliers),
        **{f"id{percent}_without_outliers": without.dimensionality(percent) for percent in _PERCENTS},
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
    from matplotlib.ticker import MaxNLocator, ScalarFormatter

    shown = shown.assign(series=series_names(shown, ROW_SERIES))[[*ROW_SERIES, "series"]].drop_duplicates()
    groups = variance.merge(shown).groupby("series", sort=False)
    figure, axes_list = panels(len(groups))
    for axes, (series, rows) in zip(axes_list, groups, strict=False):
        scale = ScalarMappable(Normalize(rows["layer"].min(), max(rows["layer"].max(), 1)), "viridis")
        drawn = rows[rows["n_components"].isin(np.geomspace(1, rows["n_components"].max(), _CURVE_POINTS).round())]
        for layer, curve in drawn.groupby("layer"):
            axes.plot(curve["n_components"], curve["cumulative"], color=scale.to_rgba(layer), linewidth=1)
        axes.set(title=series, xscale="log", xlabel="components", ylabel="share of variance", ylim=(0, 1.02))
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.minorticks_off()
        figure.colorbar(scale, ax=axes, label="layer", ticks=MaxNLocator(integer=True), aspect=30)
    return Plot("variance", "Variance explained", "Cumulative, with all rows.", figure)
