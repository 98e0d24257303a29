import contextlib
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from actstore import ActstoreError, open_store
from actstore.corpus import SAMPLE
from actstore.extract import estimate_extraction, execution, extract_activations
from actstore.extract.partition_groups import PartitionGroups
from actstore.extract.planning import ExtractionPlan
from actstore.extract.writing import RowEncoder
from actstore.groups import Groups
from actstore.models.backends.hooks import HookRunner
from actstore.models.loaded import LoadedModel
from actstore.models.running import gathering
from actstore.models.running.gathering import RowFormat, RowRequest, gather_rows
from actstore.models.structure.architecture import Architecture
from actstore.models.text.batching import Batch, Batching
from actstore.models.text.windows import Window, Windows
from actstore.store import verify_store
from actstore.store.activations import partitions
from actstore.store.activations.packing import Scaling
from actstore.store.activations.plan import Component
from actstore.store.activations.shards import Shard
from actstore.store.io import durable
from actstore.store.io.files import Files
from tests.support.data import snapshot, token_table
from tests.support.models import WIDTH, Plain, byte_level_tokenizer, relative_error, save_tiny, tiny_model


@pytest.fixture
def batches(monkeypatch):
    """Every batch after the trial."""
    seen, run, write = [], HookRunner.run, execution.write_partition_groups

    def watched_write(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(HookRunner, "run", lambda *a: (seen.append(a[1]), run(*a)))
            write(*arguments)

    monkeypatch.setattr(execution, "write_partition_groups", watched_write)
    return seen


def test_a_text_over_many_partitions_runs_once_and_is_right(sample, store, tmp_path, batches):
    folder = save_tiny(tmp_path / "long", "llama", max_position_embeddings=4096)
    texts = [" ".join(sample.texts["text"][first : first + 60]) for first in (0, 60)]
    estimate = estimate_extraction(folder, texts, store, partition_rows=128)
    stored = extract_activations(folder, texts, store, partition_rows=128, final_norm=True).select(unit="subword")
    assert estimate.tokens == sum(batch.n_tokens for batch in batches) == stored.sizes["token"] > 8 * 128
    second = stored[0].isel(token=stored["text"].values == 1)
    assert relative_error(second, Plain(folder).hidden_states(second["token_id"].values.tolist())) < 1e-4


def test_the_estimate_counts_overlapping_windows_and_only_what_is_missing(tiny, sample, store, batches):
    texts, settings = (
        [" ".join(sample.texts["text"][:50])],
        {"max_length": 32, "partition_rows": 128, "batch_tokens": 128},
    )
    for _ in range(2):
        batches.clear()
        estimate = estimate_extraction(tiny("gpt2"), texts, store, **settings)
        extract_activations(tiny("gpt2"), texts, store, **settings)
        assert estimate.tokens == sum(batch.n_tokens for batch in batches) > 2 * 128
        (store / "models/gpt2/records/2.json").unlink()


@given(st.lists(st.integers(1, 33_000), min_size=1, max_size=40), st.sampled_from([256, 2048, 16384]))
def test_partition_groups_run_at_most_a_tenth_more_than_is_stored(lengths, batch_tokens):
    windows, rows = Windows(token_table(lengths), 40_000, True), Groups.of_singles(np.arange(sum(lengths)))
    missing = {partition: [("resid", 0)] for partition in range(-(-len(rows) // 4096))}
    groups = PartitionGroups(missing, rows, 4096, windows, batch_tokens)
    assert [request.number // 4096 for group in groups for request in group.requests] == list(missing)
    assert groups.n_tokens == sum(len(window) for group in groups for bucket in group.buckets for window in bucket)
    assert groups.n_tokens <= 1.1 * len(rows)


def test_a_treebank_gives_each_of_eight_gpus_its_share():
    windows, rows = Windows(token_table([20] * 15_000), 512, True), Groups.of_singles(np.arange(300_000))
    missing = {partition: [("resid", 0)] for partition in range(-(-len(rows) // 8192))}
    busy_for = [0] * 8
    for group in PartitionGroups(missing, rows, 8192, windows, 16384):
        busy_for[np.argmin(busy_for)] += sum(len(window) for bucket in group.buckets for window in bucket)
    assert min(busy_for) > 0
    assert max(busy_for) < 1.35 * 300_000 / 8


@pytest.mark.parametrize(("family", "is_masked"), [("llama", False), ("gpt2", False), ("bert", True)])
def test_only_a_model_that_sees_its_padding_gets_a_mask_for_it(family, is_masked, monkeypatch):
    module, masks, attend = tiny_model(family), [], torch.nn.functional.scaled_dot_product_attention
    model = LoadedModel(HookRunner(module, Architecture.of(module.config), final_norm=False), ())
    long, short = (Window(np.arange(length) + 5, np.arange(length)) for length in (9, 4))
    alone = model.capture(Batch.of([[short]]), [("resid", 3)])["resid", 3]

    def watched(*arguments, attn_mask=None, **options):
        masks.append(attn_mask is not None)
        return attend(*arguments, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    padded = model.capture(Batch.of([[long], [short]]), [("resid", 3)])["resid", 3]
    assert masks == [is_masked] * 3
    assert relative_error(padded[-4:], alone) < 1e-5


def test_batches_are_full_whatever_the_partition_size(tiny, store, batches):
    extract_activations(tiny("gpt2"), SAMPLE, store, partition_rows=64, batch_tokens=2048, layers=[1])
    assert len(batches) > 3
    assert min(batch.n_tokens for batch in batches[:-1]) > 0.9 * 2048


def test_cudnn_attention_is_off_only_while_the_model_runs(store):
    model, enabled = tiny_model("gpt2"), []
    model.transformer.h[0].register_forward_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    extract_activations(model, ["The cat sat."], store, tokenizer=byte_level_tokenizer())
    assert (set(enabled), torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)


@given(st.lists(st.integers(0, 3 << 20), max_size=5))
def test_writing_past_the_cache_gives_the_same_bytes(tmp_path_factory, sizes):
    path, pieces = tmp_path_factory.getbasetemp() / "direct", [os.urandom(size) for size in sizes]
    durable.write_unsynced(path, pieces, bypass_cache=True)
    assert path.read_bytes() == b"".join(pieces)


def test_a_file_system_that_needs_its_cache_is_written_through_it(tiny, store, tmp_path, monkeypatch):
    extract_activations(tiny("gpt2"), ["The cat sat."], tmp_path / "cached.zarr")
    monkeypatch.setattr(partitions, "MOST_CACHED_BYTES", 0)
    monkeypatch.setattr(os, "pwrite", lambda *_: os.write(-1, b""))
    extract_activations(tiny("gpt2"), ["The cat sat."], store)
    assert snapshot(store) == snapshot(tmp_path / "cached.zarr")


def test_a_record_is_written_only_once_its_shards_and_their_names_are_durable(tiny, store, monkeypatch):
    synced, fsync, write_record, checked = set(), os.fsync, partitions.write_record, []

    def checking(files, plan, partition, record):
        shards = [store / plan.shard_path(*point, partition) for point in record]
        checked.append(all({path.stat().st_ino, path.parent.stat().st_ino} <= synced for path in shards))
        write_record(files, plan, partition, record)

    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), synced.add(os.fstat(file).st_ino)))
    monkeypatch.setattr(partitions, "write_record", checking)
    extract_activations(tiny("gpt2"), SAMPLE, store, limit=30, partition_rows=128)
    assert (len(checked) > 2, all(checked)) == (True, True)


def test_a_resume_lists_the_shards_once_and_opens_none_but_to_compare(tiny, store, monkeypatch):
    extract_activations(tiny("gpt2"), SAMPLE, store, limit=60, partition_rows=64)
    (store / "models/gpt2/records/3.json").unlink()
    listed, opened, sizes_under, read_footer = [], [], Files.sizes_under, Shard._read_footer
    monkeypatch.setattr(Files, "sizes_under", lambda *a: (listed.append(a[1]), sizes_under(*a))[1])
    monkeypatch.setattr(Shard, "_read_footer", lambda *a: (opened.append(a[0].path), read_footer(*a))[1])
    extract_activations(tiny("gpt2"), None, store)
    assert (listed, len(opened)) == (["models/gpt2", "models/gpt2/records"], 4)
    assert verify_store(store).ok


@pytest.mark.parametrize("pool", ["mean", "last"])
def test_running_out_of_memory_in_mid_batch_counts_no_token_twice(pool, tiny, store, monkeypatch):
    settings = {"limit": 80, "unit": "text", "pool": pool, "partition_rows": 8, "batch_tokens": 512}
    expected = extract_activations(tiny("gpt2"), SAMPLE, store, name="roomy", **settings).select().values
    run, large_batches = HookRunner.run, []

    def fail_at_layer_2(self, batch, points, emit):
        large_batches.extend([batch] if batch.ids.size > 400 else [])

        def emit_or_fail(point, values):
            if len(large_batches) > 1 and batch.ids.size > 400 and point[1] == 2:
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
            emit(point, values)

        run(self, batch, points, emit_or_fail)

    monkeypatch.setattr(HookRunner, "run", fail_at_layer_2)
    assert relative_error(extract_activations(tiny("gpt2"), SAMPLE, store, **settings).select("gpt2"), expected) < 1e-4
    assert (len(large_batches), verify_store(store).ok) == (2, True)


class OneDeviceAtATime(TorchDispatchMode):
    """Refuses what CUDA would. Tensors on the `meta` device also refuse every wait for their values."""

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        if len({tensor.device for tensor in tensors}) > 1 and operator != torch.ops.aten.copy_.default:
            raise RuntimeError(f"{operator} has operands on two devices")
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("pool", [None, "mean", "max"])
@pytest.mark.parametrize("family", ["llama", "bert", "gpt2"])
def test_rows_are_gathered_cast_and_checked_without_leaving_the_device(family, pool):
    module = tiny_model(family).to(torch.bfloat16)
    runner = HookRunner(module, Architecture.of(module.config), final_norm=False)
    assert len(runner.blocks) == 3  # tracing needs values
    runner.device = next(module.to("meta").parameters()).device
    windows = [Window(np.arange(8) + 5, np.arange(8) + first) for first in (0, 8)]
    rows = Groups.of_sizes(np.array([4, 0, 12] if pool else [1] * 16 + [0]), np.arange(16))
    received = []
    sink = SimpleNamespace(
        buffer=lambda shape, dtype, device: torch.empty(shape, dtype=dtype, device=device),
        receive=lambda _, point, values, extremes: received.append((values.is_meta, extremes.is_meta, values.dtype)),
    )
    request, row_format = (
        RowRequest(0, [("resid", 0), ("resid", 3)], rows),
        RowFormat(pool, {"resid": WIDTH}, {"resid": "float16"}),
    )
    with OneDeviceAtATime():
        gather_rows(LoadedModel(runner, ()), [windows], [request], row_format, Batching(128, (128,), True), sink)
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(2, device="meta").index_select(0, torch.tensor([0]))
    assert received == [(True, True, torch.float16)] * 2


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_rows_are_encoded_on_the_device_without_waiting_for_it(dtype):
    scaling = Scaling(np.zeros(200, np.float32), np.ones(200, np.float32))
    component = Component(0, 0, [0], 200, None, dtype, dtype == "float32", 8, scalings={"0": str(scaling)})
    encoder = RowEncoder(
        SimpleNamespace(components={"resid": component}),
        lambda shape, dtype, device: torch.empty(shape, dtype=dtype, device=device),
    )
    with OneDeviceAtATime():
        encoded, error = encoder.encode(("resid", 0), torch.empty((16, 200), dtype=torch.bfloat16, device="meta"))
    assert (encoded.is_meta, error.is_meta, encoded.element_size()) == (True, True, 1)
    assert encoded.shape[1] < (1.1 if dtype == "int8" else 2.25) * 200


def test_rows_are_gathered_on_the_host_for_a_gpu_without_room(tiny, tiny_store, store, monkeypatch):
    monkeypatch.setattr(ExtractionPlan, "gathers_on_host", True)
    moved, to_cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: (moved.append(tensor.shape), to_cpu(tensor))[1])
    opened = extract_activations(tiny("gpt2"), SAMPLE, store, layers=2)
    assert sum(shape[0] * shape[1] for shape in moved if len(shape) == 3) > opened.info()["models"]["gpt2"]["tokens"]
    assert relative_error(opened.select(), open_store(tiny_store).select("gpt2", layers=2)) < 1e-4


class LateStream:
    """Like a CUDA stream, it may finish a copy only when somebody waits for it."""

    def __init__(self, _device):
        self.queued, self.has_waited = [], False

    def wait_stream(self, _):
        self.has_waited = True


class LateEvent:
    def __init__(self, blocking):
        assert blocking

    def record(self, stream):
        assert stream.has_waited
        self.copies, stream.queued, stream.has_waited = stream.queued, [], False

    def synchronize(self):
        for target, source in self.copies:
            target.numpy()[:] = source.numpy()


@pytest.fixture
def late_copies(monkeypatch):
    """While rows are written, tensors pass for a GPU's. Gives the pinned buffers that were made."""
    pinned, streams, empty, copy, write = [], [], torch.empty, torch.Tensor.copy_, execution.write_partition_groups

    def maybe_pinned(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        pinned.extend([tensor.fill_(7)] if pin_memory and tensor.ndim == 2 else [])
        return tensor

    def maybe_late(target, source, non_blocking=False):
        return streams[-1].queued.append((target, source)) if non_blocking else copy(target, source)

    def write_as_from_a_gpu(*arguments):
        with monkeypatch.context() as patch:
            on_tensors = {"is_cpu": False, "is_cuda": True, "copy_": maybe_late, "record_stream": lambda *_: None}
            on_cuda = {"Stream": LateStream, "Event": LateEvent, "current_stream": lambda _: None}
            on_cuda["stream"] = lambda stream: contextlib.nullcontext(streams.append(stream))
            for owner, changes in ((torch.Tensor, on_tensors), (torch.cuda, on_cuda), (torch, {"empty": maybe_pinned})):
                for name, value in changes.items():
                    patch.setattr(owner, name, value)
            write(*arguments)

    monkeypatch.setattr(execution, "write_partition_groups", write_as_from_a_gpu)
    return pinned


def test_asynchronous_copies_are_waited_for_and_their_buffers_used_again(tiny, tiny_store, store, late_copies):
    opened = extract_activations(tiny("gpt2"), SAMPLE, store, partition_rows=128)
    assert relative_error(opened.select(), open_store(tiny_store).select("gpt2")) < 1e-4
    assert 0 < len(late_copies) <= 5 < opened.info()["models"]["gpt2"]["partitions"]
    model = tiny_model("gpt2")
    model.transformer.h[1].mlp.c_proj.bias.data[0] = 1e5
    with pytest.raises(ActstoreError, match="overflows"):
        extract_activations(model, None, store, name="big", tokenizer=byte_level_tokenizer(), dtype="float16")


@pytest.mark.parametrize("width", [2, 8192])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_bfloat16_is_cast_as_pytorch_does_it(width, dtype):
    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).view(-1, width)
    places = np.roll(np.arange(len(values)), 3) if width > 2 else np.arange(len(values))[::-1].copy()
    buffer = torch.zeros(values.shape, dtype=dtype).numpy()
    gathering._copy_on_cpu(values, places, buffer, np.arange(len(values)))
    np.testing.assert_array_equal(buffer, values[places].to(dtype).numpy())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("others", [1.0, -1.0, 0.0])
@pytest.mark.parametrize("odd", [torch.inf, -torch.inf, torch.nan, -torch.nan, 65504, -65504])
def test_one_value_that_is_not_finite_shows_in_the_extremes(dtype, others, odd):
    rows = torch.full((600, 1024), others, dtype=dtype)
    rows[400, 7] = odd
    extremes = gathering._extremes(rows)
    assert (extremes.isnan().any(), extremes.isinf().any()) == (rows.isnan().any(), rows.isinf().any())


def test_a_partition_of_words_without_tokens_reuses_a_buffer(tiny, sample, store):
    texts = [*sample.texts["text"][:60], " ".join(["\u200b"] * 200) + " a", *sample.texts["text"][60:70]]
    words = extract_activations(tiny("bert"), texts, store, unit="word", partition_rows=64, batch_tokens=64).select()
    assert np.isnan(words.values[0, 0, :, 0]).sum() == 200
