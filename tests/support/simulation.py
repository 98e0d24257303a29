"""Simulates probing experiments whose truth is known, and counts how often actstore's statistics mislead.

The splits, metrics, intervals and tests are the product's own. Only the probe is written here: the nearest class mean,
or a regression on one direction. Features are Gaussian, so each fitted probe's score on endless new data has a formula.
"""

import zlib
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from itertools import count, islice, product

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtr

from actstore.messages import without_notices
from actstore.probes import ProbeSettings
from actstore.probes.data.splits import DrawInputs, split_examples
from actstore.results.chance import against_chance
from actstore.results.estimates import Estimate
from actstore.results.measures import TITLES, Predictions, measure

WIDTH = 6
GROUP_SIZE = 5
LIMITS = {"beats chance": 0.07, "layers differ": 0.07, "interval misses": 0.08, "difference misses": 0.08}
# Test examples, and how many of them are positive.
SIZES = [(5, 1), (5, 2), (10, 5), (20, 2), (20, 10), (25, 10), (50, 1), (50, 5), (50, 25)]
SIZES += [(200, 4), (200, 10), (200, 50), (200, 100), (1000, 5), (1000, 50)]
# The examples of a group share half their variance. A speaker's also share their label, and a sentence's do not.
CLUSTERINGS = {
    "given splits": ("none", "sentences", "speakers"),
    "drawn splits": ("none", "speakers"),
    "several seeds": ("none",),
    "folds": ("none",),
    "grouped folds": ("sentences", "speakers"),
    "one group a fold": ("sentences", "speakers"),
}
GRID_OF_SCORES = np.linspace(-5, 5, 101)


@dataclass(frozen=True)
class Cell:
    design: str
    clustering: str
    n_test: int
    n_positive: int

    @property
    def exists(self):
        if self.clustering == "none":
            return "fold" not in self.design or self.n_positive > 1
        n_groups = self.n_test // GROUP_SIZE
        fewest_positive = GROUP_SIZE if self.clustering == "speakers" else 1
        if "fold" in self.design:  # every fold needs a positive example to train on
            fewest_positive = 2 * GROUP_SIZE
        is_too_slow = self.design == "one group a fold" and n_groups > 40
        return n_groups >= 5 and self.n_positive >= fewest_positive and not is_too_slow

    @cached_property
    def groups(self):
        n_examples = self.n_test if "fold" in self.design else 5 * self.n_test
        return np.arange(n_examples) // (1 if self.clustering == "none" else GROUP_SIZE)

    def labels(self, random):
        """Each fifth of a store with a single split has the test set's number of positives."""
        size = GROUP_SIZE if self.clustering == "speakers" else 1
        n_units = self.n_test // size
        if self.design == "given splits" and 2 * self.n_positive == self.n_test >= 50:
            return random.integers(2, size=5 * n_units).repeat(size)  # as they come, and so not exactly balanced
        parts = [random.permutation(n_units) < self.n_positive // size for _ in range(len(self.groups) // self.n_test)]
        return np.concatenate(parts).repeat(size).astype(int)

    def folds(self, labels, seed):
        """Return each fit's training and test examples as `(folds, examples)` masks."""
        n_examples = len(labels)
        if self.design == "given splits":
            is_test = np.arange(n_examples) < self.n_test
            return ~is_test[None], is_test[None]
        n_folds = {"folds": 5, "grouped folds": 5, "one group a fold": self.groups[-1] + 1}.get(self.design)
        given = pd.Categorical([""] * n_examples)
        inputs = DrawInputs(self.groups, labels, np.zeros(n_examples, int))
        with without_notices():
            folds = split_examples(given, inputs, ProbeSettings(folds=n_folds), seed, [], []).folds
        return np.array([fold.train for fold in folds]), np.array([next(iter(f.tests.values())) for f in folds])

    @cache  # noqa: B019
    def layout(self, number):
        """Return labels and folds in which every fit has both classes. Several seeds split the same labels."""
        random = np.random.default_rng(0 if self.design == "several seeds" else number)
        while True:
            labels = self.labels(random)
            train, test = self.folds(labels, number)
            if (train @ labels).all() and (train @ (1 - labels)).all():
                return labels, train.astype(float), test

    def noise(self, random, *shape):
        values = random.normal(size=(len(self.groups), *shape))
        if self.clustering == "none":
            return values
        return (values + random.normal(size=(self.groups[-1] + 1, *shape))[self.groups]) / np.sqrt(2)


GRID = [
    cell
    for design, clusterings in CLUSTERINGS.items()
    for clustering, size in product(clusterings, SIZES)
    if (cell := Cell(design, clustering, *size)).exists
]


@dataclass
class Fit:
    """A probe's predictions, and what each metric would be on endless new data, as a mean over the folds."""

    predictions: Predictions
    truth: dict


def classify(cell, features, labels, train, test, effect):
    """Fit the nearest class mean on each fold. The positive class lies `effect` further along the first dimension."""
    share = cell.n_positive / cell.n_test
    features[:, 0] += effect * labels
    means = [(train * mask) @ features / (train @ mask)[:, None] for mask in (1 - labels, labels)]
    directions = means[1] - means[0]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    cutoffs = (directions * (means[0] + means[1]) / 2).sum(axis=1)
    folds, rows = np.nonzero(test)
    score = (features[rows] * directions[folds]).sum(axis=1) - cutoffs[folds]

    gaps = effect * directions[:, 0]
    recall = ndtr(gaps - cutoffs).mean()
    specificity = ndtr(cutoffs).mean()
    hits = share * recall
    rejections = (1 - share) * specificity
    mistakes = 1 - hits - rejections
    if cell.clustering == "sentences" and len(test) == cell.groups[-1] + 1:
        gaps *= np.sqrt(2)  # examples are ranked within their fold, and so without the variance that a group shares
    flagged_positive = share * ndtr(-GRID_OF_SCORES)
    precision = flagged_positive / (flagged_positive + (1 - share) * ndtr(-GRID_OF_SCORES - gaps[:, None]))
    truth = {
        "accuracy": hits + rejections,
        "balanced_accuracy": (recall + specificity) / 2,
        "macro_f1": hits / (2 * hits + mistakes) + rejections / (2 * rejections + mistakes),
        "auroc": ndtr(gaps / np.sqrt(2)).mean(),
        "average_precision": np.average(precision.mean(axis=0), weights=np.exp(-(GRID_OF_SCORES**2) / 2)),
        "recall": recall,
    }
    return Fit(Predictions(labels[rows], (score > 0).astype(int), score, 1, folds), truth)


def regress(features, targets, train, test, effect):
    """Fit a shrunken covariance with each dimension on each fold. The first dimension has `effect` times the target."""
    features[:, 0] += effect * targets
    features[:, 0] /= np.sqrt(1 + effect**2)
    sizes = train.sum(axis=1)
    intercepts = train @ targets / sizes
    weights = (train * (targets - intercepts[:, None])) @ features / (sizes[:, None] + WIDTH)
    folds, rows = np.nonzero(test)
    predicted = (features[rows] * weights[folds]).sum(axis=1) + intercepts[folds]
    explained = 2 * weights[:, 0] * effect / np.sqrt(1 + effect**2) - (weights**2).sum(axis=1) - intercepts**2
    return Fit(Predictions(targets[rows], predicted, predicted, None, folds), {"r2": explained.mean()})


def trials(cell, metric, effects):
    """Yield, without end, a layer's fit for each effect, the test examples' groups, and train's majority label."""
    random = np.random.default_rng(zlib.crc32(repr((cell, metric, effects)).encode()))
    for number in count():
        labels, train, test = cell.layout(number if cell.design == "given splits" else number % 20)
        layers = [cell.noise(random, WIDTH) for _ in effects]
        if metric == "r2":
            targets = cell.noise(random)
            fits = [regress(layer, targets, train, test, effect) for layer, effect in zip(layers, effects, strict=True)]
        else:
            fits = [classify(cell, x, labels, train, test, effect) for x, effect in zip(layers, effects, strict=True)]
        groups = np.unique(cell.groups[np.nonzero(test)[1]], return_inverse=True)[1]
        yield fits, groups, np.bincount(labels[train.any(axis=0)]).argmax()


def misses(low, high, truth):
    return np.nan if np.isnan(low) else not low <= truth <= high


def is_significant(p):
    return np.nan if np.isnan(p) else p < 0.05


def errors_of(metric, fits, groups, majority, is_noise):
    """Tell which of one trial's figures mislead. One that is left empty is NaN."""
    one, other = fits
    if metric == "recall":
        is_positive = one.predictions.truth == 1
        recall = Estimate.of_proportion(one.predictions.score > 0, is_positive, groups, one.predictions.n_folds)
        return {"interval misses": misses(*recall.interval(), one.truth[metric])}
    estimate = Estimate.of(metric, one.predictions, groups)
    difference = estimate.less(Estimate.of(metric, other.predictions, groups))
    errors = {
        "interval misses": misses(*estimate.interval(), one.truth[metric]),
        "difference misses": misses(difference.low, difference.high, one.truth[metric] - other.truth[metric]),
    }
    if is_noise:
        errors["beats chance"] = is_significant(against_chance(estimate, one.predictions, groups, majority).p)
        # By the other metrics, two probes of noise really differ if they guess the rarer class at different rates.
        is_balanced = abs(one.predictions.truth.mean() - 0.5) < 0.05
        if metric in ("auroc", "average_precision", "balanced_accuracy") or (is_balanced and metric != "r2"):
            errors["layers differ"] = is_significant(difference.p)
    return errors


def error_rates(cell, metric, effects, most_trials=3200):
    """Return how often each figure misleads, among the trials that give it, and the number of trials.

    The trials double until every rate is a standard error and a half within its limit, which saves most of them. A
    figure that fewer than a tenth of the trials give is counted against that tenth.
    """
    stream = trials(cell, metric, effects)
    rows = []
    while True:
        rows += [errors_of(metric, *next(stream), not any(effects)) for _ in range(max(len(rows), 100))]
        table = pd.DataFrame(rows, dtype=float)
        n_given = table.count().clip(lower=len(rows) / 10)
        rates = table.sum() / n_given
        limits = pd.Series(LIMITS)[rates.index]
        is_clear = rates <= limits - 1.5 * np.sqrt(limits * (1 - limits) / n_given)
        if (is_clear | (table.count() == 0)).all() or len(rows) >= most_trials:
            return rates[table.count() > 0].to_dict(), len(rows)


def metrics_of(cell):
    """A regression has no positives, so it is run once for each size."""
    first_of_size = next(other for other in GRID if replace(other, n_positive=cell.n_positive) == cell)
    return [metric for metric in (*TITLES, "recall") if metric != "r2" or cell == first_of_size]


NOISE = (0, 0)
SIGNAL = (3.0, 1.5)  # near the ceiling, where intervals are hardest, against a middling layer


def rates_in(cell):
    """Yield a row for each metric, effect and figure of a cell."""
    for metric, effects in product(metrics_of(cell), (NOISE, SIGNAL)):
        rates, n_trials = error_rates(cell, metric, effects)
        for figure, rate in rates.items():
            yield dict(asdict(cell), metric=metric, effect=effects[0], figure=figure, rate=rate, trials=n_trials)


def large_sample_p(difference, influence, groups):
    """The plain cluster-robust t-test, which is right in large samples with a single split, and the most powerful."""
    squares = np.bincount(groups, weights=influence) ** 2
    if difference <= 0 or not squares.any():
        return float(difference <= 0)
    freedom = min(len(squares) - 1, 3 * squares.sum() ** 2 / (squares @ squares))
    return 2 * stdtr(freedom, -difference / np.sqrt(squares.sum() * len(squares) / (len(squares) - 1)))


def powers(cell, metric, effects, n_trials):
    """Return how often the first layer is found to beat chance and the second, by actstore and by `large_sample_p`."""
    rows = []
    for (one, other), groups, majority in islice(trials(cell, metric, effects), n_trials):
        ours = one.predictions
        estimate = Estimate.of(metric, ours, groups)
        first = measure(metric, ours)
        second = measure(metric, other.predictions)
        if metric in ("r2", "macro_f1"):
            over_guess = (first.value - (0 if metric == "r2" else 0.5), first.influence)
        else:
            guess = measure(metric, Predictions(ours.truth, np.full_like(ours.truth, majority), 0 * ours.score, 1))
            over_guess = (first.value - guess.value, first.influence - guess.influence)
        p_values = [
            against_chance(estimate, ours, groups, majority).p,
            large_sample_p(*over_guess, groups),
            estimate.less(Estimate.of(metric, other.predictions, groups)).p_if_better,
            large_sample_p(first.value - second.value, first.influence - second.influence, groups),
        ]
        rows.append(np.array(p_values) < 0.05)
    return np.mean(rows, axis=0).reshape(2, 2)
