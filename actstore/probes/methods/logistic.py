"""The `logistic` probe, on standardised features. It minimises the summed log loss plus `alpha / 2 * |W|^2`.

Two classes, and each property of a set, get one weight vector. More classes are multinomial. The solver is L-BFGS.
Activations are strongly correlated, so it is preconditioned with their scatter matrix, which a first pass computes.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend, array_backend
from actstore.compute.jobs import Job
from actstore.probes.fitting.experiments.validation import ValidationScore, index_of_best, validation_score
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Target, Work
from actstore.probes.fitting.statistics.moments import Moments
from actstore.probes.fitting.statistics.passes import MomentPass
from actstore.probes.methods.linear import LinearMap, ViewAndTarget, add_class_means, evaluate_predictors, predict_all
from actstore.query.reading.features import FeatureBlock
from actstore.query.reading.outliers import find_outliers

ALPHAS = (1e4, 1e3, 1e2, 1e1, 1e0, 1e-1)  # each fit starts from the solution of the one before
MAX_ITERATIONS = 500
_TOLERANCE = 1e-5  # stop when a step promises less than this share of the loss
_HISTORY = 10  # the steps that L-BFGS remembers
_ARMIJO_SHARE = 1e-4  # of its promised gain, which a step must really make
_MIN_STEP = 1e-7
_KEPT_BYTES = 1 << 30  # rows up to this size stay in memory between passes


class _Objective(NamedTuple):
    """The penalised loss and its derivatives at some weights."""

    loss: float
    gradient: Array  # shaped like the weights
    curvature: Array  # (outputs,): the mean over rows of the loss's second derivative by each score


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    """Yield a job for each layer."""
    n_rows = sum(len(subset) for subset in work.subsets.values())
    for features in work.layers:
        # The scatter matrix only preconditions, so float32 is exact enough.
        moment_pass = MomentPass(features, work.subsets[TRAIN], work.targets, allow_float32=True)
        kept_bytes = min(4 * features.width(moment_pass.subset) * n_rows, 2 * _KEPT_BYTES)
        reads = work.reads(features, rereads_train=True)
        yield Job(partial(_fit, work.at([features]), moment_pass), (), 2 * moment_pass.memory + kept_bytes, reads=reads)


def _fit(work: Work, moment_pass: MomentPass) -> list[FitResult]:
    """Fit a probe for each view and target of one layer. A control task takes the penalty of its real task."""
    predictors = {}
    details: dict[ViewAndTarget, dict[str, float]] = {}
    with array_backend(work.gpu) as backend:
        moments, norms = moment_pass.moments(backend)
        n_outliers = len(find_outliers(norms))
        for view in range(moment_pass.features.views):
            solver = _Solver(backend, work, moments, view)
            for index, target in enumerate(work.targets):
                if target.control_of is not None:
                    alpha = details[view, target.control_of]["alpha"]
                    weights, converged = solver.solve(target, alpha, None)
                elif work.settings.alpha == "auto":
                    alpha, weights, converged = solver.solve_with_best_alpha(target)
                else:
                    alpha = float(work.settings.alpha)
                    weights, converged = solver.solve(target, alpha, None)
                predictors[view, index] = solver.linear_map(target, weights)
                details[view, index] = {"alpha": alpha, "converged": converged, "outlier_rows": n_outliers}
        results = evaluate_predictors(backend, work, moment_pass.features, predictors)
        add_class_means(backend, work, moments, results.values())
    for key, result in results.items():
        result.details |= details[key]
    return list(results.values())


class _Solver:
    """Fits logistic regressions to one view's standardised training rows.

    The rows are kept in memory if they fit, and are otherwise read again for each evaluation of the loss.
    Weights are `(outputs, width + 1)`, with the intercept last.
    """

    def __init__(self, backend: ArrayBackend, work: Work, moments: Moments, view: int) -> None:
        xp = backend.xp
        scatter = moments.scatters[view]
        self._backend = backend
        self._work = work
        self._n_rows = moments.count
        self._columns = work.layers[0].columns(work.subsets[TRAIN], view)
        self._mean = moments.mean[self._columns]
        deviation = xp.sqrt(xp.maximum(scatter.diagonal(), 0) / moments.count)
        self._scale = xp.where(deviation > 1e-6 * abs(self._mean), deviation, 1.0)
        eigenvalues, eigenvectors = xp.linalg.eigh(scatter / self._scale[:, None] / self._scale[None, :])
        self._eigenvalues = xp.maximum(eigenvalues, 0)
        self._eigenvectors = eigenvectors.astype(np.float32)
        rows_fit = backend.can_keep(4 * moments.count * len(scatter), _KEPT_BYTES)
        self._kept_blocks = list(self._read_standardised()) if rows_fit else None

    def solve_with_best_alpha(self, target: Target) -> tuple[float, Array, bool]:
        """Try ever smaller penalties until two in a row do worse on the validation rows than an earlier one.

        Return the best penalty, its weights, and whether they converged.
        """
        features = self._work.layers[0]
        validation = self._work.subsets[VALIDATION]
        rows_fit = self._backend.can_keep(
            4 * len(validation) * features.views * features.width(validation), _KEPT_BYTES
        )
        kept_blocks: list[FeatureBlock] | None = list(features.blocks(validation, self._backend)) if rows_fit else None
        scores: list[ValidationScore] = []
        fits = []
        weights = None
        for alpha in ALPHAS:
            weights, converged = self.solve(target, alpha, weights)
            fits.append((alpha, weights, converged))
            row_blocks = kept_blocks or features.blocks(validation, self._backend)
            prediction = predict_all({alpha: self.linear_map(target, weights)}, row_blocks)[alpha]
            scores.append(validation_score(target, prediction))
            values = [score.value for score in scores]
            if max(values[-2:]) < max(values) - scores[0].tolerance:
                break
        return fits[index_of_best(scores)]

    def linear_map(self, target: Target, weights: Array) -> LinearMap:
        """Turn solved weights into a predictor of unstandardised rows, with a score for each class."""
        if target.kind == "class" and len(weights) == 1:
            weights = self._backend.xp.concatenate([-weights / 2, weights / 2])
        coefficients = (weights[:, :-1] / self._scale).T
        return LinearMap(self._backend, target, self._columns, self._mean, coefficients, bias=weights[:, -1])

    def solve(self, target: Target, alpha: float, start: Array | None) -> tuple[Array, bool]:
        """Minimise the penalised loss by L-BFGS with a backtracking line search, from `start` or from zero.

        Return the weights, and whether they converged.
        """
        xp = self._backend.xp
        multinomial = target.kind == "class" and target.n_outputs > 2
        if multinomial:
            labels = xp.asarray(target.train)
            n_outputs = target.n_outputs
        else:
            labels = xp.asarray(target.train.reshape(self._n_rows, -1).T.astype(np.float32))
            n_outputs = len(labels)
        weights = xp.zeros((n_outputs, len(self._scale) + 1)) if start is None else start
        objective = partial(self._objective, labels, multinomial, alpha)
        current = objective(weights)
        history: deque[tuple[Array, Array]] = deque(maxlen=_HISTORY)
        for _ in range(MAX_ITERATIONS):
            precondition = partial(self._precondition, current.curvature, alpha)
            direction = -_inverse_hessian_times(current.gradient, history, precondition)
            slope = _dot(current.gradient, direction)
            if -slope < _TOLERANCE * current.loss:
                return weights, True

            step = 1.0
            trial = objective(weights + step * direction)
            while not trial.loss <= current.loss + _ARMIJO_SHARE * step * slope:  # written so that NaN backtracks too
                step /= 3
                if step < _MIN_STEP:
                    return weights, -slope < 100 * _TOLERANCE * current.loss  # float32 sums can show no smaller gain
                trial = objective(weights + step * direction)

            gradient_change = trial.gradient - current.gradient
            if _dot(direction, gradient_change) > 0:
                history.append((step * direction, gradient_change))
            weights = weights + step * direction
            current = trial
        return weights, False

    def _read_standardised(self) -> Iterator[tuple[slice, Array]]:
        """Yield each block's slice of the training rows, with its standardised float32 values."""
        mean = self._mean.astype(np.float32)
        scale = self._scale.astype(np.float32)
        for block in self._work.layers[0].blocks(self._work.subsets[TRAIN], self._backend):
            yield block.rows, (block.values[:, self._columns] - mean) / scale

    def _objective(self, labels: Array, multinomial: bool, alpha: float, weights: Array) -> _Objective:
        """Compute the penalised loss and its derivatives in one pass over the training rows.

        `labels` is `(rows,)` class numbers if `multinomial`, and otherwise `(outputs, rows)` zeros and ones.
        """
        xp = self._backend.xp
        rounded = weights.astype(np.float32)
        coefficients = rounded[:, :-1].T.copy()
        loss = 0.0
        gradient = xp.zeros_like(weights)
        curvature = xp.zeros(len(weights))
        for rows, values in self._kept_blocks or self._read_standardised():
            # These are (outputs, rows), but BLAS is faster with the rows first.
            scores = (values @ coefficients).T.copy() + rounded[:, -1:]
            if multinomial:
                true_class = (labels[rows], xp.arange(len(values)))
                scores -= scores.max(axis=0)
                probabilities = xp.exp(scores)
                normalisers = probabilities.sum(axis=0)
                probabilities /= normalisers
                losses = xp.log(normalisers) - scores[true_class]
            else:
                log_normalisers = xp.logaddexp(scores, 0)
                probabilities = xp.exp(scores - log_normalisers)
                losses = log_normalisers - scores * labels[:, rows]
            curvature += (probabilities * (1 - probabilities)).sum(axis=1)

            residuals = probabilities  # the labels are subtracted in place
            if multinomial:
                residuals[true_class] -= 1
            else:
                residuals -= labels[:, rows]
            loss = loss + losses.sum(dtype=np.float64)
            gradient[:, :-1] += residuals @ values
            gradient[:, -1] += residuals.sum(axis=1)
        gradient[:, :-1] += alpha * weights[:, :-1]
        penalty = alpha / 2 * _dot(weights[:, :-1], weights[:, :-1])
        return _Objective(float(loss) + penalty, gradient, curvature / self._n_rows + 1e-7)

    def _precondition(self, curvature: Array, alpha: float, gradient: Array) -> Array:
        """Multiply `gradient` by the inverse of the Hessian that the loss would have with a constant curvature.

        For each output, that Hessian is `curvature * scatter + alpha * I`. It is diagonal in the scatter's eigenbasis.
        """
        in_eigenbasis = gradient[:, :-1].astype(np.float32) @ self._eigenvectors
        scaled = in_eigenbasis / (curvature[:, None] * self._eigenvalues + alpha)
        coefficients = scaled.astype(np.float32) @ self._eigenvectors.T
        intercept = gradient[:, -1:] / (curvature[:, None] * self._n_rows)
        return self._backend.xp.concatenate([coefficients, intercept], axis=1)


def _inverse_hessian_times(
    gradient: Array, history: Iterable[tuple[Array, Array]], precondition: Callable[[Array], Array]
) -> Array:
    """Multiply `gradient` by L-BFGS's estimate of the inverse Hessian, with the two-loop recursion.

    `history` has the recent steps, oldest first, each with the change of gradient that it made. `precondition`
    multiplies by the initial estimate, which is rescaled to suit the latest step.
    """
    pairs = list(history)
    factors = []
    for step, change in reversed(pairs):
        factor = _dot(step, gradient) / _dot(step, change)
        factors.append(factor)
        gradient = gradient - factor * change
    result = precondition(gradient)
    if pairs:
        last_step, last_change = pairs[-1]
        result *= _dot(last_step, last_change) / _dot(last_change, precondition(last_change))
    for (step, change), factor in zip(pairs, reversed(factors), strict=True):
        result += (factor - _dot(change, result) / _dot(step, change)) * step
    return result


def _dot(one: Array, other: Array) -> float:
    return float((one * other).sum())
