"""The headline command on a real Llama of 1.7B and a real treebank, with its vectors against plain transformers."""

import gc
from pathlib import Path

import numpy as np
import torch
import transformers

from actstore import open_store
from benchmarks.harness import Bench
from benchmarks.headline import analyse, compare_with_bare_pass

MODEL, N_TEXTS, N_COMPARED = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 500, 12


def run(bench: Bench) -> None:
    model = bench.model(MODEL)
    data = bench.treebank(["ud/en_ewt/en_ewt-ud-dev.conllu.gz"], "ud:en_ewt@r2.16")
    with bench.scratch() as folder:
        compare_with_bare_pass(model, data, bench.size(N_TEXTS, 40), folder / "store.zarr")
        gc.collect()
        compare_with_transformers(model, folder / "store.zarr")
        analyse(bench, folder / "store.zarr")


@torch.inference_mode()
def compare_with_transformers(name: str, path: Path) -> None:
    """Print how far the worst stored vector of some texts is from plain transformers, run on one text at a time."""
    store = open_store(path)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    seen: dict[str, list[torch.Tensor]] = {"resid": [], "attn": []}
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    blocks[0].register_forward_pre_hook(lambda _, inputs: seen["resid"].append(inputs[0]))
    for block in blocks:
        block.register_forward_hook(lambda _, __, output: seen["resid"].append(output))
        projection = block.self_attn.o_proj if hasattr(block, "self_attn") else block.attn.c_proj
        projection.register_forward_pre_hook(lambda _, inputs: seen["attn"].append(inputs[0]))
    worst = dict.fromkeys(seen, 0.0)
    for text in np.linspace(0, len(store.texts) - 1, N_COMPARED).astype(int):
        model(input_ids=torch.tensor([tokenizer(store.texts["text"][text])["input_ids"]]))
        for component, by_layer in seen.items():
            expected = torch.cat(by_layer).numpy()
            stored = store.select(component=component, unit="subword", where=f"text == {text}").values[0]
            errors = np.linalg.norm(stored - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
            worst[component] = max(worst[component], errors.max())
            by_layer.clear()
    for component, error in worst.items():
        print(f"  {component}: the worst vector of {N_COMPARED} texts is {error:.1e} from plain transformers")
