"""A model of Llama-3.1-8B's full shape through `--max-memory`. Needs 17 GB of disk."""

import numpy as np

from actstore import open_store
from benchmarks.harness import Bench
from benchmarks.synthetic import LLAMA_8B, TINY_LLAMA, save_llama

SENTENCES = ["The cat sat on the mat.", "She ran home.", "Rivers flow."]


def run(bench: Bench) -> None:
    with bench.scratch() as folder:
        save_llama(folder / "llama-8b", bench.size(LLAMA_8B, TINY_LLAMA))
        (folder / "few.txt").write_text("\n".join(SENTENCES))
        command = "extract", "--model", folder / "llama-8b", "--data", folder / "few.txt", "--store", folder / "s.zarr"
        usage = bench.run_command(
            *command, "--components", "resid,attn", "--max-memory", "7GB", "--gpus", "none", watch_memory=True
        )
        selections = [
            open_store(folder / "s.zarr").select(component=component, unit="subword").values
            for component in ("resid", "attn")
        ]
    print(f"\nLlama-3.1-8B's shape, random bfloat16 weights, {len(SENTENCES)} sentences, --max-memory 7GB")
    print(f"  {usage.seconds:.0f} s, peak anonymous memory {usage.anonymous / 1e9:.2f} GB")
    are_finite = all(np.isfinite(values).all() for values in selections)
    print(f"  shapes {[values.shape for values in selections]}, all finite: {are_finite}")
