import json
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from actstore import ActstoreError, open_store
from actstore.corpus import SAMPLE
from actstore.extract import extract_activations
from actstore.query import export
from actstore.query.store import source_of
from tests.support.data import text_store

COUNT = 20_000


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Each row holds its own number."""
    return text_store(tmp_path_factory.mktemp("batches") / "s.zarr", np.arange(COUNT).repeat(4).reshape(COUNT, 4))


def rows(batches):
    return [np.asarray(batch)[:, 0].astype(int).tolist() for batch in batches]


@pytest.mark.parametrize("buffer_bytes", [1 << 28, 4096 * 16])
def test_a_corpus_sorted_by_label_comes_out_once_well_mixed_and_the_same_for_a_seed(numbered, buffer_bytes):
    first, again, other = (
        rows(numbered.batches(batch_size=1000, seed=seed, buffer_bytes=buffer_bytes)) for seed in (0, 0, 1)
    )
    assert sorted(np.concatenate(first)) == list(range(COUNT))
    assert first == again != other
    shares = np.array([np.bincount(np.array(batch) * 4 // COUNT, minlength=4) for batch in first]) / 1000
    assert np.abs(shares - 0.25).max() < 0.08


@given(st.integers(40, 300), st.integers(2, 20), st.integers(1, 5), st.integers(1, 50))
def test_ranks_get_equal_batch_counts_and_every_row_once(numbered, count, size, ranks, buffer_rows):
    settings = {"batch_size": size, "world_size": ranks, "where": f"text < {count}", "buffer_bytes": 16 * buffer_rows}
    by_rank = [rows(numbered.batches(rank=rank, **settings)) for rank in range(ranks)]
    assert len({len(of_rank) for of_rank in by_rank}) == 1
    assert all(0 < len(batch) <= size for of_rank in by_rank for batch in of_rank)
    assert sorted(row for of_rank in by_rank for batch in of_rank for row in batch) == list(range(count))


def test_resuming_and_pytorch(numbered):
    settings = {"batch_size": 700, "buffer_bytes": 3000 * 16, "drop_last": True}
    batches = numbered.batches(**settings)
    everything = rows(batches)
    assert {len(batch) for batch in everything} == {700}
    started = rows(batch for _, batch in zip(range(6), batches, strict=False))
    resumed = numbered.batches(start=batches.position, **settings)
    assert started + rows(resumed) == everything
    assert resumed.tokens(0).tolist() == everything[6]
    assert rows(torch.utils.data.DataLoader(resumed, batch_size=None, num_workers=2)) == everything[6:]


def test_batches_are_subwords_without_special_tokens(tiny_store):
    opened = open_store(tiny_store)
    expected, batches = (
        opened.select("bert", layers=2, unit="subword", where="not special"),
        opened.batches("bert", 2, 10**6),
    )
    np.testing.assert_array_equal(batches[0], expected.sel(token=batches.tokens(0))[0, 0])
    assert len(batches[0]) == expected.sizes["token"]
    with pytest.raises(ActstoreError, match="bert, gpt2"):
        opened.batches(layer=2)


@pytest.mark.parametrize(("unit", "own_column"), [("subword", "token_id"), ("word", "upos")])
def test_aligned_batches_have_the_same_rows_in_every_point_and_column(unit, own_column, tiny_store):
    opened = open_store(tiny_store)
    points = [("resid", 3), ("attn", 1), ("gpt2", "resid", 0)]
    settings = {"unit": unit, "pool": "mean", "where": "text < 60"}
    batches = opened.batches(
        "gpt2", points=points, columns=[own_column, "text"], batch_size=300, buffer_bytes=300_000, **settings
    )
    selections = {point: opened.select("gpt2", point[-2], point[-1], **settings)[0, 0] for point in points}
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2)
    seen = []
    for index, (batch, loaded) in enumerate(zip(batches, loader, strict=True)):
        seen.extend(batches.tokens(index))
        for point in points:
            expected = selections[point].sel(token=batches.tokens(index))
            np.testing.assert_allclose(batch[point], expected, atol=1e-6)
            np.testing.assert_array_equal(loaded[point], batch[point])
        for name in (own_column, "text"):
            assert batch[name].tolist() == loaded[name].tolist() == expected[name].values.tolist()
    assert seen != sorted(seen) == selections[points[0]]["token"].values.tolist()


def test_a_token_has_the_columns_of_its_word_across_segments(tiny, store, small_segments):
    opened = extract_activations(tiny("gpt2"), SAMPLE, store, layers=1, limit=30)
    assert len(source_of(opened).manifest().segments) > 1
    batches = pickle.loads(pickle.dumps(kept := opened.batches(points=[("resid", 1)], columns="upos,string")))
    words = opened.select(layers=1).to_dataframe("value").query("dim == 0")
    tokens = opened.select(unit="subword").sel(token=kept.tokens(0))
    expected = []
    for text, start, end in zip(*(tokens[name].values for name in ("text", "start", "end")), strict=True):
        inside = words[(words["text"] == text) & (words["start"] < end) & (words["end"] > start)]
        expected.append(inside["upos"].iloc[0] if len(inside) else "")
    assert batches[0]["upos"].tolist() == expected
    assert batches[0]["string"].tolist() == tokens["string"].values.tolist()
    np.testing.assert_array_equal(batches[0]["resid", 1], opened.batches()[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"points": ("resid", 1)}, "must be a list"),
        ({"points": [("resid", 1)], "layer": 1}, "leave out"),
        ({"layer": 1, "columns": ["upos"]}, "come with points"),
        ({"points": [("resid", 1), ("bert", "resid", 1)]}, "do not have the same rows"),
        ({"points": [("resid", 1)], "columns": ["upox"]}, "Did you mean 'upos'"),
        ({"points": [("resid", 1)], "columns": ["upos"], "unit": "text"}, "no one value"),
    ],
)
def test_batches_that_cannot_be_aligned_are_refused(settings, message, tiny_store):
    with pytest.raises(ActstoreError, match=message):
        open_store(tiny_store).batches("gpt2", **settings)


def test_every_export_holds_the_selection(tiny_store, tmp_path):
    selection = open_store(tiny_store).select(layers=[3, 1], where="upos == 'ADJ'", pool="mean")
    for ending in ("npy", "safetensors", "parquet", "zarr", "zarr"):
        export(selection, tmp_path / f"a.{ending}")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), selection)
    np.testing.assert_array_equal(safetensors.numpy.load_file(tmp_path / "a.safetensors")["activations"], selection)
    assert json.loads(safetensors.safe_open(tmp_path / "a.safetensors", "np").metadata()["actstore"])["layer"] == [3, 1]
    assert pd.read_parquet(tmp_path / "a.tokens.parquet")["form"].tolist() == selection["form"].values.tolist()
    table = pd.read_parquet(tmp_path / "a.parquet").query("model == 'gpt2' and layer == 1")
    np.testing.assert_array_equal(np.stack(table["activations"]), selection.sel(model="gpt2", layer=1))
    reopened = xr.open_zarr(tmp_path / "a.zarr")["activations"]
    np.testing.assert_array_equal(reopened, selection)
    assert reopened["lemma"].values.tolist() == table["lemma"].tolist()
    for out, message in ((tiny_store, "an export did not write"), (tmp_path / "a.csv", ".npy")):
        with pytest.raises(ActstoreError, match=message):
            export(selection, out)
