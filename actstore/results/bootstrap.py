"""Bootstrap confidence intervals for means, ratios and R², from resampling whole texts or groups."""

from functools import lru_cache

import numpy as np

BOOTSTRAP_DRAWS = 1000
FEWEST_BOOTSTRAP_GROUPS = 5
_MOST_BOOTSTRAP_GROUPS = 5000


class Bootstrap:
    """Computes 95% percentile intervals by the cluster bootstrap.

    Whole groups are resampled, because the examples of one text are not independent. Every array that its methods
    take has one value for each example. An interval is `(low, high)`, and is NaN if there are too few groups.
    """

    def __init__(self, groups: np.ndarray, seed: int) -> None:
        """Take the group of each example."""
        distinct, group_numbers = np.unique(groups, return_inverse=True)
        # Very many groups are merged at random into fewer. Those are just as independent, and they bound the cost.
        self._n_groups = min(len(distinct), _MOST_BOOTSTRAP_GROUPS)
        merged_into = np.random.default_rng(seed).permutation(len(distinct)) % self._n_groups
        self._groups = merged_into[group_numbers]
        self._seed = seed

    def mean_interval(self, values: np.ndarray) -> tuple[float, float]:
        """Return the interval of the mean of `values`."""
        n_examples = self._resampled_sums(np.ones(len(values)))
        return self._percentile_interval(self._resampled_sums(values) / n_examples)

    def ratio_interval(self, numerators: np.ndarray, denominators: np.ndarray) -> tuple[float, float]:
        """Return the interval of `numerators.sum() / denominators.sum()`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._percentile_interval(self._resampled_sums(numerators) / self._resampled_sums(denominators))

    def r2_interval(self, truth: np.ndarray, predicted: np.ndarray) -> tuple[float, float]:
        """Return the interval of R². Each resample's variance is taken about that resample's own mean."""
        centred = truth - truth.mean()
        n_examples = self._resampled_sums(np.ones(len(truth)))
        total_squares = self._resampled_sums(centred**2) - self._resampled_sums(centred) ** 2 / n_examples
        with np.errstate(divide="ignore", invalid="ignore"):
            residual_squares = self._resampled_sums((truth - predicted) ** 2)
            return self._percentile_interval(1 - residual_squares / total_squares)

    def _resampled_sums(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` in each resample, with shape `(BOOTSTRAP_DRAWS,)`."""
        group_sums = np.bincount(self._groups, weights=values, minlength=self._n_groups)
        return _draw_counts(self._n_groups, self._seed) @ group_sums

    def _percentile_interval(self, estimates: np.ndarray) -> tuple[float, float]:
        """Return the middle 95% of the resamples' estimates, ignoring those that are not finite."""
        finite = estimates[np.isfinite(estimates)]
        if self._n_groups < FEWEST_BOOTSTRAP_GROUPS or not len(finite):
            return np.nan, np.nan
        low, high = np.quantile(finite, [0.025, 0.975])
        return float(low), float(high)


@lru_cache(maxsize=4)
def _draw_counts(n_groups: int, seed: int) -> np.ndarray:
    """Return how often each resample draws each group, with shape `(BOOTSTRAP_DRAWS, n_groups)`."""
    drawn = np.random.default_rng(seed).integers(n_groups, size=(BOOTSTRAP_DRAWS, n_groups))
    return np.array([np.bincount(resample, minlength=n_groups) for resample in drawn], np.float64)
