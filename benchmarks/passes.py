"""What a call pays beyond its arithmetic: the bytes that it reads, further folds, and recording each result."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from actstore.extract import add_activations
from actstore.probes import fit_probes
from benchmarks.harness import Bench, cpu_timed, print_comparison, timed

TASKS = [f"task{number}" for number in range(5)]
_WORDS_PER_TEXT = 20
_CLASSES = 12


def run(bench: Bench) -> None:
    reads_and_folds(bench)
    small_results(bench)


def reads_and_folds(bench: Bench) -> None:
    layers, words, width = bench.size((2, 21_000, 1536), (2, 400, 8))
    store = _words(bench.work / "passes.zarr", layers, words, width)
    probe = partial(fit_probes, store, gpus="none")
    calls = {
        "one task": partial(probe, TASKS[0]),
        "five tasks": partial(probe, TASKS),
        "five folds": partial(probe, TASKS[0], folds=5),
        "one task, fixed penalty": partial(probe, TASKS[0], alpha=1),
        "five folds, fixed penalty": partial(probe, TASKS[0], folds=5, alpha=1),
    }
    calls["one task"]()  # which also reads the modules that it imports
    bytes_read = {}

    def measure(name: str) -> float:
        before = psutil.Process().io_counters().read_chars
        seconds = cpu_timed(calls[name])
        bytes_read[name] = psutil.Process().io_counters().read_chars - before
        return seconds

    seconds = bench.medians({name: partial(measure, name) for name in calls})
    print_comparison(f"Ridge on {layers} layers of {words:,} words of width {width:,}, in CPU seconds", seconds)
    for name, size in bytes_read.items():
        print(f"  {name}: reads {size / (2 * layers * words * width):.2f} times the layers' bytes")


def small_results(bench: Bench) -> None:
    layers = bench.size(40, 2)
    store = _words(bench.work / "few-words.zarr", layers, 600, 8)
    n_results = layers * len(TASKS)

    def measure(clock: object) -> float:
        with bench.scratch() as out:
            return clock(partial(fit_probes, store, TASKS, out=out, gpus="none"))

    seconds = bench.medians({"CPU": partial(measure, cpu_timed), "wall clock": partial(measure, timed)})
    print(f"\nEach of {n_results} results on 600 words of width 8")
    for name, taken in seconds.items():
        print(f"  {name}: {1000 * taken / n_results:.1f} ms")


def _words(path: Path, layers: int, words: int, width: int) -> Path:
    """Store float16 words with five tasks. Each task lacks some texts of its own, and so draws other splits."""
    shutil.rmtree(path, ignore_errors=True)
    random = np.random.default_rng(0)
    forms = np.char.add("w", random.integers(words // 5, size=words).astype(str)).reshape(-1, _WORDS_PER_TEXT)
    table = {
        "text": np.repeat([" ".join(text) for text in forms], _WORDS_PER_TEXT),
        "target_index": np.arange(words) % _WORDS_PER_TEXT,
    }
    values = random.standard_normal((layers, words, width), np.float32)
    for number, task in enumerate(TASKS):
        labels = random.integers(_CLASSES, size=words)
        values += random.standard_normal((_CLASSES, width), np.float32)[labels] / 10
        is_labelled = np.repeat(np.arange(len(forms)) >= number, _WORDS_PER_TEXT)
        table[task] = np.where(is_labelled, np.char.add("c", labels.astype(str)), "")
    add_activations(values.astype(np.float16), path, name="m", data=pd.DataFrame(table))
    return path
