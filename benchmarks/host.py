"""What the host costs when the model costs nothing: writing an 8B model's activations, and feeding them to a probe."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

from actstore.compute.arrays import array_backend
from actstore.compute.buffers import Buffers
from actstore.corpus import load_corpus
from actstore.extract import estimate_extraction, writing
from actstore.groups import blocks
from actstore.query.features import BLOCK_ROWS, LayerFeatures, Subset
from actstore.query.store import source_of
from benchmarks.extraction import Cost, extraction_cost
from benchmarks.harness import Bench
from benchmarks.synthetic import LLAMA_8B, ROWS, byte_tokenizer, planted_store, sentences

TOKENS = 32768


class Emitter(torch.nn.Module):
    """Has a Llama's hook points, and passes each token's embedding through all of them."""

    dtype = torch.bfloat16

    def __init__(self, shape: dict[str, int]) -> None:
        super().__init__()
        self.config = transformers.LlamaConfig(**shape, attn_implementation="sdpa")
        self.embeddings = torch.nn.Embedding(256, shape["hidden_size"], dtype=self.dtype)
        self.layers = torch.nn.ModuleList(_Block() for _ in range(shape["num_hidden_layers"]))

    @property
    def base_model(self) -> "Emitter":
        return self

    def forward(self, input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
        values = self.embeddings(input_ids % 256)
        for block in self.layers:
            values = block(values)
        return values


class _Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn = torch.nn.ModuleDict({"o_proj": torch.nn.Identity()})

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.self_attn["o_proj"](values)


def run(bench: Bench) -> None:
    model = Emitter(LLAMA_8B)
    _writing(bench, model)
    _feeding(bench)
    for length in (8000, 32000):
        settings = {"components": "resid,attn", "tokenizer": byte_tokenizer()}
        texts = [f"{number:04}" + "a" * (length - 4) for number in range(12)]
        tokens = estimate_extraction(model, texts, bench.work / "none.zarr", **settings).tokens
        print(f"  Texts of {length:,} tokens: {tokens / (12 * length):.2f} tokens run per token stored")


def _writing(bench: Bench, model: Emitter) -> None:
    corpus = load_corpus(sentences(TOKENS))
    costs: dict[str, list[Cost]] = {"from the model's hooks": [], "from finished shards, as a GPU gives them": []}
    disk_rates = []
    for _ in range(bench.repeats):
        for runs, replaced in zip(costs.values(), (writing.gather_rows, _hand_over_finished_shards), strict=True):
            with patch.object(writing, "gather_rows", replaced):
                runs.append(extraction_cost(bench, model, corpus, components="resid,attn", tokenizer=byte_tokenizer()))
        disk_rates.append(max(bench.write_rate(runs[0].bytes // 4, direct=direct) for direct in (False, True)))
    size, disk_rate = runs[0].bytes, statistics.median(disk_rates)
    print(f"\nWriting {size / 1e9:.1f} GB in Llama-3.1-8B's shape, to a disk of {disk_rate / 1e9:.2f} GB/s")
    for name, runs in costs.items():
        rate = size / statistics.median(cost.seconds for cost in runs)
        cpu_seconds = statistics.median(cost.cpu_seconds for cost in runs) / size * 1e9
        print(
            f"  {name}: {rate / 1e9:.2f} GB/s, {rate / disk_rate:.2f} of the disk, {cpu_seconds:.2f} CPU-seconds per GB"
        )


def _hand_over_finished_shards(
    _model: Any, _lots: Any, parcels: Any, row_format: Any, _: Any, receiver: Any, _advance: Any
) -> None:
    """Leaves out what a GPU does itself: picking, casting and checking."""
    for parcel in parcels:
        for point in parcel.points:
            rows = receiver.buffer((len(parcel.rows), row_format.widths[point[0]]), torch.float16, torch.device("cpu"))
            if not rows[0, 0]:  # untouched memory is one shared page of zeros, which would be too quick to read
                rows.numpy().fill(1)
            receiver.receive(parcel, point, rows, torch.zeros(2))


def _feeding(bench: Bench) -> None:
    source = source_of(planted_store(bench.work / "layer.zarr", layers=1))
    features = LayerFeatures(0, [source.readers(source.plan("planted"), "resid", [0])[0]])
    in_train = np.flatnonzero(np.random.default_rng(0).random(ROWS // 8).repeat(8) < 0.7)
    print("Feeding float16 rows to a probe, checksums included, in CPU-seconds per GB")
    for name, rows in (("every row", np.arange(ROWS)), ("70% of the texts", in_train)):
        subset, buffers = Subset.of_rows(rows), Buffers()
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
