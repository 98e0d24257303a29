"""Finds the rows with massive activations, whose norm is many times the median."""

import numpy as np

OUTLIER_FACTOR = 10


def find_outliers(norms: np.ndarray) -> np.ndarray:
    """Return the positions of the norms that exceed `OUTLIER_FACTOR` times the median, or none if the median is 0."""
    median = np.median(norms)
    if median > 0:
        return np.flatnonzero(norms > OUTLIER_FACTOR * median)
    return np.zeros(0, np.int64)


class NormCounts:
    """A histogram of any number of norms, which gives their median to within 0.003%.

    A norm's bin is its float32 bit pattern without the last bits. For positive floats, those sort as the numbers do.
    """

    _DROPPED_BITS = 8

    def __init__(self, norms: np.ndarray) -> None:
        bit_patterns = norms.astype(np.float32).view(np.uint32)
        self._bins, self._counts = np.unique(bit_patterns >> self._DROPPED_BITS, return_counts=True)

    def merge(self, other: "NormCounts") -> None:
        """Add another histogram's counts to this one."""
        all_bins = np.concatenate([self._bins, other._bins])
        all_counts = np.concatenate([self._counts, other._counts])
        self._bins, bin_numbers = np.unique(all_bins, return_inverse=True)
        self._counts = np.bincount(bin_numbers, weights=all_counts).astype(np.int64)

    @property
    def median(self) -> float:
        total = self._counts.sum()
        middle_ranks = [(total - 1) // 2, total // 2]
        middle_bins = self._bins[np.searchsorted(np.cumsum(self._counts), middle_ranks, side="right")]
        return float((middle_bins << self._DROPPED_BITS).view(np.float32).mean())
