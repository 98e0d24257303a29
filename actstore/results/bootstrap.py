"""Bootstrap confidence intervals for means and ratios of unbounded numbers, from resampling whole texts or groups."""

from functools import lru_cache

import numpy as np

from actstore.results.measures import FEWEST_GROUPS

BOOTSTRAP_DRAWS = 1000
_MOST_BOOTSTRAP_GROUPS = 5000


class Bootstrap:
    """Computes 95% intervals by the studentised cluster bootstrap, which holds in small and skewed samples.

    Whole groups are resampled, because the examples of one text are not independent. Every array that its methods
    take has one value for each example. An interval is `(low, high)`, and is NaN if too few groups vary.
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
        return self.ratio_interval(values, np.ones(len(values)))

    def ratio_interval(self, numerators: np.ndarray, denominators: np.ndarray) -> tuple[float, float]:
        """Return the interval of `numerators.sum() / denominators.sum()`."""
        tops = np.bincount(self._groups, weights=numerators)
        bottoms = np.bincount(self._groups, weights=denominators)
        if self._n_groups < FEWEST_GROUPS or bottoms.sum() == 0 or not np.isfinite(tops.sum() + bottoms.sum()):
            return np.nan, np.nan
        ratio = float(tops.sum() / bottoms.sum())
        residuals = tops - ratio * bottoms
        if np.abs(residuals).max() <= 1e-9 * np.abs(tops).max():  # every group has the same ratio
            return ratio, ratio

        # These sums give each resample's ratio and its standard error.
        by_group = np.stack([residuals, bottoms, residuals**2, residuals * bottoms, bottoms**2], axis=1)
        residual, bottom, squares, products, bottom_squares = (_draw_counts(self._n_groups, self._seed) @ by_group).T
        with np.errstate(divide="ignore", invalid="ignore"):
            shift = residual / bottom
            sum_of_squares = squares - 2 * shift * products + shift**2 * bottom_squares
            sum_of_squares[sum_of_squares < 1e-12 * squares] = 0  # nothing but rounding error
            t = shift * np.abs(bottom) / np.sqrt(sum_of_squares)
        lowest_t, highest_t = np.quantile(t[~np.isnan(t)], [0.025, 0.975], method="nearest")
        if np.isinf([lowest_t, highest_t]).any():
            return np.nan, np.nan
        error = np.sqrt(residuals @ residuals) / abs(bottoms.sum())
        return float(ratio - highest_t * error), float(ratio - lowest_t * error)


@lru_cache(maxsize=4)
def _draw_counts(n_groups: int, seed: int) -> np.ndarray:
    """Return how often each resample draws each group, with shape `(BOOTSTRAP_DRAWS, n_groups)`."""
    drawn = np.random.default_rng(seed).integers(n_groups, size=(BOOTSTRAP_DRAWS, n_groups))
    return np.array([np.bincount(resample, minlength=n_groups) for resample in drawn], np.float64)
