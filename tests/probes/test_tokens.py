"""Probes over a text's tokens, their thresholds, and saved probes as objects."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from actstore import ActstoreError, open_store
from actstore.extract import extract_activations
from actstore.probes import fit_probes, load_probe
from actstore.probes.fitting.evaluation.aggregating import aggregate_scores
from actstore.probes.methods import inputs
from actstore.workflows import score
from tests.support.data import given_splits
from tests.support.planted import planted_texts

PLANTED = {"model": "planted", "control": "none"}


@given(st.lists(st.lists(st.floats(-9, 9), min_size=1, max_size=9), min_size=1, max_size=5), st.integers(1, 5))
def test_aggregates_are_those_of_pandas(texts, window):
    scores, sizes = np.concatenate(texts), np.array(list(map(len, texts)))
    rolling = [pd.Series(text).rolling(min(window, len(text))).mean().max() for text in texts]
    for how, expected in {"mean": map(np.mean, texts), "max": map(max, texts), "window": rolling}.items():
        np.testing.assert_allclose(aggregate_scores(scores, sizes, how, window), list(expected), atol=1e-9)


@pytest.fixture(scope="module")
def short(tiny, tmp_path_factory):
    return planted_texts(tiny("gpt2"), tmp_path_factory.mktemp("short") / "s.zarr", [50] * 400, split=given_splits(400))


def test_a_probe_of_subwords_is_ridge_on_every_token_and_is_tested_by_text(short):
    store, values, labels = short
    results = fit_probes(store, "label", unit="subword", aggregate="max", alpha=1, model="planted")
    splits, row = given_splits(400), results.scores.iloc[0]
    train = np.repeat(splits == "train", 50)
    expected = Ridge(1).fit(values[train], np.repeat(2 * labels - 1, 50)[train]).predict(values).reshape(400, 50).max(1)
    np.testing.assert_allclose(results.table("predictions")["score"], expected[splits == "test"], atol=1e-4)
    assert (row["n_train"], row["n_test"]) == (240, 80)
    assert row["auroc"] == pytest.approx(roc_auc_score(labels[splits == "test"], expected[splits == "test"]))
    assert row["accuracy"] > 0.9 > 0.7 > row["control_accuracy"]
    scored = score(results.path, store)[splits == "test"]
    assert scored["predicted"].tolist() == results.table("predictions")["predicted"].astype(int).tolist()
    other = fit_probes(store, "label", unit="subword", alpha=1, out=results.path, **PLANTED).scores
    assert other["auroc"].item() < row["auroc"]


@pytest.mark.slow
def test_max_and_attention_find_three_tokens_among_two_thousand(short, tiny, tmp_path):
    long, values, labels = planted_texts(tiny("gpt2"), tmp_path / "long.zarr", [2000] * 40, seed=1)
    results = fit_probes(short[0], "label", "max,attention,logistic", pool="mean", test=[long], **PLANTED)
    auroc = results.scores.query("test != 'test'").set_index("probe")["auroc"]
    assert min(auroc["max"], auroc["attention"]) > 0.95
    assert auroc["logistic"] < 0.7
    tokens = torch.tensor(values).view(40, 2000, -1).double()
    for name in ("max", "attention"):
        arrays = {
            key: torch.tensor(array).double() for key, array in load_probe(results.path, probe=name).arrays.items()
        }
        by_token = tokens @ arrays["weight"].T + arrays["bias"]
        pooled = by_token.amax(1) if name == "max" else ((tokens @ arrays["query"].T).softmax(1) * by_token).sum(1)
        found = results.table("predictions", probe=name).query("test != 'test'")["score"]
        np.testing.assert_allclose(found, pooled[:, 1] - pooled[:, 0], atol=1e-4)
        assert roc_auc_score(labels, found) == pytest.approx(auroc[name])


@pytest.mark.parametrize("name", ["max", "attention"])
def test_training_equals_plain_pytorch_also_where_no_text_fits_in_memory(name, short, monkeypatch):
    (store, values, labels), train = short, np.flatnonzero(given_splits(400) == "train")
    monkeypatch.setattr(inputs, "BUFFER_BYTES", 20 * 4 * 16)
    results = fit_probes(store, "label", name, max_steps=30, standardise=False, **PLANTED)
    weight, query, bias = (torch.zeros(size, requires_grad=True) for size in (16, 16, 2))
    optimiser = torch.optim.AdamW([weight, query, bias], 1e-2, weight_decay=0.01)
    for text in train[np.random.default_rng(0).permutation(len(train))[:30]]:
        tokens = torch.tensor(values[50 * text : 50 * text + 50])
        lead = (
            (tokens @ weight).amax()
            if name == "max"
            else (tokens @ (query / 10 + 2 * weight)).softmax(0) @ (tokens @ weight)
        )
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(bias + lead * torch.tensor([0, 1]), torch.tensor(labels[text])).backward()
        optimiser.step()
    arrays = load_probe(results.path).arrays
    np.testing.assert_allclose(arrays["weight"], [np.zeros(16), weight.detach()], atol=1e-4)
    if name == "attention":
        np.testing.assert_allclose(arrays["query"][0], (query / 10 + 2 * weight).detach(), atol=1e-4)


def test_every_threshold_keeps_its_rate_and_none_is_borrowed(tiny, tmp_path, notices):
    lengths = np.random.default_rng(0).integers(5, 40, 4000)
    splits = np.array(["train", "dev", "dev", "test", "test"])[np.arange(4000) % 5]
    store, _, _ = planted_texts(tiny("gpt2"), tmp_path / "s.zarr", lengths, split=splits)

    def rate(results, **settings):
        table = score(results.path, store, where="split == 'test'", **settings).query("label == 0")
        return table["flagged"].mean() if "flagged" in table else None

    for unit, other in (("subword", "word"), ("word", "subword")):
        results = fit_probes(store, "label", unit=unit, window=4, fpr=0.05, **PLANTED)
        for how in ("mean", "max", "window"):
            assert rate(results, aggregate=how) == pytest.approx(0.05, abs=0.03)
        assert rate(results) == pytest.approx(results.scores["fpr"].item())
        assert (rate(results, unit=unit), rate(results, unit=other)) == (pytest.approx(0.05, abs=0.008), None)
    pooled = fit_probes(store, "label", pool="mean", fpr=0.05, **PLANTED)
    assert [rate(pooled), rate(pooled, unit="word"), rate(pooled, aggregate="max")] == [
        pytest.approx(0.05, abs=0.03),
        None,
        None,
    ]
    assert "No threshold was calibrated for words, so nothing is flagged. Probe with --unit word" in notices.text
    assert "predicted and flagged differ" in notices.text


def test_scored_chats_keep_role_turn_and_label_and_a_store_scores_as_the_model_does(tiny, sample, store):
    texts = sample.texts["text"]
    chats = [[{"role": "user", "content": texts[n]}, {"role": "assistant", "content": texts[n + 1]}] for n in range(60)]
    table = pd.DataFrame({"messages": chats, "lies": [0, 1] * 30, "length": range(60), "kind": list("abc") * 20})
    opened = extract_activations(tiny("gpt2"), table, store, layers=2)
    results = fit_probes(opened, "lies,length:regression,kind", unit="subword", where="role == 'assistant'")
    for settings in (
        {"unit": "word"},
        {"unit": "subword"},
        {"aggregate": "window"},
        {"task": "kind"},
        {"task": "length:regression"},
    ):
        live, stored = (score(results.path, data, **{"task": "lies", **settings}) for data in (table, store))
        pd.testing.assert_frame_equal(live, stored, atol=1e-3, rtol=0)
        if "unit" in settings:
            scored = live.dropna(subset="score")
            assert (set(scored["role"]), set(scored["turn"])) == ({"assistant"}, {1})
            assert scored["label"].astype(int).tolist() == (scored["text"] % 2).tolist()
    other = extract_activations(tiny("gpt2", 1), table[:2], store.with_name("other"), layers=2)
    with pytest.raises(ActstoreError, match="no model with the weights"):
        score(results.path, other, task="lies")


def test_a_probe_applies_to_arrays_and_lazy_selections(tiny_store, notices):
    results = fit_probes(tiny_store, "Number,upos", model="gpt2", layers=2, control="none")
    words = open_store(tiny_store).select("gpt2", layers=[2])
    rows, number, upos = words.values[0, 0], *(load_probe(results.path, task=task) for task in ("Number", "upos"))
    of_number, of_upos = (rows @ probe.arrays["weight"].T + probe.arrays["bias"] for probe in (number, upos))
    lazy = number.apply(words)
    assert (isinstance(lazy.data, da.Array), lazy.dims, lazy["form"][0]) == (True, words.dims[:3], words["form"][0])
    for found in (lazy[0, 0], number.apply(rows), number.apply(torch.tensor(rows))):
        np.testing.assert_allclose(found, of_number[:, 1] - of_number[:, 0], atol=1e-4)
    np.testing.assert_allclose(upos.apply(words).sel({"class": upos.description["labels"]})[0, 0], of_upos, atol=1e-4)
    assert "Warning: this probe" not in notices.text
    number.apply(open_store(tiny_store).select("gpt2", layers=[1]))
    assert "fitted on the layer 2, and is applied to 1" in notices.text
    with pytest.raises(ActstoreError, match="width 32"):
        number.apply(rows[:, :5])
    with pytest.raises(ActstoreError, match="--unit is for labels of whole texts"):
        fit_probes(tiny_store, "upos", unit="subword")
