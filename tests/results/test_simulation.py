"""Noise is seldom significant, intervals cover the truth, and real effects are found. See `support/simulation.py`."""

from itertools import product

import numpy as np
import pytest

from actstore.probes import fit_probes
from actstore.results.bootstrap import Bootstrap
from actstore.results.chance import against_chance
from actstore.results.estimates import Estimate
from actstore.results.measures import TITLES, Predictions
from tests.support import simulation
from tests.support.data import given_splits, text_store
from tests.support.simulation import GRID, LIMITS, NOISE, SIGNAL, Cell, error_rates, powers, rates_in

slow = pytest.mark.slow
# In each of these, the plain large-sample formulas mislead far more often than they should.
HARD = [
    (Cell("given splits", "none", 50, 1), "auroc", NOISE),
    (Cell("given splits", "none", 20, 10), "accuracy", SIGNAL),
    (Cell("drawn splits", "speakers", 200, 10), "balanced_accuracy", NOISE),
    (Cell("several seeds", "none", 50, 5), "auroc", SIGNAL),
    (Cell("folds", "none", 200, 100), "accuracy", NOISE),
    (Cell("grouped folds", "sentences", 200, 50), "auroc", NOISE),
    (Cell("one group a fold", "speakers", 50, 25), "accuracy", NOISE),
    (Cell("one group a fold", "sentences", 50, 25), "auroc", NOISE),
]
LARGE = [
    Cell("given splits", "none", 200, 100),
    Cell("given splits", "sentences", 200, 100),
    Cell("drawn splits", "none", 200, 50),
    Cell("drawn splits", "speakers", 200, 100),
    Cell("given splits", "none", 1000, 50),
]


@pytest.mark.parametrize(("cell", "metric", "effects"), HARD, ids=str)
def test_the_hardest_cells(cell, metric, effects):
    rates, _ = error_rates(cell, metric, effects)
    assert "interval misses" in rates
    assert all(rate <= LIMITS[figure] for figure, rate in rates.items()), rates


@slow
@pytest.mark.parametrize("cell", GRID, ids=str)
def test_every_cell(cell):
    rows = list(rates_in(cell))
    assert rows
    assert [row for row in rows if row["rate"] > LIMITS[row["figure"]]] == []


def effects_for(cell, metric):
    """Pairs of layers that are told from chance or from each other about half the time, the last near the ceiling."""
    error = (cell.n_positive * (1 - cell.n_positive / cell.n_test)) ** -0.5
    error *= 1.6 if cell.clustering == "speakers" else 1
    if metric == "r2":
        return [(1.5 * error, 0), (3 * error, error), (4, 3.3)]
    return [(3 * error, 0), (6 * error, 2 * error), (4, 3)]


@pytest.mark.parametrize("metric", [name if name == "auroc" else pytest.param(name, marks=slow) for name in TITLES])
@pytest.mark.parametrize("cell", [LARGE[0], *(pytest.param(cell, marks=slow) for cell in LARGE[1:])], ids=str)
def test_a_real_effect_is_found_about_as_often_as_by_the_large_sample_test(cell, metric):
    for effects in effects_for(cell, metric):
        ours, large_sample = powers(cell, metric, effects, 200).T
        assert (ours >= large_sample - 0.1).all(), (effects, ours, large_sample)


@pytest.mark.parametrize(
    ("kind", "metric"), [("classes", "balanced_accuracy"), *product(("classes", "sets"), ("accuracy", "macro_f1"))]
)
@pytest.mark.parametrize(
    ("n_groups", "size"),
    [(20, 5), *(pytest.param(*shape, marks=slow) for shape in ((10, 1), (50, 1), (8, 20), (300, 3)))],
)
def test_noise_among_many_classes_and_sets(metric, kind, n_groups, size):
    """Labels are skewed, predictions are not, and four in five of either are those of the example's group."""
    random = np.random.default_rng(0)
    groups = np.arange(n_groups).repeat(size)

    def draw(shares):
        count = len(groups)
        values = random.random((2 * count, 4)) < shares if kind == "sets" else random.choice(4, 2 * count, p=shares)
        return values[np.where(random.random(count) < 0.8, groups, count + np.arange(count))]

    p_values = []
    for _ in range(300):
        predictions = Predictions(draw([0.6, 0.25, 0.1, 0.05]), draw([0.25] * 4), np.zeros(len(groups)))
        worst_guess = np.ones(4, bool) if kind == "sets" else 3
        p_values.append(against_chance(Estimate.of(metric, predictions, groups), predictions, groups, worst_guess).p)
    assert np.mean(np.array(p_values) < 0.05) <= LIMITS["beats chance"]


@pytest.mark.parametrize("n_texts", [10, *(pytest.param(count, marks=slow) for count in (5, 20, 100, 1000))])
@pytest.mark.parametrize("is_skewed", [False, True])
def test_the_intervals_of_causal_measures_cover(n_texts, is_skewed):
    """A text's sum has a term for each token, whose mean is 1."""
    random = np.random.default_rng(0)
    bootstrap = Bootstrap(np.arange(n_texts), 0)
    covers = []
    for _ in range(1000):
        n_tokens = random.integers(5, 20, n_texts)
        means = random.exponential(size=n_texts) if is_skewed else random.normal(1, size=n_texts)
        low, high = bootstrap.ratio_interval(means * n_tokens, n_tokens)
        covers.append(low <= 1 <= high)
    assert np.mean(covers) >= 0.92


DESIGNS = {
    "given splits": {},
    "drawn splits": {"split_by": "text", "choose_by": "auroc"},
    "several seeds": {"split_by": "text", "seeds": "0-2", "choose_by": "balanced_accuracy"},
    "folds": {"folds": 5},
    "grouped folds": {"folds": 4, "group_by": "speaker", "choose_by": "auroc"},
    "one group a fold": {"folds": 12, "group_by": "speaker"},
}


@slow
@pytest.mark.parametrize("design", DESIGNS)
def test_noise_from_a_store_to_its_scores(design, store):
    """Each layer is a trial. Where the speakers are groups, their texts share half their variance."""
    settings = DESIGNS[design]
    n_layers = 60
    random = np.random.default_rng(0)
    speaker = np.arange(240) // 20
    values = random.normal(size=(n_layers, 240, 10))
    if "group_by" in settings:
        values += random.normal(size=(n_layers, 12, 10))[:, speaker]
    opened = text_store(store, values, label=speaker % 2, speaker=speaker, split=given_splits(240))
    results = fit_probes(opened, "label", "mean-diff", control="none", save_probes="none", **settings)
    scores = results.scores
    assert (scores["p_chance"] < 0.05).mean() <= LIMITS["beats chance"]
    assert (scores["accuracy_low"] > 0.5).mean() <= 0.04
    assert scores["majority_accuracy"].between(0.49, 0.51).all()
    assert results.audit["remedy"].str.startswith("Claim nothing").any()

    # These layers are too few to measure a rate of differences, so the test is shown to be the one that is simulated.
    tested = results.predictions.query("seed == 0").sort_values("example")
    folds = results.examples["split"].factorize()[0] if "folds" in settings else np.zeros(240, int)
    estimates = []
    for layer in (0, 1):
        rows = tested[tested["layer"] == layer]
        examples = rows["example"].to_numpy()
        predicted = rows["predicted"].to_numpy().astype(int)
        predictions = Predictions(speaker[examples] % 2, predicted, rows["score"].to_numpy(), 1, folds[examples])
        groups = speaker[examples] if "group_by" in settings else np.arange(len(examples))
        estimates.append(Estimate.of(scores["chosen_by"][0], predictions, groups))
    found = results.difference({"layer": 0}, {"layer": 1}, seed=0)
    assert found.tolist() == pytest.approx(estimates[0].less(estimates[1]))


@pytest.mark.parametrize("clustering", ["sentences", "speakers"])
@pytest.mark.parametrize("design", ["given splits", "one group a fold"])
@pytest.mark.parametrize("n_groups", [6, pytest.param(12, marks=slow)])
def test_noise_in_a_few_large_groups_is_seldom_significant(n_groups, design, clustering, monkeypatch):
    monkeypatch.setattr(simulation, "GROUP_SIZE", 20)
    rates, _ = error_rates(Cell(design, clustering, 20 * n_groups, 10 * n_groups), "accuracy", NOISE)
    assert all(rate <= LIMITS[figure] for figure, rate in rates.items()), rates


def test_a_probe_that_is_right_for_each_of_a_few_speakers_beats_chance_and_noise(store):
    label = np.arange(600) % 2
    values = np.random.default_rng(0).normal(size=(2, 600, 4))
    values[1, :, 0] += 4 * label
    opened = text_store(store, values, label=label, speaker=np.arange(600) // 100)
    results = fit_probes(opened, "label", "mean-diff", group_by="speaker", folds=6)
    noise, signal = results.scores["p_chance"]
    assert signal < 0.001
    assert noise > 0.05
    difference = results.difference({"layer": 1}, {"layer": 0})
    assert 0.3 < difference["low"] < difference["high"] < 0.7
