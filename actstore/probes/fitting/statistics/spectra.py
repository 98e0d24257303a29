"""Computes the PCA of a layer twice: of all its rows, and without the outliers (rows with massive activations)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend, array_backend
from actstore.probes.data.pieces import Piece
from actstore.probes.fitting.statistics.covariance import CovariancePass, CovarianceSums
from actstore.probes.fitting.statistics.moments import Moments, row_products
from actstore.query.reading.outliers import find_outliers

SAVED_COMPONENTS = 50
PERCENTS = (50, 70, 90)  # the shares of variance whose dimensionality is reported
_MAX_RELATIVE_ERROR = 1e-3  # that float32 products may cause in a component's variance
_MAX_INEXACT_SHARE = 0.01  # of components that may miss that bound, such as one that a layer norm empties


@dataclass(frozen=True)
class Spectrum:
    """The PCA of one set of rows."""

    mean: np.ndarray  # (width,)
    variance: np.ndarray  # (width,): the variance along every component, largest first
    components: np.ndarray  # (n_components, width): only the first few

    @property
    def cumulative(self) -> np.ndarray:
        """Return the cumulative explained variance ratio, which is NaN if the rows do not vary."""
        total = self.variance.sum()
        return np.cumsum(self.variance) / total if total > 0 else np.full(len(self.variance), np.nan)

    def dimensionality(self, percent: int) -> int:
        """Return the fewest components that explain this share of the variance, or 0 if the rows do not vary."""
        if not self.variance.any():
            return 0
        return int(np.searchsorted(self.cumulative, percent / 100 - 1e-12)) + 1


@dataclass(frozen=True)
class Decomposition:
    """The PCA of every view of one layer."""

    n_rows: int
    outliers: np.ndarray  # their example ids, as `Piece.load` numbers the examples
    views: list[tuple[Spectrum, Spectrum]]  # for each view, the PCA with and without the outliers


def decompose(
    covariance_pass: CovariancePass, pieces: Sequence[Piece], gpu: int | None, *shares: CovarianceSums
) -> Decomposition:
    """Compute PCA from the eigendecomposition of the rows' scatter matrix.

    `shares` are the pieces' sums, if workers have made them. If float32 products prove too inexact, the pieces are
    read again in float64.
    """
    with array_backend(gpu) as backend:
        sums = covariance_pass.merge_shares(backend, shares) if shares else covariance_pass.sum_pieces(backend, pieces)
        decomposition = _decompose_sums(backend, covariance_pass, sums)
        if decomposition is None:
            float64_pass = replace(covariance_pass, allow_float32=False)
            decomposition = _decompose_sums(backend, float64_pass, float64_pass.sum_pieces(backend, pieces))
    assert decomposition is not None
    return decomposition


def decompose_few_rows(covariance_pass: CovariancePass, piece: Piece, gpu: int | None) -> Decomposition:
    """Compute PCA in memory, from the `(rows, rows)` Gram matrix. This is faster with fewer rows than dimensions."""
    features = covariance_pass.features
    subset, example_ids = piece.load()
    views = []
    with array_backend(gpu) as backend:
        centred, moments, norms = covariance_pass.moment_pass(subset).load_centred(backend)
        outliers = find_outliers(norms)
        for view in range(features.views):
            columns = features.columns(subset, view)
            with_outliers = _spectrum_from_rows(backend, centred[:, columns], moments.mean[columns], SAVED_COMPONENTS)
            without_outliers = with_outliers
            if len(outliers):
                inlier_rows = backend.xp.asarray(np.delete(np.arange(len(centred)), outliers))
                inliers = centred[inlier_rows][:, columns]
                shift = inliers.sum(axis=0) / len(inliers)
                without_outliers = _spectrum_from_rows(backend, inliers - shift, moments.mean[columns] + shift, 0)
            views.append((with_outliers, without_outliers))
    return Decomposition(len(subset), example_ids[outliers], views)


def _decompose_sums(
    backend: ArrayBackend, covariance_pass: CovariancePass, sums: CovarianceSums
) -> Decomposition | None:
    """Compute PCA from a finished pass, or return None if its float32 products are too inexact.

    For the PCA without outliers, only the outliers are read again, and their sums are subtracted.
    """
    all_rows = sums.accumulator
    inliers = None
    outlier_ids = [np.zeros(0, np.int64)]
    for subset, example_ids in covariance_pass.outliers(backend, sums):
        if inliers is None:
            inliers = all_rows.copied(backend.xp.array)
        outlier_pass = replace(covariance_pass.moment_pass(subset), allow_float32=False)
        inliers.remove(outlier_pass.sum_rows(backend).accumulator)
        outlier_ids.append(example_ids)

    scatter_rounding = backend.to_host(all_rows.rounding).reshape(covariance_pass.features.views, -1)
    variance_rounding = scatter_rounding / max(all_rows.count - 1, 1)
    without_outliers = None
    if inliers is not None:
        without_outliers = _spectra_from_moments(backend, inliers.finish(backend), n_components=0)
    with_outliers = _spectra_from_moments(backend, all_rows.finish(backend), SAVED_COMPONENTS)
    views = list(zip(with_outliers, without_outliers or with_outliers, strict=True))
    for spectra, rounding in zip(views, variance_rounding, strict=True):
        if any(_is_too_inexact(spectrum, rounding) for spectrum in spectra):
            return None
    return Decomposition(all_rows.count, np.sort(np.concatenate(outlier_ids)), views)


def _is_too_inexact(spectrum: Spectrum, rounding: np.ndarray) -> bool:
    """Tell whether rounding could spoil too many variances, or change a reported dimensionality.

    `rounding` is the likely error in each column's variance. A component's variance is off by about one column's
    error, and a sum of variances by at most that of all columns.
    """
    if not rounding.any():
        return False
    is_inexact = _MAX_RELATIVE_ERROR * spectrum.variance < np.median(rounding)
    if is_inexact.mean() > _MAX_INEXACT_SHARE:
        return True
    # How far each cumulative variance is from each of the reported shares.
    margins = np.abs(spectrum.cumulative[:, None] - np.array(PERCENTS) / 100) * spectrum.variance.sum()
    dimensionalities_are_certain = margins.min() > 2 * rounding.sum()
    return not dimensionalities_are_certain


def _spectra_from_moments(backend: ArrayBackend, moments: Moments, n_components: int) -> list[Spectrum]:
    """Return the PCA of each view, from the eigendecomposition of its scatter matrix."""
    means = np.split(backend.to_host(moments.mean), len(moments.scatters))
    spectra = []
    for scatter, mean in zip(moments.scatters, means, strict=True):
        eigenvalues, components = backend.eigen(scatter, min(n_components, len(scatter)))
        spectra.append(_make_spectrum(mean, eigenvalues, components, moments.count))
    return spectra


def _spectrum_from_rows(backend: ArrayBackend, centred: Array, mean: Array, n_components: int) -> Spectrum:
    """Return the PCA of the centred `(rows, width)` matrix `X`, which has fewer rows than columns.

    `X @ X.T` has the same nonzero eigenvalues as the scatter matrix, and its eigenvector `u` gives the component
    `u @ X`. Components beyond the rows' span are arbitrary, so they start as random vectors. QR makes all orthonormal.
    """
    n_rows, width = centred.shape
    n_components = min(n_components, width)
    eigenvalues, eigenvectors = backend.eigen(row_products(backend, centred), min(n_components, n_rows))
    components = np.random.default_rng(0).normal(size=(n_components, width))
    rank = np.count_nonzero(eigenvalues[: len(eigenvectors)] > 1e-12 * eigenvalues[0])
    if rank:
        components[:rank] = backend.to_host(backend.xp.asarray(eigenvectors[:rank]) @ centred)
    if n_components:
        components = np.linalg.qr(components.T)[0].T
    return _make_spectrum(backend.to_host(mean), np.pad(eigenvalues, (0, width - n_rows)), components, n_rows)


def _make_spectrum(mean: np.ndarray, eigenvalues: np.ndarray, components: np.ndarray, n_rows: int) -> Spectrum:
    """Turn a scatter matrix's eigenvalues into variances, and fix the sign of each component."""
    # An eigenvector's sign is arbitrary: make its largest entry positive, as scikit-learn does.
    largest = np.abs(components).argmax(axis=1)
    signs = np.sign(np.take_along_axis(components, largest[:, None], axis=1))
    return Spectrum(mean, eigenvalues.clip(0) / max(n_rows - 1, 1), components * signs)
