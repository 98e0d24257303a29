"""A tiny model over ten million and a hundred million tokens: memory, a first batch, and an append."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from actstore.extract import extract_activations
from benchmarks.harness import Bench, print_comparison, print_usage, timed
from benchmarks.synthetic import save_llama

SIZES, _WORDS_PER_TEXT, _APPENDED_TEXTS = (10_000_000, 100_000_000), 50, 1000
_TINY = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "vocab_size": 50304,
}
_READ = """
import sys, time
from actstore import open_store
start = time.perf_counter()
batches = iter(open_store(sys.argv[1]).batches())
rows, first = len(next(batches)), time.perf_counter() - start
rows += sum(map(len, batches))
peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 1e6
print(f"  batches: the first after {first:.2f} s, {rows:,} rows in {time.perf_counter() - start:.0f} s, {peak:.2f} GB")
import dask.array, xarray
for where in ("text < 1000", f"lower == '{sys.argv[2]}'"):
    start = time.perf_counter()
    words = open_store(sys.argv[1]).select(where=where).values.shape[2]
    print(f"  select where {where}: {time.perf_counter() - start:.2f} s for {words:,} words")
"""


def run(bench: Bench) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model("gpt2"))
    words = (token[1:] for token in tokenizer.vocab if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha())
    vocabulary, random = np.array(sorted(words), object), np.random.default_rng(0)

    def texts(count: int) -> list[str]:
        return list(map(" ".join, vocabulary[random.zipf(1.1, (count, _WORDS_PER_TEXT)) % len(vocabulary)]))

    sizes = bench.size(SIZES, (2000,))
    texts_at_once = min(10_000, sizes[0] // _WORDS_PER_TEXT)
    for size in sizes:
        print(f"\nA corpus of {size:,} words, and a few more tokens", flush=True)
        with bench.scratch() as folder:
            with open(folder / "corpus.txt", "w") as file:
                for _ in range(size // _WORDS_PER_TEXT // texts_at_once):
                    file.write("\n".join(texts(texts_at_once)) + "\n")
            save_llama(folder / "tiny", _TINY)
            tokenizer.save_pretrained(folder / "tiny")
            store, data = folder / "s.zarr", ("--data", folder / "corpus.txt", "--layers", 0, "--bos")
            usage = bench.run_command("extract", "--model", folder / "tiny", "--store", store, *data, watch_memory=True)
            print_usage("extract", usage, "")
            print_usage("info", bench.run_command("info", store, watch_memory=True), "")
            print_usage("pca", bench.run_command("pca", store, "--out", folder / "results", watch_memory=True), "")
            subprocess.run([sys.executable, "-c", _READ, store, vocabulary[100].lower()], check=True)
            if size == sizes[0]:
                _append(bench, folder, lambda: texts(bench.size(_APPENDED_TEXTS, 5)))


def _append(bench: Bench, folder: Path, new_texts: Callable[[], list[str]]) -> None:
    def in_this_process(store: Path) -> float:
        shutil.rmtree(folder / "empty.zarr", ignore_errors=True)
        texts = new_texts()
        return timed(lambda: extract_activations(folder / "tiny", texts, store, append=True, layers=0, bos=True))

    def as_a_command(store: Path) -> float:
        shutil.rmtree(folder / "empty.zarr", ignore_errors=True)
        (folder / "new.txt").write_text("\n".join(new_texts()))
        flags = "--data", folder / "new.txt", "--append", "--layers", 0, "--bos"
        return bench.run_command("extract", "--model", folder / "tiny", "--store", store, *flags).seconds

    for title, append in (("as a command", as_a_command), ("within a process", in_this_process)):
        stores = {"to that store": folder / "s.zarr", "to an empty one": folder / "empty.zarr"}
        seconds = bench.medians({name: partial(append, store) for name, store in stores.items()})
        print_comparison(f"Appending {_APPENDED_TEXTS:,} texts, {title}", seconds)
