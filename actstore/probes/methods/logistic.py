"""Logistic regression on standardised features: minimises the summed log loss plus `alpha / 2 * |W|^2`.

Two classes, and each property of a set, get one weight vector; more classes are multinomial. Activations are strongly
correlated, so L-BFGS is preconditioned with their Gram matrix, which one pass has already given.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend, array_backend
from actstore.compute.jobs import Job
from actstore.probes.fitting.experiments.validation import Merit, index_of_best, validation_score
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Target, Work
from actstore.probes.fitting.statistics.moments import Moments
from actstore.probes.fitting.statistics.passes import MomentPass
from actstore.probes.methods.linear import LinearMap, keep_class_means, outcomes_of, predict_all
from actstore.query.reading.features import FeatureBlock
from actstore.query.reading.outliers import find_outliers

ALPHAS = (1e4, 1e3, 1e2, 1e1, 1e0, 1e-1)  # each fit starts from the last
MAX_ITERATIONS = 500
_TOLERANCE, _HISTORY = 1e-5, 10
_KEPT_BYTES = 1 << 30


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    for features in work.layers:
        statistics = MomentPass(features, work.subsets[TRAIN], work.targets, may_round=True)  # it only preconditions
        kept = 4 * features.width(statistics.subset) * sum(map(len, work.subsets.values()))
        yield Job(
            partial(_fit, work.at([features]), statistics), (), 2 * statistics.memory + min(kept, 2 * _KEPT_BYTES)
        )


def _fit(work: Work, statistics: MomentPass) -> list[FitResult]:
    predictors = {}
    details: dict[tuple[int, int], dict[str, float]] = {}
    with array_backend(work.gpu) as backend:
        moments, norms = statistics.moments(backend)
        for view in range(statistics.features.views):
            problem = _Standardised(backend, work, moments, view)
            for index, target in enumerate(work.targets):
                if target.control_of is None and work.settings.alpha == "auto":
                    alpha, (weights, converged) = problem.best_on_validation(target)
                else:
                    alpha = float(
                        work.settings.alpha if target.control_of is None else details[view, target.control_of]["alpha"]
                    )
                    weights, converged = problem.solve(target, alpha, None)
                predictors[view, index] = problem.linear_map(target, weights)
                details[view, index] = {
                    "alpha": alpha,
                    "converged": converged,
                    "outlier_rows": len(find_outliers(norms)),
                }
        outcomes = outcomes_of(backend, work, statistics.features, predictors)
        keep_class_means(backend, work, moments, outcomes.values())
    for key, outcome in outcomes.items():
        outcome.details |= details[key]
    return list(outcomes.values())


class _Standardised:
    """One view's training rows: kept where they fit, and otherwise read again for each pass.

    Weights are `(outputs, width + 1)`, with the intercept last.
    """

    def __init__(self, backend: ArrayBackend, work: Work, moments: Moments, view: int) -> None:
        xp, gram = backend.xp, moments.scatters[view]
        self._backend, self._work, self._count = backend, work, moments.count
        self._columns = work.layers[0].columns(work.subsets[TRAIN], view)
        self._mean = moments.mean[self._columns]
        deviation = xp.sqrt(xp.maximum(gram.diagonal(), 0) / moments.count)
        self._scale = xp.where(deviation > 1e-6 * abs(self._mean), deviation, 1.0)
        eigenvalues, vectors = xp.linalg.eigh(gram / self._scale[:, None] / self._scale[None, :])
        self._eigenvalues, self._vectors = xp.maximum(eigenvalues, 0), vectors.astype(np.float32)
        self._kept = list(self._read()) if backend.can_keep(4 * moments.count * len(gram), _KEPT_BYTES) else None

    def best_on_validation(self, target: Target) -> tuple[float, tuple[Array, bool]]:
        features, subset = self._work.layers[0], self._work.subsets[VALIDATION]
        fits = self._backend.can_keep(4 * len(subset) * features.views * features.width(subset), _KEPT_BYTES)
        kept: list[FeatureBlock] | None = list(features.blocks(subset, self._backend)) if fits else None
        merits: list[Merit] = []
        fitted = []
        weights = None
        for alpha in ALPHAS:
            weights, converged = self.solve(target, alpha, weights)
            predictions = predict_all(
                {0: self.linear_map(target, weights)}, kept or features.blocks(subset, self._backend)
            )
            merits.append(validation_score(target, predictions[0]))
            fitted.append((alpha, (weights, converged)))
            values = [tried.value for tried in merits]
            if max(values[-2:]) < max(values) - merits[0].tolerance:
                break
        return fitted[index_of_best(merits)]

    def linear_map(self, target: Target, weights: Array) -> LinearMap:
        if target.kind == "class" and len(weights) == 1:
            weights = self._backend.xp.concatenate([-weights / 2, weights / 2])
        return LinearMap(
            self._backend, target, self._columns, self._mean, (weights[:, :-1] / self._scale).T, weights[:, -1]
        )

    def solve(self, target: Target, alpha: float, start: Array | None) -> tuple[Array, bool]:
        xp = self._backend.xp
        multinomial = target.kind == "class" and target.n_outputs > 2
        labels = xp.asarray(target.train if multinomial else target.train.reshape(self._count, -1).T.astype(np.float32))
        weights = (
            xp.zeros((target.n_outputs if multinomial else len(labels), len(self._scale) + 1))
            if start is None
            else start
        )
        evaluate = partial(self._evaluate, labels, multinomial, alpha)
        loss, gradient, curvature = evaluate(weights)
        history: deque[tuple[Array, Array]] = deque(maxlen=_HISTORY)
        for _ in range(MAX_ITERATIONS):
            direction = -_inverse_hessian_times(gradient, history, partial(self._precondition, curvature, alpha))
            slope, step = _dot(gradient, direction), 1.0
            if -slope < _TOLERANCE * loss:
                return weights, True
            while not (trial := evaluate(weights + step * direction))[0] <= loss + 1e-4 * step * slope:
                if (step := step / 3) < 1e-7:
                    return weights, -slope < 100 * _TOLERANCE * loss  # float32 sums can show no smaller gain
            if _dot(direction, trial[1] - gradient) > 0:
                history.append((step * direction, trial[1] - gradient))
            weights, (loss, gradient, curvature) = weights + step * direction, trial
        return weights, False

    def _read(self) -> Iterator[tuple[slice, Array]]:
        mean, scale = self._mean.astype(np.float32), self._scale.astype(np.float32)
        for block in self._work.layers[0].blocks(self._work.subsets[TRAIN], self._backend):
            yield block.rows, (block.values[:, self._columns] - mean) / scale

    def _evaluate(self, labels: Array, multinomial: bool, alpha: float, weights: Array) -> tuple[float, Array, Array]:
        """The loss, its gradient, and each output's mean second derivative."""
        xp, rounded = self._backend.xp, weights.astype(np.float32)
        slopes = rounded[:, :-1].T.copy()
        loss, gradient, curvature = 0.0, xp.zeros_like(weights), xp.zeros(len(weights))
        for rows, values in self._kept or self._read():
            scores = (values @ slopes).T.copy() + rounded[:, -1:]  # BLAS is faster with the rows first
            if multinomial:
                truth = labels[rows], xp.arange(len(values))
                scores -= scores.max(axis=0)
                errors = xp.exp(scores)
                totals = errors.sum(axis=0)
                errors /= totals
                losses = xp.log(totals) - scores[truth]
            else:
                totals = xp.logaddexp(scores, 0)
                errors = xp.exp(scores - totals)
                losses = totals - scores * labels[:, rows]
            curvature += (errors * (1 - errors)).sum(axis=1)
            if multinomial:
                errors[truth] -= 1
            else:
                errors -= labels[:, rows]
            loss = loss + losses.sum(dtype=np.float64)
            gradient[:, :-1] += errors @ values
            gradient[:, -1] += errors.sum(axis=1)
        gradient[:, :-1] += alpha * weights[:, :-1]
        return (
            float(loss) + alpha / 2 * _dot(weights[:, :-1], weights[:, :-1]),
            gradient,
            curvature / self._count + 1e-7,
        )

    def _precondition(self, curvature: Array, alpha: float, gradient: Array) -> Array:
        """Divides by the Hessian that the loss would have if every row had its output's mean curvature."""
        rotated = (gradient[:, :-1].astype(np.float32) @ self._vectors) / (
            curvature[:, None] * self._eigenvalues + alpha
        )
        intercept = gradient[:, -1:] / (curvature[:, None] * self._count)
        return self._backend.xp.concatenate([rotated.astype(np.float32) @ self._vectors.T, intercept], axis=1)


def _inverse_hessian_times(
    gradient: Array, history: Iterable[tuple[Array, Array]], precondition: Callable[[Array], Array]
) -> Array:
    """The two loops of L-BFGS over steps and the changes of gradient that they made."""
    pairs, factors = list(history), []
    for step, change in reversed(pairs):
        factors.append(_dot(step, gradient) / _dot(step, change))
        gradient = gradient - factors[-1] * change
    result = precondition(gradient)
    if pairs:
        result *= _dot(*pairs[-1]) / _dot(pairs[-1][1], precondition(pairs[-1][1]))
    for (step, change), factor in zip(pairs, reversed(factors), strict=True):
        result += (factor - _dot(change, result) / _dot(step, change)) * step
    return result


def _dot(one: Array, other: Array) -> float:
    return float((one * other).sum())
