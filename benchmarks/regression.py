"""`regress` from a store against himalaya's `RidgeCV` from RAM, on the same folds and penalties, in CPU seconds."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit

from actstore.extract import add_activations
from actstore.probes import regress
from actstore.probes.methods.many_targets import ALPHA_STEPS
from benchmarks.harness import Bench, cpu_timed, print_comparison, print_usage

FOLDS = 5


def run(bench: Bench) -> None:
    rows, width, few, many = bench.size((4000, 512, 2000, 50_000), (100, 8, 5, 20))
    store = bench.work / "regression.zarr"
    x, y = _planted(store, "few", rows, width, few)
    folds = pd.factorize(regress(store, "few", model="m", folds=FOLDS, alpha=1).table("splits")["split"])[0]
    alphas = 10.0 ** (round(np.log10(rows * np.median(x.var(axis=0)))) + np.array(ALPHA_STEPS))
    r2 = {}

    def ours() -> None:
        r2["actstore"] = regress(store, "few", model="m", folds=FOLDS, gpus="none").table("regression")["r2"][0]

    def himalaya() -> None:
        from himalaya.ridge import RidgeCV

        predicted = np.empty_like(y)
        for fold in range(FOLDS):
            train = folds != fold
            model = RidgeCV(alphas, fit_intercept=True, cv=PredefinedSplit(folds[train]))
            predicted[~train] = model.fit(x[train], y[train]).predict(x[~train])
        r2["himalaya"] = r2_score(y, predicted)

    contenders = {"actstore": lambda: cpu_timed(ours), "himalaya RidgeCV, float32": lambda: cpu_timed(himalaya)}
    print_comparison(f"{rows:,} rows of {width:,} onto {few:,} targets in {FOLDS} folds", bench.medians(contenders))
    print("  mean R²: " + ", ".join(f"{name} {value:.5f}" for name, value in r2.items()))

    _planted(store, "many", rows, width, many)
    with bench.scratch() as out:
        command = "regress", store, "--model", "m", "--onto", "many", "--folds", FOLDS, "--gpus", "none", "--out", out
        print_usage(f"onto {many:,} targets", bench.run_command(*command, watch_memory=True), "the whole command")


def _planted(store: Path, name: str, rows: int, width: int, n_targets: int) -> tuple[np.ndarray, np.ndarray]:
    """Store correlated inputs, and targets that have from a little noise to almost nothing else."""
    random = np.random.default_rng(0)
    mixing = (
        random.standard_normal((width, width), np.float32) / np.arange(1, width + 1, dtype=np.float32)[:, None] ** 0.5
    )
    x = random.standard_normal((rows, width), np.float32) @ mixing
    y = x @ random.standard_normal((width, n_targets), np.float32)
    y /= y.std(axis=0)
    y += random.standard_normal(y.shape, np.float32) * np.geomspace(0.3, 10, n_targets, dtype=np.float32)
    add_activations(x, store, name="m", data=pd.DataFrame({"text": [f"t {n}" for n in range(rows)]}), unit="text")
    add_activations(y, store, name=name, unit="text")
    return x, y
