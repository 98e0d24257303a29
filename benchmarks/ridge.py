"""Lemma and inflection with controls over every layer: actstore as a whole process from disk, the others from RAM."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeClassifier

from actstore import open_store
from actstore.probes import fit_probes, open_results
from benchmarks.harness import Bench, print_comparison, timed

ALPHA, TASKS = 0.01, ("inflection", "lemma")
CONTENT = ["NOUN", "VERB", "ADJ"]


@dataclass(frozen=True)
class InMemory:
    """The rows of a probe run, selected anew through the public interface."""

    values: np.ndarray  # (layer, example, dim)
    split: np.ndarray
    labels: dict[str, np.ndarray]  # by task, and by task and `control`

    @classmethod
    def of(cls, store: Path, model: str, examples: pd.DataFrame) -> "InMemory":
        words = open_store(store).select(model)[0]
        assert examples["task"].value_counts().nunique() == 1, "The tasks must have the same rows."
        first = examples[examples["task"] == examples["task"].iloc[0]]
        places = pd.MultiIndex.from_arrays([words["text"].values, words["start"].values])
        words = words.isel(token=places.get_indexer(pd.MultiIndex.from_frame(first[["text", "start"]])))
        split, types = first["split"].to_numpy(), pd.factorize(words["lower"].values)[0]
        labels = {}
        for task, of_task in examples.groupby("task"):
            labels[task] = of_task["label"].to_numpy(str)
            labels[f"{task} control"] = np.random.default_rng(0).choice(
                labels[task][split == "train"], types.max() + 1
            )[types]
        return cls(words.values, split, labels)


def probe_once(bench: Bench) -> tuple[tuple[object, ...], InMemory, pd.DataFrame]:
    """The command, its rows, and its predictions."""
    store, model = bench.gum_store(), bench.label
    command = "probe", store, "--model", model, "--tasks", ",".join(TASKS), "--alpha", ALPHA, "--gpus", "none"

    with bench.scratch() as out:
        bench.run_command(*command, "--out", out)
        results = open_results(out)
        return command, InMemory.of(store, model, results.examples), results.predictions


def run(bench: Bench) -> None:
    command, rows, _ = probe_once(bench)

    def ours() -> float:
        with bench.scratch() as out:
            return bench.run_command(*command, "--out", out).seconds

    _compare(bench, "the whole command", ours, rows, with_himalaya=bench.slow_peers)
    del rows
    settings = {"model": bench.label, "alpha": ALPHA, "gpus": "none", "where": _words_with_lemma_task(bench)}
    in_process = partial(fit_probes, bench.gum_store(), "lemma,upos", **settings)
    rows = InMemory.of(bench.gum_store(), bench.label, in_process(layers=0).examples)
    _compare(bench, "lemma and upos in one process", partial(timed, in_process), rows, with_himalaya=False)


def _words_with_lemma_task(bench: Bench) -> str:
    """A filter that gives `upos` the same rows as `lemma`, which leaves out words that are not spelt in letters."""
    words = open_store(bench.gum_store()).select(bench.label, where=f"upos in {CONTENT}")
    odd = {name: sorted({word for word in words[name].values if not word.isalpha()}) for name in ("form", "lemma")}
    return f"upos in {CONTENT} and form not in {odd['form']} and lemma not in {odd['lemma']}"


def _compare(bench: Bench, what: str, ours: Callable[[], float], rows: InMemory, with_himalaya: bool) -> None:
    contenders = {"actstore": ours, "scikit-learn RidgeClassifier, float32": partial(_sweep, rows, scikit_learn)}
    if with_himalaya:
        contenders["himalaya Ridge, float32"] = partial(_sweep, rows, _himalaya)
    (layers, _, width), (n_train, n_test) = (
        rows.values.shape,
        (np.sum(rows.split == name) for name in ("train", "test")),
    )
    classes = sum(len(set(labels[rows.split == "train"])) for labels in rows.labels.values())
    operations = layers * width * (n_train * width + 2 * n_test * classes)  # a Gram matrix, and every class's score
    title = f"Ridge, {what}: {bench.label}, {layers} layers, {n_train:,} train and {n_test:,} test words"
    print_comparison(title, bench.medians(contenders), bench.share_of_matmul(operations))


def _sweep(rows: InMemory, fit: Callable[[np.ndarray, list[np.ndarray], np.ndarray], list[np.ndarray]]) -> float:
    labels, seconds = [of_task[rows.split == "train"] for of_task in rows.labels.values()], 0.0
    for values in rows.values:
        seconds += timed(partial(fit, values[rows.split == "train"], labels, values[rows.split == "test"]))
    return seconds


def scikit_learn(train: np.ndarray, labels: list[np.ndarray], test: np.ndarray) -> list[np.ndarray]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of ill-conditioned matrices, in float32
        return [RidgeClassifier(alpha=ALPHA).fit(train, of_task).predict(test) for of_task in labels]


def _himalaya(train: np.ndarray, labels: list[np.ndarray], test: np.ndarray) -> list[np.ndarray]:
    """All four label sets as the targets of one fit, which is what it is made for."""
    from himalaya.ridge import Ridge

    codes = [pd.factorize(of_task)[0] for of_task in labels]
    firsts = np.cumsum([0, *(of_task.max() + 1 for of_task in codes)])
    targets = np.zeros((len(train), firsts[-1]), np.float32)
    for first, of_task in zip(firsts, codes, strict=False):
        targets[np.arange(len(train)), first + of_task] = 1
    scores = Ridge(alpha=ALPHA, fit_intercept=True).fit(train, targets).predict(test)
    return [of_task.argmax(axis=1) for of_task in np.split(scores, firsts[1:-1], axis=1)]
