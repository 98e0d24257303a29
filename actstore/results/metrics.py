"""Thresholds, and the metrics that nothing is chosen by. `measures.py` has the others."""

import numpy as np
import pandas as pd


def micro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    return float(ratio(2 * (truth & predicted).sum(), truth.sum() + predicted.sum()))


def spearman(truth: np.ndarray, predicted: np.ndarray) -> float:
    a, b = (pd.Series(values).rank().to_numpy() - (len(values) + 1) / 2 for values in (truth, predicted))
    return float(ratio(a @ b, np.sqrt((a @ a) * (b @ b))))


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


def ratio(top: np.ndarray | float, bottom: np.ndarray | float) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=np.asarray(bottom) != 0)
