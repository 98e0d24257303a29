"""Solves ridge regression at one layer by Cholesky factorisation.

`X` is one view's `(rows, width)` training rows and `Y` is a target's `(rows, outputs)` labels. Both are centred, unless
there is no intercept. `ColumnSystem` solves the normal equations `(X'X + alpha I) W = X'Y`. `RowSystem` solves the dual
problem `W = X' inv(X X' + alpha I) Y`, which is smaller where the rows are fewer than the columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np

from actstore.compute.arrays import WIDEST_SYMMETRIC, Array, ArrayBackend
from actstore.groups import blocks
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.problem import TRAIN, Work
from actstore.probes.fitting.statistics.moments import LabelEncoding, Moments, add_outer, encode_labels, row_products
from actstore.probes.methods.linear import LinearMap, Predictor
from actstore.probes.methods.many_classes import WhitenedClasses, Whitener

MAX_RELATIVE_ERROR = 1e-3  # that float32 products may cause in a probe's scores, as a share of their spread
_MANY_CLASSES = 256
_N_RANDOM_VECTORS = 4


class PrecisionError(Exception):
    """The Gram matrix was made with float32 products, and is too inexact for this system."""


class RidgeSystem(ABC):
    """The ridge problems of every view and target of one layer, which can be solved for any penalty."""

    scales: list[float]  # for each view, the median over its columns of the centred sum of squares

    def __init__(self, backend: ArrayBackend, work: Work, moments: Moments) -> None:
        features = work.layers[0]
        self.moments = moments
        self._backend = backend
        self._work = work
        self._intercept = work.settings.intercept
        self._columns = [features.columns(work.subsets[TRAIN], view) for view in range(features.views)]
        # These are sliced only once, since predictors with the very same origin share the centring of each block.
        self._means = [moments.mean[columns] for columns in self._columns]

    @abstractmethod
    def solve(self, view: int, alpha: float, targets: Collection[int], last_use: bool = False) -> dict[int, Predictor]:
        """Return a predictor for each of these indices into `work.targets`, or raise `LinAlgError` if singular.

        `last_use` promises that these targets will not be solved again, so that their statistics can be freed.
        """

    def _factorise(self, matrix: Array, alpha: float) -> Array:
        """Return the lower Cholesky factor of `matrix + alpha * I`."""
        # The penalty is added in place and then taken off, since a pair's Gram matrix can take gigabytes.
        index = self._backend.xp.arange(len(matrix))
        diagonal = matrix[index, index]
        matrix[index, index] = diagonal + alpha
        try:
            return _cholesky(self._backend, matrix)
        finally:
            matrix[index, index] = diagonal

    def _cholesky_solve(self, factor: Array, right_side: Array) -> Array:
        """Solve `factor @ factor.T @ x = right_side` for `x`."""
        halfway = self._backend.solve_triangular(factor, right_side, lower=True)
        return self._backend.solve_triangular(factor, halfway, lower=True, trans="T")

    def _linear_map(self, view: int, index: int, weight: Array) -> LinearMap:
        """Make the predictor of target `index` from its `(width, outputs)` weights.

        A `LinearMap` always centres the rows. Its bias is thus the mean label or, without an intercept, undoes that.
        """
        mean = self._means[view]
        bias = self.moments.label_sums[index] / self.moments.count if self._intercept else mean @ weight
        target = self._work.targets[index]
        return LinearMap(self._backend, target, self._columns[view], mean, weight, bias, PROBES["ridge"].set_cutoff)


class ColumnSystem(RidgeSystem):
    """The normal equations. Every target shares one Gram matrix and its factorisations."""

    def __init__(self, backend: ArrayBackend, work: Work, moments: Moments) -> None:
        """Take over the scatter matrices. Without an intercept, their centring is undone in place."""
        super().__init__(backend, work, moments)
        self.scales = [float(np.median(backend.to_host(scatter.diagonal()))) for scatter in moments.scatters]
        if not self._intercept:
            for scatter, mean in zip(moments.scatters, self._means, strict=True):
                add_outer(scatter, moments.count * mean, mean)

    def solve(self, view: int, alpha: float, targets: Collection[int], last_use: bool = False) -> dict[int, Predictor]:
        """Factorise once, and solve each target. One with very many classes is kept in whitened form instead."""
        backend = self._backend
        moments = self.moments
        columns = self._columns[view]
        mean = self._means[view]
        factor = self._checked_factor(view, alpha, targets)
        whitener = None
        predictors: dict[int, Predictor] = {}
        for index in targets:
            target = self._work.targets[index]
            cross_product = moments.cross_products[index][:, columns]
            label_sums = moments.label_sums[index]
            if last_use and target.n_outputs > 2:  # thousands of classes take hundreds of megabytes
                moments.cross_products[index] = None
            if target.kind == "class" and target.n_outputs > _MANY_CLASSES and target.positive is None:
                if whitener is None:
                    whitener = Whitener(backend, factor, columns, mean, self._intercept)
                bias = label_sums / moments.count if self._intercept else backend.xp.zeros(len(label_sums))
                predictors[index] = WhitenedClasses(backend, whitener, cross_product, label_sums, bias)
            else:
                right_side = cross_product.T
                if not self._intercept:
                    right_side = right_side + mean[:, None] * label_sums[None, :]
                predictors[index] = self._linear_map(view, index, self._cholesky_solve(factor, right_side))
        return predictors

    def _checked_factor(self, view: int, alpha: float, targets: Collection[int]) -> Array:
        """Factorise the penalised Gram matrix. Raise `PrecisionError` if float32 products left it too inexact."""
        rounding = self._backend.to_host(self.moments.rounding[self._columns[view]])
        if not rounding.any():
            return self._factorise(self.moments.scatters[view], alpha)
        try:
            factor = self._factorise(self.moments.scatters[view], alpha)
        except np.linalg.LinAlgError as error:
            raise PrecisionError from error
        if self._is_too_inexact(view, alpha, targets, factor, rounding):
            raise PrecisionError
        return factor

    def _is_too_inexact(
        self, view: int, alpha: float, targets: Collection[int], factor: Array, rounding: np.ndarray
    ) -> bool:
        """Tell whether the Gram matrix's rounding would change some target's scores by over `MAX_RELATIVE_ERROR`.

        Let `A` be the penalised Gram matrix, and `R` the diagonal matrix of each column's `rounding`. Weights `w` are
        then off by about `sqrt(trace(inv(A) R) * w'Rw)` in the norm of `A`, in which their own size is `sqrt(w'Aw)`.
        The trace is estimated with random signs (Hutchinson's method), and a few random mixes of a target's outputs
        stand in for all of them.
        """
        to_device = self._backend.xp.asarray
        to_host = self._backend.to_host
        random = np.random.default_rng(0)
        signs = random.choice([-1.0, 1.0], (len(rounding), _N_RANDOM_VECTORS))
        right_sides = [np.sqrt(rounding)[:, None] * signs]
        for index in targets:
            cross_product = self.moments.cross_products[index][:, self._columns[view]]
            output_mixes = to_device(random.normal(size=(_N_RANDOM_VECTORS, len(cross_product))))
            right_sides.append(to_host(output_mixes @ cross_product).T)
        right_side = np.concatenate(right_sides, axis=1)
        solved = to_host(self._cholesky_solve(factor, to_device(right_side)))

        # Both have a mean for the random signs, and then one for each target.
        w_a_w = np.vecdot(right_side.T, solved.T).reshape(-1, _N_RANDOM_VECTORS).mean(axis=1)
        w_r_w = (rounding @ solved**2).reshape(-1, _N_RANDOM_VECTORS).mean(axis=1)
        trace = w_a_w[0]
        # A direction that is lost in the rounding shows in no weight, and only the penalty can make it harmless.
        if trace > 0.1 and alpha < 0.01 * np.median(rounding):
            return True
        return bool((trace * w_r_w[1:] > MAX_RELATIVE_ERROR**2 * w_a_w[1:]).any())


class RowSystem(RidgeSystem):
    """The dual problem, which gives the same solutions from the `(rows, rows)` linear kernel `X X'`."""

    def __init__(self, backend: ArrayBackend, work: Work, moments: Moments, centred: Array) -> None:
        """Take over the centred training rows. Without an intercept, their centring is undone in place."""
        super().__init__(backend, work, moments)
        sums_of_squares = backend.to_host(backend.xp.einsum("ij,ij->j", centred, centred))
        self.scales = [float(np.median(sums_of_squares[columns])) for columns in self._columns]
        if not self._intercept:
            centred += moments.mean
        self._rows = [centred[:, columns] for columns in self._columns]
        self._kernels = [row_products(backend, rows) for rows in self._rows]
        if self._intercept:
            # Centring makes the kernel singular along the vector of ones. Filling that changes no solution.
            for kernel in self._kernels:
                kernel += kernel.diagonal().sum() / len(kernel) ** 2

    def solve(self, view: int, alpha: float, targets: Collection[int], last_use: bool = False) -> dict[int, Predictor]:
        """Factorise once, solve for each target's dual coefficients, and turn those into weights."""
        factor = self._factorise(self._kernels[view], alpha)
        predictors: dict[int, Predictor] = {}
        for index in targets:
            target = self._work.targets[index]
            labels = encode_labels(LabelEncoding(target.kind, target.n_outputs), target.train).T
            if self._intercept:
                labels = labels - labels.mean(axis=0)
            dual_coefficients = self._cholesky_solve(factor, self._backend.xp.asarray(labels))
            weight = (dual_coefficients.T @ self._rows[view]).T
            predictors[index] = self._linear_map(view, index, weight)
        return predictors


def _cholesky(backend: ArrayBackend, matrix: Array) -> Array:
    """Return the lower Cholesky factor. A matrix wider than `WIDEST_SYMMETRIC` is done a panel of columns at a time."""
    if len(matrix) <= WIDEST_SYMMETRIC:
        return backend.cholesky(matrix)
    factor = backend.xp.zeros(matrix.shape)
    for panel in blocks(len(matrix), WIDEST_SYMMETRIC):
        width = panel.stop - panel.start
        earlier_columns = factor[panel.start :, : panel.start]
        remainder = matrix[panel.start :, panel] - earlier_columns @ earlier_columns[:width].T
        diagonal_block = backend.cholesky(remainder[:width])
        factor[panel, panel] = diagonal_block
        if len(remainder) > width:
            factor[panel.stop :, panel] = backend.solve_triangular(diagonal_block, remainder[width:].T, lower=True).T
    return factor
