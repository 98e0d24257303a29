import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from actstore import ActstoreError, UnfinishedStoreError, open_store
from actstore.corpus import load_corpus
from actstore.extract import add_activations, estimate_extraction, extract_activations
from actstore.models.backends.hooks import HookRunner
from actstore.models.text.batching import Batching
from actstore.models.text.windows import Window
from actstore.store.activations.partitions import PartitionWriter
from tests.support.data import snapshot
from tests.support.models import WIDTH, byte_level_tokenizer, relative_error, save_tiny, tiny_model


@pytest.fixture
def corpus(sample):
    return load_corpus(sample, limit=30)


@pytest.fixture
def written(monkeypatch):
    """The partition and points of every write."""
    calls, commit = [], PartitionWriter._commit
    monkeypatch.setattr(PartitionWriter, "_commit", lambda *a: (calls.append((a[1], sorted(a[2]))), commit(*a)))
    return calls


def from_loaded(model, data, store, **settings):
    return extract_activations(model, data, store, tokenizer=byte_level_tokenizer(), **settings)


@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=40),
    st.integers(1, 600),
    st.sampled_from([(), (128,), (32, 160)]),
    st.booleans(),
)
def test_batches_hold_every_token_once_at_its_own_position(lengths, batch_tokens, pack_widths, pads):
    starts = np.cumsum([0, *lengths])
    windows = [Window(np.arange(n) + 1, np.arange(start, start + n)) for start, n in zip(starts, lengths, strict=False)]
    batches = list(Batching(batch_tokens, pack_widths if pads else (), pads, 500).batches(windows))
    assert sorted(np.concatenate([b.tokens[b.segments >= 0] for b in batches])) == list(range(starts[-1]))
    for batch in batches:
        assert np.array_equal(batch.positions[batch.segments >= 0] + 1, batch.ids[batch.segments >= 0])
        assert batch.ids.size <= batch_tokens or len(batch.ids) == 1
        assert pads or batch.n_tokens == batch.ids.size
        assert not batch.is_packed or batch.ids.shape[1] <= max(pack_widths)


def test_a_value_is_kept_as_it_was_when_hooked(corpus, store, tmp_path):
    model = tiny_model("gpt2")
    before = from_loaded(model, corpus, store).select(layers=1)
    model.transformer.h[1].register_forward_hook(lambda _, inputs, output: inputs[0].zero_() is None or None)
    np.testing.assert_array_equal(from_loaded(model, corpus, tmp_path / "b.zarr").select(layers=1), before)


def test_blocks_after_the_last_wanted_layer_run_only_to_be_traced_and_the_head_never(corpus, store):
    model, calls = tiny_model("gpt2"), []
    for module in (model.transformer.h[1].mlp, model.lm_head):
        module.register_forward_hook(lambda module, inputs, _: calls.append((module, inputs[0].shape[:2])))
    assert from_loaded(model.train(), corpus, store, layers=[0, 1]).select().shape[1] == 2
    assert calls == [(model.transformer.h[1].mlp, (2, 5))]
    assert model.training


@pytest.mark.parametrize(
    ("value", "message"), [(1e5, "resid layer 2 overflows"), (float("nan"), "resid layer 2 holds NaN")]
)
def test_overflow_and_nan_name_their_layer(corpus, store, value, message):
    model = tiny_model("gpt2")
    model.transformer.h[1].mlp.c_proj.bias.data[0] = value
    with pytest.raises(ActstoreError, match=message):
        from_loaded(model, corpus, store, dtype="float16")
    with pytest.raises(ActstoreError):
        open_store(store).select()


@pytest.mark.parametrize(("peak", "dtype"), [(0, "float16"), (6e4, "float32")])
def test_bfloat16_is_stored_as_floats_that_plain_xarray_reads(corpus, store, peak, dtype):
    model = tiny_model("llama")
    model.model.embed_tokens.weight.data[:, 0] += peak
    model = model.to(torch.bfloat16)
    ids = from_loaded(model, corpus, store).select(unit="subword")["token_id"].values
    plain = xr.open_zarr(store, group="models/llama/resid", consolidated=False)["activations"]
    assert plain.dtype == dtype
    assert (
        relative_error(plain[0].values.astype(np.float32), model.model.embed_tokens.weight[ids].detach().float()) < 1e-4
    )


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_number_of_partitions(tmp_path):
    model, peaks = tiny_model("gpt2", hidden_size=256, num_hidden_layers=2), []
    for run, count in enumerate((1, 40)):  # the first run loads modules
        tracemalloc.start()
        opened = from_loaded(
            model,
            [" the" * 64] * (8 * count),
            tmp_path / f"{run}.zarr",
            components="resid,attn,mlp_out",
            partition_rows=512,
            batch_tokens=512,
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert opened.info()["models"]["gpt2"]["partitions"] == count
    partition = 512 * 7 * 256 * 4
    assert partition < peaks[1] < 3.6 * partition  # two that a batch spans, one being written, and small change


def test_adding_layers_and_components_computes_only_those(tiny, corpus, store, tmp_path, written, notices):
    extract_activations(tiny("gpt2"), corpus, store, layers=[0, 2])
    with pytest.raises(ActstoreError, match=r"no resid layer 1 in this store\. Valid choices: 0,2"):
        open_store(store).select(layers=1)
    extract_activations(tiny("gpt2"), None, store, components="resid,attn", layers="0-2")
    assert [points for _, points in written] == [[("resid", 0), ("resid", 2)], [("attn", 1), ("attn", 2), ("resid", 1)]]
    before = snapshot(store)
    extract_activations(tiny("gpt2"), corpus, store, components="attn", layers=[1])
    assert snapshot(store) == before
    assert "nothing to do" in notices.text
    whole = extract_activations(tiny("gpt2"), corpus, tmp_path / "whole.zarr")
    np.testing.assert_array_equal(open_store(store).select(), whole.select(layers="0-2"))


def test_resuming_with_another_batch_size_goes_on_and_anything_else_is_refused(tiny, corpus, store, tmp_path, written):
    whole = extract_activations(tiny("gpt2"), corpus, tmp_path / "whole.zarr", partition_rows=128)
    shutil.copytree(tmp_path / "whole.zarr", store)
    (store / "models/gpt2/records/2.json").unlink()
    with pytest.raises(UnfinishedStoreError):
        open_store(store).select()
    before = snapshot(store)
    for model, data, settings, message in [
        (tiny("gpt2"), load_corpus(corpus, limit=29), {}, "another corpus"),
        (tiny("gpt2"), corpus, {"bos": True}, "bos is False, not True"),
        (tiny("gpt2", 1), corpus, {}, "other weights"),
    ]:
        with pytest.raises(ActstoreError, match=message):
            extract_activations(model, data, store, **settings)
    assert snapshot(store) == before
    written.clear()
    assert (
        relative_error(extract_activations(tiny("gpt2"), corpus, store, batch_tokens=50).select(), whole.select())
        < 1e-4
    )
    assert [partition for partition, _ in written] == [2]


@pytest.mark.parametrize(
    ("unit", "pool"), [("word", "last"), ("word", "mean"), ("text", "max"), ("text", "first"), ("subword", None)]
)
def test_pooling_before_writing_equals_pooling_after(tiny, corpus, store, unit, pool):
    where = "upos in ('NOUN', 'VERB')"
    extract_activations(tiny("bert"), corpus, store, name="all")
    opened = extract_activations(
        tiny("bert"), corpus, store, name="some", unit=unit, pool=pool, where=where, partition_rows=16
    )
    assert (
        relative_error(opened.select("some", unit=unit), opened.select("all", unit=unit, pool=pool, where=where)) < 1e-4
    )
    assert opened.info()["models"]["some"]["recipe"]["where"] == where
    if pool:
        with pytest.raises(ActstoreError, match="--unit subword"):
            opened.select("some", unit="word", pool="max")


def test_running_out_of_gpu_memory_halves_the_batch(tiny, corpus, store, monkeypatch, notices):
    expected, run = extract_activations(tiny("gpt2"), corpus, store, name="roomy").select().values, HookRunner.run

    def run_in_little_memory(self, batch, points, emit):
        run(self, batch, points, emit)
        if batch.ids.size > 300:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(HookRunner, "run", run_in_little_memory)
    assert relative_error(extract_activations(tiny("gpt2"), corpus, store).select("gpt2"), expected) < 1e-4
    assert "--batch-tokens 256" in notices.text


def test_offloaded_weights_give_the_same_values(corpus, store, tmp_path, monkeypatch):
    folder, on_disk, run = save_tiny(tmp_path / "llama", "llama", num_hidden_layers=8), [], HookRunner.run
    monkeypatch.setattr(
        HookRunner,
        "run",
        lambda self, *a: (on_disk.append(any(w.is_meta for w in self.base.parameters())), run(self, *a)),
    )
    settings = {"components": "resid,attn,mlp_out", "final_norm": True}
    extract_activations(folder, corpus, store, name="whole", **settings)
    assert not any(on_disk)
    opened = extract_activations(folder, corpus, store, name="offloaded", max_memory="500kB", **settings)
    assert on_disk[-1]
    for component in ("resid", "attn", "mlp_out"):
        assert relative_error(*opened.select(component=component).values) < 1e-4
    assert len({model["provenance"]["fingerprint"] for model in opened.info()["models"].values()}) == 1


def test_the_estimate_needs_no_weights_and_matches_what_is_written(tiny, corpus, store, tmp_path):
    bare = shutil.copytree(tiny("llama"), tmp_path / "llama", ignore=shutil.ignore_patterns("*.safetensors"))
    estimate = estimate_extraction(bare, corpus, store, components="resid,attn")
    assert not store.exists()
    opened = extract_activations(tiny("llama"), corpus, store, components="resid,attn")
    selections = [opened.select(component=name, unit="subword") for name in ("resid", "attn")]
    assert (estimate.tokens, estimate.disk_bytes) == (
        selections[0].sizes["token"],
        sum(selection.nbytes for selection in selections),
    )


def test_too_little_disk_is_refused_before_anything_is_written(tiny, corpus, store, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(ActstoreError, match=r"has 1\.0 kB free"):
        extract_activations(tiny("gpt2"), corpus, store)
    assert not store.exists()


def test_random_init_is_seeded_and_needs_no_weights(tiny, corpus, store, tmp_path):
    extract_activations(tiny("gpt2", 1), corpus, store)
    opened = extract_activations(tiny("gpt2", 1), corpus, store, random_init=True)
    again = extract_activations(tiny("gpt2", 2), corpus, tmp_path / "b.zarr", random_init=True)
    assert opened.models == ["gpt2", "gpt2@random"]
    assert relative_error(*opened.select().values) > 0.5
    np.testing.assert_array_equal(opened.select("gpt2@random"), again.select())


def test_arrays_computed_elsewhere(corpus, store):
    values = np.random.default_rng(0).normal(size=(2, len(corpus.words), WIDTH)).astype(np.float32)
    values[:, 3] = np.nan
    opened = add_activations(torch.tensor(values), store, name="mine", data=corpus, layers=[4, 8])
    np.testing.assert_array_equal(opened.select(where="upos == 'VERB'")[0], values[:, corpus.words["upos"] == "VERB"])
    np.testing.assert_array_equal(opened.select(layers=8)[0, 0], values[1])
    for other, message in (
        (values[:, 1:], "words, so values must be"),
        (values + 1, "other values"),
        (values * np.inf, "infinities"),
    ):
        with pytest.raises(ActstoreError, match=message):
            add_activations(other, store, name="mine", layers=[4, 8])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": "2-9"}, "no resid layer 4-9. Valid choices: 0-3"),
        ({"components": "atn"}, "Did you mean 'attn'"),
        ({"where": "pos == 'X'"}, "Unknown column 'pos'"),
        ({"name": "../up"}, "cannot label a model"),
        ({"max_length": 4096}, "limit of 128"),
        ({"gpus": "63"}, "--gpus none"),
    ],
)
def test_mistakes_leave_no_store(tiny, corpus, store, settings, message):
    with pytest.raises(ActstoreError, match=message):
        extract_activations(tiny("gpt2"), corpus, store, **settings)
    assert not store.exists()
