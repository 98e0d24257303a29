import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import pearsonr

from actstore import open_store
from actstore.extract import add_activations
from actstore.probes import compare, fit_probes, load_probe, steer
from actstore.probes.analyses import similarity
from actstore.results.summary import model_correlations
from tests.support import strict_cupy
from tests.support.data import given_splits, planted_classes, text_store


def kernel_cka(x, y):
    centring = np.eye(len(x)) - 1 / len(x)
    k, m = (centring @ rows @ rows.T @ centring for rows in (x.astype(np.float64), y.astype(np.float64)))
    return (k * m).sum() / np.sqrt((k * k).sum() * (m * m).sum())


@pytest.mark.parametrize("gpus", ["none", "all"])
def test_cka_within_and_across_models(tiny_store, gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(similarity, "WIDEST_SYMMETRIC", 20)
    strict_cupy.install(monkeypatch)
    selection = {"layers": [1, 3], "where": "text < 30"}
    compare(tiny_store, model="gpt2", out=tmp_path, gpus=gpus, **selection)
    table, values = (
        compare(tiny_store, out=tmp_path, gpus=gpus, **selection).similarity,
        open_store(tiny_store).select(**selection).load(),
    )
    assert len(table) == 16
    for row in table.itertuples():
        x, y = values.sel(model=row.model, layer=row.layer), values.sel(model=row.other_model, layer=row.other_layer)
        assert row.cka == pytest.approx(kernel_cka(x.values, y.values), abs=1e-5)


def test_cka_ignores_rotation_scale_and_shift_and_rows_that_a_model_lacks(store):
    x = np.random.default_rng(0).normal(size=(3000, 5))
    text_store(store, x)
    rotated = 7 * x @ np.linalg.qr(x[:9].T @ x[:9])[0] + 1000
    rotated[4] = np.nan
    table = compare(add_activations(rotated, store, name="rotated", unit="text")).similarity
    assert table[["cka", "n_rows"]].values.tolist() == [pytest.approx([1, 2999], abs=1e-5)] * 4


def test_steering_by_hand(store, tmp_path, notices):
    values, labels = planted_classes(500, 6, 3, noise=1.5, offset=2)
    opened, split = text_store(store, values, label=labels, split=given_splits(500)), given_splits(500)
    table = steer(opened, "label", out=tmp_path / "results").steering.set_index(["method", "strength"])
    judge = load_probe(fit_probes(opened, "label", "mlp", control="none", out=tmp_path / "judge").path).arrays

    def probabilities(x):
        return softmax((judge["hidden_weight"] @ x + judge["hidden_bias"]).clip(0) @ judge["weight"].T + judge["bias"])

    classes = sorted(set(labels))
    means = [values[0, (split == "train") & (labels == label)].mean(0) for label in classes]
    for (method, strength), row in table.iterrows():
        changes, flips = [], []
        for x, truth in zip(values[0, split == "test"], map(classes.index, labels[split == "test"]), strict=True):
            for target in {0, 1, 2} - {truth}:
                contrast = means[target] - strength * np.mean([means[other] for other in {0, 1, 2} - {target}], axis=0)
                before, after = (
                    probabilities(x),
                    probabilities(
                        x + (contrast if method == "contrast" else strength * (means[target] - means[truth]))
                    ),
                )
                changes.append(after[target] - before[target])
                flips += [after.argmax() == target] * int(before.argmax() != target)
        assert (row["probability_change"], row["flip_rate"]) == pytest.approx(
            (np.mean(changes), np.mean(flips)), abs=1e-4
        )
    assert len(table) == 10
    assert len(steer(opened, "label", out=tmp_path / "results").steering) == 10
    assert "already in" in notices.text


def test_models_are_correlated_over_tasks_and_relative_depth():
    curves = {
        ("a", "x"): [0.1, 0.9, 0.5],
        ("a", "y"): [0.3, 0.4, 0.5],
        ("b", "x"): [0.2, 0.3, 0.6, 0.7, 0.2],
        ("b", "y"): [0.5] * 5,
    }
    alike = {"run": "r", "component": "resid", "head": "", "probe": "ridge", "test": "test", "r2": np.nan}
    scores = pd.concat(
        pd.DataFrame({**alike, "model": model, "task": task, "accuracy": curve, "depth": np.linspace(0, 1, len(curve))})
        for (model, task), curve in curves.items()
    )
    grid = {
        key: np.interp(np.linspace(0, 1, 21), np.linspace(0, 1, len(curve)), curve) for key, curve in curves.items()
    }
    expected = pearsonr(*(np.concatenate([grid[model, "x"], grid[model, "y"]]) for model in "ab"))[0]
    assert model_correlations(scores)["pearson"].tolist() == pytest.approx([1, expected, expected, 1])
