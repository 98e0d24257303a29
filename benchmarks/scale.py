"""Memory and time on stores far larger than what is held at once. Needs 25 GB of disk."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from actstore.probes import open_results
from benchmarks.harness import Bench, Usage, run_command
from benchmarks.synthetic import ROWS, planted_store, save_llama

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
    store = planted_store(bench.work / "8b.zarr")
    print("\nA store of 33 layers x 54,816 rows x 4,096, float16")
    _probe(bench, "ridge, 8 classes, every layer", store, "few")
    _probe(bench, "ridge, 7,848 classes, 3 layers", store, "many", "--layers", "0,16,32")
    _probe(bench, "the same with --workers 2", store, "many", "--layers", "0,16,32", "--workers", 2)
    with bench.scratch() as out:
        usage = run_command("pca", store, "--out", out, watch_memory=True)
        _print("PCA, every layer", usage, f"ID50 {open_results(out).dimensionality['id50'].iloc[[0, -1]].tolist()}")
    one = _probe(bench, "ridge, 8 classes, 1 layer", store, "few", "--layers", 32)
    longer = _probe(
        bench, "the same on ten times the rows", planted_store(bench.work / "long.zarr", 1, 10 * ROWS), "few"
    )
    print(
        f"  that is {longer.resident / one.resident:.2f}x the memory and {longer.seconds / one.seconds:.1f}x the time"
    )
    _many_words(bench)


def _probe(bench: Bench, title: str, store: Path, task: str, *flags: object) -> Usage:
    with bench.scratch() as out:
        usage = run_command("probe", store, "--tasks", task, "--alpha", 0.01, *flags, "--out", out, watch_memory=True)
        accuracy = open_results(out).scores["accuracy"].round(3)
    _print(title, usage, f"accuracy at the first and last layer {accuracy.iloc[[0, -1]].tolist()}")
    return usage


def _many_words(bench: Bench) -> None:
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
        _print("planning (--dry-run)", run_command(*command, "--dry-run", watch_memory=True), "")
        _print("planning and extracting a tiny model", run_command(*command, watch_memory=True), "")
        for where in ("", f"lower == '{words[0, 0].lower()}'"):
            done = subprocess.run(
                [sys.executable, "-c", _SELECT, folder / "s.zarr", where], capture_output=True, text=True, check=True
            )
            print(f"  open_store and select{' with a filter' * bool(where)}, after imports: {done.stdout.strip()}")


def _print(title: str, usage: Usage, note: str) -> None:
    print(f"  {title:<40}{usage.seconds:7.1f} s {usage.resident / 1e9:6.2f} GB  {note}", flush=True)
