"""The GPU path, with random weights in Llama-3.1-8B's shape. Downloads nothing, and needs 40 GB of disk."""

import gc
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import transformers

from actstore.corpus import load_corpus
from benchmarks.extraction import bare_forward, time_extraction
from benchmarks.harness import Bench, print_comparison, timed
from benchmarks.synthetic import LAYERS, LLAMA_8B, ROWS, TINY_LLAMA, WIDTH, byte_tokenizer, planted_store, sentences

_MOST_WRITING_SECONDS = 25  # for one extraction, so that a slow disk gets fewer tokens


@dataclass(frozen=True)
class Size:
    device: str
    model: dict[str, int]
    tokens: int
    store: tuple[int, int, int]  # layers, rows, width


FULL = Size("cuda", LLAMA_8B, 65536, (LAYERS, ROWS, WIDTH))
REHEARSAL = Size("cpu", TINY_LLAMA, 1000, (2, 400, 8))


class AnalysisSeconds(NamedTuple):
    ridge: float
    pca: float


def run(bench: Bench) -> None:
    size = bench.size(FULL, REHEARSAL)
    extraction_share(bench, size)
    analysis_seconds(bench, size)


def extraction_share(bench: Bench, size: Size) -> float:
    """actstore's speed over that of the slower of a bare forward pass and the disk."""
    with torch.device(size.device):
        model = transformers.AutoModel.from_config(transformers.LlamaConfig(**size.model), dtype=torch.bfloat16).eval()
    token_bytes = 2 * size.model["hidden_size"] * (2 * size.model["num_hidden_layers"] + 1)
    texts = sentences(min(size.tokens, int(_MOST_WRITING_SECONDS * bench.disk_rate / token_bytes)))
    tokenizer = byte_tokenizer()
    ids = torch.tensor([token for text in tokenizer(texts)["input_ids"] for token in text], device=size.device)
    bare = partial(bare_forward, model, ids, 128)
    bare()
    ours = partial(time_extraction, bench, model, load_corpus(texts), components="resid,attn", tokenizer=tokenizer)
    seconds = bench.medians({"actstore": ours, "bare forward pass": partial(timed, bare)})
    seconds["writing as many bytes"] = len(ids) * token_bytes / bench.disk_rate
    title = f"Extraction of resid and attn on {size.device}: {len(ids):,} tokens"
    print_comparison(title, seconds, lambda time: f"{len(ids) / time:,.0f} tokens/s")
    del model, bare, ours
    gc.collect()
    torch.cuda.empty_cache()
    return max(seconds["bare forward pass"], seconds["writing as many bytes"]) / seconds["actstore"]


def analysis_seconds(bench: Bench, size: Size) -> AnalysisSeconds:
    gpus = "none" if size.device == "cpu" else "0"
    with bench.scratch() as folder:
        store = planted_store(folder / "8b.zarr", *size.store, device=size.device)
        torch.cuda.empty_cache()
        flags = "--gpus", gpus, "--out", folder / "results"
        ridge = bench.run_command("probe", store, "--tasks", "few", "--alpha", 0.01, *flags)
        pca = bench.run_command("pca", store, *flags)
    print(
        f"\nThe planted store on {size.device}, whole processes: ridge {ridge.seconds:.1f} s, PCA {pca.seconds:.1f} s"
    )
    return AnalysisSeconds(ridge.seconds, pca.seconds)
