import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import NearestCentroid
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from actstore import ActstoreError
from actstore.extract import add_activations, extract_activations
from actstore.probes import fit_probes, load_probe
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.methods import bilstm, forest, inputs, logistic
from tests.support.data import given_splits, planted_classes, text_store
from tests.support.models import Plain


def fitted(store, values, labels, probes, **settings):
    return fit_probes(
        text_store(store, values, label=labels, split=given_splits(len(labels))), "label", probes, **settings
    )


def rows(name, *arrays):
    return [array[given_splits(len(array)) == name] for array in arrays]


@pytest.mark.parametrize("kept_bytes", [1 << 30, 0])
@pytest.mark.parametrize("classes", [2, 5])
def test_logistic_is_that_of_scikit_learn(classes, kept_bytes, store, monkeypatch):
    monkeypatch.setattr(logistic, "_KEPT_BYTES", kept_bytes)
    values, labels = planted_classes(1500, 20, classes, noise=3)
    values = (values @ np.random.default_rng(0).normal(size=(20, 20)) * np.geomspace(0.01, 1000, 20) + 50).astype(
        np.float32
    )
    results, x = fitted(store, values, labels, "logistic", alpha=4), values[0].astype(np.float64)
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=1 / 4, tol=1e-10, max_iter=5000)).fit(
        *rows("train", x, labels)
    )
    arrays, (test,) = load_probe(results.path).arrays, rows("test", x)
    probabilities = torch.tensor(test @ arrays["weight"].T + arrays["bias"]).softmax(1)
    np.testing.assert_allclose(probabilities, reference.predict_proba(test), atol=0.01)
    assert np.mean(results.predictions["predicted"] == reference.predict(test)) > 0.99
    assert results.scores["converged"][0] == 1


@pytest.mark.parametrize("classes", [2, 6])
def test_mean_diff_is_the_nearest_centroid(classes, store):
    values, labels = planted_classes(600, 8, classes, noise=3, offset=40)
    predictions, x = fitted(store, values, labels, "mean-diff").predictions, values[0].astype(np.float64)
    reference, (test,) = NearestCentroid().fit(*rows("train", x, labels)), rows("test", x)
    assert predictions["predicted"].tolist() == reference.predict(test).tolist()
    if classes == 2:
        low, high = reference.centroids_
        np.testing.assert_allclose(predictions["score"], (test - (low + high) / 2) @ (high - low), atol=1e-6)


def test_the_forest_is_that_of_scikit_learn(store, monkeypatch):
    monkeypatch.setattr(forest, "TREES", (5, 20))
    monkeypatch.setattr(forest, "DEPTHS", (np.inf,))
    values, labels = planted_classes(500, 8, 3, noise=2)
    results = fitted(store, values, labels, "forest", seeds=3)
    references = {
        n: OneVsRestClassifier(RandomForestClassifier(n, random_state=3)).fit(*rows("train", values[0], labels))
        for n in (5, 20)
    }

    def votes(trees, name):
        return np.stack(
            [estimator.predict_proba(*rows(name, values[0]))[:, 1] for estimator in references[trees].estimators_],
            axis=1,
        )

    classes = np.unique(labels)
    best = max(references, key=lambda n: np.mean(classes[votes(n, "dev").argmax(1)] == rows("dev", labels)[0]))
    assert results.scores["n_trees"][0] == best
    np.testing.assert_allclose(results.predictions["score"], votes(best, "test").max(1))
    assert results.predictions["predicted"].tolist() == classes[votes(best, "test").argmax(1)].tolist()


def test_the_forest_keeps_shallow_where_labels_are_noisy_and_refuses_many_classes(store, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 1))
    row = fitted(store, x, (x[:, 0] > 0) ^ (random.random(1500) < 0.3), "forest", control="none").scores.iloc[0]
    assert (row["max_depth"], row["accuracy"] > 0.64) == (5, True)
    with pytest.raises(ActstoreError, match="forest takes up to 100"):
        fitted(tmp_path / "b.zarr", *planted_classes(3000, 2, 2000), "forest")


@pytest.mark.parametrize("window_bytes", [1 << 28, 0])
def test_the_perceptron_solves_an_xor_that_ridge_cannot_despite_massive_activations(window_bytes, store, monkeypatch):
    monkeypatch.setattr(inputs, "BUFFER_BYTES", window_bytes)
    x = np.random.default_rng(0).normal(size=(2000, 6))
    x = x[np.argsort(x[:, 0] * x[:, 1] > 0, kind="stable")]  # sorted by label, as windows must not be
    labels = x[:, 0] * x[:, 1] > 0
    x[::40, 5] += 3000
    scores = fitted(store, x * 100 + 500, labels, "ridge,mlp").scores.set_index("probe")
    reference = make_pipeline(StandardScaler(), MLPClassifier(64, max_iter=1000, tol=1e-3, random_state=0)).fit(
        *rows("train", x, labels)
    )
    assert scores["accuracy"]["ridge"] < 0.7  # the most that any straight line reaches
    assert scores["accuracy"]["mlp"] > max(0.93, reference.score(*rows("test", x, labels)) - 0.03)
    assert scores["separability_gap"]["mlp"] == pytest.approx(scores["accuracy"]["mlp"] - scores["accuracy"]["ridge"])


def test_a_batched_perceptron_is_plain_pytorch_and_ignores_its_neighbours(store):
    values, labels = planted_classes(500, 10, 3, layers=3, noise=2)
    values[0] = np.random.default_rng(1).normal(size=values[0].shape)  # stops early, and is dropped
    opened = text_store(store, values, label=labels, split=given_splits(500))
    results = fit_probes(opened, "label", "mlp", paper=True, batch_size=32, patience=2)
    steps = results.scores["n_steps"].tolist()
    assert steps[0] < steps[2]
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(10, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
    optimiser, random = torch.optim.AdamW(plain.parameters(), 1e-3, weight_decay=0.01), np.random.default_rng(0)
    x, y = map(torch.tensor, rows("train", values[2], np.unique(labels, return_inverse=True)[1]))
    for _ in range(steps[2] // 10):
        random.permutation(-(-300 // 16))  # the order of runs, which a single window does not need
        for batch in torch.tensor(random.permutation(300)).split(32):
            torch.nn.functional.cross_entropy(plain(x[batch]), y[batch]).backward()
            optimiser.step()
            optimiser.zero_grad()
    arrays = load_probe(results.path, layer=2).arrays
    for name, weight in zip(("hidden_weight", "hidden_bias", "weight", "bias"), plain.parameters(), strict=True):
        np.testing.assert_allclose(arrays[name], weight.detach(), atol=1e-4)


def test_trained_probes_take_numbers_and_sets(store):
    x = np.random.default_rng(0).normal(size=(1000, 4))
    tags = [list(np.array(["a", "b"])[row]) for row in x[:, :2] > 0]
    opened = text_store(store, x, size=1000 + 50 * x[:, 0] ** 2, tags=tags, split=given_splits(1000))
    assert fit_probes(opened, "size:regression", "mlp", control="none", epochs=30).scores["r2"][0] > 0.9
    assert fit_probes(opened, "tags", "mlp,logistic", epochs=20).scores["accuracy"].min() > 0.95
    with pytest.raises(ActstoreError, match="logistic takes only: class, set"):
        fit_probes(opened, "size:regression", "logistic")


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """Words whose `signal` only layer 2 of 4 holds, and whose `noise` none does."""
    values, labels = planted_classes(1200, 8, 2, noise=0.7)
    random = np.random.default_rng(1)
    values = np.concatenate([random.normal(size=(2, 1200, 8)), values, random.normal(size=(1, 1200, 8))])
    columns = {"signal": labels, "noise": random.permutation(labels), "split": given_splits(1200)}
    table = pd.DataFrame({"text": [f"w{n}" for n in range(1200)], "target index": 0, **columns})
    return add_activations(values, tmp_path_factory.mktemp("words") / "s.zarr", name="m", data=table, pool="mean")


@pytest.mark.parametrize("probe", ["mix", pytest.param("bilstm-mix", marks=pytest.mark.slow)])
def test_mixing_finds_the_layer_that_holds_the_signal(probe, words):
    results = fit_probes(words, "signal", probe, hidden=8, epochs=12, control="none")
    assert results.table("mixing", layer=3).set_index("mixed_layer")["weight"].idxmax() == 2
    assert results.table("mixing").groupby("layer")["weight"].sum().tolist() == pytest.approx([1] * 4)
    assert (results.scores["accuracy"] > 0.9).tolist() == [False, False, True, True]
    assert results.scores["delta"].idxmax() == 2


@pytest.mark.parametrize("probe", PROBES)
def test_every_probe_is_at_chance_on_noise_and_not_on_signal(probe, words, monkeypatch):
    monkeypatch.setattr(forest, "TREES", (10,))
    scores = fit_probes(words, "noise,signal", probe, layers=2, hidden=8, epochs=10).scores.set_index("task")
    assert scores["accuracy"]["signal"] > 0.9
    assert [scores["accuracy"]["noise"], *scores["control_accuracy"]] == pytest.approx([0.5] * 3, abs=0.11)


def test_the_span_encoder_is_a_plain_lstm_over_each_spans_subwords(tiny, sample, store):
    texts = sample.texts["text"][:60]
    table = pd.DataFrame(
        {"text": texts, "start": 0, "end": 6, "start2": 8, "end2": texts.str.len() // 2 + 8, "label": ["a", "b"] * 30}
    )
    opened = extract_activations(tiny("gpt2"), table[texts.str.len() > 20], store, layers=1)
    results = fit_probes(opened, "label", "bilstm", paper=True, hidden=6, max_steps=3)
    arrays = {name: torch.tensor(array).float() for name, array in load_probe(results.path).arrays.items()}
    lstm, plain = torch.nn.LSTM(32, 6, 2, bidirectional=True), Plain(tiny("gpt2"))
    lstm.load_state_dict({name[5:]: array for name, array in arrays.items() if name.startswith("lstm_")})
    for row in results.predictions.merge(results.examples, on="example").itertuples():
        encoded = plain.tokenizer(opened.texts["text"][row.text], return_offsets_mapping=True)
        states, spans = torch.tensor(plain.hidden_states(encoded["input_ids"])[1]) * arrays["gamma"], []
        for start, end in ((row.start, row.end), (row.start2, row.end2)):
            outputs, _ = lstm(states[[a < end and b > start for a, b in encoded["offset_mapping"]]])
            spans += [outputs[-1, :6], outputs[0, 6:]]
        scores = (
            arrays["weight"] @ (arrays["hidden_weight"] @ torch.cat(spans) + arrays["hidden_bias"]).relu()
            + arrays["bias"]
        )
        assert row.score == pytest.approx((scores[1] - scores[0]).item(), abs=1e-5)
    assert (bilstm.PAPER.learning_rate, bilstm.PAPER.check_every, bilstm.PAPER.patience) == (1e-4, 1000, 20)


def test_each_head_gets_a_perceptron_of_its_own(tiny_store):
    settings = {"model": "gpt2", "component": "attn", "layers": 2, "epochs": 2}
    together, alone = (
        fit_probes(tiny_store, "upos", "mlp,logistic,mean-diff", heads=heads, alpha=10, **settings)
        for heads in ("each", [1])
    )
    assert together.table("scores", head="1")["accuracy"].tolist() == pytest.approx(
        alone.scores["accuracy"].tolist(), abs=0.003
    )


@pytest.mark.parametrize("probe", ["mlp", "mix", "bilstm"])
def test_keeping_every_row_on_a_device_changes_no_batch(probe, words, monkeypatch):
    monkeypatch.setattr(inputs, "BUFFER_BYTES", 1)
    reads, read = [], inputs.BatchLoader._read_examples
    monkeypatch.setattr(inputs.BatchLoader, "_read_examples", lambda *a: (reads.append(1), read(*a))[1])
    settings = {"layers": 2, "hidden": 8, "epochs": 2, "control": "none", "gpus": "none"}
    read_again = fit_probes(words, "signal", probe, **settings).predictions
    assert len(reads) == 5
    monkeypatch.setattr(inputs, "free_device_memory", lambda _: 1 << 40)
    pd.testing.assert_frame_equal(fit_probes(words, "signal", probe, **settings).predictions, read_again, atol=1e-5)
    assert len(reads) == 6


def test_a_mix_is_plain_pytorch_trained_on_a_weighted_sum_of_layers(store):
    values, labels = planted_classes(500, 10, 3, layers=3, noise=2)
    results = fitted(store, values, labels, "mix", layers=2, paper=True, batch_size=300, max_steps=6, patience=9)
    assert results.scores["n_steps"][0] == 6
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(10, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
    logits, gamma = torch.zeros(3, requires_grad=True), torch.ones(1, requires_grad=True)
    groups = [{"params": plain.parameters()}, {"params": [logits, gamma], "lr": 1e-2}]
    optimiser, x = torch.optim.AdamW(groups, 1e-3, weight_decay=0.01), values.swapaxes(0, 1)
    train, y = map(torch.tensor, rows("train", x, np.unique(labels, return_inverse=True)[1]))

    def scores(layers):
        return plain(gamma * (logits.softmax(0)[:, None] * layers).sum(1))

    for _ in range(6):
        torch.nn.functional.cross_entropy(scores(train), y).backward()
        optimiser.step()
        optimiser.zero_grad()
    np.testing.assert_allclose(results.table("mixing")["weight"], logits.softmax(0).detach(), atol=1e-5)
    expected = scores(torch.tensor(*rows("test", x))).max(1).values.detach()
    np.testing.assert_allclose(results.predictions["score"], expected, atol=1e-4)


def test_one_fold_that_does_not_converge_shows(store, monkeypatch, notices):
    solve, calls = logistic._Solver.solve, itertools.count()
    monkeypatch.setattr(logistic._Solver, "solve", lambda *given: (solve(*given)[0], next(calls) > 0))
    results = fitted(store, *planted_classes(300, 4, 2), "logistic", alpha=1, folds=5, control="none")
    assert (next(calls), results.scores["converged"][0]) == (5, 0)
    assert "did not converge at layers 0" in notices.text
