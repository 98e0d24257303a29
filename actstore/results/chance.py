"""The score that a predictor gets by knowing nothing about an example, and the test of a result against that."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from actstore.results.estimates import Estimate
from actstore.results.independence import independence_p
from actstore.results.measures import Predictions


class Chance(NamedTuple):
    """The chance level of a result's metric, and the p-value with which the result beats it."""

    level: float
    p: float  # two-sided, and 1 if the result is no better. It is NaN if the examples cannot support a test


def against_chance(estimate: Estimate, predictions: Predictions, groups: np.ndarray, majority: np.ndarray) -> Chance:
    """Test whether predictions beat chance. `estimate` is their metric, and `majority` is train's commonest label.

    The predictions must depend on the labels, which no noise does however the examples were split. For accuracy,
    macro-F1 and R², they must also score better than a guess. The p-value is the larger of the two tests'.
    """
    metric = estimate.metric
    level = chance_level(metric, predictions, majority)
    p = independence_p(metric, predictions, groups)
    if np.isnan(p):
        return Chance(level, np.nan)
    if not estimate.value > level:
        return Chance(level, 1.0)
    if metric == "accuracy":
        guesses = replace(predictions, predicted=np.broadcast_to(majority, predictions.truth.shape))
        guess = Estimate.of(metric, guesses, groups)
    elif metric in ("macro_f1", "r2"):
        guess = replace(estimate, value=level, influence=np.zeros_like(estimate.influence))
    else:
        return Chance(level, p)
    # The first test has allowed for the folds, and it alone decides where a class is too rare for the second.
    p_over_guess = replace(estimate, inflation=1).less(replace(guess, inflation=1)).p_if_better
    return Chance(level, float(np.fmax(p, p_over_guess)))


def chance_level(metric: str, predictions: Predictions, majority: np.ndarray) -> float:
    """Return the metric of guesses that ignore the example. Predictions made from noise expect no more."""
    truth = predictions.truth
    if metric == "r2":
        return 0.0
    if metric == "auroc":
        return 0.5
    if metric == "average_precision":
        is_positive = truth == predictions.positive
        by_fold = [_random_average_precision(is_positive[rows]) for rows in predictions.rankable_folds()]
        return float(np.mean(by_fold)) if by_fold else np.nan
    if metric == "accuracy":
        # The second is the higher only where the test set's labels are distributed otherwise than train's.
        return max(float(np.mean(truth == majority)), _shuffled_accuracy(truth, predictions.predicted))
    if truth.ndim == 1:
        return 1 / np.count_nonzero(np.bincount(truth))
    shares = truth.mean(axis=0)
    shares = shares[shares > 0]
    # A property's F1 is best guessed by saying that it always holds.
    return float(np.mean(2 * shares / (1 + shares))) if len(shares) else np.nan


def _shuffled_accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Return the accuracy that these predictions would expect if they were given to the examples at random."""
    if truth.ndim == 2:
        true_shares = truth.mean(axis=0)
        predicted_shares = predicted.mean(axis=0)
        return float(np.mean(true_shares * predicted_shares + (1 - true_shares) * (1 - predicted_shares)))
    return float(np.mean(np.bincount(truth, minlength=predicted.max() + 1)[predicted]) / len(truth))


def _random_average_precision(is_positive: np.ndarray) -> float:
    """Return the average precision that a random ranking expects. With few positives it is well above their share."""
    n_examples = len(is_positive)
    other_positives = (np.count_nonzero(is_positive) - 1) / (n_examples - 1)
    mean_reciprocal_rank = np.mean(1 / np.arange(1, n_examples + 1))
    return float(other_positives + (1 - other_positives) * mean_reciprocal_rank)
