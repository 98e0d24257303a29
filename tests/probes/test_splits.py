import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import RidgeClassifier

from actstore import ActstoreError
from actstore.extract import add_activations, extract_activations
from actstore.probes import ProbeSettings, fit_probes
from actstore.probes.data.splits import DrawInputs, split_examples
from actstore.results.bootstrap import Bootstrap
from actstore.results.measures import Predictions, measure
from actstore.results.summary import depth_statistics
from actstore.tasks.labels import Labels
from tests.support.data import given_splits, planted_classes, text_store


def drawn(additions, strata, seed, **settings):
    inputs = DrawInputs(np.arange(len(strata)), strata, additions)
    return split_examples(pd.Categorical([""] * len(strata)), inputs, ProbeSettings(**settings), seed, [], []).names


@pytest.mark.parametrize("settings", [{}, {"folds": 5}])
@pytest.mark.parametrize(("first", "each"), [(1, 1), (2, 2), (23, 1), (13, 3)])
def test_small_appends_are_drawn_by_the_seed_in_the_right_shares_and_stay_put(first, each, settings):
    additions = np.append(np.zeros(first, int), np.arange(60 - first) // each + 1)
    strata = np.zeros(60, int)
    by_seed = np.array([drawn(additions, strata, seed, **settings) for seed in range(30)])
    assert all(len(set(of_text)) > 1 for of_text in by_seed.T[first:])
    expected = [12] * 5 if settings else [6, 12, 42]
    assert all(np.unique(names, return_counts=True)[1].tolist() == expected for names in by_seed)
    earlier = additions < 10
    assert drawn(additions[earlier], strata[earlier], 0, **settings).tolist() == by_seed[0, earlier].tolist()


@given(st.lists(st.integers(0, 5), min_size=10, max_size=200), st.integers(0, 3))
def test_drawn_splits_are_stratified(classes, seed):
    labels = Labels("class", [], np.array(classes))
    names = drawn(np.zeros(len(classes), int), labels.values, seed)
    for of_class in (names, *(names[labels.values == label] for label in set(classes))):
        for name, share in (("train", 0.7), ("dev", 0.1), ("test", 0.2)):
            assert abs(np.sum(of_class == name) - share * len(of_class)) <= 1.5


def test_drawn_splits_keep_texts_whole_and_are_the_same_for_every_model(tiny_store, notices):
    results = fit_probes(tiny_store, "upos", layers=0, seeds="0,1")
    assert results.examples.groupby("text")["split"].nunique().max() == 1
    assert results.scores["run"].nunique() == 1
    assert results.scores.groupby("seed")["n_test"].nunique().max() == 1
    assert results.table("splits").groupby("example")["split"].nunique().max() == 2
    assert results.scores["seed_sd"][0] == pytest.approx(results.scores["accuracy"][:2].std())
    assert notices.text.count("Splits drawn 70/10/20 by text") == 1
    assert (
        fit_probes(tiny_store, "upos", layers=0, split_by="example").examples.groupby("text")["split"].nunique().max()
        == 3
    )


def test_dev_trains_without_train_and_gives_up_rows_only_when_something_is_chosen(store, notices):
    values, labels = planted_classes(200, 4, 2)
    opened = text_store(store, values, label=labels, split=["valid"] * 160 + ["TEST"] * 40)
    fixed, chosen = (fit_probes(opened, "label", alpha=alpha) for alpha in (1, "auto"))
    assert (fixed.scores["n_train"][0], chosen.scores["n_train"][0]) == (160, 140)
    assert (fixed.summary["best_by"][0], chosen.summary["best_by"][0]) == ("test", "validation")
    assert "dev trains" in notices.text


@pytest.mark.parametrize(("n_dev", "warned"), [(19, True), (20, False)])
def test_a_tiny_validation_set_is_warned_of(store, notices, n_dev, warned):
    values, labels = planted_classes(160 + n_dev, 4, 2)
    fit_probes(
        text_store(store, values, label=labels, split=["train"] * 120 + ["test"] * 40 + ["dev"] * n_dev), "label"
    )
    assert (f"label is validated on only {n_dev} examples" in notices.text) == warned


def test_folds_keep_groups_together_and_test_every_example_once(store):
    values, labels = planted_classes(120, 6, 2, noise=3)
    pair = np.arange(120) // 2
    results = fit_probes(text_store(store, values, label=labels, Pair=pair), "label", folds=4, group_by="Pair", alpha=2)
    folds, expected = results.examples["split"].to_numpy(), np.empty(120, object)
    assert (folds[::2] == folds[1::2]).all()
    for fold in set(folds):
        reference = RidgeClassifier(2).fit(values[0, folds != fold].astype(np.float64), labels[folds != fold])
        expected[folds == fold] = reference.predict(values[0, folds == fold])
    assert results.predictions.sort_values("example")["predicted"].tolist() == expected.tolist()
    assert results.scores["accuracy"][0] == pytest.approx(np.mean(expected == labels))
    score = results.predictions.sort_values("example")["score"].to_numpy()
    by_fold = [metrics.roc_auc_score(labels[folds == fold], score[folds == fold]) for fold in set(folds)]
    assert results.scores["auroc"][0] == pytest.approx(np.mean(by_fold))


def test_what_is_left_out_is_counted_and_leaks_are_warned_of(tiny, store, notices):
    rows = [("a b", 0, "x", "train"), ("a b", 1, "y", "train"), ("a b", 0, "x", "test"), ("b a", 0, "y", "test")] * 2
    rows += [("b b", 0, "", "test"), ("b b", 1, "rare", "train"), *[("\ufffd b", 0, "x", "test")] * 2]
    table = pd.DataFrame(rows, columns=["Sentence", "Target Index", "Word Class", "split"])
    scores = fit_probes(
        extract_activations(tiny("bert"), table, store), "Word Class", min_count=2, alpha=1, layers=0
    ).scores
    assert (scores["task"][0], scores["n_train"][0], scores["n_test"][0]) == ("word_class", 4, 4)
    for part in ("1 of 12 words have no label", "leaves out 1 of 11", "2 examples have no token", "1 identical texts"):
        assert part in notices.text


def test_transfer_and_thresholds(store, tmp_path, notices):
    values, labels = planted_classes(1500, 6, 2, noise=2)
    split, x = np.where(np.arange(1000) < 900, given_splits(1000), "ood"), values[0].astype(np.float64)
    probed = text_store(store, values[:, :1000], label=labels[:1000], split=split)
    other = text_store(tmp_path / "other.zarr", values[:, 1000:1300], label=labels[1000:1300])
    benign = text_store(tmp_path / "benign.zarr", values[:, 1300:])
    settings = {"alpha": 1, "positive": "c0000", "fpr": 0.1}
    scores = fit_probes(probed, "label", test=["ood", other], **settings).scores.set_index("n_test")
    reference = RidgeClassifier(1).fit(x[:1000][split == "train"], labels[:1000][split == "train"])
    score, positive = -reference.decision_function(x), labels == "c0000"
    dev = np.flatnonzero(split == "dev")
    threshold = np.quantile(score[dev][~positive[dev]], 0.9, method="inverted_cdf")
    for rows in (np.flatnonzero(split == "test"), np.arange(900, 1000), np.arange(1000, 1300)):
        row, flagged = scores.loc[len(rows)], score[rows] > threshold + 1e-9
        assert row["accuracy"] == pytest.approx(reference.score(x[rows], labels[rows]))
        assert row["auroc"] == pytest.approx(metrics.roc_auc_score(positive[rows], score[rows]))
        assert row["threshold"] == pytest.approx(threshold)
        assert (row["recall"], row["fpr"]) == pytest.approx(
            (flagged[positive[rows]].mean(), flagged[~positive[rows]].mean())
        )
    calibrated = fit_probes(probed, "label", calibrate=benign, **settings).scores
    assert calibrated["threshold"][0] == pytest.approx(np.sort(score[1300:])[-21])


def test_another_store_must_hold_the_same_model_read_the_same_way(tiny, tiny_store, sample, store):
    extract_activations(tiny("gpt2", 1), sample, store, layers=0, limit=20)
    with pytest.raises(ActstoreError, match="no model with the weights"):
        fit_probes(tiny_store, "upos", model="gpt2", layers=0, test=store)
    extract_activations(tiny("gpt2"), None, store, layers=0, name="same", bos=True)
    with pytest.raises(ActstoreError, match="another --bos"):
        fit_probes(tiny_store, "upos", model="gpt2", layers=0, test=store)


def test_the_interval_resamples_texts_not_words():
    correct, texts = np.repeat(np.arange(100) % 2, 50).astype(float), np.repeat(np.arange(100), 50)
    low, high = Bootstrap(texts, 0).mean_interval(correct)
    assert (low, high) == pytest.approx((0.5 - 1.96 * 0.05, 0.5 + 1.96 * 0.05), abs=0.015)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4)), min_size=2, max_size=30))
def test_auroc_with_ties(pairs):
    positive, score = map(np.array, zip(*pairs, (True, 1), (False, 1), strict=True))
    assert measure("auroc", Predictions(positive, positive, score, 1)).value == pytest.approx(
        metrics.roc_auc_score(positive, score)
    )


def test_expected_layer_and_centre_of_gravity_by_hand():
    # Best so far: .5 .7 .7 .8, so the gains are .2 0 .1 and the heights 0 .2 .2 .3.
    assert depth_statistics(np.arange(4), np.array([0.5, 0.7, 0.6, 0.8])) == pytest.approx((0.5 / 0.3, 1.5 / 0.7))
    assert np.isnan(depth_statistics(np.arange(3), np.array([0.9, 0.9, 0.1]))).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": "upo"}, "Did you mean 'upos'"),
        ({"probes": "svm"}, "Valid choices: ridge"),
        ({"alpha": "0"}, "above 0"),
        ({"split_by": "given"}, "needs a train or dev split"),
        ({"where": "upos == 'NOUN'"}, "same label"),
        ({"where": "text < 2"}, "no (test|validation) examples"),
        ({"where": "text < 0"}, "no examples"),
        ({"group_by": "speaker"}, "Unknown column 'speaker'"),
        ({"test": "ood"}, "Unknown split 'ood'"),
        ({"positive": "noun"}, "Did you mean 'NOUN'"),
        ({"fpr": 0.1}, "--positive"),
    ],
)
def test_mistakes_leave_no_results(tiny_store, tmp_path, settings, message):
    with pytest.raises(ActstoreError, match=message):
        fit_probes(tiny_store, **{"tasks": "upos", "out": tmp_path / "results", **settings})
    assert not (tmp_path / "results").exists()


def test_a_store_of_words_cannot_give_spans(store, write):
    opened = add_activations(np.ones((2, 3)), store, name="m", data=write("a.ptb", "(NP (X a)) (VP (X b))"))
    with pytest.raises(ActstoreError, match="--unit subword"):
        fit_probes(opened, "constituent")


def test_another_store_changes_neither_the_task_nor_its_own_scores(store, tmp_path, notices):
    values, labels = planted_classes(400, 6, 2)
    columns = {
        "label": labels,
        "tags": [str([str(label), "x"][: 1 + n % 2]) for n, label in enumerate(labels)],
        "split": given_splits(400),
    }
    probed = text_store(store, values, **columns)
    other = text_store(tmp_path / "b.zarr", values, **{**columns, "tags": [[*"abc", label] for label in labels]})
    alone, both = (fit_probes(probed, "tags", test=test).table("scores", test="test") for test in ((), other))
    assert (both["accuracy"][0], both["n_classes"][0]) == (alone["accuracy"][0], 3)
    assert "3 labels of tags" in notices.text
    thresholds = [fit_probes(probed, task, calibrate=other).scores["threshold"][0] for task in ("label", "label:class")]
    assert thresholds[0] == thresholds[1]
    assert np.isnan(fit_probes(probed, "label").scores["recall"][0])  # 40 negative rows cannot set a rate of 0.01
    with pytest.raises(ActstoreError, match=r"no examples in .*b\.zarr"):
        fit_probes(probed, "label", test=other, where="split != 'test'")
    with pytest.raises(ActstoreError, match="Spell them alike"):
        fit_probes(probed, "label", test=text_store(tmp_path / "c.zarr", values, label=np.char.upper(labels)))
    with pytest.raises(ActstoreError, match="Did you mean 'task'"):
        fit_probes(probed, "label").table("scores", tsak="label")


def test_one_speaker_a_fold_has_the_majority_and_the_control_of_all_speakers(store):
    speaker = np.arange(120) // 10
    values = np.random.default_rng(0).normal(size=(1, 120, 4)) + 5 * (speaker % 2)[:, None]
    opened = text_store(store, values, label=speaker % 2, speaker=speaker)
    results = fit_probes(opened, "label", "mean-diff", folds=12, group_by="speaker")
    row = results.scores.iloc[0]
    assert (row["accuracy"], row["majority_accuracy"]) == (1, 0.5)
    assert row["control_accuracy"] < 0.7
    assert row["p_chance"] < 0.05


def test_a_test_set_that_is_mostly_of_trains_rarer_class_does_not_flatter_noise(store):
    labels = np.append(np.arange(200) % 5 < 2, np.arange(200) % 10 < 9)
    values = np.random.default_rng(0).normal(size=(8, 400, 4))
    opened = text_store(store, values, label=labels, split=["train"] * 200 + ["test"] * 200)
    scores = fit_probes(opened, "label", "mean-diff").scores
    assert (scores["accuracy"] > scores["majority_accuracy"] + 0.2).all()
    assert (scores["p_chance"] > 0.01).all()
