"""The headline command with no further flag, on random weights in Llama-3.1-8B's shape. Needs 20 GB of disk."""

import gc
from functools import partial
from pathlib import Path

import torch
import transformers

from actstore import open_store
from actstore.corpus import SAMPLE, load_corpus
from actstore.extract import extract_activations
from actstore.models.kernels import use_fast_kernels
from benchmarks.extraction import bare_forward, timing_extraction
from benchmarks.harness import Bench, print_comparison, print_usage, timed
from benchmarks.synthetic import LLAMA_8B, TINY_LLAMA, save_llama

_PLAIN_TOKENS = 128  # without bfloat16 instructions, plain PyTorch would take hours over all of them


def run(bench: Bench) -> None:
    folder = bench.work / "llama-8b"
    if not (folder / "model.safetensors.index.json").exists():
        save_llama(folder, bench.size(LLAMA_8B, TINY_LLAMA))
        # For as many tokens as a real model makes of a sentence.
        transformers.AutoTokenizer.from_pretrained(bench.model("gpt2")).save_pretrained(folder)
    limit = bench.size(4 * bench.batches, 40)
    with bench.scratch() as scratch:
        print(f"\nLlama-3.1-8B's shape on {limit} sentences of the sample, as whole processes")
        flags = "--model", folder, "--components", "resid,attn", "--store", scratch / "whole.zarr", "--limit", limit
        print_usage("extract", bench.run_command("extract", *flags, watch_memory=True), "")
        analyse(bench, scratch / "whole.zarr")
        compare_with_bare_pass(str(folder), [str(SAMPLE)], limit, scratch / "timed.zarr")


def analyse(bench: Bench, store: Path) -> None:
    """Probe every layer and decompose three, each as a whole command."""
    last = open_store(store).select().sizes["layer"] - 1
    for command in (("probe", store, "--tasks", "upos"), ("pca", store, "--layers", f"0,{last // 2},{last}")):
        print_usage(command[0], bench.run_command(*command, "--out", store.with_name("results"), watch_memory=True), "")


def compare_with_bare_pass(model: str, data: list[str], limit: int, store: Path) -> None:
    """Extract `resid` and `attn` with no further setting, and run as many tokens bare in the same compute type."""
    corpus = load_corpus(data, limit=limit)
    with timing_extraction() as times:
        opened = extract_activations(model, corpus, store, components="resid,attn")
    gc.collect()
    (stored,) = opened.info()["models"].values()
    ids = torch.tensor(opened.select(unit="subword")["token_id"].values, dtype=torch.int64)
    bare = transformers.AutoModel.from_pretrained(model, dtype=stored["recipe"]["compute_dtype"]).eval()
    bare_forward(bare, ids[:4])
    plain = timed(partial(bare_forward, bare, ids[:_PLAIN_TOKENS])) * len(ids) / _PLAIN_TOKENS
    use_fast_kernels(bare)
    seconds = {
        "actstore": sum(times),
        f"bare forward pass, from {_PLAIN_TOKENS} tokens": plain,
        "bare forward pass with actstore's kernels": timed(partial(bare_forward, bare, ids)),
    }
    title = f"Extraction of {len(ids):,} tokens in {stored['recipe']['compute_dtype']}, one run"
    print_comparison(title, seconds, lambda time: f"{len(ids) / time:.1f} tokens/s")
