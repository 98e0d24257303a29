import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.linear_model import Ridge, RidgeClassifier

from actstore import ActstoreError, open_store
from actstore.probes import fit_probes
from actstore.probes.fitting.statistics import moments
from actstore.probes.methods import ridge_systems
from actstore.results.saved import load_arrays, probe_path
from tests.support.data import given_splits, planted_classes, text_store


def predicted(results, **equal):
    return results.table("predictions", **equal)["predicted"].to_numpy(str)


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("classes", [2, 7, 600])
@pytest.mark.parametrize("alpha", [0.01, 300])
def test_predictions_and_scores_are_those_of_scikit_learn(classes, intercept, alpha, store, monkeypatch):
    monkeypatch.setattr(moments, "_PANEL", 16)
    monkeypatch.setattr(ridge_systems, "WIDEST_SYMMETRIC", 16)
    values, labels = planted_classes(5000, 40, classes, noise=2.5, offset=30)
    values *= np.geomspace(0.1, 100, 40, dtype=np.float32)
    split, x = given_splits(5000), values[0].astype(np.float64)
    results = fit_probes(
        text_store(store, values, label=labels, split=split), "label", alpha=alpha, intercept=intercept
    )
    reference = RidgeClassifier(alpha, fit_intercept=intercept).fit(x[split == "train"], labels[split == "train"])
    guessed, truth, row = predicted(results), labels[split == "test"], results.scores.iloc[0]
    assert np.mean(guessed == reference.predict(x[split == "test"])) >= 0.999
    assert row["accuracy"] == pytest.approx(metrics.accuracy_score(truth, guessed))
    assert row["macro_f1"] == pytest.approx(metrics.f1_score(truth, guessed, average="macro"))
    assert row["validation_score"] == pytest.approx(
        reference.score(x[split == "dev"], labels[split == "dev"]), abs=2e-3
    )
    assert (row["n_train"], row["n_test"]) == (3000, 1000)
    arrays, description = load_arrays(results.path / probe_path(row))
    assert (
        np.mean(
            np.array(description["labels"])[(x[split == "test"] @ arrays["weight"].T + arrays["bias"]).argmax(1)]
            == guessed
        )
        >= 0.999
    )
    if classes == 2:
        decision = reference.decision_function(x[split == "test"])
        np.testing.assert_allclose(results.predictions["score"], decision, atol=1e-6)
        assert row["auroc"] == pytest.approx(metrics.roc_auc_score(truth, decision))


def test_the_penalty_is_the_best_on_validation_and_the_test_rows_have_no_say(store, tmp_path):
    values, labels = planted_classes(300, 150, 3, noise=6)
    split, x = given_splits(300), values[0].astype(np.float64)
    row = fit_probes(text_store(store, values, label=labels, split=split), "label").scores.iloc[0]
    merits = {
        alpha: RidgeClassifier(alpha)
        .fit(x[split == "train"], labels[split == "train"])
        .score(x[split == "dev"], labels[split == "dev"])
        for alpha in 10.0 ** np.arange(5, -2, -1)
    }
    assert row["alpha"] == max(merits, key=merits.get)
    labels[split == "test"] = "c0000"
    assert (
        fit_probes(text_store(tmp_path / "b.zarr", values, label=labels, split=split), "label").scores["alpha"][0]
        == row["alpha"]
    )


def test_regression_and_sets(store):
    random, split = np.random.default_rng(0), given_splits(1000)
    x = random.normal(size=(1000, 10)).astype(np.float32).astype(np.float64)
    size, holds = x[:, 0] * 3 + random.normal(size=1000) + 50, x[:, :3] + random.normal(size=(1000, 3)) > 0.5
    opened = text_store(store, x, size=size, tags=[list(np.array(list("abc"))[row]) for row in holds], split=split)
    with pytest.raises(ActstoreError, match="size:regression"):
        fit_probes(opened, "size")
    number, tags = (row for _, row in fit_probes(opened, "size:regression,tags", alpha=5).scores.iterrows())
    train, test = split == "train", split == "test"
    guess = Ridge(5).fit(x[train], size[train]).predict(x[test])
    assert (number["r2"], number["spearman"]) == pytest.approx(
        (metrics.r2_score(size[test], guess), spearmanr(size[test], guess)[0])
    )
    assert number["r2_low"] < number["r2"] < number["r2_high"]
    assert number["control_r2"] < 0.05
    guess = Ridge(5).fit(x[train], holds[train]).predict(x[test]) >= 0.5
    assert tags["accuracy"] == pytest.approx(1 - metrics.hamming_loss(holds[test], guess))
    for average in ("micro", "macro"):
        assert tags[f"{average}_f1"] == pytest.approx(metrics.f1_score(holds[test], guess, average=average))


def test_the_control_task_is_solved_by_memorising_word_types_alone(sample, store):
    from actstore.extract import add_activations

    random = np.random.default_rng(0)
    by_type = random.normal(size=(len(sample.lower.categories), 1500))[sample.lower.codes]
    opened = add_activations(np.stack([by_type, random.normal(size=by_type.shape)]), store, name="m", data=sample)
    results = fit_probes(opened, "upos", alpha=0.01)
    memorised, noise = (row for _, row in results.scores.iterrows())
    words = results.examples.assign(lower=lambda table: table["form"].str.lower())
    train, test = (words[words["split"] == name] for name in ("train", "test"))
    seen = test["lower"].isin(train["lower"]).to_numpy()
    assert seen.mean() <= memorised["control_accuracy"] < seen.mean() + 0.1
    assert memorised["selectivity"] == pytest.approx(memorised["accuracy"] - memorised["control_accuracy"])
    assert memorised["accuracy_unseen"] == pytest.approx(np.mean((predicted(results, layer=0) == test["label"])[~seen]))
    assert noise["control_accuracy"] < 0.2
    majority = train["label"].mode()[0]
    usual = train.groupby("lower")["label"].agg(
        lambda of_type: max(of_type.mode(), key=train["label"].value_counts().get)
    )
    assert noise["majority_accuracy"] == pytest.approx(np.mean(test["label"] == majority))
    assert noise["type_accuracy"] == pytest.approx(np.mean(test["lower"].map(usual).fillna(majority) == test["label"]))
    assert fit_probes(opened, "upos", alpha=0.01, layers=0, control="shuffle").scores["control_accuracy"][0] < 0.25


def test_each_head_at_once_equals_each_head_alone(tiny_store):
    settings = {"model": "gpt2", "component": "attn", "layers": "2-3"}
    together = fit_probes(tiny_store, "upos", heads="each", **settings)
    assert len(together.scores) == 8
    assert len(together.predictions) == 0
    alone = fit_probes(tiny_store, "upos", heads=[2], **settings).scores
    of_head = together.table("scores", head="2").assign(run=alone["run"])
    pd.testing.assert_frame_equal(of_head, alone, check_like=True, check_dtype=False)
    mean = fit_probes(tiny_store, "upos", heads="mean", alpha=1, **settings)
    x, examples = (
        open_store(tiny_store).select("gpt2", "attn", 3, heads="mean").values[0, 0].astype(np.float64),
        mean.examples,
    )
    reference = RidgeClassifier(1).fit(x[examples["split"] == "train"], examples["label"][examples["split"] == "train"])
    assert np.array_equal(predicted(mean, layer=3), reference.predict(x[examples["split"] == "test"]))


def test_massive_rows_are_mentioned(store, notices):
    values, labels = planted_classes(200, 5, 2)
    values[0, :40:10] *= 100
    assert (
        fit_probes(text_store(store, values, label=labels, split=given_splits(200)), "label").scores["outlier_rows"][0]
        == 4
    )
    assert "--bos" in notices.text
