"""Ridge on pairs of vectors as wide as an 8B model's: 16,384 features."""

import numpy as np

from actstore.extract import add_activations
from actstore.probes import open_results
from benchmarks.harness import Bench, print_usage, run_command
from benchmarks.synthetic import WIDTH

PAIRS = 3000


def run(bench: Bench) -> None:
    random = np.random.default_rng(0)
    same = random.random(PAIRS) < 0.5
    values = random.standard_normal((PAIRS, 2, WIDTH), np.float32)
    values[same, 1] += values[same, 0]
    values[same, 1] /= np.sqrt(2)
    lines = "1\tw{0}\t_\t_\t_\t_\t0\troot\t_\t_\n2\tv{0}\t_\t_\t_\t_\t1\t{1}\t_\t_\n\n"
    with bench.scratch() as folder:
        (folder / "pairs.conllu").write_text("".join(lines.format(*pair) for pair in enumerate(same)))
        add_activations(values.reshape(-1, WIDTH), folder / "s.zarr", name="planted", data=folder / "pairs.conllu")
        usage = run_command(
            "probe", folder / "s.zarr", "--tasks", "deprel", "--alpha", 1, "--out", folder / "out", watch_memory=True
        )
        accuracy = open_results(folder / "out").scores["accuracy"][0]
    print_usage(f"ridge on {PAIRS:,} pairs of 4 x {WIDTH:,}", usage, f"accuracy {accuracy:.3f}")
