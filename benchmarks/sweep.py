"""Ridge and PCA over a store of an 8B model's size, against the commit of `--against`. Single runs."""

from benchmarks.harness import Bench
from benchmarks.synthetic import LAYERS, ROWS, WIDTH, planted_store


def run(bench: Bench) -> None:
    rows, width = bench.size((ROWS, WIDTH), (400, 8))
    store = planted_store(bench.work / "8b.zarr", LAYERS, rows, width)
    count = min(bench.layers or bench.size(LAYERS, 2), LAYERS)
    shape, some = f"{count} layers x {rows:,} rows x {width:,}, float16", ("--layers", f"{LAYERS - count}-{LAYERS - 1}")
    products = count * rows * width**2
    ridge = "probe", store, "--tasks", "few", "--alpha", 0.01, *some
    bench.compare_commits(f"Ridge, 8 classes: {shape}", 0.7 * products, *ridge, repeats=1)
    bench.compare_commits(f"PCA: {shape}", products, "pca", store, *some, repeats=1)
