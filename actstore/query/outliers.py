"""Rows with massive activations."""

import numpy as np

OUTLIER_FACTOR = 10


def find_outliers(norms: np.ndarray) -> np.ndarray:
    median = np.median(norms)
    return np.flatnonzero(norms > OUTLIER_FACTOR * median) if median > 0 else np.zeros(0, np.int64)
