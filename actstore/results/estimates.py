"""A metric's 95% interval, and the paired test between two results.

Summed within texts or groups, the examples' influences give the standard error that a cluster bootstrap would. That is
right in large samples. In small ones it can be far too low: twenty right of twenty vary not at all. So each example
also has a *weight*, which is the share of the metric that it decides whatever its prediction is. The weights show how
much evidence there can be at most, and how many groups it rests on.

Below, `groups` numbers each example's text or group from 0 without gaps.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from actstore.results.measures import FEWEST_GROUPS, RANKING, SIGNIFICANCE, Predictions, measure, variance_inflation

FEWEST_GROUPS_FOR_R2 = 15
FEWEST_POSITIVES_IN_FOLD = 10  # with fewer, a mean of average precisions is biased by more than its standard error
_Z = 1.959964  # the standard normal quantile of a 95% interval
_FEWEST_EFFECTIVE_GROUPS = 3.0
_FEW_DEGREES_OF_FREEDOM = 10
# The least margin of a difference, in examples. Four disagreements all go one way by luck once in eight times.
_LEAST_MARGIN = 4.1
_MOST_ALIKE = 5  # times the design effect: the most examples of a group that are taken to disagree as one
_FEW_TRIALS = 30
_FEW_GROUPS = 15
_ROUNDING = 1e-28  # a smaller variance is nothing but rounding error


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
class Weights:
    """How a metric's weight is spread over the examples and their groups."""

    most_trials: float  # the metric is at best as precise as a proportion of this many independent trials
    fewest_trials: float  # and as precise as one of this many, if the examples of a group all fare alike
    effective_groups: float  # how many groups of equal weight are worth as much as these, by Kish's formula
    of_example: float  # the weight of a typical example among those that matter most
    of_group: float  # the same for a group

    @classmethod
    def of(cls, weights: np.ndarray, groups: np.ndarray, trials_per_example: int = 1) -> Weights:
        """Summarise each example's weight. An example whose label is a set has a trial for each property."""
        squares = weights**2
        if not squares.sum() > 0:
            return cls(np.nan, np.nan, np.nan, np.nan, np.nan)
        group_squares = np.bincount(groups, weights=weights) ** 2
        return cls(
            most_trials=trials_per_example / squares.sum(),
            fewest_trials=1 / group_squares.sum(),
            effective_groups=_effective_count(np.bincount(groups, weights=squares)),
            of_example=float(np.sqrt(squares @ squares / squares.sum())),
            of_group=float(np.sqrt(group_squares @ group_squares / group_squares.sum())),
        )


@dataclass(frozen=True)
class Estimate:
    """A metric on some test examples, with all that its interval and its paired tests need."""

    metric: str
    value: float
    influence: np.ndarray  # one for each group
    weights: Weights
    inflation: float = 1.0  # the factor on the variance under cross-validation
    is_biased: bool = False  # whether the sample's value is too far from the population's for an interval
    design_effect: float = np.nan  # how many of a group's examples fare alike, in effect. NaN if all fare the same

    @classmethod
    def of(cls, metric: str, predictions: Predictions, groups: np.ndarray) -> Estimate:
        """Compute the metric with this name."""
        measured = measure(metric, predictions)
        truth = predictions.truth
        trials_per_example = truth.shape[1] if metric == "accuracy" and truth.ndim == 2 else 1
        weights = Weights.of(_example_weights(metric, predictions, measured.value, groups), groups, trials_per_example)
        influence = np.bincount(groups, weights=measured.influence)
        if measured.between_folds is not None:
            # A fold's two classes each hide their own share of its variance, unless one group has both.
            are_groups_folds = len(influence) <= predictions.n_folds
            influence += np.bincount(groups, weights=measured.between_folds) * (1 if are_groups_folds else np.sqrt(2))
        is_biased = metric == "average_precision" and _has_fold_with_few_positives(predictions)
        # If the examples of every group fare exactly alike, as copies of a text do, each group is a single trial.
        if np.allclose(measured.influence, (influence / np.bincount(groups))[groups], rtol=1e-9, atol=0):
            weights = replace(weights, most_trials=weights.fewest_trials * trials_per_example)
        squares = measured.influence @ measured.influence
        design_effect = max(float(influence @ influence / squares), 1) if squares > _ROUNDING else np.nan
        inflation = variance_inflation(predictions.n_folds)
        return cls(metric, measured.value, influence, weights, inflation, is_biased, design_effect)

    @classmethod
    def of_proportion(cls, holds: np.ndarray, among: np.ndarray, groups: np.ndarray, n_folds: int = 1) -> Estimate:
        """Estimate the share of the examples in the mask `among` for which the mask `holds` is true, as for recall."""
        weights = among / max(np.count_nonzero(among), 1)
        value = float(holds[among].mean()) if among.any() else np.nan
        influence = np.bincount(groups, weights=weights * (holds - value))
        return cls("accuracy", value, influence, Weights.of(weights, groups), variance_inflation(n_folds))

    def interval(self) -> tuple[float, float]:
        """Return the 95% interval, or NaNs if the examples cannot support one."""
        if len(self.influence) < _fewest_groups(self.metric) or np.isnan(self.value) or self.is_biased:
            return np.nan, np.nan
        if self.metric == "r2":
            return self._r2_interval()
        return _clopper_pearson(self.value, self._effective_trials() / self.inflation)

    def less(self, other: Estimate) -> Difference:
        """Subtract another estimate from the same groups, and test the difference with a paired t-test."""
        from scipy.special import stdtr  # the distribution function of Student's t

        difference = self.value - other.value
        weights = min(self.weights, other.weights, key=lambda weights: weights.effective_groups)
        has_enough_groups = len(self.influence) >= _fewest_groups(self.metric)
        if np.isnan(difference) or not has_enough_groups or not weights.effective_groups >= _FEWEST_EFFECTIVE_GROUPS:
            return Difference(difference, np.nan, np.nan, np.nan)
        # The examples of a large group, such as a speaker's, show for themselves that they do not all fare alike.
        design_effect = np.fmax(self.design_effect, other.design_effect)
        of_alike_examples = _MOST_ALIKE * design_effect * weights.of_example
        weights = replace(weights, of_group=float(np.fmin(weights.of_group, of_alike_examples)))
        variance, degrees_of_freedom = _variance(self.influence - other.influence, weights)
        if self.metric in RANKING:
            variance = _ranking_variance(variance, weights, min(self.value, other.value), degrees_of_freedom)
        else:
            # A sample may lack whole groups that disagree, unless enough do to show how alike a group's examples are.
            shows_groups = variance > 0 and degrees_of_freedom >= _FEW_DEGREES_OF_FREEDOM
            weight = weights.of_example if shows_groups else weights.of_group
            variance = max(variance, _least_variance(weight, degrees_of_freedom))
        error = float(np.sqrt(variance * max(self.inflation, other.inflation)))
        margin = error * _t_quantile(degrees_of_freedom)
        p = float(2 * stdtr(degrees_of_freedom, -abs(difference) / error))
        if self.is_biased or other.is_biased:  # two equal results are biased alike, so the test still holds
            return Difference(difference, np.nan, np.nan, p)
        return Difference(difference, difference - margin, difference + margin, p)

    def _effective_trials(self) -> float:
        """Return the number of independent trials whose proportion is as precise as this metric (Korn and Graubard)."""
        weights = self.weights
        variance, degrees_of_freedom = _variance(self.influence, weights)
        trial_variance = self.value * (1 - self.value)
        if variance == 0 or trial_variance <= 0:
            return weights.fewest_trials
        observed = trial_variance / (self.influence @ self.influence)
        # Credit for more trials than there are groups rests on an estimated variance, and so is discounted.
        discounted = trial_variance / variance * (_Z / _t_quantile(degrees_of_freedom)) ** 2
        return min(observed, weights.most_trials, max(discounted, weights.fewest_trials))

    def _r2_interval(self) -> tuple[float, float]:
        """Return Student's interval for the logarithm of 1 - R², which is a ratio of variances, turned back into R²."""
        unexplained = 1 - self.value
        if unexplained <= 0:
            return self.value, self.value
        variance, degrees_of_freedom = _variance(self.influence / unexplained, self.weights)
        # Each fold's mean is that of the other groups, which lowers R² by a few groups' weight.
        weight = self.weights.of_group if self.inflation > 1 else self.weights.of_example
        variance = max(variance, _least_variance(weight, degrees_of_freedom))
        # Squared errors have long tails, which a small sample seldom shows, so it gets half its degrees of freedom.
        margin = np.sqrt(variance * self.inflation) * _t_quantile(degrees_of_freedom / 2)
        with np.errstate(over="ignore"):
            return float(1 - unexplained * np.exp(margin)), float(1 - unexplained * np.exp(-margin))


def jackknife_interval(value: float, influence: np.ndarray, inflation: float) -> tuple[float, float]:
    """Return Student's 95% interval from how far leaving out each group moves a value, or NaNs if they are too few."""
    n_groups = len(influence)
    squares = influence**2
    if n_groups < FEWEST_GROUPS or np.isnan(squares).any():
        return np.nan, np.nan
    if squares.sum() < _ROUNDING:
        return value, value
    error = np.sqrt(squares.sum() * n_groups / (n_groups - 1) * inflation)
    margin = float(error * _t_quantile(min(n_groups - 1, 3 * _effective_count(squares))))
    return value - margin, value + margin


def _fewest_groups(metric: str) -> int:
    return FEWEST_GROUPS_FOR_R2 if metric == "r2" else FEWEST_GROUPS


def _variance(influence: np.ndarray, weights: Weights) -> tuple[float, float]:
    """Return a metric's variance and its degrees of freedom, from each group's influence.

    The degrees of freedom follow Satterthwaite, so they are fewer where a few groups make most of the variance. Both
    figures also allow for a rare class, whose few groups carry most of the weight.
    """
    squares = influence**2
    most_freedom = max(weights.effective_groups - 1, 0.5)
    if squares.sum() < _ROUNDING:
        return 0.0, most_freedom
    variance = squares.sum() * (1 + 1 / most_freedom) ** 2  # as if each group were left out of its own mean
    return float(variance), min(most_freedom, 3 * _effective_count(squares))


def _least_variance(weight: float, degrees_of_freedom: float) -> float:
    """Return the variance whose margin is `_LEAST_MARGIN` examples or groups of this weight."""
    return (_LEAST_MARGIN * weight / _t_quantile(degrees_of_freedom)) ** 2


def _ranking_variance(variance: float, weights: Weights, value: float, degrees_of_freedom: float) -> float:
    """Raise the variance of a difference in AUROC or average precision, as far as a small sample needs it.

    A few badly ranked examples make most of that variance, and a small sample often lacks them. `value` is the lower
    of the two results. These allowances were set by simulation, and fade as the sample grows.
    """
    if variance > 0 and weights.effective_groups >= _FEW_GROUPS:
        weight = weights.of_example
        n_trials = weights.most_trials
    else:
        weight = weights.of_group
        n_trials = weights.fewest_trials
    adjusted = (value * n_trials + 2) / (n_trials + 4)  # Agresti and Coull's proportion
    share_of_least = 4 * adjusted * (1 - adjusted) * min(_FEW_TRIALS / n_trials, 1)
    skew = min(3 * abs(value - 0.5), 1)  # which comes with nearness to 0 or 1
    raised = variance * (1 + skew * min(11 / weights.effective_groups, 1) ** 3)
    return max(raised, share_of_least * _least_variance(weight, degrees_of_freedom))


def _clopper_pearson(proportion: float, n_trials: float) -> tuple[float, float]:
    """Return the exact 95% interval of a proportion. The number of trials need not be whole."""
    from scipy.special import betaincinv

    successes = proportion * n_trials
    failures = n_trials - successes
    low = betaincinv(successes, failures + 1, SIGNIFICANCE / 2) if successes > 0 else 0.0
    high = betaincinv(successes + 1, failures, 1 - SIGNIFICANCE / 2) if failures > 0 else 1.0
    return float(low), float(high)


def _t_quantile(degrees_of_freedom: float) -> float:
    """Return how many standard errors a 95% interval from Student's t distribution reaches to either side."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE / 2))


def _effective_count(sizes: np.ndarray) -> float:
    """Return how many equal parts would be as concentrated as parts of these sizes."""
    return float(sizes.sum() ** 2 / (sizes @ sizes))


def _example_weights(metric: str, predictions: Predictions, value: float, groups: np.ndarray) -> np.ndarray:
    """Return each example's weight. For independent examples, the variance is about `value * (1 - value) * sum(w²)`."""
    truth = predictions.truth
    if metric in ("accuracy", "r2"):
        return np.full(len(truth), 1 / len(truth))
    if metric in RANKING:
        return _ranking_weights(metric, predictions, value, groups)
    if truth.ndim == 2:
        counts = (truth.sum(axis=0) + predictions.predicted.sum(axis=0)) / 2
        return np.sqrt(truth @ (1 / np.maximum(counts, 1) ** 2)) / max(np.count_nonzero(counts), 1)
    counts = np.bincount(truth)
    if metric == "macro_f1":  # a class's F1 is out of the mean of how often it is true and how often predicted
        counts = np.bincount(np.concatenate([truth, predictions.predicted])) / 2
    return 1 / (counts[truth] * np.count_nonzero(counts))


def _ranking_weights(metric: str, predictions: Predictions, value: float, groups: np.ndarray) -> np.ndarray:
    """Return the weights that give Newcombe's variance of AUROC, or Boyd's of average precision."""
    weights = np.zeros(len(predictions.truth))
    folds = predictions.rankable_folds()
    for rows in folds:
        is_positive = predictions.truth[rows] == predictions.positive
        n_positive = np.count_nonzero(is_positive)
        if metric == "average_precision":
            weights[rows] = is_positive / n_positive
            continue
        # Hanley and McNeil's variance, with each class size in the numerator replaced by half the groups.
        shared_pairs = (1 - value) / (2 - value) + value / (1 + value)
        scale = shared_pairs / 2 + (1 - shared_pairs) / np.count_nonzero(np.bincount(groups[rows]))
        weights[rows] = np.sqrt(scale) / np.where(is_positive, n_positive, len(rows) - n_positive)
    return weights / max(len(folds), 1)


def _has_fold_with_few_positives(predictions: Predictions) -> bool:
    """Tell whether there are several folds, of which some has too few positive examples for average precision."""
    if predictions.folds is None or predictions.n_folds == 1:
        return False
    n_positive = np.bincount(predictions.folds, weights=predictions.truth == predictions.positive)
    return bool(n_positive[np.unique(predictions.folds)].min() < FEWEST_POSITIVES_IN_FOLD)
