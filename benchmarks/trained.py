"""The perceptron sweep and logistic regression on `inflection`: actstore from disk, scikit-learn from RAM."""

import warnings
from functools import partial

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from actstore import open_store
from actstore.probes import fit_probes, load_probe
from benchmarks.harness import Bench, print_comparison, timed
from benchmarks.ridge import InMemory

EPOCHS, BATCH, LAYER, ALPHA = 20, 256, 6, 1.0


def run(bench: Bench) -> None:
    store, model = open_store(bench.gum_store()), bench.models[0]
    probe = partial(fit_probes, store, "inflection", model=model, gpus="none")
    logistic = partial(probe, "logistic", layers=LAYER, alpha=ALPHA, control="none")
    results = logistic()
    rows = InMemory.of(bench.gum_store(), model, results.examples)
    train, labels = rows.values[LAYER][rows.split == "train"], rows.labels["inflection"][rows.split == "train"]
    warnings.simplefilter("ignore")  # that scikit-learn stopped at the given number of epochs

    def perceptron() -> None:
        network = MLPClassifier(64, batch_size=BATCH, max_iter=EPOCHS, n_iter_no_change=EPOCHS, random_state=0)
        network.fit(StandardScaler().fit_transform(train), labels)

    probes = 2 * len(rows.values)
    sweep = partial(probe, "mlp", epochs=EPOCHS, patience=EPOCHS, batch_size=BATCH)
    seconds = bench.medians(
        {"actstore": lambda: timed(sweep) / probes, "scikit-learn MLPClassifier": partial(timed, perceptron)}
    )
    print_comparison(f"Perceptron: seconds per probe, {probes} probes, {EPOCHS} epochs in batches of {BATCH}", seconds)

    reference, scaler = LogisticRegression(C=1 / ALPHA, max_iter=1000), StandardScaler()
    theirs = partial(timed, lambda: reference.fit(scaler.fit_transform(train), labels))
    seconds = bench.medians({"actstore": partial(timed, logistic), "scikit-learn LogisticRegression": theirs})
    print_comparison(f"Logistic regression: layer {LAYER}, alpha {ALPHA}", seconds)
    arrays, truth = load_probe(results.path).arrays, np.unique(labels, return_inverse=True)[1]
    fits = {
        "actstore": (train.astype(np.float64) @ arrays["weight"].T + arrays["bias"], arrays["weight"] * scaler.scale_),
        "scikit-learn": (reference.decision_function(scaler.transform(train)), reference.coef_),
    }
    for name, (scores, weights) in fits.items():
        loss = ALPHA / 2 * (weights**2).sum() - log_softmax(scores, axis=1)[np.arange(len(truth)), truth].sum()
        print(f"  {name} ends at a loss of {loss:.3f}")
