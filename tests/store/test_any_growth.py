"""A store that is grown in steps, read in segments or joined from pieces equals one that was made at once."""

import re
from itertools import count as counting
from itertools import pairwise, product

import datasets
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from actstore import ActstoreError, open_store
from actstore.corpus import segments
from actstore.corpus.settings import CorpusSettings
from actstore.corpus.tables import concatenate
from actstore.extract import extract_activations
from actstore.probes import fit_pca
from actstore.query import copy_store
from actstore.store import verify_store
from actstore.store.io.files import Files
from tests.support.data import assert_same_selection, text_store
from tests.support.models import byte_level_tokenizer, tiny_model

RECIPES = [
    {},
    {"bos": True, "dtype": "float16"},
    {"unit": "word", "pool": "mean"},
    {"unit": "text", "pool": "last"},
    {"where": "mood == 'x' and not special", "bos": True},
    {"unit": "word", "where": "upos == 'NOUN'"},
]
FILTERS = [
    None,
    "upos == 'NOUN'",
    "text >= 11 and size < 40",
    "mood == 'y' or lower == 'the'",
    "position > 2",
    "size < 0",
]


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except ActstoreError:
        return None


@pytest.mark.parametrize(
    "seed", [0, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, *range(3, len(RECIPES))))]
)
def test_every_selection_is_that_of_a_store_made_at_once(seed, sample, tmp_path, monkeypatch):
    random, model, count = np.random.default_rng(seed), tiny_model("gpt2"), 40
    corpus = sample.texts_between(0, count)
    corpus.texts["mood"] = pd.Categorical(["x", *random.choice(["x", "y"], count - 1)])
    corpus.texts["size"] = random.integers(100, size=count)
    settings = {
        "tokenizer": byte_level_tokenizer(),
        "layers": [0, 2],
        "partition_rows": int(random.choice([16, 64, 4096])),
    }

    def extract(name, first, stop, **further):
        piece = corpus.texts_between(first, stop)
        return extract_activations(model, piece, tmp_path / name, **settings, **RECIPES[seed], **further)

    at_once = extract("whole", 0, count)
    cuts = [0, *sorted(random.choice(np.arange(6, count), 3, replace=False)), count]
    halves = [extract("first", 0, cuts[1]), extract("second", cuts[1], count)]
    monkeypatch.setattr(segments, "SEGMENT_CHARACTERS", 700)
    for first, stop in pairwise(cuts):
        grown = extract("grown", first, stop, append=True)
    stores = {"grown": grown, "cut": extract("cut", 0, count), "joined": copy_store(halves, tmp_path / "joined")}
    compared = 0
    for unit, pool, where in product(["subword", "word", "text"], ["last", "mean"], FILTERS):
        expected = outcome(at_once.select, unit=unit, pool=pool, where=where)
        selection = outcome(stores[random.choice(list(stores))].select, unit=unit, pool=pool, where=where)
        assert selection is not None or expected is None
        if expected is not None:
            left_out = ["source_store", *random.choice(list(expected.coords), 60)]  # a few each time are enough
            assert_same_selection(selection, expected, 2e-2 if "dtype" in RECIPES[seed] else 1e-4, left_out)
            compared += 1
    assert compared > 3
    plain = xr.open_zarr(tmp_path / "whole", group="models/gpt2/resid", consolidated=False)["activations"]
    for name, store in stores.items():
        assert verify_store(tmp_path / name).problems == []
        opened = xr.open_zarr(tmp_path / name, group="models/gpt2/resid", consolidated=False)["activations"]
        assert_same_selection(opened, plain, 2e-2)
        assert store.texts["text"].tolist() == at_once.texts["text"].tolist()
        ours, theirs = (opened.info() for opened in (store, at_once))
        assert ours["corpus"]["words_per_text"] == pytest.approx(theirs["corpus"]["words_per_text"])
        assert ours["models"]["gpt2"]["tokens"] == theirs["models"]["gpt2"]["tokens"]
        assert ours["tasks"]["upos"] == theirs["tasks"]["upos"]
        batches, whole = (opened.batches(layer=2, batch_size=7, buffer_bytes=4096) for opened in (store, at_once))
        assert [batches.tokens(n).tolist() for n in range(3)] == [whole.tokens(n).tolist() for n in range(3)]
        np.testing.assert_allclose(np.concatenate(list(batches)), np.concatenate(list(whole)), atol=2e-2)
    ours, theirs = (fit_pca(store, layers=2, where="size < 90").table("variance") for store in (grown, at_once))
    np.testing.assert_allclose(ours["cumulative"], theirs["cumulative"], atol=1e-3)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "generator", "streaming dataset", "files"])
def test_data_that_is_read_in_portions_gets_the_types_of_the_whole(form, tmp_path, small_segments):
    table = pd.DataFrame({"text": [f"The cat number {n} sat on the mat" for n in range(1200)], "n": np.arange(1200)})
    table["code"], table["share"] = [*map(str, range(1199)), "x"], [*[1.0] * 1199, 0.5]
    table["flag"] = [*[True] * 1199, None]
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    for index in range(2):
        table[600 * index : 600 * index + 600].to_csv(tmp_path / f"a-0000{index}-of-00002.csv", index=False)
    data = {
        "generator": lambda: (record for record in table.to_dict("records")),
        "streaming dataset": lambda: datasets.Dataset.from_pandas(table).to_iterable_dataset(),
        "files": lambda: sorted(tmp_path.glob("*.csv")),
    }.get(form, lambda: tmp_path / f"a.{form}")()
    parts = list(segments.read_segments(data, CorpusSettings(), lambda: None))
    assert len(parts) > 50
    assert {(str(part.texts["share"].dtype), str(part.texts["code"].dtype)) for part in parts} == {
        ("float64", "category")
    }
    texts = concatenate("", parts).texts
    assert texts["text"].tolist() == table["text"].tolist()
    assert texts[["n", "code", "share", "flag"]].values[[0, -1]].tolist() == [[0, "0", 1, "True"], [1199, "x", 0.5, ""]]


def test_a_limit_ends_an_endless_stream(tiny, store, small_segments):
    opened = extract_activations(
        tiny("gpt2"), (f"Text number {n} of many" for n in counting()), store, limit=100, layers=0
    )
    assert opened.texts["text"].iloc[-1] == "Text number 99 of many"


def test_a_filter_reads_only_the_segments_and_columns_that_it_uses(tiny, sample, store, small_segments, monkeypatch):
    extract_activations(tiny("gpt2"), sample, store, layers=1, limit=60, bos=True)
    read, read_checked = [], Files.read_checked
    monkeypatch.setattr(Files, "read_checked", lambda *given: (read.append(given[1]), read_checked(*given))[1])
    assert open_store(store).select(where="text == 0").values.shape[2] == len(sample.texts_between(0, 1).words)
    assert sorted(re.sub("-.*|.parquet", "", path) for path in read) == [
        "corpus/words",
        "models/gpt2/tokens",
        "models/gpt2/words",
    ]
    read.clear()
    next(iter(open_store(store).batches(batch_size=8)))
    assert {path for path in read if "ordinary" not in path} == {"models/gpt2/tokens.parquet"}
    read.clear()
    fit_pca(store)
    assert not [path for path in read if "texts" in path or "labels" in path]


def test_pca_finds_the_same_outliers_in_segments_of_very_different_norms(tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(size=(400, 6)).astype(np.float32)
    values[300:360] *= 30
    values[7] *= 1000
    whole = fit_pca(text_store(tmp_path / "a", values)).dimensionality
    monkeypatch.setattr(segments, "SEGMENT_CHARACTERS", 200)
    (tmp_path / "cut").mkdir()
    in_segments = fit_pca(text_store(tmp_path / "cut" / "a", values)).dimensionality
    norms = np.linalg.norm(values, axis=1)
    assert whole["outlier_rows"].item() == np.sum(norms > 10 * np.median(norms))
    pd.testing.assert_frame_equal(in_segments.drop(columns="run"), whole.drop(columns="run"))
