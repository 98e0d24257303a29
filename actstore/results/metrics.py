"""Decision thresholds, and the metrics that are only reported. `measures.py` has those that probes are chosen by."""

import numpy as np
import pandas as pd


def micro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Compute the micro-averaged F1 of two `(examples, properties)` arrays of booleans."""
    true_positives = (truth & predicted).sum()
    return float(ratio(2 * true_positives, truth.sum() + predicted.sum()))


def spearman(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Compute Spearman's rank correlation, which is NaN if either array is constant."""
    a = _centred_ranks(truth)
    b = _centred_ranks(predicted)
    return float(ratio(a @ b, np.sqrt((a @ a) * (b @ b))))


def threshold_at(negative_scores: np.ndarray, fpr: float) -> float:
    """Return the lowest threshold that is exceeded by at most the share `fpr` of the negative examples' scores."""
    if not len(negative_scores):
        return np.nan
    n_allowed = min(int(fpr * len(negative_scores) + 1e-9), len(negative_scores) - 1)
    highest_first = np.sort(negative_scores)[::-1]
    return float(highest_first[n_allowed])


def best_cutoff(is_positive: np.ndarray, score: np.ndarray) -> float:
    """Return the most accurate threshold above which to call an example positive. It is halfway between two scores.

    Of several equally accurate thresholds, take the middle one. Return 0 if there is only one score or one class.
    """
    distinct, ranks = np.unique(score, return_inverse=True)
    if len(distinct) < 2 or is_positive.all() or not is_positive.any():
        return 0.0
    # Raising the threshold past an example gains a correct answer if it is negative, and loses one if it is positive.
    gains = np.cumsum(np.bincount(ranks, weights=np.where(is_positive, -1, 1)))[:-1]
    best_ranks = np.flatnonzero(gains == gains.max())
    middle = best_ranks[len(best_ranks) // 2]
    return float(distinct[middle : middle + 2].mean())


def share(values: np.ndarray) -> float:
    """Return the share of these booleans that are true, or NaN if there are none."""
    return float(values.mean()) if values.size else np.nan


def ratio(numerator: np.ndarray | float, denominator: np.ndarray | float) -> np.ndarray:
    """Divide, and give NaN with no warning where the denominator is 0."""
    undefined = np.full(np.shape(numerator), np.nan)
    return np.divide(numerator, denominator, out=undefined, where=np.asarray(denominator) != 0)


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank minus the mean rank. Ties share their average rank."""
    return pd.Series(values).rank().to_numpy() - (len(values) + 1) / 2
