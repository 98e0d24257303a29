"""Probes that look for three planted tokens: what they find in long texts, and their memory at ten times as many."""

from actstore.probes import open_results
from benchmarks.harness import Bench, print_usage
from tests.support.models import save_tiny
from tests.support.planted import planted_texts

WIDTH = 1024


def run(bench: Bench) -> None:
    width, max_steps = bench.size((WIDTH, 1500), (8, 5))
    with bench.scratch() as folder:
        model, long = save_tiny(folder / "gpt2", "gpt2"), folder / "long.zarr"
        planted_texts(model, long, bench.size([2000] * 100, [60] * 20), width=width, strength=6, seed=1)
        for count in bench.size((2500, 25_000), (60,)):
            store, out = folder / f"{count}.zarr", folder / str(count)
            planted_texts(model, store, [50] * count, width=width, strength=6)
            flags = "--tasks label --model planted --control none --probe max,attention,ridge --pool mean"
            flags += f" --max-steps {max_steps}"
            usage = bench.run_command("probe", store, *flags.split(), "--test", long, "--out", out, watch_memory=True)
            auroc = open_results(out).scores.pivot(index="probe", columns="test", values="auroc")
            print_usage(
                f"{count:,} texts of 50 tokens", usage, f"AUROC on those and on 2,000 tokens:\n{auroc.round(3)}"
            )
