"""A call reads each layer once, and sharing that pass changes no result."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge, RidgeClassifier

from actstore.compute.arrays import array_backend
from actstore.extract import add_activations
from actstore.groups import Groups
from actstore.probes import fit_probes, open_results
from actstore.probes.fitting.problem import Target
from actstore.probes.fitting.statistics import moments, overlaps, passes
from actstore.query.reading import features, kept
from actstore.query.reading.features import InMemoryRows, LayerFeatures, Pooling, Subset
from actstore.query.sources.base import PoolingLayer
from actstore.store.activations.reader import LayerReader
from actstore.workflows import run_study
from tests.support import strict_cupy
from tests.support.data import planted_classes, text_store

ROWS = 1500


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Three tasks that each draw their own splits, and the float16 values behind them."""
    values, labels = planted_classes(ROWS, 10, 40, noise=1.5, offset=20)
    values[0, ::200] *= 30
    values = values[0].astype(np.float16)
    columns = {"many": labels, "two": values[:, 0] > 20, "size": values[:, 1] + np.sin(np.arange(ROWS))}
    table = pd.DataFrame({"text": [f"t {n}" for n in range(ROWS)], **columns})
    path = tmp_path_factory.mktemp("planted") / "s.zarr"
    return add_activations(values, path, name="m", data=table, unit="text"), values.astype(np.float64), table


@pytest.fixture
def rows_read(monkeypatch):
    """The number of rows of each read of a store from now on. Blocks are small, and every Gram matrix is shared."""
    monkeypatch.setattr(features, "BLOCK_ROWS", 256)
    monkeypatch.setattr(passes, "MIN_FLOAT32_MULTIPLICATIONS", 0)
    counts = []
    read = LayerReader.read
    monkeypatch.setattr(LayerReader, "read", lambda *arguments: (counts.append(len(arguments[1])), read(*arguments))[1])
    return counts


@pytest.mark.parametrize(
    "settings",
    [
        {"tasks": "two"},
        {"tasks": "many,two,size:regression", "seeds": "0-1"},
        {"tasks": "two", "folds": 5, "probes": "ridge,mean-diff,logistic"},
    ],
)
def test_each_row_is_read_once(settings, planted, rows_read):
    fit_probes(planted[0], **settings)
    assert ROWS <= sum(rows_read) <= ROWS + 64  # the first rows also give an estimate of the mean


@pytest.mark.parametrize("condition", ["usual", "little memory", "gpu"])
def test_folds_that_share_a_pass_predict_as_scikit_learn_does(condition, planted, rows_read, monkeypatch):
    opened, x, table = planted
    if condition == "little memory":
        monkeypatch.setattr(kept, "MOST_KEPT_BYTES", 60_000)
        monkeypatch.setattr(overlaps, "MOST_SHARED_BYTES", 1_000_000)
    if condition == "gpu":
        strict_cupy.install(monkeypatch, float64_slowdown=64)
    results = fit_probes(opened, "many,size:regression", folds=4, alpha=2)
    assert (sum(rows_read) > 2 * ROWS) == (condition == "little memory")
    for task, model in (("many", RidgeClassifier(2)), ("size:regression", Ridge(2))):
        folds = results.table("splits", task=task)["split"].to_numpy(str)
        labels = table[task.partition(":")[0]].to_numpy()
        expected = labels.copy()
        for fold in np.unique(folds):
            expected[folds == fold] = model.fit(x[folds != fold], labels[folds != fold]).predict(x[folds == fold])
        found = results.table("predictions", task=task).sort_values("example")
        if task == "many":
            assert np.mean(found["predicted"].to_numpy(str) == expected) >= 0.999
        else:
            np.testing.assert_allclose(found["score"], expected, atol=1e-3)


def test_five_folds_multiply_each_row_about_once(planted, rows_read, monkeypatch):
    multiplied = []
    add = moments._add_lower_gram
    monkeypatch.setattr(moments, "_add_lower_gram", lambda gram, rows: (multiplied.append(len(rows)), add(gram, rows)))
    fit_probes(planted[0], "two", folds=5, alpha=1)
    assert sum(multiplied) == ROWS


@pytest.mark.parametrize("n_parts", [1, 2])
def test_sums_of_any_overlapping_sets_are_those_of_each_alone(n_parts):
    random = np.random.default_rng(0)
    layer = LayerFeatures(0, [PoolingLayer(InMemoryRows(np.arange(60), random.normal(size=(60, 4))))], views=2)
    firsts = random.integers(55, size=(n_parts, 200))  # so that many examples have the same rows
    every = Subset(tuple(Pooling(Groups.of_ranges(first, first + 1 + first % 3), "mean") for first in firsts))
    moment_passes = []
    for share in (0.9, 0.8, 0.1, 0.7, 1):
        examples = random.permutation(200)[: int(200 * share)]
        targets = [
            Target("class", 3, examples % 3, None, None, 0, None, False),
            Target("set", 2, random.random((len(examples), 2)) < 0.5, None, None, 0, None, False),
        ]
        moment_passes.append(passes.MomentPass(layer, every.take(examples), targets))
    with array_backend(None) as backend:
        for moment_pass, sums in zip(moment_passes, overlaps.sum_together(backend, moment_passes), strict=True):
            found = sums.accumulator.finish(backend)
            rows = layer.read(moment_pass.subset).astype(np.float64)
            centred = rows - rows.mean(axis=0)
            half = centred[:, : rows.shape[1] // 2]
            np.testing.assert_allclose(found.scatters[0], half.T @ half, atol=1e-9)
            classes, properties = (target.train for target in moment_pass.targets)
            np.testing.assert_allclose(found.cross_products[0], np.eye(3)[classes].T @ centred, atol=1e-9)
            np.testing.assert_allclose(found.cross_products[1], properties.T @ centred, atol=1e-9)


@pytest.mark.parametrize("pool", ["first", "last", "mean", "max"])
def test_kept_vectors_are_the_stored_ones_in_any_order(pool):
    random = np.random.default_rng(0)
    layer = PoolingLayer(InMemoryRows(np.arange(90), random.normal(size=(90, 3)).astype(np.float16)))
    firsts = random.integers(85, size=120)
    groups = Groups.of_ranges(firsts, firsts + random.integers(1, 4, size=120))
    reader = kept.KeepingLayer(layer, "name")
    later = [Subset((Pooling(groups.take(np.arange(0, 120, 2)), name),)) for name in (pool, "first", "sum")]
    with kept.keeping([kept.LayerReads(LayerFeatures(0, [reader]), [], later)]):
        for size in (1, 5, 5, 120, 120):
            asked = groups.take(random.integers(120, size=size))
            np.testing.assert_array_equal(reader.read(asked, pool), layer.read(asked, pool))
    assert not reader.kept


@pytest.mark.slow
def test_a_study_reads_a_layer_once_for_its_probes_pca_and_erasure(tiny, write, tmp_path, rows_read):
    texts = [f"{word} {n}" for n in range(200) for word in ("the", "of")]
    write("texts.csv", pd.DataFrame({"text": texts, "label": ["a", "b"] * 200}).to_csv(index=False))
    head = f'models = ["{tiny("gpt2")}"]\n[extract]\nlayers = "1"\n[corpora.texts]\ndata = "texts.csv"\n'
    run_study(write("extract.toml", head), tmp_path)
    rows_read.clear()
    probe = '[[probe]]\ntasks = "label"\n'
    steps = f'{probe}{probe}seeds = "0-1"\n[[pca]]\ntask = "label"\n[[erase]]\ntask = "label"\nepochs = 2\n'
    study = write("study.toml", head + steps)
    outcome = run_study(study, tmp_path)
    assert (outcome.steps_run, outcome.failures) == (4, [])
    assert 400 <= sum(rows_read) <= 400 + 2 * 64
    results = open_results(tmp_path / "results")
    assert [len(results.table(name)) for name in ("scores", "dimensionality", "erasure")] == [2, 1, 1]
    assert len(results.predictions) == 2 * 80
    assert run_study(study, tmp_path).steps_run == 0


@pytest.mark.parametrize("width", [20, 300])
def test_a_regression_is_refitted_on_its_validation_rows(width, store):
    random = np.random.default_rng(0)
    x = random.normal(size=(200, width)).astype(np.float32).astype(np.float64)
    y = x[:, :10].sum(axis=1) + random.normal(size=200)
    test = np.arange(200) % 5 == 0
    results = fit_probes(text_store(store, x, y=y, split=np.where(test, "test", "train")), "y:regression")
    (row,) = results.scores.to_dict("records")
    validates = results.table("splits")["validates"].to_numpy()
    tuned = Ridge(row["alpha"]).fit(x[~test & ~validates], y[~test & ~validates])
    assert row["validation_score"] == pytest.approx(tuned.score(x[validates], y[validates]))
    refitted = Ridge(row["alpha"]).fit(x[~test], y[~test])
    np.testing.assert_allclose(results.predictions["score"], refitted.predict(x[test]), atol=1e-8)
    assert row["n_train"] == 160


def test_tasks_of_one_call_all_keep_their_texts(store):
    values, labels = planted_classes(100, 3, 2)
    opened = text_store(store, values, first=np.where(np.arange(100) < 60, labels, ""), last=[""] * 50 + [*labels[50:]])
    assert len(fit_probes(opened, "first,last", alpha=1).table("texts")) == 100
