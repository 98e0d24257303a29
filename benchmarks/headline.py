"""The headline command with no further flag, on random weights in Llama-3.1-8B's shape. Needs 20 GB of disk."""

import gc
from functools import partial

import torch
import transformers

from actstore.corpus import SAMPLE, load_corpus
from actstore.models.kernels import use_fast_kernels
from benchmarks.extraction import bare_forward, extraction_cost
from benchmarks.harness import Bench, print_comparison, print_usage, run_command, timed
from benchmarks.synthetic import LLAMA_8B, save_llama

_PLAIN_TOKENS = 128  # without bfloat16 instructions, plain PyTorch would take hours over all of them


def run(bench: Bench) -> None:
    folder, tokenizer = bench.work / "llama-8b", transformers.AutoTokenizer.from_pretrained("gpt2")
    if not (folder / "model.safetensors.index.json").exists():
        save_llama(folder, LLAMA_8B)
        tokenizer.save_pretrained(folder)  # for as many tokens as a real model makes of a sentence
    corpus = load_corpus(SAMPLE, limit=4 * bench.batches)
    with bench.scratch() as scratch:
        store, limit = scratch / "store.zarr", len(corpus.texts)
        print(f"\nLlama-3.1-8B's shape on {limit} sentences of the sample, as whole processes")
        extract = "extract", "--model", folder, "--components", "resid,attn", "--store", store, "--limit", limit
        for command in (extract, ("probe", store, "--tasks", "upos"), ("pca", store, "--layers", "0,16,32")):
            out = [] if command is extract else ["--out", scratch / "results"]
            print_usage(command[0], run_command(*command, *out, watch_memory=True), "")

    cost = extraction_cost(bench, folder, corpus, components="resid,attn")
    gc.collect()
    ids = torch.tensor([token for text in tokenizer(corpus.texts["text"].tolist())["input_ids"] for token in text])
    model = transformers.AutoModel.from_pretrained(folder).eval()
    bare_forward(model, ids[:4])
    plain = timed(partial(bare_forward, model, ids[:_PLAIN_TOKENS])) * len(ids) / _PLAIN_TOKENS
    use_fast_kernels(model)
    seconds = {
        "actstore": cost.seconds,
        f"bare forward pass, from {_PLAIN_TOKENS} tokens": plain,
        "bare forward pass with actstore's kernels": timed(partial(bare_forward, model, ids)),
    }
    print_comparison(
        f"Extraction of {len(ids):,} tokens, one run", seconds, lambda time: f"{len(ids) / time:.1f} tokens/s"
    )
