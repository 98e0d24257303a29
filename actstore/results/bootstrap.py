"""Intervals from resampling texts or groups."""

from functools import lru_cache

import numpy as np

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
