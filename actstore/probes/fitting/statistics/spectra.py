"""A layer's principal components, with and without its massive rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend, array_backend
from actstore.probes.data.pieces import Piece
from actstore.probes.fitting.statistics.covariance import CovariancePass, Swept
from actstore.probes.fitting.statistics.moments import Moments, row_products
from actstore.query.reading.outliers import find_outliers

SAVED_COMPONENTS = 50
PERCENTS = (50, 70, 90)
_MOST_ERROR = 1e-3  # that float32 products may cause in a variance, as a share of it
_MOST_SMALL = 0.01  # the share of variances that may be too small for that, such as one that a layer norm empties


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
class Decomposition:
    n_rows: int
    outliers: np.ndarray  # as the population numbers them
    views: list[tuple[Spectrum, Spectrum]]  # with and without the outliers


def decompose(sweep: CovariancePass, pieces: Sequence[Piece], gpu: int | None, *shares: Swept) -> Decomposition:
    """`shares` are the pieces' sums, where workers have made them."""
    with array_backend(gpu) as backend:
        swept = sweep.gathered(backend, shares) if shares else sweep.over(backend, pieces)
        found = _from_sums(backend, sweep, swept)
        if found is None:
            sweep = replace(sweep, may_round=False)
            found = _from_sums(backend, sweep, sweep.over(backend, pieces))
    assert found is not None
    return found


def decompose_few_rows(sweep: CovariancePass, piece: Piece, gpu: int | None) -> Decomposition:
    """For fewer rows than dimensions, whose products with each other have the same eigenvalues."""
    subset, numbers = piece.load()
    with array_backend(gpu) as backend:
        rows, moments, norms = sweep.moment_pass(subset).held(backend)
        massive, views = find_outliers(norms), []
        for view in range(sweep.features.views):
            columns = sweep.features.columns(subset, view)
            spectrum = without = _of_rows(backend, rows[:, columns], moments.mean[columns], SAVED_COMPONENTS)
            if len(massive):
                rest = rows[backend.xp.asarray(np.delete(np.arange(len(rows)), massive))][:, columns]
                shift = rest.sum(axis=0) / len(rest)
                without = _of_rows(backend, rest - shift, moments.mean[columns] + shift, 0)
            views.append((spectrum, without))
    return Decomposition(len(subset), numbers[massive], views)


def _from_sums(backend: ArrayBackend, sweep: CovariancePass, swept: Swept) -> Decomposition | None:
    """None where float32 products leave a figure in doubt."""
    accumulator, rest, outliers = swept.accumulator, None, [np.zeros(0, np.int64)]
    for subset, numbers in sweep.outliers(backend, swept):
        rest = rest or accumulator.copied(backend.xp.array)
        rest.remove(replace(sweep.moment_pass(subset), may_round=False).over(backend, slice(None)).accumulator)
        outliers.append(numbers)
    rounding = backend.to_host(accumulator.rounding).reshape(sweep.features.views, -1) / max(accumulator.count - 1, 1)
    without = _of_moments(backend, rest.finish(backend), n_components=0) if rest else None
    spectra = _of_moments(backend, accumulator.finish(backend), SAVED_COMPONENTS)
    views = list(zip(spectra, without or spectra, strict=True))
    if any(_is_in_doubt(one, errors) for both, errors in zip(views, rounding, strict=True) for one in both):
        return None
    return Decomposition(accumulator.count, np.sort(np.concatenate(outliers)), views)


def _is_in_doubt(spectrum: Spectrum, rounding: np.ndarray) -> bool:
    """A variance is off by about a column's rounding, and their sum by at most that of all columns."""
    if not rounding.any():
        return False
    margins = np.abs(spectrum.cumulative[:, None] - np.array(PERCENTS) / 100) * spectrum.variance.sum()
    are_small = _MOST_ERROR * spectrum.variance < np.median(rounding)
    return bool(are_small.mean() > _MOST_SMALL or not margins.min() > 2 * rounding.sum())


def _of_moments(backend: ArrayBackend, moments: Moments, n_components: int) -> list[Spectrum]:
    means = np.split(backend.to_host(moments.mean), len(moments.scatters))
    return [
        _spectrum(mean, *backend.eigen(scatter, min(n_components, len(scatter))), moments.count)
        for scatter, mean in zip(moments.scatters, means, strict=True)
    ]


def _of_rows(backend: ArrayBackend, centred: Array, mean: Array, n_components: int) -> Spectrum:
    (count, width), wanted = centred.shape, min(n_components, centred.shape[1])
    values, vectors = backend.eigen(row_products(backend, centred), min(wanted, count))
    components = np.random.default_rng(0).normal(size=(wanted, width))  # those beyond the rows' span are arbitrary
    if spanned := np.count_nonzero(values[: len(vectors)] > 1e-12 * values[0]):
        components[:spanned] = backend.to_host(backend.xp.asarray(vectors[:spanned]) @ centred)
    components = np.linalg.qr(components.T)[0].T if wanted else components
    return _spectrum(backend.to_host(mean), np.pad(values, (0, width - count)), components, count)


def _spectrum(mean: np.ndarray, values: np.ndarray, components: np.ndarray, count: int) -> Spectrum:
    # An eigenvector's sign is arbitrary: make its largest entry positive, as scikit-learn does.
    signs = np.sign(np.take_along_axis(components, np.abs(components).argmax(axis=1)[:, None], axis=1))
    return Spectrum(mean, values.clip(0) / max(count - 1, 1), components * signs)
