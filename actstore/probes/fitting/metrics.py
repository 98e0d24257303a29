"""Metrics, from plain arrays."""

from functools import lru_cache

import numpy as np
import pandas as pd

BOOTSTRAP_DRAWS, FEWEST_BOOTSTRAP_GROUPS = 1000, 5
_MOST_BOOTSTRAP_GROUPS = 5000


class Bootstrap:
    """95% percentile intervals from resampling whole groups, since examples of one text are not independent."""

    def __init__(self, groups: np.ndarray, seed: int) -> None:
        distinct, numbers = np.unique(groups, return_inverse=True)
        # Bundles of randomly chosen groups are as independent as the groups, and bound the cost.
        self._count = min(len(distinct), _MOST_BOOTSTRAP_GROUPS)
        self._groups = (np.random.default_rng(seed).permutation(len(distinct)) % self._count)[numbers]
        self._seed = seed

    def mean_interval(self, values: np.ndarray) -> tuple[float, float]:
        return self._interval(self._totals(values) / self._totals(np.ones(len(values))))

    def ratio_interval(self, top: np.ndarray, bottom: np.ndarray) -> tuple[float, float]:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._interval(self._totals(top) / self._totals(bottom))

    def r2_interval(self, truth: np.ndarray, predicted: np.ndarray) -> tuple[float, float]:
        centred = truth - truth.mean()
        scatter = self._totals(centred**2) - self._totals(centred) ** 2 / self._totals(np.ones(len(truth)))
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._interval(1 - self._totals((truth - predicted) ** 2) / scatter)

    def _totals(self, values: np.ndarray) -> np.ndarray:
        return _draws(self._count, self._seed) @ np.bincount(self._groups, values, self._count)

    def _interval(self, estimates: np.ndarray) -> tuple[float, float]:
        finite = estimates[np.isfinite(estimates)]
        if self._count < FEWEST_BOOTSTRAP_GROUPS or not len(finite):
            return np.nan, np.nan
        low, high = np.quantile(finite, [0.025, 0.975])
        return float(low), float(high)


@lru_cache(maxsize=4)
def _draws(count: int, seed: int) -> np.ndarray:
    """How often each group is taken in each draw."""
    taken = np.random.default_rng(seed).integers(count, size=(BOOTSTRAP_DRAWS, count))
    return np.array([np.bincount(row, minlength=count) for row in taken], np.float64)


def f1_by_class(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """NaN for a class that is neither true nor predicted anywhere."""
    size = max(truth.max(), predicted.max()) + 1
    hits = np.bincount(truth[truth == predicted], minlength=size)
    return _ratio(2 * hits, np.bincount(truth, minlength=size) + np.bincount(predicted, minlength=size))


def macro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Over the classes, or the properties of sets, that are true or predicted somewhere."""
    if truth.ndim == 1:
        return float(np.nanmean(f1_by_class(truth, predicted)))
    return float(pd.Series(_ratio(2 * (truth & predicted).sum(0), truth.sum(0) + predicted.sum(0))).mean())


def micro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    return float(_ratio(2 * (truth & predicted).sum(), truth.sum() + predicted.sum()))


def r2(truth: np.ndarray, predicted: np.ndarray) -> float:
    return float(1 - _ratio(((truth - predicted) ** 2).sum(), ((truth - truth.mean()) ** 2).sum()))


def spearman(truth: np.ndarray, predicted: np.ndarray) -> float:
    a, b = (_ranks(values) - (len(values) + 1) / 2 for values in (truth, predicted))
    return float(_ratio(a @ b, np.sqrt((a @ a) * (b @ b))))


def auroc(is_positive: np.ndarray, score: np.ndarray) -> float:
    """The chance that a positive example outscores a negative one. A tie counts half."""
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    return float(_ratio(_ranks(score)[is_positive].sum() - positives * (positives + 1) / 2, positives * negatives))


def threshold_at(negative_scores: np.ndarray, fpr: float) -> float:
    """The lowest threshold that at most `fpr` of the negative examples exceed."""
    if not len(negative_scores):
        return np.nan
    allowed = min(int(fpr * len(negative_scores) + 1e-9), len(negative_scores) - 1)
    return float(np.sort(negative_scores)[::-1][allowed])


def best_cutoff(is_positive: np.ndarray, score: np.ndarray) -> float:
    """Halfway between two scores, where calling all above it positive is most accurate. 0 if there is no such place."""
    distinct, places = np.unique(score, return_inverse=True)
    if len(distinct) < 2 or is_positive.all() or not is_positive.any():
        return 0.0
    gains = np.cumsum(np.bincount(places, np.where(is_positive, -1, 1)))[:-1]
    best = np.flatnonzero(gains == gains.max())
    return float(distinct[best[len(best) // 2] :][:2].mean())


def share(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else np.nan


def _ranks(values: np.ndarray) -> np.ndarray:
    return pd.Series(values).rank().to_numpy()


def _ratio(top: np.ndarray | float, bottom: np.ndarray | float) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=np.asarray(bottom) != 0)
