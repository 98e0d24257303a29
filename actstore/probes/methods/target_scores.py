"""Scores a regression onto many targets: R², the correlation, and the gain in R² over the covariates alone.

Each of them follows from a few sums over the test examples. Those sums are kept for each cell, which is the examples of
some whole groups in one fold. Leaving out one cell at a time (the jackknife) then gives the intervals.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from actstore.compute.arrays import ArrayBackend
from actstore.probes.fitting.statistics.moments import add_class_sums
from actstore.probes.methods.many_targets import RidgeFit, RidgeProblem
from actstore.results.estimates import FEWEST_GROUPS_FOR_R2, jackknife_interval
from actstore.results.measures import variance_inflation

METRICS = ("r2", "correlation", "r2_gain")
_MOST_BUNDLES = 100
_SUMS = ("y", "yy", "p", "pp", "yp", "baseline_error")  # of the truth `y` and the prediction `p`, and their products
_NEGLIGIBLE_SCATTER = 1e-13  # as a share of the sum of squares that it was computed from


@dataclass(frozen=True)
class Cells:
    """The test examples, divided into cells."""

    of_example: np.ndarray  # each example's cell, or -1 if it is not tested
    fold: np.ndarray  # each cell's fold
    bundle: np.ndarray  # each cell's bundle of groups. One that has examples in several folds has several cells

    @classmethod
    def of(cls, folds: np.ndarray, groups: np.ndarray) -> Cells:
        """Take the fold that tests each example, or -1, and its group. Many groups are bundled, to bound the cost."""
        tested = np.flatnonzero(folds >= 0)
        _, first_examples, group_numbers = np.unique(groups[tested], return_index=True, return_inverse=True)
        ranks = np.argsort(np.argsort(folds[tested][first_examples], kind="stable"))
        bundles = ranks * min(len(ranks), _MOST_BUNDLES) // len(ranks)
        pairs, cells = np.unique([folds[tested], bundles[group_numbers]], axis=1, return_inverse=True)
        of_example = np.full(len(folds), -1)
        of_example[tested] = cells.ravel()
        return cls(of_example, fold=pairs[0], bundle=pairs[1])


@dataclass(frozen=True)
class TargetScores:
    """The scores of some targets. In each array, the first axis is that of `METRICS`."""

    by_target: np.ndarray  # (metrics, targets): NaN for a target that does not vary
    sums_without: np.ndarray  # (metrics, cells): the sum over the targets, with this cell left out
    counts_without: np.ndarray  # (metrics, cells): how many targets that sum is over

    @classmethod
    def joined(cls, batches: Sequence[TargetScores]) -> TargetScores:
        """Join the scores of several batches of targets."""
        return cls(
            np.concatenate([batch.by_target for batch in batches], axis=1),
            np.sum([batch.sums_without for batch in batches], axis=0),
            np.sum([batch.counts_without for batch in batches], axis=0),
        )

    def mean(self, metric: str, cells: Cells) -> dict[str, float]:
        """Return the columns of a metric's mean over the targets that have it, and of that mean's 95% interval."""
        index = METRICS.index(metric)
        value = float(_mean_of_defined(self.by_target[index]))
        without = _divide(self.sums_without[index], self.counts_without[index])
        influence = (without.mean() - without) * (len(without) - 1) / len(without)
        by_bundle = np.bincount(cells.bundle, weights=influence)
        low, high = jackknife_interval(value, by_bundle, variance_inflation(len(np.unique(cells.fold))))
        if metric != "correlation" and len(by_bundle) < FEWEST_GROUPS_FOR_R2:
            low = high = np.nan
        if metric == "correlation":
            low = float(np.maximum(low, -1))
        if metric != "r2_gain":
            high = float(np.minimum(high, 1))
        return {metric: value, f"{metric}_low": low, f"{metric}_high": high}


def score_targets(
    backend: ArrayBackend, problem: RidgeProblem, targets: slice, fits: Sequence[RidgeFit], cells: Cells
) -> TargetScores:
    """Read the test examples once, and score a batch of targets. `fits` has one for each fold.

    R² is that of all the folds' predictions together. The correlation is the mean over the folds, since each fold's
    intercept is the mean of the others, which would make predictions that know nothing correlate negatively.
    """
    sums = _sum_cells(backend, problem, targets, fits, cells)
    total = {name: values.sum(axis=0) for name, values in sums.items()}
    r2, gain = _r2_and_gain(total, total)
    r2_without, gain_without = _r2_and_gain({name: total[name] - sums[name] for name in sums}, total)

    fold_totals = {}
    for name, values in sums.items():
        fold_totals[name] = np.stack([values[cells.fold == fold].sum(axis=0) for fold in range(len(fits))])
    by_fold = _correlation(fold_totals, fold_totals)
    correlation_without = np.empty_like(r2_without)
    for cell, fold in enumerate(cells.fold):
        whole_fold = {name: values[fold] for name, values in fold_totals.items()}
        changed = by_fold.copy()
        changed[fold] = _correlation({name: whole_fold[name] - sums[name][cell] for name in sums}, whole_fold)
        correlation_without[cell] = _mean_of_defined(changed)

    without = np.stack([r2_without, correlation_without, gain_without])
    by_target = np.stack([r2, _mean_of_defined(by_fold), gain])
    return TargetScores(by_target, np.nansum(without, axis=2), np.isfinite(without).sum(axis=2))


def _sum_cells(
    backend: ArrayBackend, problem: RidgeProblem, targets: slice, fits: Sequence[RidgeFit], cells: Cells
) -> dict[str, np.ndarray]:
    """Return each of `_SUMS` as a `(cells, targets)` array, and the cells' sizes as `n`."""
    xp = backend.xp
    tested = np.flatnonzero(cells.of_example >= 0)
    sums = {name: xp.zeros((len(cells.fold), targets.stop - targets.start)) for name in _SUMS}
    origin = None
    for examples, design, values in problem.blocks(tested, targets):
        if origin is None:  # about one of its own values, a constant target is exactly 0
            origin = xp.asarray(values[0].astype(np.float64))
        block_cells = cells.of_example[examples]
        for fold in np.unique(cells.fold[block_cells]):
            in_fold = cells.fold[block_cells] == fold
            predicted, baseline = fits[fold].predict(xp.asarray(design[in_fold]))
            truth = xp.asarray(values[in_fold])
            y = truth - origin
            p = predicted - origin
            for name, terms in zip(_SUMS, (y, y * y, p, p * p, y * p, (truth - baseline) ** 2), strict=True):
                add_class_sums(backend, sums[name], terms, block_cells[in_fold])
    sizes = np.bincount(cells.of_example[tested])[:, None].astype(np.float64)
    return {"n": sizes, **{name: backend.to_host(values) for name, values in sums.items()}}


def _r2_and_gain(sums: dict[str, np.ndarray], whole: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return R², and how far it exceeds that of the covariates alone. `sums` are `whole`, or that less a cell."""
    scatter = _scatter(sums, whole, "y")
    error = sums["yy"] - 2 * sums["yp"] + sums["pp"]
    return 1 - _divide(error, scatter), _divide(sums["baseline_error"] - error, scatter)


def _correlation(sums: dict[str, np.ndarray], whole: dict[str, np.ndarray]) -> np.ndarray:
    """Return Pearson's r. It is NaN where the truth is constant, and 0 where only the prediction is."""
    truth_scatter = _scatter(sums, whole, "y")
    predicted_scatter = _scatter(sums, whole, "p")
    covariance = sums["yp"] - _divide(sums["y"] * sums["p"], sums["n"])
    correlation = _divide(covariance, np.sqrt(truth_scatter * predicted_scatter))
    return np.where((truth_scatter > 0) & (predicted_scatter == 0), 0, correlation)


def _scatter(sums: dict[str, np.ndarray], whole: dict[str, np.ndarray], name: str) -> np.ndarray:
    """Return the centred sum of squares of `y` or `p`, or 0 where it is nothing but rounding error."""
    scatter = sums[name + name] - _divide(sums[name] ** 2, sums["n"])
    return np.where(scatter > _NEGLIGIBLE_SCATTER * whole[name + name], scatter, 0)


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    """Return the mean along the first axis of the values that are not NaN, or NaN if there are none."""
    return _divide(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with NaN wherever the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)
