"""Ridge regression on one-hot labels, solved in closed form from streamed statistics.

Minimises `|X W + b - Y|^2 + alpha |W|^2`. Every target of a layer shares one Gram matrix and its factorisations.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from actstore.compute.arrays import WIDEST_SYMMETRIC, Array, ArrayBackend, array_backend
from actstore.compute.jobs import Job
from actstore.groups import blocks
from actstore.messages import ActstoreError
from actstore.probes.fitting.choosing import Merit, best_of, merit
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.moments import Moments, add_outer
from actstore.probes.fitting.passes import MomentPass, Tally
from actstore.probes.fitting.problem import TRAIN, VALIDATION, Outcome, Work, real_targets
from actstore.probes.methods.linear import LinearMap, Predictor, keep_class_means, outcomes_of, predict_all
from actstore.probes.methods.many_classes import WhitenedClasses, Whitener
from actstore.query.outliers import find_outliers

ALPHA_STEPS = range(1, -6, -1)  # powers of ten around a typical feature's scatter, largest first so that it wins ties
_MANY_CLASSES = 256
_KEPT_VALIDATION_BYTES = 128 << 20
_Key = tuple[int, int]  # view, target


def jobs(work: Work) -> Iterator[Job[list[Outcome]]]:
    for features in work.layers:
        statistics = MomentPass(features, work.subsets[TRAIN], work.targets)
        shares = statistics.shares(work.gpu, work.spread)
        yield Job(partial(_fit, work.at([features]), statistics), shares, statistics.memory)


def _fit(work: Work, statistics: MomentPass, *shares: Tally) -> list[Outcome]:
    with array_backend(work.gpu) as backend:
        moments, norms = statistics.moments(backend, shares)
        system = _System(backend, work, moments)
        alphas = system.choose_alphas()
        predictors: dict[_Key, Predictor] = {}
        for view, alpha in sorted({(view, alpha) for (view, _), alpha in alphas.items()}):
            targets = [target for target in range(len(work.targets)) if alphas[view, target] == alpha]
            try:
                predictors |= system.solve(view, alpha, targets, last_use=view == statistics.features.views - 1)
            except np.linalg.LinAlgError as error:
                raise _singular(statistics.features.layer, alpha) from error
        outlier_rows = len(find_outliers(norms))
        moments = replace(moments, scatters=[])
        del system
        outcomes = outcomes_of(backend, work, statistics.features, predictors)
        keep_class_means(backend, work, moments, outcomes.values())
    for key, outcome in outcomes.items():
        outcome.details |= {"alpha": alphas[key], "outlier_rows": outlier_rows}
    return list(outcomes.values())


class _System:
    """The normal equations of one layer."""

    def __init__(self, backend: ArrayBackend, work: Work, moments: Moments) -> None:
        self.moments, self._backend, self._work = moments, backend, work
        self._features, self._intercept = work.layers[0], work.settings.intercept
        self._columns = [self._features.columns(work.subsets[TRAIN], view) for view in range(len(moments.scatters))]
        self._scales = [float(np.median(backend.to_host(gram.diagonal()))) for gram in moments.scatters]
        for gram, columns in zip(moments.scatters, self._columns, strict=True):
            if not self._intercept:
                add_outer(gram, moments.count * moments.mean[columns], moments.mean[columns])

    def choose_alphas(self) -> dict[_Key, float]:
        """A control task takes the penalty of its real task, so that both probes have the same capacity."""
        work, views = self._work, range(len(self._columns))
        if work.settings.alpha != "auto":
            return {(view, target): float(work.settings.alpha) for view in views for target in range(len(work.targets))}
        validation = work.subsets[VALIDATION]
        fits = self._backend.can_keep(4 * len(validation) * self._columns[-1].stop, _KEPT_VALIDATION_BYTES)
        kept = list(self._features.blocks(validation, self._backend)) if fits else None
        tried: dict[_Key, dict[float, Merit]] = defaultdict(dict)
        for step in ALPHA_STEPS:
            alphas = [float(f"1e{round(np.log10(scale if scale > 0 else 1)) + step}") for scale in self._scales]
            predictors: dict[_Key, Predictor] = {}
            for view in views:
                with suppress(np.linalg.LinAlgError):
                    predictors |= self.solve(view, alphas[view], list(real_targets(work.targets)))
            rows = kept or self._features.blocks(validation, self._backend)
            for key, prediction in predict_all(predictors, rows).items():
                tried[key][alphas[key[0]]] = merit(work.targets[key[1]], prediction)
        best = {key: list(merits)[best_of(list(merits.values()))] for key, merits in tried.items()}
        if len(best) < len(views) * len(list(real_targets(work.targets))):
            raise _singular(self._features.layer, "auto")
        owners = [
            index if target.control_of is None else target.control_of for index, target in enumerate(work.targets)
        ]
        return {(view, target): best[view, owner] for view in views for target, owner in enumerate(owners)}

    def solve(self, view: int, alpha: float, targets: Collection[int], last_use: bool = False) -> dict[_Key, Predictor]:
        backend, moments, columns = self._backend, self.moments, self._columns[view]
        factor, mean = self._factorise(moments.scatters[view], alpha), moments.mean[columns]
        whitener = None
        predictors: dict[_Key, Predictor] = {}
        for index in targets:
            target, sums, weights = self._work.targets[index], moments.sums[index][:, columns], moments.weights[index]
            if last_use and target.n_outputs > 2:  # thousands of classes take hundreds of megabytes
                moments.sums[index] = None
            bias = weights / moments.count if self._intercept else backend.xp.zeros(len(weights))
            if target.kind == "class" and target.n_outputs > _MANY_CLASSES and target.positive is None:
                whitener = whitener or Whitener(backend, factor, columns, mean, self._intercept)
                predictors[view, index] = WhitenedClasses(backend, whitener, sums, weights, bias)
                continue
            right = sums.T if self._intercept else sums.T + mean[:, None] * weights[None, :]
            weight = backend.solve_triangular(factor, right, lower=True)
            weight = backend.solve_triangular(factor, weight, lower=True, trans="T")
            bias = bias if self._intercept else mean @ weight
            predictors[view, index] = LinearMap(
                backend, target, columns, mean, weight, bias, PROBES["ridge"].set_cutoff
            )
        return predictors

    def _factorise(self, gram: Array, alpha: float) -> Array:
        # In place, since a pair's Gram matrix can take gigabytes.
        index = self._backend.xp.arange(len(gram))
        diagonal = gram[index, index]
        gram[index, index] = diagonal + alpha
        try:
            return _cholesky(self._backend, gram)
        finally:
            gram[index, index] = diagonal


def _cholesky(backend: ArrayBackend, matrix: Array) -> Array:
    """The lower factor, a panel of columns at a time."""
    xp = backend.xp
    if len(matrix) <= WIDEST_SYMMETRIC:
        return xp.linalg.cholesky(matrix)
    factor = xp.zeros(matrix.shape)
    for panel in blocks(len(matrix), WIDEST_SYMMETRIC):
        done, width = factor[panel.start :, : panel.start], panel.stop - panel.start
        rest = matrix[panel.start :, panel] - done @ done[:width].T
        factor[panel, panel] = corner = xp.linalg.cholesky(rest[:width])
        if len(rest) > width:
            factor[panel.stop :, panel] = backend.solve_triangular(corner, rest[width:].T, lower=True).T
    return factor


def _singular(layer: int, alpha: float | str) -> ActstoreError:
    return ActstoreError(
        f"At layer {layer}, --alpha {alpha} is too small beside the activations for ridge to have one solution. "
        "Give a larger --alpha."
    )
