"""Whole commands against the commit of `--against`: the default probe, and texts that are fewer than their width."""

import numpy as np
import pandas as pd

from actstore.extract import add_activations
from benchmarks.harness import Bench

TEXTS, WIDTH, LAYERS, FOLDS = 2000, 4096, 4, 5


def run(bench: Bench) -> None:
    n_texts, width = bench.size((TEXTS, WIDTH), (40, 64))
    random = np.random.default_rng(0)
    labels = random.integers(2, size=n_texts)
    values = random.standard_normal((LAYERS, n_texts, width), np.float32) + 0.05 * labels[:, None].astype(np.float32)
    table = pd.DataFrame({"text": [f"text {n}" for n in range(n_texts)], "label": labels})
    with bench.scratch() as folder:
        store, shape = folder / "texts.zarr", f"{LAYERS} layers of {n_texts:,} texts of width {width:,}"
        add_activations(values, store, name="planted", unit="text", data=table)
        products = LAYERS * n_texts**2 * width  # of the rows with each other, once
        bench.compare_commits(
            f"Ridge, {FOLDS} folds: {shape}", products, "probe", store, "--tasks", "label", "--folds", FOLDS, repeats=1
        )
        bench.compare_commits(f"PCA: {shape}", products, "pca", store)
    command = "probe", bench.gum_store(), "--model", bench.label, "--tasks", "upos"
    _, layers, words, width = bench.gum_words().shape
    bench.compare_commits("The default probe: upos", 0.7 * layers * words * width**2, *command)
