"""Not a timing: whether ridge predicts on a real corpus what scikit-learn does in float64."""

import numpy as np

from benchmarks.harness import Bench
from benchmarks.ridge import TASKS, probe_once, scikit_learn


def run(bench: Bench) -> None:
    _, rows, predictions = probe_once(bench)
    for task in TASKS:
        agreement = []
        for layer, values in enumerate(rows.values):
            train, test = (values[rows.split == name].astype(np.float64) for name in ("train", "test"))
            expected = scikit_learn(train, [rows.labels[task][rows.split == "train"]], test)[0]
            of_layer = predictions[(predictions["task"] == task) & (predictions["layer"] == layer)]
            agreement.append(np.mean(of_layer["predicted"].to_numpy(str) == expected))
        print(f"  {task}: agrees with float64 scikit-learn on {min(agreement):.2%} of test words at the worst layer")
