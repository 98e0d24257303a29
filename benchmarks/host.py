"""What the host costs when the model costs nothing: writing an 8B model's activations, and feeding them to a probe."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from actstore.compute.arrays import array_backend
from actstore.compute.buffers import BufferPool
from actstore.extract.partition_groups import PartitionGroup
from actstore.extract.writing import RowEncoder, write_partition_groups
from actstore.groups import Groups, blocks
from actstore.models.loaded import LoadedModel
from actstore.models.running.gathering import RowRequest
from actstore.models.text.batching import Batching
from actstore.models.text.windows import Window
from actstore.query.reading.features import BLOCK_ROWS, LayerFeatures, Subset
from actstore.query.store import source_of
from actstore.store.activations.chunks import EncodedRows
from actstore.store.activations.packing import Scaling
from actstore.store.activations.partitions import PartitionWriter
from actstore.store.activations.plan import Component, ModelPlan, chunk_rows_for, read_plan
from actstore.store.activations.records import planned_points
from actstore.store.io.files import Files
from benchmarks.harness import Bench
from benchmarks.synthetic import ROWS, WIDTH, planted_store

N_POINTS, N_PARTITIONS, PARTITION_ROWS = 65, 2, 4096  # `resid` and `attn` of Llama-3.1-8B
_TOKENS_PER_TEXT = 16
_STORED_AS = {"float16": "float16", "large bfloat16": "float32", "int8": "int8"}


def run(bench: Bench) -> None:
    _writing(bench)
    _feeding(bench)


def _writing(bench: Bench) -> None:
    n_rows, width = bench.size((PARTITION_ROWS, WIDTH), (256, 128))
    rows = torch.randn(n_rows, width, generator=torch.Generator().manual_seed(0)).bfloat16()
    plans = {name: _plan(bench, rows, dtype) for name, dtype in _STORED_AS.items()}
    contenders = {name: partial(_from_a_gpu, bench, plan, rows) for name, plan in plans.items()}
    contenders["float16, from a CPU's hooks"] = partial(_from_hooks, bench, plans["float16"], rows)
    seconds = bench.medians(contenders)
    n_values = len(planned_points(plans["float16"])) * N_PARTITIONS * rows.numel()
    print(f"\nWriting {n_values / 1e9:.1f} billion values from rows as a GPU hands them over, in CPU-seconds a billion")
    for name, taken in seconds.items():
        print(f"  {name:<30}{taken / n_values * 1e9:6.2f}  {taken / seconds['float16']:.2f}x float16")


def _plan(bench: Bench, rows: torch.Tensor, dtype: str) -> ModelPlan:
    """Return the plan of a model whose every partition has these rows at every layer."""
    n_rows, width = rows.shape
    layers = list(range(bench.size(N_POINTS, 2)))
    scalings = dict.fromkeys(map(str, layers), str(Scaling.of(rows[:256].float().numpy())))
    chunk_rows = chunk_rows_for(width, dtype, n_rows)
    component = Component(0, layers[-1], layers, width, None, dtype, dtype == "float32", chunk_rows, scalings=scalings)
    small = read_plan(Files(planted_store(bench.work / "small.zarr", 1, 80, 8)), "planted")
    segment = replace(small.segments[0], rows=N_PARTITIONS * n_rows)
    return replace(small, partition_rows=n_rows, components={"resid": component}, segments=(segment,))


def _from_a_gpu(bench: Bench, plan: ModelPlan, rows: torch.Tensor) -> float:
    """Return the host's CPU-seconds. Picking, casting, checking and encoding are the GPU's, and are done beforehand."""
    encoder = RowEncoder(plan, lambda shape, dtype, device: torch.empty(shape, dtype=dtype))
    is_float16 = plan.components["resid"].dtype == "float16"
    encoded, error = encoder.encode(("resid", 0), rows.half() if is_float16 else rows)
    # Several copies, as there are several pinned buffers, so that the rows are not in the processor's cache.
    copies = [encoded.numpy().copy() for _ in range(8)]
    points = planned_points(plan)
    with bench.scratch() as folder:
        start = time.process_time()
        with PartitionWriter(Files(folder), plan) as writer:
            for partition, number in np.ndindex(N_PARTITIONS, len(points)):
                copy = copies[number % len(copies)]
                arrived = copy if is_float16 else EncodedRows(copy, float(error))
                writer.submit(partition * len(rows), points[number], nullcontext(arrived), points)
        return time.process_time() - start


def _from_hooks(bench: Bench, plan: ModelPlan, rows: torch.Tensor) -> float:
    """Return the CPU-seconds for all that follows a forward pass, with a model that only emits these rows."""

    def emit_rows(batch: Any, points: Any, emit: Any) -> None:
        for point in sorted(points):
            emit(point, rows[: batch.ids.size].view(*batch.ids.shape, -1))

    model = LoadedModel(SimpleNamespace(dtype=rows.dtype, run=emit_rows), ())
    stretches = []
    for first in range(0, plan.n_rows, len(rows)):
        tokens = np.arange(first, first + len(rows))
        windows = [Window(of_text, of_text) for of_text in tokens.reshape(-1, _TOKENS_PER_TEXT)]
        parcel = RowRequest(first, planned_points(plan), Groups.of_singles(tokens))
        stretches.append(PartitionGroup([parcel], [windows], len(rows)))
    with bench.scratch() as folder:
        start = time.process_time()
        write_partition_groups(
            Files(folder), plan, Batching(len(rows), (), True), False, model, stretches, lambda _: None
        )
        return time.process_time() - start


def _feeding(bench: Bench) -> None:
    n_rows, width = bench.size((ROWS, WIDTH), (400, 8))
    source = source_of(planted_store(bench.work / "layer.zarr", 1, n_rows, width))
    features = LayerFeatures(0, [source.readers(source.plan("planted"), "resid", [0])[0]])
    in_train = np.flatnonzero(np.random.default_rng(0).random(n_rows // 8).repeat(8) < 0.7)
    print("Feeding float16 rows to a probe, checksums included, in CPU-seconds per GB")
    for name, rows in (("every row", np.arange(n_rows)), ("70% of the texts", in_train)):
        subset, buffers = Subset.of_rows(rows), BufferPool()
        pieces = [subset.take(block) for block in blocks(len(subset), BLOCK_ROWS)]
        with array_backend(None) as backend:
            feeds = {
                "as stored, for a GPU": partial(map, partial(features.as_stored, empty=buffers.empty), pieces),
                "widened": partial(map, partial(features.vectors, empty=buffers.empty), pieces),
                "widened, with each row's norm": partial(features.blocks, subset, backend),
            }
            seconds = bench.medians({way: partial(_cpu_seconds, feed) for way, feed in feeds.items()}, 9)
        gigabytes = 2 * len(subset) * features.vector_width / 1e9
        print(f"  {name}: " + "; ".join(f"{way} {taken / gigabytes:.2f}" for way, taken in seconds.items()))


def _cpu_seconds(feed: Callable[[], Iterable[object]]) -> float:
    start = time.process_time()
    deque(feed(), maxlen=0)
    return time.process_time() - start
