"""Reading through `select`, checksums included, with the files in the system's cache."""

import statistics

import numpy as np

from actstore import open_store
from benchmarks.harness import Bench, print_comparison, timed

LAYER, SCATTERED_WORDS, REPEATS = 6, 100, 15


def run(bench: Bench) -> None:
    store, model = open_store(bench.gum_store()), bench.label

    def whole_layer() -> np.ndarray:
        return store.select(model, layers=LAYER, unit="subword").values

    with bench.scratch() as folder:
        values = whole_layer()
        np.save(folder / "layer.npy", values)
        contenders = {
            "actstore": lambda: timed(whole_layer),
            "np.load": lambda: timed(lambda: np.load(folder / "layer.npy")),
        }
        seconds = bench.medians(contenders, REPEATS)
    title = f"Reading: one layer of {model}'s subwords, {values.nbytes / 1e6:.0f} MB"
    print_comparison(title, seconds, bench.share_of_copying(values.nbytes))

    random, n_words = np.random.default_rng(0), store.select(model).sizes["token"]

    def scattered() -> None:
        store.select(model, layers=LAYER).isel(token=random.choice(n_words, SCATTERED_WORDS, replace=False)).to_numpy()

    median = statistics.median(timed(scattered) for _ in range(REPEATS))
    print(f"  {SCATTERED_WORDS} scattered words, from the call of select: {median * 1e3:.0f} ms")
