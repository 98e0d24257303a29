"""Aligned batches of two points with a column, against batches of each point alone, from the system's cache."""

from functools import partial

from actstore.extract import extract_activations
from benchmarks.harness import Bench, cpu_timed, print_comparison

POINTS, REPEATS = [("resid", 1), ("mlp_hidden", 1)], 7


def run(bench: Bench) -> None:
    settings = {"name": bench.label, "components": "resid,mlp_hidden", "layers": 1, "dtype": "float16"}
    store = extract_activations(bench.model(bench.models[0]), bench.gum, bench.work / "neurons.zarr", **settings)

    def aligned() -> int:
        return sum(batch[point].nbytes for batch in store.batches(points=POINTS, columns=["upos"]) for point in POINTS)

    def separately() -> int:
        return sum(batch.nbytes for name, layer in POINTS for batch in store.batches(layer=layer, component=name))

    size = aligned()
    contenders = {"aligned, with upos": partial(cpu_timed, aligned), "each alone": partial(cpu_timed, separately)}
    title = f"Batches: {size / 1e6:.0f} MB of resid and mlp_hidden, in processor time"
    print_comparison(title, bench.medians(contenders, REPEATS), bench.share_of_copying(size))
