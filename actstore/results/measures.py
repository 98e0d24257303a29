"""The metrics that probes are chosen and compared by, with their intervals and the paired test between two results.

Each metric comes with every example's influence: how far the metric would move, to first order, if that example
counted twice (the infinitesimal jackknife). Summed within texts or groups, the influences give the standard error
that a cluster bootstrap would, in closed form. The same holds for the difference between two results.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from actstore.results.bootstrap import FEWEST_BOOTSTRAP_GROUPS
from actstore.results.metrics import ratio

SIGNIFICANCE = 0.05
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

    def take(self, rows: np.ndarray) -> Predictions:
        """Return the predictions for only these examples."""
        folds = None if self.folds is None else self.folds[rows]
        return replace(
            self, truth=self.truth[rows], predicted=self.predicted[rows], score=self.score[rows], folds=folds
        )


class Difference(NamedTuple):
    """One result's metric minus another's, with its 95% interval and its two-sided p-value."""

    difference: float
    low: float
    high: float
    p: float

    @property
    def p_if_better(self) -> float:
        """Return `p` if the first result is the better one, and 1 if it is not. An undefined `p` stays NaN."""
        if self.difference > 0 or np.isnan(self.p):
            return self.p
        return 1.0


@dataclass(frozen=True)
class Measurement:
    """A metric's value, and the influence on it of each example or, after `by_group`, of each group."""

    value: float
    influence: np.ndarray

    def by_group(self, groups: np.ndarray) -> Measurement:
        """Sum the influences within groups, as `less` and `interval` need. Groups are numbered from 0 without gaps."""
        return Measurement(self.value, np.bincount(groups, weights=self.influence))

    def less(self, other: Measurement) -> Difference:
        """Subtract another measurement of the same groups, and test the difference with a paired t-test."""
        difference = self.value - other.value
        error, degrees_of_freedom = _standard_error(self.influence - other.influence)
        if error == 0:
            p = 1.0 if abs(difference) < 1e-12 else 0.0
            return Difference(difference, difference, difference, p)
        from scipy.special import stdtr  # the distribution function of Student's t

        margin = _margin_of_error(error, degrees_of_freedom)
        p = float(2 * stdtr(degrees_of_freedom, -abs(difference) / error))
        return Difference(difference, difference - margin, difference + margin, p)

    def interval(self) -> tuple[float, float]:
        """Return the 95% interval of a metric that lies between 0 and 1.

        The interval is symmetric in log odds, because such a metric's spread shrinks toward either end.
        """
        from scipy.special import expit, logit

        error, degrees_of_freedom = _standard_error(self.influence)
        if np.isnan(error):
            return np.nan, np.nan
        if error == 0 or not 0 < self.value < 1:
            return self.value, self.value
        log_odds = logit(self.value)
        margin = _margin_of_error(error, degrees_of_freedom) / (self.value * (1 - self.value))  # by the delta method
        return float(expit(log_odds - margin)), float(expit(log_odds + margin))


def measure(name: str, predictions: Predictions) -> Measurement:
    """Compute the metric with this name. It is NaN if the examples do not define it, as with AUROC and one class."""
    if name in RANKING:
        return _mean_over_folds(_auroc if name == "auroc" else _average_precision, predictions)
    return _LABEL_METRICS[name](predictions.truth, predictions.predicted)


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
    undefined = Measurement(np.nan, np.full(n_examples, np.nan))
    if predictions.positive is None:
        return undefined
    folds = np.zeros(n_examples, int) if predictions.folds is None else predictions.folds
    values = []
    influence = np.zeros(n_examples)
    for fold in np.unique(folds):
        in_fold = folds == fold
        is_positive = predictions.truth[in_fold] == predictions.positive
        if is_positive.any() and not is_positive.all():
            measured = metric(is_positive, predictions.score[in_fold])
            values.append(measured.value)
            influence[in_fold] = measured.influence
    if not values:
        return undefined
    return Measurement(float(np.mean(values)), influence / len(values))


def _standard_error(group_influences: np.ndarray) -> tuple[float, float]:
    """Return a metric's standard error and its degrees of freedom, or NaNs if there are too few groups.

    The degrees of freedom follow Satterthwaite, so they are fewer where a few groups make most of the variance.
    """
    n_groups = len(group_influences)
    squares = group_influences**2
    if n_groups < FEWEST_BOOTSTRAP_GROUPS or np.isnan(squares).any():
        return np.nan, np.nan
    sum_of_squares = squares.sum()
    if sum_of_squares < 1e-28:  # nothing but rounding error
        return 0.0, n_groups - 1
    degrees_of_freedom = min(n_groups - 1, 3 * sum_of_squares**2 / (squares @ squares))
    return float(np.sqrt(sum_of_squares * n_groups / (n_groups - 1))), degrees_of_freedom


def _margin_of_error(standard_error: float, degrees_of_freedom: float) -> float:
    """Return half the width of a 95% interval from Student's t distribution."""
    from scipy.special import stdtrit

    return float(standard_error * stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE / 2))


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
