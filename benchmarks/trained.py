"""The perceptron sweep and logistic regression on `inflection`: actstore from disk, scikit-learn from RAM."""

import warnings
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from actstore import open_store
from actstore.probes import fit_probes, load_probe
from actstore.probes.methods import logistic
from actstore.results import Results
from benchmarks.harness import Bench, print_comparison, timed
from benchmarks.ridge import InMemory

EPOCHS, BATCH, HIDDEN, LAYER, ALPHA = 20, 256, 64, 6, 1.0


def run(bench: Bench) -> None:
    store, model = open_store(bench.gum_store()), bench.label
    probe = partial(fit_probes, store, "inflection", model=model, gpus="none")
    rows = InMemory.of(bench.gum_store(), model, probe("mean-diff", layers=LAYER).examples)
    train, labels = rows.values[LAYER][rows.split == "train"], rows.labels["inflection"][rows.split == "train"]
    with warnings.catch_warnings(action="ignore"):  # that a fit stopped at the given number of steps
        _compare_perceptrons(bench, probe, train, labels, n_probes=2 * len(rows.values))
        _compare_logistic(bench, probe, train, labels)


def _compare_perceptrons(
    bench: Bench, probe: Callable[..., Results], train: np.ndarray, labels: np.ndarray, n_probes: int
) -> None:
    epochs = bench.size(EPOCHS, 1)

    def theirs() -> None:
        network = MLPClassifier(HIDDEN, batch_size=BATCH, max_iter=epochs, n_iter_no_change=epochs, random_state=0)
        network.fit(StandardScaler().fit_transform(train), labels)

    sweep = partial(probe, "mlp", hidden=HIDDEN, epochs=epochs, patience=epochs, batch_size=BATCH)
    seconds = bench.medians(
        {"actstore": lambda: timed(sweep) / n_probes, "scikit-learn MLPClassifier": partial(timed, theirs)}
    )
    title = f"Perceptron: seconds per probe, {n_probes} probes, {epochs} epochs in batches of {BATCH}"
    operations = epochs * 4 * train.size * HIDDEN  # the first layer's sums, and their gradient
    print_comparison(title, seconds, bench.share_of_matmul(operations))


def _compare_logistic(bench: Bench, probe: Callable[..., Results], train: np.ndarray, labels: np.ndarray) -> None:
    reference, scaler = LogisticRegression(C=1 / ALPHA, max_iter=1000), StandardScaler()
    truth = np.unique(labels, return_inverse=True)[1]

    def theirs() -> None:
        reference.fit(scaler.fit_transform(train), labels)

    def ours(iterations: int = logistic.MAX_ITERATIONS) -> Results:
        with patch.object(logistic, "MAX_ITERATIONS", iterations):
            return probe("logistic", layers=LAYER, alpha=ALPHA, control="none")

    def loss(scores: np.ndarray, weights: np.ndarray) -> float:
        return ALPHA / 2 * (weights**2).sum() - log_softmax(scores, axis=1)[np.arange(len(truth)), truth].sum()

    def our_loss(results: Results) -> float:
        arrays = load_probe(results.path).arrays
        return loss(train.astype(np.float64) @ arrays["weight"].T + arrays["bias"], arrays["weight"] * scaler.scale_)

    theirs()
    their_loss = loss(reference.decision_function(scaler.transform(train)), reference.coef_)
    tried = bench.size(range(10, logistic.MAX_ITERATIONS, 5), [10])
    enough = next((count for count in tried if our_loss(ours(count)) <= their_loss), logistic.MAX_ITERATIONS)
    contenders = {
        f"actstore, stopped at a loss of {our_loss(ours(enough)):.1f}": partial(ours, enough),
        f"actstore, to its end at {our_loss(ours()):.1f}": ours,
        f"scikit-learn, to its end at {their_loss:.1f}": theirs,
    }
    seconds = bench.medians({name: partial(timed, fit) for name, fit in contenders.items()})
    operations = train.size * (train.shape[1] + enough * 4 * len(reference.coef_))  # a Gram matrix, and two per step
    title = f"Logistic regression: layer {LAYER}, alpha {ALPHA}, {enough} steps to equal loss"
    print_comparison(title, seconds, bench.share_of_matmul(operations))
