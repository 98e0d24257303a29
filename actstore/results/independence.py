"""Tests whether predictions have anything to do with the labels, which those made from noise do not.

The test is of how well the two agree, against how well they would if the labels were shuffled. For a rare class, the
labels are really shuffled. Otherwise the test uses the variance that shuffling would give, which has a closed form.
Shuffling takes examples for independent, so that variance is raised for what the examples of a group share, and for
what folds share.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from actstore.results.measures import FEWEST_GROUPS, RANKING, Predictions, variance_inflation

SHUFFLES = 4999
MOST_OF_RARE_CLASS = 20  # a class with more test examples than this is not rare
_LARGE_GROUP = 10  # examples, on average


@dataclass(frozen=True)
class _Agreement:
    """How far predictions and labels agree beyond what shuffled labels would, as a sum over the examples."""

    terms: np.ndarray  # one for each example
    variance: float  # of their sum, under shuffling
    design_effect: float  # Moulton's factor on that variance, from how alike a group's predictions and labels are
    shuffled_p: float | None = None  # the one-sided p-value from really shuffling, if a class is rare


def independence_p(metric: str, predictions: Predictions, groups: np.ndarray) -> float:
    """Return twice the one-sided p-value of the predictions' agreement with the labels, as the metric counts it.

    `groups` numbers each example's text or group from 0 without gaps. Return NaN if there are too few groups, or if
    the labels leave nothing to agree with.
    """
    from scipy.special import ndtr, ndtri

    n_groups = groups.max() + 1
    truth = predictions.truth
    has_no_ranking = metric in RANKING and not predictions.rankable_folds()
    if n_groups < FEWEST_GROUPS or has_no_ranking or (truth == truth[0]).all():
        return np.nan
    agreement = _agreement(metric, predictions, groups)
    terms = agreement.terms
    if agreement.variance <= 0 or terms.sum() <= 1e-9 * np.sqrt(agreement.variance):
        return 1.0

    # What groups add to the variance is estimated in two ways, since each fails in samples where the other holds.
    group_sums = np.bincount(groups, weights=terms)
    observed = (group_sums @ group_sums - terms @ terms) * n_groups / (n_groups - 1)
    from_groups = max(observed, (agreement.design_effect - 1) * agreement.variance, 0)
    if agreement.shuffled_p is None:
        # The terms' own squares are the larger where a few lucky hits make the sum, which is then far from normal.
        z = terms.sum() / np.sqrt(max(agreement.variance, terms @ terms) + from_groups)
    else:
        z = -ndtri(agreement.shuffled_p)
        if from_groups > 1e-9 * agreement.variance:
            z = min(z, terms.sum() / np.sqrt(agreement.variance + from_groups))
    inflation = variance_inflation(predictions.n_folds)
    p = min(2 * ndtr(-z / np.sqrt(inflation)), 1)
    if agreement.shuffled_p is None and len(groups) >= _LARGE_GROUP * n_groups:
        p = min(p, _p_over_large_groups(agreement, groups, inflation))
    return float(p)


def _p_over_large_groups(agreement: _Agreement, groups: np.ndarray, inflation: float) -> float:
    """Return the p-value of Student's t-test on the groups' sums, which are near normal if the groups are large.

    The other test counts the effect itself as variance, so with a few speakers it could not find even a perfect probe.
    """
    from scipy.special import stdtr

    terms = agreement.terms
    sizes = np.bincount(groups)
    effective_groups = sizes.sum() ** 2 / (sizes @ sizes)
    if effective_groups < 2:
        return 1.0
    deviations = np.bincount(groups, weights=terms - terms.mean())
    observed = deviations @ deviations * (effective_groups / (effective_groups - 1)) ** 2
    by_shuffling = max(agreement.variance, terms @ terms) * max(agreement.design_effect, 1)
    t = terms.sum() / np.sqrt(max(observed, by_shuffling) * inflation)
    return float(2 * stdtr(effective_groups - 1, -t))


def _agreement(metric: str, predictions: Predictions, groups: np.ndarray) -> _Agreement:
    """Choose the sum that rises and falls with the metric when the labels are shuffled."""
    truth = predictions.truth
    predicted = predictions.predicted
    if metric in RANKING:
        return _agreement_of_ranks(predictions, groups)
    if metric == "r2":
        return _agreement_of_columns(predicted[:, None], truth[:, None], groups)
    if truth.ndim == 2:
        counts = truth.sum(axis=0) + predicted.sum(axis=0)
        weights = 1 / np.maximum(counts, 1) if metric == "macro_f1" else 1
        return _agreement_of_columns(predicted * weights, truth, groups)
    classes = np.flatnonzero(np.bincount(truth))
    if len(classes) == 2:
        leaning = (predicted == classes[1]).astype(float) - (predicted == classes[0])
        return _agreement_with_two_classes(leaning, truth == classes[1], [np.arange(len(truth))], groups)
    return _agreement_of_classes(metric, predicted, truth, groups)


def _agreement_of_ranks(predictions: Predictions, groups: np.ndarray) -> _Agreement:
    """Return Mann and Whitney's rank sum, with the scores ranked within each fold."""
    folds = predictions.rankable_folds()
    ranks = np.zeros(len(groups))
    for rows in folds:
        _, places, n_tied = np.unique(predictions.score[rows], return_inverse=True, return_counts=True)
        ranks[rows] = (np.cumsum(n_tied) - n_tied / 2)[places] / len(rows)
    return _agreement_with_two_classes(ranks, predictions.truth == predictions.positive, folds, groups)


def _agreement_with_two_classes(
    values: np.ndarray, is_positive: np.ndarray, folds: list[np.ndarray], groups: np.ndarray
) -> _Agreement:
    """Return the positive examples' mean value less the negative ones', summed over folds that each have both."""
    centred = np.zeros(len(values))
    contrast = np.zeros(len(values))
    variance = 0.0
    n_rare = 0
    for rows in folds:
        n_positive = np.count_nonzero(is_positive[rows])
        n_negative = len(rows) - n_positive
        centred[rows] = values[rows] - values[rows].mean()
        contrast[rows] = np.where(is_positive[rows], 1 / n_positive, -1 / n_negative)
        variance += (centred[rows] @ centred[rows]) * (1 / n_positive + 1 / n_negative) / (len(rows) - 1)
        n_rare += int(min(n_positive, n_negative))
    terms = centred * contrast
    design_effect = _design_effect(_likeness(centred[:, None], groups), _likeness(contrast[:, None], groups), groups)
    if n_rare > MOST_OF_RARE_CLASS:
        return _Agreement(terms, variance, design_effect)

    shuffled = np.zeros(SHUFFLES)
    for seed, rows in enumerate(folds):
        n_positive = np.count_nonzero(is_positive[rows])
        n_negative = len(rows) - n_positive
        # The values sum to 0, so either class's sum gives the other's, and only the rarer one need be drawn.
        sums = centred[rows][_random_subsets(len(rows), min(n_positive, n_negative), seed)].sum(axis=0)
        shuffled += (sums if n_positive <= n_negative else -sums) * (1 / n_positive + 1 / n_negative)
    n_as_high = np.count_nonzero(shuffled >= terms.sum() - 1e-9)
    return _Agreement(terms, variance, design_effect, (1 + n_as_high) / (1 + SHUFFLES))


def _agreement_of_columns(predicted: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> _Agreement:
    """Return the sum of the covariances between two `(examples, columns)` arrays, column by column."""
    predicted = predicted - predicted.mean(axis=0, dtype=float)
    truth = truth - truth.mean(axis=0, dtype=float)
    variance = np.sum((predicted.T @ predicted) * (truth.T @ truth)) / (len(truth) - 1)
    design_effect = _design_effect(_likeness(predicted, groups), _likeness(truth, groups), groups)
    return _Agreement((predicted * truth).sum(axis=1), float(variance), design_effect)


def _agreement_of_classes(metric: str, predicted: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> _Agreement:
    """Return what `_agreement_of_columns` would for one-hot classes, without a column for each class."""
    n_examples = len(truth)
    n_classes = max(truth.max(), predicted.max()) + 1
    true_shares = np.bincount(truth, minlength=n_classes) / n_examples
    predicted_shares = np.bincount(predicted, minlength=n_classes) / n_examples
    credit = np.ones(n_classes)  # for a right answer of each class
    if metric != "accuracy":
        shares = true_shares + predicted_shares if metric == "macro_f1" else true_shares
        credit = np.divide(1, shares, out=np.zeros(n_classes), where=true_shares > 0)
    by_true_class = credit * predicted_shares  # the credit that a shuffled example of each class expects
    by_predicted_class = credit * true_shares
    expected = by_true_class @ true_shares
    terms = credit[truth] * (predicted == truth) - by_true_class[truth] - by_predicted_class[predicted] + expected

    mean_square = by_true_class @ by_predicted_class + expected**2
    mean_square -= true_shares @ by_true_class**2 + predicted_shares @ by_predicted_class**2
    variance = mean_square * n_examples**2 / (n_examples - 1)
    design_effect = _design_effect(_likeness_of_classes(predicted, groups), _likeness_of_classes(truth, groups), groups)
    return _Agreement(terms, float(variance), design_effect)


def _design_effect(predicted_likeness: float, true_likeness: float, groups: np.ndarray) -> float:
    """Return Moulton's factor from the `_likeness` of the predictions and that of the labels."""
    sizes = np.bincount(groups)
    companions = float(sizes @ (sizes - 1) / len(groups))  # how many others share an example's group, on average
    return 1 + predicted_likeness * true_likeness / companions if companions else 1.0


def _likeness(centred: np.ndarray, groups: np.ndarray) -> float:
    """Return the summed products of different examples of one group, over the summed squares, for some columns.

    That is the intraclass correlation, times the number of others that share an example's group.
    """
    squares = np.sum(centred**2)
    group_squares = sum(np.sum(np.bincount(groups, weights=column) ** 2) for column in centred.T)
    return float(group_squares / squares - 1) if squares > 0 else 0.0


def _likeness_of_classes(classes: np.ndarray, groups: np.ndarray) -> float:
    """Return the `_likeness` of one-hot classes."""
    shares = np.bincount(classes) / len(classes)
    sizes = np.bincount(groups)
    _, counts = np.unique(groups.astype(np.int64) * len(shares) + classes, return_counts=True)
    expected = np.bincount(groups, weights=shares[classes])
    squares = len(classes) * (1 - shares @ shares)
    group_squares = counts @ counts - 2 * sizes @ expected + (sizes @ sizes) * (shares @ shares)
    return float(group_squares / squares - 1) if squares > 1e-9 else 0.0


@lru_cache(maxsize=64)
def _random_subsets(n_examples: int, size: int, seed: int) -> np.ndarray:
    """Draw `(size, SHUFFLES)` numbers below `n_examples`, with none twice in a column, by Floyd's algorithm."""
    random = np.random.default_rng(seed)
    subsets = np.empty((size, SHUFFLES), np.int64)
    for row, highest in enumerate(range(n_examples - size, n_examples)):
        drawn = random.integers(highest + 1, size=SHUFFLES)
        subsets[row] = np.where((subsets[:row] == drawn).any(axis=0), highest, drawn)
    return subsets
