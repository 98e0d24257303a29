import numpy as np
import pytest
from scipy.stats import norm
from sklearn import metrics

from actstore.results.bootstrap import Bootstrap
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
            (measure("auroc", one).by_group(groups).interval(), norm.cdf(np.sqrt(2))),
            (measure("balanced_accuracy", one).by_group(groups).interval(), norm.cdf(1)),
        ]
        tests = [
            measure(name, one).by_group(groups).less(measure(name, other).by_group(groups))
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
