"""A search of one layer, against reading it. The files are in the system's cache."""

from functools import partial

import numpy as np

from actstore import open_store
from benchmarks.harness import Bench, print_comparison, timed
from benchmarks.service import serving

LAYER, REPEATS = 6, 15


def run(bench: Bench) -> None:
    store, model = open_store(bench.gum_store()), bench.label
    selection = store.select(model, layers=LAYER, unit="subword")
    queries = np.random.default_rng(0).normal(size=(32, selection.sizes["dim"]))
    which = {"layer": LAYER, "model": model, "unit": "subword"}
    with serving(bench.gum_store()) as (url, _):
        contenders = {
            "reading the layer": lambda: store.select(model, layers=LAYER, unit="subword").values,
            "one direction": partial(store.top, queries[0], **which),
            "by cosine": partial(store.top, queries[0], by="cosine", **which),
            "32 directions": partial(store.top, queries, **which),
            "one direction, through the service": partial(open_store(url).top, queries[0], **which),
        }
        seconds = bench.medians({name: partial(timed, action) for name, action in contenders.items()}, REPEATS)
    reading = seconds["reading the layer"]
    print_comparison(
        f"Search: {selection.nbytes / 1e6:.0f} MB", seconds, lambda time: f"{reading / time:.2f} of reading"
    )
