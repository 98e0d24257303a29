"""What is chosen on validation rows, and the probes and baselines that reviewers ask for."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import metrics
from sklearn.feature_selection import f_classif
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from actstore import ActstoreError
from actstore.extract import add_activations
from actstore.probes import fit_probes, load_probe, open_results
from actstore.probes.methods import estimators
from tests.support.data import given_splits, planted_classes, text_store


@pytest.fixture
def rare(store):
    """3% are positive. Layer 0 is noise, and at layer 1 one strong direction hides them from a large penalty."""
    random = np.random.default_rng(0)
    labels = random.permutation(6000) < 180
    values = random.normal(size=(2, 6000, 16)) + 10 * random.normal(size=(6000, 1))
    values[1, :, 0] += 2.2 * labels
    return text_store(store, values, label=np.where(labels, "yes", "no"))


@pytest.mark.parametrize("probe", ["ridge", "logistic", "mlp", "sparse"])
def test_a_rare_class_is_chosen_for_by_auroc(rare, probe):
    summary = fit_probes(rare, "label", probe, control="none").summary.iloc[0]
    assert (summary["chosen_by"], summary["best_layer"]) == ("auroc", 1)
    assert summary["auroc_low"] < summary["auroc"] < summary["auroc_high"]
    assert summary["auroc"] > 0.85


def test_the_measure_can_be_named_and_is_part_of_the_run(rare, tmp_path):
    by_accuracy, by_precision = (
        fit_probes(rare, "label", layers=1, choose_by=name, out=tmp_path / "out")
        for name in ("accuracy", "Average-Precision")
    )
    assert by_accuracy.scores["auroc"].item() < 0.7 < by_precision.scores["auroc"].item()
    tested = by_precision.predictions.merge(by_precision.examples[["example", "label"]])
    row = by_precision.scores.iloc[0]
    assert row["average_precision"] == pytest.approx(
        metrics.average_precision_score(tested["label"] == "yes", tested["score"])
    )
    assert row["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(tested["label"], tested["predicted"])
    )
    assert row["average_precision_low"] < row["average_precision"] < row["average_precision_high"]
    with pytest.raises(ActstoreError, match="label cannot be chosen by r2"):
        fit_probes(rare, "label", choose_by="r2")


@pytest.mark.parametrize("folds", [None, 3])
def test_a_fit_can_be_redone_from_the_splits_table(store, tmp_path, folds):
    values, labels = planted_classes(400, 6, 2, noise=3)
    probed = text_store(store, values, label=labels, split=["train"] * 300 + ["test"] * 100)
    assert (
        not fit_probes(probed, "label", "mean-diff", folds=folds, out=tmp_path / "out")
        .table("splits")["validates"]
        .any()
    )
    results = fit_probes(probed, "label", "logistic", alpha=2.0, fpr=0.2, folds=folds, out=tmp_path / "out")
    splits = results.table("splits")
    tests = splits["split"] == ("fold1" if folds else "test")
    trains = ~tests & ~(splits["validates_in"].str.contains("1") if folds else splits["validates"])
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.5, tol=1e-8)).fit(values[0][trains], labels[trains])
    scores = results.predictions.set_index("example")["score"][np.flatnonzero(tests)]
    np.testing.assert_allclose(scores, model.decision_function(values[0][tests]), atol=0.02)


def test_baselines_see_the_text_and_a_call_has_only_those_it_asked_for(store, tmp_path, notices):
    random, out = np.random.default_rng(0), tmp_path / "out"
    words = random.integers(30, size=(500, 6))
    table = pd.DataFrame({"text": [" ".join(f"x{n:02}" for n in row) for row in words], "split": given_splits(500)})
    table = table.assign(label=(words == 3).any(axis=1), many=np.arange(500).astype(str))
    probed = add_activations(random.normal(size=(500, 4)), store, name="m", unit="text", data=table)
    fit_probes(probed, "label", out=out, baselines="length")
    results = fit_probes(probed, "label", out=out, baselines=["ngrams"])
    assert "1 of 1 results are already" in notices.text
    assert results.table("baselines")["baseline"].tolist() == ["ngrams"]
    assert not len(fit_probes(probed, "label", out=out).table("baselines"))
    both = open_results(out).table("baselines").set_index("baseline")
    assert both["accuracy"]["ngrams"] > 0.9 > both["accuracy"]["length"] == both["majority_accuracy"]["length"]
    assert both["n_test"].tolist() == [100, 100]
    found = results.difference({"baseline": "ngrams"}, {"layer": 0})
    assert found["difference"] == pytest.approx(both["accuracy"]["ngrams"] - results.scores["accuracy"].item())
    with pytest.raises(ActstoreError, match="ngrams baseline takes up to 100"):
        fit_probes(probed, "many:class", baselines="ngrams", split_by="text")


def test_the_ngrams_of_words_have_a_row_for_each_task_seed_and_test(tiny_store):
    table = fit_probes(tiny_store, "upos,Number", layers=1, seeds="0,1", baselines="ngrams").table("baselines")
    assert len(table) == 4
    assert (table["accuracy"] > table["type_accuracy"]).all()


@pytest.mark.parametrize("probe", ["ridge", "logistic", "mlp"])
def test_description_length_nears_the_entropy_that_is_left(store, probe):
    random = np.random.default_rng(0)
    labels, values = random.integers(2, size=5000), random.normal(size=(2, 5000, 3))
    values[1, :, 0] += 2 * labels
    probed = text_store(store, values, label=labels, split=given_splits(5000))
    scores = fit_probes(probed, "label", probe, mdl=True, control="none", epochs=30).scores
    ideal = np.logaddexp(0, -(2 * labels - 1) * 2 * (values[1, :, 0] - 1)).mean() / np.log(2)
    np.testing.assert_allclose(scores["description_length"] / 3000, [1, ideal], atol=0.04)
    np.testing.assert_allclose(scores["compression"], 3000 / scores["description_length"])


def test_sparse_takes_the_best_dimensions_of_sparse_features(store):
    random = np.random.default_rng(0)
    labels = random.integers(2, size=1000)
    values = (random.random((1000, 3000)) < 0.01) * random.random((1000, 3000))
    values[:, [77, 2500]] += labels[:, None] * (random.random((1000, 2)) < [0.9, 0.6])
    table = pd.DataFrame({"text": np.arange(1000).astype(str), "label": labels, "split": given_splits(1000)})
    probed = add_activations(sparse.csr_array(values, dtype="f4"), store, name="sae", unit="text", data=table)
    results = fit_probes(probed, "label", "sparse")
    by_size, train, test = results.table("sparsity").set_index("k"), table["split"] == "train", table["split"] == "test"
    used = np.flatnonzero(values[train].any(axis=0))
    best = used[np.argsort(-f_classif(values[train][:, used], labels[train])[0])[:4]]
    assert by_size["dimensions"][4] == ",".join(map(str, best))
    assert best[:2].tolist() == [77, 2500]
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(values[train][:, best], labels[train])
    assert by_size["accuracy"][4] == pytest.approx(model.score(values[test][:, best], labels[test]))
    assert results.scores["n_dimensions"].item() == 2
    probe = load_probe(results.path)
    assert np.flatnonzero(probe.direction).tolist() == [77, 2500]
    np.testing.assert_allclose(probe.apply(values[test]), results.predictions["score"], atol=1e-4)


def test_any_scikit_learn_estimator_is_a_probe(store, tmp_path, monkeypatch, notices):
    values, labels = planted_classes(500, 5, 3, noise=2)
    splits, out = given_splits(500), tmp_path / "out"
    probed = text_store(store, values, label=labels, size=values[0, :, 0] ** 2, split=splits)
    train, test = splits == "train", splits == "test"
    scores = fit_probes(probed, "label", ["ridge", SVC(), SVC(C=0.01)], out=out).scores.set_index("probe")
    for name, estimator in (("SVC", SVC()), ("SVC(C=0.01)", SVC(C=0.01))):
        assert scores["accuracy"][name] == estimator.fit(values[0, train], labels[train]).score(
            values[0, test], labels[test]
        )
    fit_probes(probed, "label", SVC(), out=out)
    assert "1 of 1 results are already" in notices.text
    nearest = make_pipeline(StandardScaler(), KNeighborsRegressor())
    r2 = fit_probes(probed, "size:regression", nearest, out=out).scores["r2"].item()
    assert r2 == pytest.approx(
        nearest.fit(values[0, train], values[0, train, 0] ** 2).score(values[0, test], values[0, test, 0] ** 2)
    )
    for given, said in (
        (Ridge(), "takes only: number"),
        (SVC, "classifier or regressor"),
        (StandardScaler(), "or regressor"),
    ):
        with pytest.raises(ActstoreError, match=said):
            fit_probes(probed, "label", given)
    monkeypatch.setattr(estimators, "MAX_BYTES", 1000)
    with pytest.raises(ActstoreError, match="300 training rows in memory"):
        fit_probes(probed, "label", SVC())
