"""The linear systems of ridge at one layer: in the space of the columns, or of the rows where those are fewer."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np

from actstore.compute.arrays import WIDEST_SYMMETRIC, Array, ArrayBackend
from actstore.groups import blocks
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.problem import TRAIN, Work
from actstore.probes.fitting.statistics.moments import Moments, Outputs, add_outer, dense_weights, row_products
from actstore.probes.methods.linear import LinearMap, Predictor
from actstore.probes.methods.many_classes import WhitenedClasses, Whitener

MOST_ERROR = 1e-3  # that float32 products may cause in a probe's scores, as a share of their spread
_MANY_CLASSES, _TRIAL_VECTORS = 256, 4


class TooRoughError(Exception):
    """The float32 products do not settle this system's solution."""


class System(ABC):
    scales: list[float]  # per view, a typical column's scatter

    def __init__(self, backend: ArrayBackend, work: Work, moments: Moments) -> None:
        self.moments, self._backend, self._work, self._intercept = moments, backend, work, work.settings.intercept
        self._columns = [work.layers[0].columns(work.subsets[TRAIN], view) for view in range(work.layers[0].views)]
        self._means = [moments.mean[columns] for columns in self._columns]  # predictors share work by their origin

    @abstractmethod
    def solve(self, view: int, alpha: float, targets: Collection[int], last_use: bool = False) -> dict[int, Predictor]:
        """By target. Raises `LinAlgError` where there is no single solution."""

    def _factorise(self, matrix: Array, alpha: float) -> Array:
        # In place, since a pair's Gram matrix can take gigabytes.
        index = self._backend.xp.arange(len(matrix))
        diagonal = matrix[index, index]
        matrix[index, index] = diagonal + alpha
        try:
            return _cholesky(self._backend, matrix)
        finally:
            matrix[index, index] = diagonal

    def _divided(self, factor: Array, right: Array) -> Array:
        halfway = self._backend.solve_triangular(factor, right, lower=True)
        return self._backend.solve_triangular(factor, halfway, lower=True, trans="T")

    def _linear_map(self, view: int, index: int, weight: Array, mean: Array) -> LinearMap:
        bias = self.moments.weights[index] / self.moments.count if self._intercept else mean @ weight
        target, cutoff = self._work.targets[index], PROBES["ridge"].set_cutoff
        return LinearMap(self._backend, target, self._columns[view], mean, weight, bias, cutoff)


class ColumnSystem(System):
    """The normal equations. Every target shares one Gram matrix and its factorisations."""

    def __init__(self, backend: ArrayBackend, work: Work, moments: Moments) -> None:
        super().__init__(backend, work, moments)
        self.scales = [float(np.median(backend.to_host(gram.diagonal()))) for gram in moments.scatters]
        for gram, columns in zip(moments.scatters, self._columns, strict=True):
            if not self._intercept:
                add_outer(gram, moments.count * moments.mean[columns], moments.mean[columns])

    def solve(self, view: int, alpha: float, targets: Collection[int], last_use: bool = False) -> dict[int, Predictor]:
        backend, moments, columns = self._backend, self.moments, self._columns[view]
        factor, mean, whitener = self._trusted_factor(view, alpha, targets), self._means[view], None
        predictors: dict[int, Predictor] = {}
        for index in targets:
            target, sums, weights = self._work.targets[index], moments.sums[index][:, columns], moments.weights[index]
            if last_use and target.n_outputs > 2:  # thousands of classes take hundreds of megabytes
                moments.sums[index] = None
            if target.kind == "class" and target.n_outputs > _MANY_CLASSES and target.positive is None:
                whitener = whitener or Whitener(backend, factor, columns, mean, self._intercept)
                bias = weights / moments.count if self._intercept else backend.xp.zeros(len(weights))
                predictors[index] = WhitenedClasses(backend, whitener, sums, weights, bias)
            else:
                right = sums.T if self._intercept else sums.T + mean[:, None] * weights[None, :]
                predictors[index] = self._linear_map(view, index, self._divided(factor, right), mean)
        return predictors

    def _trusted_factor(self, view: int, alpha: float, targets: Collection[int]) -> Array:
        """With the rounding as a diagonal matrix R, weights w are off by `sqrt(tr(R / A) * w'Rw)` in the norm of A."""
        columns, random = self._columns[view], np.random.default_rng(0)
        if not (rounding := self._backend.to_host(self.moments.rounding[columns])).any():
            return self._factorise(self.moments.scatters[view], alpha)
        try:
            factor = self._factorise(self.moments.scatters[view], alpha)
        except np.linalg.LinAlgError as error:
            raise TooRoughError from error
        # Random vectors stand in for the trace, and random mixes of a target's outputs for each of them.
        trials = [np.sqrt(rounding)[:, None] * random.choice([-1.0, 1.0], (len(rounding), _TRIAL_VECTORS))]
        to_device, to_host = self._backend.xp.asarray, self._backend.to_host
        for sums in (self.moments.sums[index][:, columns] for index in targets):
            mixes = to_device(random.normal(size=(_TRIAL_VECTORS, len(sums))))
            trials.append(to_host(mixes @ sums).T)
        right = np.concatenate(trials, axis=1)
        solved = to_host(self._divided(factor, to_device(right)))
        norms, errors = (
            sums.reshape(-1, _TRIAL_VECTORS).mean(axis=1)
            for sums in (np.vecdot(right.T, solved.T), rounding @ solved**2)
        )
        # A direction that is lost in the rounding shows in no weight, and only the penalty can make it harmless.
        hides_direction = norms[0] > 0.1 and alpha < 0.01 * np.median(rounding)
        if hides_direction or (norms[0] * errors[1:] > MOST_ERROR**2 * norms[1:]).any():
            raise TooRoughError
        return factor


class RowSystem(System):
    """The same solutions from the rows' products with each other."""

    def __init__(self, backend: ArrayBackend, work: Work, moments: Moments, centred: Array) -> None:
        super().__init__(backend, work, moments)
        squares = backend.to_host(backend.xp.einsum("ij,ij->j", centred, centred))
        self.scales = [float(np.median(squares[columns])) for columns in self._columns]
        if not self._intercept:
            centred += moments.mean
        self._rows = [centred[:, columns] for columns in self._columns]
        self._kernels = [row_products(backend, rows) for rows in self._rows]
        for kernel in self._kernels if self._intercept else ():
            kernel += kernel.diagonal().sum() / len(kernel) ** 2  # fills the one direction that centring emptied

    def solve(self, view: int, alpha: float, targets: Collection[int], last_use: bool = False) -> dict[int, Predictor]:
        factor, mean = self._factorise(self._kernels[view], alpha), self._means[view]
        predictors: dict[int, Predictor] = {}
        for index in targets:
            target = self._work.targets[index]
            wanted = dense_weights(Outputs(target.kind, target.n_outputs), target.train).T
            wanted = self._backend.xp.asarray(wanted - wanted.mean(axis=0) if self._intercept else wanted)
            weight = (self._divided(factor, wanted).T @ self._rows[view]).T
            predictors[index] = self._linear_map(view, index, weight, mean)
        return predictors


def _cholesky(backend: ArrayBackend, matrix: Array) -> Array:
    """The lower factor, a panel of columns at a time."""
    xp = backend.xp
    if len(matrix) <= WIDEST_SYMMETRIC:
        return backend.cholesky(matrix)
    factor = xp.zeros(matrix.shape)
    for panel in blocks(len(matrix), WIDEST_SYMMETRIC):
        done, width = factor[panel.start :, : panel.start], panel.stop - panel.start
        rest = matrix[panel.start :, panel] - done @ done[:width].T
        factor[panel, panel] = corner = backend.cholesky(rest[:width])
        if len(rest) > width:
            factor[panel.stop :, panel] = backend.solve_triangular(corner, rest[width:].T, lower=True).T
    return factor
