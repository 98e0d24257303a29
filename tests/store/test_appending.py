import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from actstore import ActstoreError, UnfinishedStoreError, open_store
from actstore.extract import add_activations, estimate_extraction, extract_activations
from actstore.probes import fit_probes, open_results
from actstore.store import annotate, verify_store
from actstore.store.pending_corpus import PendingCorpus
from tests.support.data import assert_same_selection, snapshot
from tests.support.models import byte_level_tokenizer, tiny_model


@pytest.fixture(scope="module")
def tables(sample):
    texts = sample.texts["text"]
    return [pd.DataFrame({"text": texts[first : first + 30], "label": ["a", "b", "b"] * 10}) for first in (0, 30, 60)]


@pytest.fixture
def extract(store):
    model = tiny_model("gpt2")

    def extract(data, path=store, model=model, **settings):
        return extract_activations(
            model, data, path, tokenizer=byte_level_tokenizer(), **{"partition_rows": 256, **settings}
        )

    return extract


def test_only_new_texts_are_run_and_earlier_ones_stay_as_they_were(extract, tables, store, tiny):
    before = extract(tables[0], layers=[1]).select(unit="subword")
    values, tokens = before.values, byte_level_tokenizer()(tables[1]["text"].tolist())["input_ids"]
    assert estimate_extraction(tiny("gpt2"), tables[1], store, append=True).tokens == sum(map(len, tokens))
    after = extract(tables[1], append=True).select(unit="subword")
    assert after.shape[1:3] == (1, values.shape[2] + sum(map(len, tokens)))
    np.testing.assert_array_equal(after[:, :, : values.shape[2]], values)
    np.testing.assert_array_equal(before.values, values)  # a selection from before still reads
    assert open_store(store).info()["corpus"]["additions"] == [30, 30]


def test_repeating_any_command_adds_nothing_but_a_text_that_recurs_is_kept(extract, tables, store):
    commands = [(tables[0], False), (tables[1], True), (pd.concat([tables[2], tables[0][:2]]), True)]
    for data, append in commands:
        extract(data, append=append)
    files = snapshot(store)
    for data, append in [
        *commands,
        (tables[0], True),
        (tables[1], False),
        (pd.concat(tables[:2]), False),
        (None, False),
    ]:
        assert len(extract(data, append=append).texts) == 92
    assert snapshot(store) == files
    with pytest.raises(ActstoreError, match="--append"):
        extract(tables[2])


def test_a_repeated_append_brings_changed_labels_and_does_not_undo_annotate(extract, tables, store):
    extract(tables[0])
    extract(tables[1], append=True)
    annotate(store, tables[1][:1].assign(label="corrected"), replace=True)
    assert extract(tables[1], append=True).texts["label"][29:32].tolist() == ["b", "corrected", "b"]
    assert extract(tables[1].assign(label="c"), append=True).texts["label"][29:32].tolist() == ["b", "c", "c"]


def test_other_models_say_what_they_lack_until_they_catch_up(extract, tables, store, tmp_path):
    other = {"model": tiny_model("llama"), "layers": [2]}
    extract(tables[0])
    extract(None, **other)
    opened = extract(tables[1], append=True)
    for read in (opened.select, opened.batches, lambda model: fit_probes(opened, "label", model=model)):
        with pytest.raises(UnfinishedStoreError, match=r"llama lacks the last 30 of the store's 60 texts.*text < 30"):
            read("llama")
    assert np.isfinite(opened.select("llama", where="text < 30")).all()
    assert [model["texts_lacking"] for model in opened.info()["models"].values()] == [0, 30]
    assert not verify_store(store).ok
    extract(None, **other)
    assert_same_selection(opened.select("llama"), extract(pd.concat(tables[:2]), tmp_path / "whole", **other).select())
    assert verify_store(store).ok


def test_layers_can_be_added_and_damage_mended_after_appends(extract, tables, store, tmp_path):
    for table in tables:
        extract(table, layers=[1], append=True)
    extract(None, components="resid,attn")
    whole = extract(pd.concat(tables), tmp_path / "whole", components="resid,attn")
    for shard in store.glob("models/gpt2/attn/activations/c/0/[2-4]/0"):
        shard.unlink()
    (store / "models/gpt2/tokens-1.parquet").unlink()
    assert not verify_store(store, repair=True).ok
    for component in ("resid", "attn"):
        assert_same_selection(extract(None).select(component=component), whole.select(component=component))
    assert verify_store(store).ok


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": tiny_model("gpt2", seed=1)}, "other weights"),
        ({"model": tiny_model("gpt2", layer_norm_epsilon=0.5)}, "other values"),
        ({"model": tiny_model("llama")}, "holds gpt2, not llama"),
        ({"bos": True}, "bos is False, not True"),
        ({"components": "attn"}, "has no attn"),
        ({"data": pd.DataFrame({"text": ["a"], "label": [1]})}, "label holds text in .* but numbers in the new data"),
        ({"data": [[{"role": "user", "content": "a"}]]}, "holds plain texts, but the new data chats"),
        ({"data": None}, "needs --data"),
    ],
    ids=range(8),
)
def test_an_append_that_does_not_fit_is_refused_before_anything_is_written(change, message, extract, tables, store):
    extract(tables[0])
    files = snapshot(store)
    with pytest.raises(ActstoreError, match=message):
        extract(**{"data": tables[1], "append": True, **change})
    assert snapshot(store) == files


def test_new_data_must_have_the_columns_that_a_model_was_filtered_by(extract, tables):
    extract(tables[0], where="label == 'a'")
    with pytest.raises(ActstoreError, match="has no column label"):
        extract(["A cat"], where="label == 'a'", append=True)


def test_columns_that_only_some_texts_have(extract):
    extract(pd.DataFrame({"text": ["a"], "n": [1], "flag": [True]}))
    texts = extract(pd.DataFrame({"text": ["b"], "mood": ["x"]}), append=True).texts
    assert texts[["flag", "mood"]].values.tolist() == [["True", ""], ["", "x"]]
    np.testing.assert_array_equal(texts["n"], [1, np.nan])


def test_pairs_of_two_appends_are_different_groups(extract):
    for name in ("first", "second"):
        table = pd.DataFrame({"good": [f"{name} a", f"{name} b"], "bad": ["x", "y"]})
        for _ in range(2):
            opened = extract(table, text_column="good,bad", append=True)
    assert opened.texts["source_row"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_an_append_that_is_given_up_leaves_no_trace_in_the_next(extract, tables, store, tmp_path, monkeypatch):
    before = extract(tables[0]).select().values
    with monkeypatch.context() as patch:
        patch.setattr(PendingCorpus, "commit", lambda _: None)
        extract(tables[1], append=True)
    np.testing.assert_array_equal(open_store(store).select(), before)
    assert verify_store(store).ok
    whole = extract(pd.concat([tables[0], tables[2][:9]]), tmp_path / "whole")
    assert_same_selection(extract(tables[2][:9], append=True).select(), whole.select())
    assert verify_store(store).ok
    plain = xr.open_zarr(store, group="models/gpt2/resid", consolidated=False)["activations"]
    np.testing.assert_allclose(plain, whole.select(unit="subword")[0], atol=1e-4)


def test_two_appends_at_once_take_turns(extract, tables, store, tmp_path):
    extract(tables[0])
    models = [tiny_model("gpt2") for _ in tables[1:]]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda table, model: extract(table, model=model, append=True), tables[1:], models))
    grown = open_store(store)
    assert sorted(grown.texts["text"]) == sorted(pd.concat(tables)["text"])
    assert_same_selection(grown.select(), extract(grown.texts, tmp_path / "whole").select())


@pytest.mark.parametrize("settings", [{}, {"folds": 3}, {"group_by": "group"}])
def test_drawn_splits_stay_and_results_say_which_state_they_are_of(settings, extract, tables, tmp_path):
    def probe(store):
        return fit_probes(store, "label", out=tmp_path / "results", layers=1, alpha=1, **settings)

    first = tables[0].assign(group=np.arange(30) // 3)
    second = pd.concat([tables[1].assign(group=np.arange(30) // 3 + 10, label=["a", "A", "c"] * 10), first[:5]])
    before = probe(extract(first)).examples["split"].tolist()
    after = probe(extract(second, append=True)).examples["split"].tolist()
    assert (after[:30], after[60:]) == (before, before[:5])
    assert len(set(after[30:60])) == 3
    results = open_results(tmp_path / "results")
    states = {run: entry["corpus_state"]["texts"] for run, entry in results.runs.items()}
    assert dict(zip(results.scores["run"].map(states), results.scores["superseded"], strict=True)) == {
        30: True,
        65: False,
    }


def test_a_store_of_format_1_takes_an_append_and_then_says_that_it_is_newer(store):
    released = Path(__file__).parents[1] / "format_1"
    shutil.copytree(released / "store.zarr", store)
    assert open_store(store).info()["format_version"] == 1
    opened = extract_activations(tiny_model("bert"), None, store, tokenizer=byte_level_tokenizer(), layers=1)
    assert opened.info()["format_version"] == 1
    extract_activations(tiny_model("bert"), ["A new text"], store, tokenizer=byte_level_tokenizer(), append=True)
    assert (opened.info()["format_version"], len(opened.texts)) == (2, 31)
    earlier = opened.select("gpt2", where="upos == 'VERB' and text < 30")
    np.testing.assert_array_equal(earlier, np.load(released / "verbs.npy"))


def test_an_array_catches_up_only_with_the_same_earlier_values(extract, tables, store):
    values = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    extract(tables[0])
    add_activations(values[:30], store, name="mine", unit="text")
    extract(tables[1], append=True)
    with pytest.raises(ActstoreError, match="other values"):
        add_activations(values + 1, store, name="mine", unit="text")
    np.testing.assert_array_equal(add_activations(values, store, name="mine", unit="text").select("mine")[0, 0], values)
    assert verify_store(store).ok
