"""Ridge on pairs of vectors as wide as an 8B model's: 16,384 features."""

import numpy as np

from actstore.extract import add_activations
from actstore.probes import open_results
from benchmarks.harness import Bench, print_usage
from benchmarks.synthetic import WIDTH

PAIRS = 3000


def run(bench: Bench) -> None:
    n_pairs, width = bench.size((PAIRS, WIDTH), (60, 8))
    random = np.random.default_rng(0)
    same = random.random(n_pairs) < 0.5
    values = random.standard_normal((n_pairs, 2, width), np.float32)
    values[same, 1] += values[same, 0]
    values[same, 1] /= np.sqrt(2)
    lines = "1\tw{0}\t_\t_\t_\t_\t0\troot\t_\t_\n2\tv{0}\t_\t_\t_\t_\t1\t{1}\t_\t_\n\n"
    with bench.scratch() as folder:
        (folder / "pairs.conllu").write_text("".join(lines.format(*pair) for pair in enumerate(same)))
        add_activations(values.reshape(-1, width), folder / "s.zarr", name="planted", data=folder / "pairs.conllu")
        usage = bench.run_command(
            "probe", folder / "s.zarr", "--tasks", "deprel", "--alpha", 1, "--out", folder / "out", watch_memory=True
        )
        accuracy = open_results(folder / "out").scores["accuracy"][0]
    print_usage(f"ridge on {n_pairs:,} pairs of 4 x {width:,}", usage, f"accuracy {accuracy:.3f}")
