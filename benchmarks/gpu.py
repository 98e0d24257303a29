"""The GPU path, with random weights in Llama-3.1-8B's shape. Downloads nothing, and needs 35 GB of disk."""

from functools import partial

import numpy as np
import torch
import transformers

from actstore.corpus import SAMPLE, load_corpus
from benchmarks.extraction import bare_forward, time_extraction
from benchmarks.harness import Bench, print_comparison, run_command, timed
from benchmarks.synthetic import LLAMA_8B, byte_tokenizer, planted_store

TOKENS = 65536


def run(
    bench: Bench, device: str = "cuda", shape: dict[str, int] = LLAMA_8B, tokens: int = TOKENS, **store_shape: int
) -> None:
    """The further arguments let the tests run this at a small size on the CPU."""
    with torch.device(device):
        model = transformers.AutoModel.from_config(transformers.LlamaConfig(**shape), dtype=torch.bfloat16).eval()
    sentences = load_corpus(SAMPLE).texts["text"].str[:24].str.strip().to_numpy(object)  # a byte a token
    texts = np.resize(sentences, tokens // 23).tolist()
    tokenizer = byte_tokenizer()
    ids = torch.tensor([token for own in tokenizer(texts)["input_ids"] for token in own], device=device)
    bare = partial(bare_forward, model, ids, 128)
    bare()
    ours = partial(time_extraction, bench, model, load_corpus(texts), tokenizer=tokenizer)
    seconds = bench.medians({"actstore": ours, "bare forward pass": partial(timed, bare)})
    seconds["writing as many bytes"] = (
        2 * len(ids) * shape["hidden_size"] * (shape["num_hidden_layers"] + 1) / bench.disk_rate
    )
    name = torch.cuda.get_device_name() if device == "cuda" else device
    print_comparison(
        f"Extraction on {name}: {len(ids):,} tokens", seconds, lambda own: f"{len(ids) / own:,.0f} tokens/s"
    )
    del model, bare, ours
    torch.cuda.empty_cache()

    store, gpus = planted_store(bench.work / "8b.zarr", **store_shape), "all" if device == "cuda" else "none"
    with bench.scratch() as out:
        ridge = run_command("probe", store, "--tasks", "few", "--alpha", 0.01, "--gpus", gpus, "--out", out)
        pca = run_command("pca", store, "--gpus", gpus, "--out", out)
    print(f"\nThe planted store on {name}, whole processes: ridge {ridge.seconds:.1f} s, PCA {pca.seconds:.1f} s")
