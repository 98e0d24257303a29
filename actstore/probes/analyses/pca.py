"""Principal components and intrinsic dimensionality, with and without massive rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.compute.arrays import ArrayBackend, array_backend
from actstore.compute.jobs import Job
from actstore.messages import ActstoreError, notify, without_repeated_notices
from actstore.options import format_numbers
from actstore.probes.data.sites import describe_model
from actstore.probes.fitting.analysis import Analysis, SiteRows
from actstore.probes.fitting.moments import Moments
from actstore.probes.fitting.passes import MomentPass, Tally
from actstore.probes.fitting.recording import keyed
from actstore.probes.settings import Selection
from actstore.query.outliers import OUTLIER_FACTOR, find_outliers
from actstore.query.store import Store
from actstore.results.folder import ResultsFolder
from actstore.results.saved import components_path, save_arrays
from actstore.results.view import Results
from actstore.store.files import Location

SAVED_COMPONENTS = 50
_PERCENTS = (50, 70, 90)
_OUTLIERS_NAMED = 5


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
class _Layer:
    outliers: np.ndarray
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
    with without_repeated_notices():
        analysis = Analysis("pca", "dimensionality", store, task, out, Selection(**selection))
        results = analysis.run_by_layer(_job, partial(_record, analysis.folder))
        _mention_outliers(results.dimensionality)
    return results


def _job(rows: SiteRows, layer: int, gpu: int | None, spread: int) -> Job[_Layer]:
    if len(rows.subset) < 2:
        raise ActstoreError(f"PCA needs at least 2 rows, and {rows.site.plan.label} has {len(rows.subset)} here.")
    statistics = MomentPass(rows.features[layer], rows.subset)
    return Job(partial(_decompose, statistics, gpu), statistics.shares(gpu, spread), 2 * statistics.memory)


def _decompose(statistics: MomentPass, gpu: int | None, *shares: Tally) -> _Layer:
    with array_backend(gpu) as backend:
        accumulator, norms = statistics.tally(backend, shares)
        outliers = find_outliers(norms)
        without = None
        if len(outliers):
            rest = accumulator.copied(backend.xp.array)
            rest.remove(statistics.over(backend, outliers).accumulator)
            without = _spectra(backend, rest.finish(backend), n_components=0)
        spectra = _spectra(backend, accumulator.finish(backend), SAVED_COMPONENTS)
    return _Layer(outliers, list(zip(spectra, without or spectra, strict=True)))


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


def _record(folder: ResultsFolder, rows: SiteRows, layer: int, result: _Layer) -> None:
    figures, variances = [], []
    outliers = rows.positions[result.outliers]
    for key, (spectrum, without) in zip(rows.keys, result.views, strict=True):
        key = {**key, "layer": layer}
        figures.append(
            {
                **key,
                **{f"id{percent}": spectrum.dimensionality(percent) for percent in _PERCENTS},
                "outlier_rows": len(outliers),
                **{f"id{percent}_without_outliers": without.dimensionality(percent) for percent in _PERCENTS},
                **_describe_outliers(rows, outliers),
                "n_rows": len(rows.subset),
                "width": len(spectrum.variance),
                "extraction_where": rows.site.plan.recipe.where,
            }
        )
        curves = {"cumulative": spectrum.cumulative, "cumulative_without_outliers": without.cumulative}
        variances.append(keyed(key, {"n_components": np.arange(len(spectrum.variance)) + 1, **curves}))
        arrays = {
            "mean": spectrum.mean,
            "components": np.asarray(spectrum.components, np.float32),
            "explained_variance": spectrum.variance,
            "outliers": rows.locations(outliers),
        }
        save_arrays(components_path(folder.path, key), arrays, {**key, **describe_model(rows.site)})
    folder.add(variance=pd.concat(variances), dimensionality=pd.DataFrame(figures))


def _describe_outliers(rows: SiteRows, outliers: np.ndarray) -> dict[str, Any]:
    examples = rows.sample.examples.take(outliers)
    named = examples.take(np.arange(min(len(outliers), _OUTLIERS_NAMED)))
    first_in_text = examples.parts[0].start == 0 if examples.parts else np.zeros(0)
    return {
        "outliers_first_in_text": first_in_text.mean() if len(first_in_text) else np.nan,
        "outlier_examples": "; ".join(
            f"text {text}: {form[:40]}" for text, form in zip(named.text, named.forms(), strict=True)
        ),
    }


def _mention_outliers(table: pd.DataFrame) -> None:
    for (model, component), rows in table[table["outlier_rows"] > 0].groupby(["model", "component"]):
        worst = rows.loc[rows["outlier_rows"].idxmax()]
        first = worst["outliers_first_in_text"]
        advice = f" {first:.0%} of them open their text: extracting with --bos avoids that." if first > 0.5 else ""
        notify(
            f"{model} {component} layers {format_numbers(set(rows['layer']))}: up to {worst['outlier_rows']:,} of "
            f"{worst['n_rows']:,} rows have over {OUTLIER_FACTOR} times the median norm "
            f"({worst['outlier_examples']}). Figures without them are given too.{advice}"
        )
