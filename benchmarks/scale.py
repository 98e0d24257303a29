"""Memory and time on stores far larger than what is held at once. Needs 25 GB of disk."""

from pathlib import Path

from actstore.probes import open_results
from benchmarks.harness import Bench, Usage, print_usage
from benchmarks.synthetic import LAYERS, ROWS, WIDTH, planted_store


def run(bench: Bench) -> None:
    rows, width = bench.size((ROWS, WIDTH), (400, 8))
    store = planted_store(bench.work / "8b.zarr", LAYERS, rows, width)
    print("\nA store of 33 layers x 54,816 rows x 4,096, float16")
    _probe(bench, "ridge, 7,848 classes, 3 layers", store, "many", "--layers", "0,16,32")
    _probe(bench, "the same with --workers 2", store, "many", "--layers", "0,16,32", *bench.size(("--workers", 2), ()))
    one = _probe(bench, "ridge, 8 classes, 1 layer", store, "few", "--layers", 32)
    longer_store = planted_store(bench.work / "long.zarr", 1, bench.size(10, 2) * rows, width)
    longer = _probe(bench, "the same on ten times the rows", longer_store, "few")
    print(
        f"  that is {longer.resident / one.resident:.2f}x the memory and {longer.seconds / one.seconds:.1f}x the time"
    )


def _probe(bench: Bench, title: str, store: Path, task: str, *flags: object) -> Usage:
    with bench.scratch() as out:
        usage = bench.run_command(
            "probe", store, "--tasks", task, "--alpha", 0.01, *flags, "--out", out, watch_memory=True
        )
        accuracy = open_results(out).scores["accuracy"].round(3)
    print_usage(title, usage, f"accuracy at the first and last layer {accuracy.iloc[[0, -1]].tolist()}")
    return usage
