"""What the host costs when the model costs nothing: writing an 8B model's activations, and feeding them to a probe."""

import statistics
import time
from typing import Any

import numpy as np
import torch
import transformers

from actstore.compute.arrays import array_backend
from actstore.corpus import load_corpus
from actstore.extract import estimate_extraction
from actstore.groups import Groups
from actstore.probes.data.features import LayerFeatures, Pooling, Subset
from actstore.query.store import source_of
from benchmarks.extraction import extraction_cost
from benchmarks.harness import Bench
from benchmarks.synthetic import LLAMA_8B, ROWS, byte_tokenizer, planted_store, sentences

TOKENS = 49152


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
    corpus, costs, disk_rates = load_corpus(sentences(TOKENS)), [], []
    for _ in range(bench.repeats):
        costs.append(extraction_cost(bench, model, corpus, components="resid,attn", tokenizer=byte_tokenizer()))
        disk_rates.append(max(bench.write_rate(costs[0].bytes // 4, direct=direct) for direct in (False, True)))
    size, disk_rate = costs[0].bytes, statistics.median(disk_rates)
    rate = size / statistics.median(cost.seconds for cost in costs)
    print(f"\nWriting resid and attn in Llama-3.1-8B's shape, {size / 1e9:.1f} GB")
    print(f"  {rate / 1e9:.2f} GB/s, {rate / disk_rate:.2f} of the disk's parallel {disk_rate / 1e9:.2f} GB/s")
    print(f"  {statistics.median(cost.cpu_seconds for cost in costs) / size * 1e9:.2f} CPU-seconds per GB")


def _feeding(bench: Bench) -> None:
    source = source_of(planted_store(bench.work / "layer.zarr", layers=1))
    features = LayerFeatures(0, [source.readers(source.plan("planted"), "resid", [0])[0]])
    print("Feeding float16 rows to a probe on the CPU, checksums and norms included")
    in_train = np.flatnonzero(np.random.default_rng(0).random(ROWS // 8).repeat(8) < 0.7)
    for name, rows in (("every row", np.arange(ROWS)), ("70% of the texts", in_train)):
        subset, seconds = Subset((Pooling(Groups.of_singles(rows), "last"),)), []
        with array_backend(None) as backend:
            for _ in range(3 * bench.repeats):
                start = time.process_time()
                size = sum(block.values.nbytes // 2 for block in features.blocks(subset, backend))
                seconds.append(time.process_time() - start)
        print(f"  {name}: {statistics.median(seconds) / size * 1e9:.2f} CPU-seconds per GB")
