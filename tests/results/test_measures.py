from itertools import permutations

import numpy as np
import pytest
from scipy.stats import binomtest, fisher_exact, mannwhitneyu, norm
from sklearn import metrics

from actstore.results.bootstrap import Bootstrap
from actstore.results.chance import chance_level
from actstore.results.estimates import Estimate
from actstore.results.independence import independence_p
from actstore.results.measures import Predictions, holm_rejections, measure

BY_SCIKIT_LEARN = {
    "accuracy": lambda g, **w: metrics.accuracy_score(g.truth, g.predicted, **w),
    "balanced_accuracy": lambda g, **w: metrics.balanced_accuracy_score(g.truth, g.predicted, **w),
    "macro_f1": lambda g, **w: metrics.f1_score(g.truth, g.predicted, average="macro", **w),
    "auroc": lambda g, **w: metrics.roc_auc_score(g.truth == 1, g.score, **w),
    "average_precision": lambda g, **w: metrics.average_precision_score(g.truth == 1, g.score, **w),
    "r2": lambda g, **w: metrics.r2_score(g.truth, g.predicted, **w),
}


@pytest.mark.parametrize("name", [*BY_SCIKIT_LEARN, "macro_f1 of sets"])
def test_a_measure_and_its_influences_are_scikit_learns_value_and_slopes(name):
    random = np.random.default_rng(0)
    truth = random.random((60, 4)) < 0.3 if "sets" in name else random.integers(3, size=60)
    predicted = np.where(random.random(truth.shape) < 0.6, truth, random.permutation(truth))
    predictions = Predictions(truth, predicted, random.normal(truth.reshape(60, -1)[:, 0] == 1).round(1), positive=1)
    name = name.split()[0]
    found, expected = measure(name, predictions), BY_SCIKIT_LEARN[name](predictions)
    assert found.value == pytest.approx(expected)
    moved = [BY_SCIKIT_LEARN[name](predictions, sample_weight=1 + 1e-6 * (np.arange(60) == n)) for n in range(0, 60, 4)]
    np.testing.assert_allclose(found.influence[::4], (np.array(moved) - expected) / 1e-6, atol=1e-6)


def clustered(random, texts=80, each=8):
    """Two equally good layers. Each has a margin of 1 with a variance of 1, half of which a text's examples share."""
    groups, truth = np.repeat(np.arange(texts), each), (random.random(texts * each) < 0.3).astype(int)
    layers = []
    for _ in range(2):
        shared = random.normal(size=(texts, 2))[groups, truth]
        score = 2 * truth - 1 + (shared + random.normal(size=len(truth))) / np.sqrt(2)
        layers.append(Predictions(truth, (score > 0).astype(int), score, positive=1))
    return groups, layers


def test_intervals_cover_the_truth_and_equal_layers_are_seldom_told_apart():
    random, trials = np.random.default_rng(0), []
    for _ in range(1000):
        groups, (one, other) = clustered(random)
        bootstrap, is_positive = Bootstrap(groups, 0), one.truth == 1
        intervals = [
            (bootstrap.mean_interval(one.truth == one.predicted), norm.cdf(1)),
            (bootstrap.ratio_interval(is_positive & (one.score > 0), is_positive), norm.cdf(1)),
            (Estimate.of("auroc", one, groups).interval(), norm.cdf(np.sqrt(2))),
            (Estimate.of("balanced_accuracy", one, groups).interval(), norm.cdf(1)),
        ]
        tests = [
            Estimate.of(name, one, groups).less(Estimate.of(name, other, groups))
            for name in ("accuracy", "auroc", "average_precision")
        ]
        assert all((test.p < 0.05) != (test.low <= 0 <= test.high) for test in tests)
        trials.append([*(low <= true <= high for (low, high), true in intervals), *(test.p < 0.05 for test in tests)])
    shares = np.mean(trials, axis=0)
    assert all(0.93 <= share <= 0.97 for share in shares[:4]), shares
    assert all(0.03 <= share <= 0.07 for share in shares[4:]), shares


def test_several_tests_are_allowed_for():
    assert holm_rejections(np.array([0.04, 0.001, 0.03, 0.014])).tolist() == [False, True, False, True]
    assert holm_rejections(np.array([np.nan, 0.02])).tolist() == [False, True]


@pytest.mark.parametrize(("n_right", "count"), [(20, 20), (0, 7), (19, 20), (3, 5), (700, 1000)])
@pytest.mark.parametrize("copies", [1, 4])
def test_the_interval_of_independent_texts_is_the_exact_one(n_right, count, copies):
    predicted = (np.arange(count) < n_right).astype(int).repeat(copies)
    predictions = Predictions(np.ones_like(predicted), predicted, predicted)
    found = Estimate.of("accuracy", predictions, np.arange(count).repeat(copies)).interval()
    assert found == pytest.approx(tuple(binomtest(n_right, count).proportion_ci()))


def test_results_that_never_disagree_may_still_differ_and_too_few_groups_give_nothing():
    truth = np.arange(20) % 2
    perfect = Estimate.of("accuracy", Predictions(truth, truth, truth), np.arange(20))
    assert perfect.less(perfect) == pytest.approx((0, -0.205, 0.205, 1), abs=1e-3)
    few = Estimate.of("accuracy", Predictions(truth, truth, truth), np.arange(20) // 5)
    assert np.isnan([*few.interval(), *few.less(few)[1:]]).all()


@pytest.mark.parametrize(("n_positive", "count"), [(1, 40), (3, 40), (7, 12), (36, 40), (150, 400)])
def test_the_test_against_chance_is_mann_and_whitneys_or_fishers(n_positive, count):
    truth = (np.arange(count) < n_positive).astype(int)
    score = np.random.default_rng(1).normal(truth * 2 / np.sqrt(min(n_positive, count - n_positive)))
    predictions = Predictions(truth, (score > 0.3).astype(int), score, 1)
    ranked = mannwhitneyu(score[truth == 1], score[truth == 0], alternative="greater").pvalue
    assert independence_p("auroc", predictions, np.arange(count)) == pytest.approx(2 * ranked, abs=0.025)
    if count < 400:
        counted = fisher_exact(metrics.confusion_matrix(truth, predictions.predicted), "greater").pvalue
        found = independence_p("accuracy", predictions, np.arange(count))
        assert found == pytest.approx(min(2 * counted, 1), abs=0.025)


@pytest.mark.parametrize("size", [1, 6])
def test_many_classes_are_tested_as_their_one_hot_columns_are(size):
    random = np.random.default_rng(0)
    groups = np.arange(120) // size
    truth = random.integers(4, size=120)[groups]
    predicted = np.where(random.random(120) < 0.2, truth, random.integers(5, size=120)[groups])
    one_hot = np.eye(5, dtype=bool)
    by_columns = independence_p("accuracy", Predictions(one_hot[truth], one_hot[predicted], truth), groups)
    assert 0 < by_columns < 1
    assert independence_p("accuracy", Predictions(truth, predicted, truth), groups) == pytest.approx(by_columns)


def test_chance_is_the_mean_average_precision_of_every_ranking():
    truth = np.array([1, 1, 0, 0, 0])
    expected = np.mean([metrics.average_precision_score(truth, order) for order in permutations(range(5))])
    assert chance_level("average_precision", Predictions(truth, truth, truth, 1), 0) == pytest.approx(expected)
