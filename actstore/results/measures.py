"""The metrics that probes are chosen and compared by.

Each metric comes with every example's influence: how far the metric would move, to first order, if that example
counted twice (the infinitesimal jackknife). `estimates.py` turns the influences into intervals and paired tests.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from actstore.results.metrics import ratio

SIGNIFICANCE = 0.05
FEWEST_GROUPS = 5  # with fewer independent texts or groups, no interval or p-value is given
RANKING = ("auroc", "average_precision")  # the metrics that are computed from scores, and not from predicted labels
TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
    "average_precision": "average precision",
    "r2": "R²",
}


@dataclass(frozen=True)
class Predictions:
    """A probe's predictions for some examples, beside their true labels.

    `truth` and `predicted` are `(examples,)` class numbers, `(examples,)` numbers for a regression, or
    `(examples, properties)` booleans where each label is a set.
    """

    truth: np.ndarray
    predicted: np.ndarray
    score: np.ndarray  # `(examples,)`: higher means more likely to be of the positive class
    positive: int | None = None  # the number of the positive class, if there is one
    folds: np.ndarray | None = None  # each example's fold, under cross-validation

    @property
    def n_folds(self) -> int:
        return 1 if self.folds is None else int(np.count_nonzero(np.bincount(self.folds)))

    def take(self, rows: np.ndarray) -> Predictions:
        """Return the predictions for only these examples."""
        folds = None if self.folds is None else self.folds[rows]
        return replace(
            self, truth=self.truth[rows], predicted=self.predicted[rows], score=self.score[rows], folds=folds
        )

    def rankable_folds(self) -> list[np.ndarray]:
        """List the examples of each fold that has both positive and negative ones. A single test set is one fold."""
        if self.positive is None:
            return []
        folds = np.zeros(len(self.truth), int) if self.folds is None else self.folds
        sizes = np.bincount(folds)
        n_positive = np.bincount(folds, weights=self.truth == self.positive)
        return [np.flatnonzero(folds == fold) for fold in np.flatnonzero((n_positive > 0) & (n_positive < sizes))]


@dataclass(frozen=True)
class Measurement:
    """A metric's value, and the influence on it of each example."""

    value: float
    influence: np.ndarray
    # For a mean over folds: each fold's distance from that mean, shared out among its examples. Their influences sum
    # to 0 within a fold, so those alone would hide a group that is a whole fold, or a fold's only positive example.
    between_folds: np.ndarray | None = None


def measure(name: str, predictions: Predictions) -> Measurement:
    """Compute the metric with this name. It is NaN if the examples do not define it, as with AUROC and one class."""
    if name in RANKING:
        return _mean_over_folds(_auroc if name == "auroc" else _average_precision, predictions)
    return _LABEL_METRICS[name](predictions.truth, predictions.predicted)


def variance_inflation(n_folds: int) -> float:
    """Return Nadeau and Bengio's factor on a variance, which allows for folds that train on each other's examples.

    The variance of a mean over K folds is `1/K + 1/(K - 1)` times that of one fold, and not `1/K` times.
    """
    return 1.0 if n_folds < 2 else 1 + n_folds / (n_folds - 1)


def holm_rejections(p_values: np.ndarray) -> np.ndarray:
    """Mark the tests that are significant by Holm's method, which keeps the chance of any false positive within 5%."""
    order = np.argsort(p_values)
    thresholds = SIGNIFICANCE / np.arange(len(order), 0, -1)
    is_rejected = np.zeros(len(p_values), bool)
    is_rejected[order] = np.logical_and.accumulate(p_values[order] < thresholds)
    return is_rejected


def _mean_over_folds(metric: Callable[[np.ndarray, np.ndarray], Measurement], predictions: Predictions) -> Measurement:
    """Average a ranking metric over the folds that have both positive and negative examples.

    The folds cannot be pooled, because each fold's probe gives scores on a scale of its own.
    """
    n_examples = len(predictions.truth)
    folds = predictions.rankable_folds()
    if not folds:
        return Measurement(np.nan, np.full(n_examples, np.nan))
    is_positive = predictions.truth == predictions.positive
    by_fold = [metric(is_positive[rows], predictions.score[rows]) for rows in folds]
    mean = float(np.mean([measured.value for measured in by_fold]))
    influence = np.zeros(n_examples)
    between_folds = np.zeros(n_examples)
    for rows, measured in zip(folds, by_fold, strict=True):
        influence[rows] = measured.influence
        n_positive = np.count_nonzero(is_positive[rows])
        shares = 1 / np.where(is_positive[rows], n_positive, len(rows) - n_positive) ** 2  # most to the rarer class
        between_folds[rows] = (measured.value - mean) * shares / shares.sum()
    return Measurement(mean, influence / len(folds), between_folds / len(folds))


def _accuracy(truth: np.ndarray, predicted: np.ndarray) -> Measurement:
    """Compute accuracy. An example whose label is a set gets credit for the share of properties that are right."""
    credit = (truth == predicted).reshape(len(truth), -1).mean(axis=1)
    return Measurement(float(np.mean(truth == predicted)), (credit - credit.mean()) / len(credit))


def _balanced_accuracy(truth: np.ndarray, predicted: np.ndarray) -> Measurement:
    """Compute the mean recall of the classes that occur in `truth`."""
    _, classes, class_sizes = np.unique(truth, return_inverse=True, return_counts=True)
    is_correct = truth == predicted
    recalls = np.bincount(classes, weights=is_correct) / class_sizes
    influence = (is_correct - recalls[classes]) / class_sizes[classes] / len(class_sizes)
    return Measurement(float(recalls.mean()), influence)


def _macro_f1(truth: np.ndarray, predicted: np.ndarray) -> Measurement:
    """Compute the mean F1 of the classes that are true or predicted for some example."""
    if truth.ndim == 2:
        return _multilabel_macro_f1(truth, predicted)
    # A class's F1 is twice its true positives, divided by its `count`: how often it is true plus how often predicted.
    _, classes, counts = np.unique(np.concatenate([truth, predicted]), return_inverse=True, return_counts=True)
    true_class, predicted_class = np.split(classes, 2)
    is_correct = true_class == predicted_class
    f1 = 2 * np.bincount(true_class, weights=is_correct, minlength=len(counts)) / counts
    through_true_class = (2 * is_correct - f1[true_class]) / counts[true_class]
    through_predicted_class = f1[predicted_class] / counts[predicted_class]
    return Measurement(float(f1.mean()), (through_true_class - through_predicted_class) / len(f1))


def _multilabel_macro_f1(truth: np.ndarray, predicted: np.ndarray) -> Measurement:
    """Compute the mean F1 of `(examples, properties)` booleans, over the properties that are ever true or predicted."""
    is_used = (truth | predicted).any(axis=0)
    true_positives = (truth & predicted)[:, is_used]
    occurrences = truth[:, is_used].astype(np.int8) + predicted[:, is_used]  # once if true, and once if predicted
    counts = occurrences.sum(axis=0)
    f1 = 2 * true_positives.sum(axis=0) / counts
    influence = true_positives @ (2 / counts) - occurrences @ (f1 / counts)
    return Measurement(float(ratio(f1.sum(), len(f1))), influence / max(len(f1), 1))


def _r2(truth: np.ndarray, predicted: np.ndarray) -> Measurement:
    """Compute R², which is NaN if `truth` is constant."""
    squared_errors = (truth - predicted) ** 2
    squared_deviations = (truth - truth.mean()) ** 2
    unexplained = float(ratio(squared_errors.sum(), squared_deviations.sum()))
    influence = ratio(unexplained * squared_deviations - squared_errors, squared_deviations.sum())
    return Measurement(1 - unexplained, influence)


def _auroc(is_positive: np.ndarray, score: np.ndarray) -> Measurement:
    """Compute the chance that a positive example outscores a negative one, with DeLong's influences.

    A tie counts as a half.
    """
    ranks = np.unique(score, return_inverse=True)[1]  # equal scores share a rank

    def share_below(mask: np.ndarray) -> np.ndarray:
        """Return, for each example, the share of the masked examples that score below it."""
        counts = np.bincount(ranks, weights=mask)
        return ((np.cumsum(counts) - counts / 2) / mask.sum())[ranks]

    # For each example, the share of its pairs with the other class that are in the right order.
    well_ordered = np.where(is_positive, share_below(~is_positive), 1 - share_below(is_positive))
    auroc = float(well_ordered[is_positive].mean())
    class_sizes = np.where(is_positive, is_positive.sum(), (~is_positive).sum())
    return Measurement(auroc, (well_ordered - auroc) / class_sizes)


def _average_precision(is_positive: np.ndarray, score: np.ndarray) -> Measurement:
    """Compute the mean, over the positive examples, of the precision with that example's score as the threshold."""
    # Each distinct score is a threshold, from the highest down. The three arrays after `ranks` have a value for each.
    ranks = np.unique(-score, return_inverse=True)[1]
    n_positive = np.bincount(ranks, weights=is_positive)
    n_flagged = np.cumsum(np.bincount(ranks))
    precision = np.cumsum(n_positive) / n_flagged
    value = float(n_positive @ precision / n_positive.sum())

    def sum_where_flagged(by_threshold: np.ndarray) -> np.ndarray:
        """Return, for each example, the sum over the thresholds that flag it: its own score and all lower ones."""
        return np.cumsum(by_threshold[::-1])[::-1][ranks]

    # A positive example adds its own term to the mean, and raises the numerator of the precisions that count it.
    as_positive = is_positive * (precision[ranks] - value + sum_where_flagged(n_positive / n_flagged))
    # Every example raises their denominators.
    as_flagged = sum_where_flagged(n_positive * precision / n_flagged)
    return Measurement(value, (as_positive - as_flagged) / n_positive.sum())


_LABEL_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], Measurement]] = {
    "accuracy": _accuracy,
    "balanced_accuracy": _balanced_accuracy,
    "macro_f1": _macro_f1,
    "r2": _r2,
}
