"""Planning and selecting over ten million words."""

import subprocess
import sys

import numpy as np

from benchmarks.harness import Bench, print_usage, run_command
from benchmarks.synthetic import save_llama

WORDS, _WORDS_PER_TEXT = 10_000_000, 20
_TINY = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "vocab_size": 50304,
}
_SELECT = """
import sys, time
import dask.array, xarray
from actstore import open_store
start = time.perf_counter()
selection = open_store(sys.argv[1]).select(where=sys.argv[2] or None)
print(f"{time.perf_counter() - start:.2f} s for {selection.sizes['token']:,} words")
"""


def run(bench: Bench) -> None:
    import transformers

    print(f"\nA corpus of {WORDS:,} words")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    vocabulary = np.array(
        sorted(
            token[1:] for token in tokenizer.vocab if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha()
        ),
        object,
    )
    with bench.scratch() as folder:
        words = vocabulary[
            np.random.default_rng(0).zipf(1.1, (WORDS // _WORDS_PER_TEXT, _WORDS_PER_TEXT)) % len(vocabulary)
        ]
        (folder / "corpus.txt").write_text("\n".join(map(" ".join, words)))
        save_llama(folder / "tiny", _TINY)
        tokenizer.save_pretrained(folder / "tiny")
        command = (
            "extract",
            "--model",
            folder / "tiny",
            "--data",
            folder / "corpus.txt",
            "--store",
            folder / "s.zarr",
            "--layers",
            0,
        )
        print_usage("planning (--dry-run)", run_command(*command, "--dry-run", watch_memory=True), "")
        print_usage("planning and extracting a tiny model", run_command(*command, watch_memory=True), "")
        for where in ("", f"lower == '{words[0, 0].lower()}'"):
            done = subprocess.run(
                [sys.executable, "-c", _SELECT, folder / "s.zarr", where], capture_output=True, text=True, check=True
            )
            print(f"  open_store and select{' with a filter' if where else ''}, after imports: {done.stdout.strip()}")
