"""The measures that probes are chosen and compared by, and the paired test between two of them.

A measure comes with each example's influence: how far it would move, to first order, if that example counted twice.
The spread that resampling whole texts gives it, or the difference of two, then has a closed form.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from actstore.results.bootstrap import FEWEST_BOOTSTRAP_GROUPS
from actstore.results.metrics import ratio

SIGNIFICANCE = 0.05
RANKING = ("auroc", "average_precision")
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
    """What a probe made of some examples. Labels are class numbers, rows of booleans for sets, or numbers."""

    truth: np.ndarray
    predicted: np.ndarray
    score: np.ndarray
    positive: int | None = None
    folds: np.ndarray | None = None  # each example's, where several probes guessed

    def take(self, rows: np.ndarray) -> Predictions:
        folds = None if self.folds is None else self.folds[rows]
        return replace(
            self, truth=self.truth[rows], predicted=self.predicted[rows], score=self.score[rows], folds=folds
        )


class Difference(NamedTuple):
    difference: float
    low: float
    high: float
    p: float

    @property
    def p_if_better(self) -> float:
        """`p` where the first is ahead, and otherwise 1."""
        return self.p if self.difference > 0 or np.isnan(self.p) else 1.0


@dataclass(frozen=True)
class Measurement:
    value: float
    influence: np.ndarray

    def by_group(self, groups: np.ndarray) -> Measurement:
        """With an influence for each group, as intervals and tests need. `groups` are numbered from 0 without gaps."""
        return Measurement(self.value, np.bincount(groups, self.influence))

    def less(self, other: Measurement) -> Difference:
        difference = self.value - other.value
        error, freedom = _standard_error(self.influence - other.influence)
        if error == 0:
            return Difference(difference, difference, difference, float(abs(difference) < 1e-12))
        from scipy.special import stdtr

        margin = _margin(error, freedom)
        return Difference(
            difference, difference - margin, difference + margin, float(2 * stdtr(freedom, -abs(difference) / error))
        )

    def interval(self) -> tuple[float, float]:
        """Of a measure from 0 to 1. It is symmetric in log odds, since the spread shrinks toward either end."""
        from scipy.special import expit, logit

        error, freedom = _standard_error(self.influence)
        if np.isnan(error):
            return np.nan, np.nan
        if error == 0 or not 0 < self.value < 1:
            return self.value, self.value
        margin = _margin(error, freedom) / (self.value * (1 - self.value))
        return float(expit(logit(self.value) - margin)), float(expit(logit(self.value) + margin))


def measure(name: str, guesses: Predictions) -> Measurement:
    """NaN where the examples do not define it, as with AUROC and a single class."""
    if name not in RANKING:
        return _OF_LABELS[name](guesses.truth, guesses.predicted)
    # Fold by fold, since each fold's probe has a scale of its own.
    folds = np.zeros(len(guesses.truth), int) if guesses.folds is None else guesses.folds
    values, influence = [], np.zeros(len(folds))
    for fold in np.unique(folds) if guesses.positive is not None else ():
        is_positive = guesses.truth[here := folds == fold] == guesses.positive
        if is_positive.any() and not is_positive.all():
            of_fold = (_auroc if name == "auroc" else _average_precision)(is_positive, guesses.score[here])
            values.append(of_fold.value)
            influence[here] = of_fold.influence
    return (
        Measurement(float(np.mean(values)), influence / len(values))
        if values
        else Measurement(np.nan, influence * np.nan)
    )


def holm_rejections(p_values: np.ndarray) -> np.ndarray:
    """Which of several tests reject, with a 5% chance at most that any does so wrongly: Holm's method."""
    order, rejects = np.argsort(p_values), np.zeros(len(p_values), bool)
    rejects[order] = np.logical_and.accumulate(p_values[order] < SIGNIFICANCE / np.arange(len(order), 0, -1))
    return rejects


def _standard_error(of_groups: np.ndarray) -> tuple[float, float]:
    """With its degrees of freedom, which are fewer than the groups where a few of them make most of the spread."""
    count, squares = len(of_groups), of_groups**2
    if count < FEWEST_BOOTSTRAP_GROUPS or np.isnan(squares).any():
        return np.nan, np.nan
    if squares.sum() < 1e-28:
        return 0.0, count - 1
    freedom = min(count - 1, 3 * squares.sum() ** 2 / (squares @ squares))
    return float(np.sqrt(squares.sum() * count / (count - 1))), freedom


def _margin(error: float, freedom: float) -> float:
    from scipy.special import stdtrit

    return float(error * stdtrit(freedom, 1 - SIGNIFICANCE / 2))


def _accuracy(truth: np.ndarray, predicted: np.ndarray) -> Measurement:
    correct = (truth == predicted).reshape(len(truth), -1).mean(axis=1)
    return Measurement(float(np.mean(truth == predicted)), (correct - correct.mean()) / len(correct))


def _balanced_accuracy(truth: np.ndarray, predicted: np.ndarray) -> Measurement:
    _, classes, sizes = np.unique(truth, return_inverse=True, return_counts=True)
    correct = truth == predicted
    recalls = np.bincount(classes, correct) / sizes
    return Measurement(float(recalls.mean()), (correct - recalls[classes]) / sizes[classes] / len(sizes))


def _macro_f1(truth: np.ndarray, predicted: np.ndarray) -> Measurement:
    """Over the classes, or the properties of sets, that are true or predicted somewhere."""
    if truth.ndim == 2:
        used = (truth | predicted).any(axis=0)
        hits, mentions = (truth & predicted)[:, used], truth[:, used].astype(np.int8) + predicted[:, used]
        sizes = mentions.sum(axis=0)
        f1 = 2 * hits.sum(axis=0) / sizes
        influence = hits @ (2 / sizes) - mentions @ (f1 / sizes)
        return Measurement(float(ratio(f1.sum(), len(f1))), influence / max(len(f1), 1))
    _, classes, sizes = np.unique(np.concatenate([truth, predicted]), return_inverse=True, return_counts=True)
    true, guessed = np.split(classes, 2)
    f1 = 2 * np.bincount(true, true == guessed, len(sizes)) / sizes
    influence = (2 * (true == guessed) - f1[true]) / sizes[true] - f1[guessed] / sizes[guessed]
    return Measurement(float(f1.mean()), influence / len(f1))


def _r2(truth: np.ndarray, predicted: np.ndarray) -> Measurement:
    errors, deviations = (truth - predicted) ** 2, (truth - truth.mean()) ** 2
    unexplained = float(ratio(errors.sum(), deviations.sum()))
    return Measurement(1 - unexplained, ratio(unexplained * deviations - errors, deviations.sum()))


def _auroc(is_positive: np.ndarray, score: np.ndarray) -> Measurement:
    """The chance that a positive example outscores a negative one. A tie counts half."""
    places = np.unique(score, return_inverse=True)[1]

    def share_below(these: np.ndarray) -> np.ndarray:
        counts = np.bincount(places, these)
        return ((np.cumsum(counts) - counts / 2) / these.sum())[places]

    wins = np.where(is_positive, share_below(~is_positive), 1 - share_below(is_positive))
    value = float(wins[is_positive].mean())
    return Measurement(value, (wins - value) / np.where(is_positive, is_positive.sum(), (~is_positive).sum()))


def _average_precision(is_positive: np.ndarray, score: np.ndarray) -> Measurement:
    places = np.unique(-score, return_inverse=True)[1]
    positives, flagged = np.bincount(places, is_positive), np.cumsum(np.bincount(places))
    precision = np.cumsum(positives) / flagged
    value = float(positives @ precision / positives.sum())

    def from_here_on(values: np.ndarray) -> np.ndarray:
        return np.cumsum(values[::-1])[::-1][places]

    own = is_positive * (precision[places] - value + from_here_on(positives / flagged))
    return Measurement(value, (own - from_here_on(positives * precision / flagged)) / positives.sum())


_OF_LABELS: dict[str, Callable[[np.ndarray, np.ndarray], Measurement]] = {
    "accuracy": _accuracy,
    "balanced_accuracy": _balanced_accuracy,
    "macro_f1": _macro_f1,
    "r2": _r2,
}
