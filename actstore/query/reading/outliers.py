"""Rows with massive activations."""

import numpy as np

OUTLIER_FACTOR = 10


def find_outliers(norms: np.ndarray) -> np.ndarray:
    median = np.median(norms)
    return np.flatnonzero(norms > OUTLIER_FACTOR * median) if median > 0 else np.zeros(0, np.int64)


class NormCounts:
    """Enough of any number of norms to give their median, to within 0.003%."""

    _DROPPED_BITS = 8

    def __init__(self, norms: np.ndarray) -> None:
        self._bins, self._counts = np.unique(
            norms.astype(np.float32).view(np.uint32) >> self._DROPPED_BITS, return_counts=True
        )

    def merge(self, other: "NormCounts") -> None:
        self._bins, bins = np.unique(np.concatenate([self._bins, other._bins]), return_inverse=True)
        self._counts = np.bincount(bins, np.concatenate([self._counts, other._counts])).astype(np.int64)

    @property
    def median(self) -> float:
        total = self._counts.sum()
        middle = np.searchsorted(np.cumsum(self._counts), [(total - 1) // 2, total // 2], side="right")
        return float((self._bins[middle] << self._DROPPED_BITS).view(np.float32).mean())
