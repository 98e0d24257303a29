"""Baselines that see an example's text and no activations, on a probe's own splits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.analysis.base import JobAndRecorder, Output, PlannedResult, ResultTables
from actstore.compute.jobs import Job
from actstore.corpus.tables import digest_of
from actstore.messages import ActstoreError
from actstore.probes.data.design import TaskData
from actstore.probes.fitting.bases.supervised import Curve
from actstore.probes.fitting.evaluation.recording import predictions_table
from actstore.probes.fitting.evaluation.scoring import TestSet
from actstore.probes.fitting.evaluation.shortcuts import group_by_length, predict_group_majority
from actstore.probes.fitting.experiments.experiment import Experiment
from actstore.probes.fitting.experiments.validation import index_of_best, validation_score
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Prediction, predict_from_scores
from actstore.probes.settings import ProbeSettings
from actstore.results.ledger import named_inputs

BASELINE_TABLES = ResultTables("baselines", ("baseline_predictions",))
ALPHAS = (1.0, 10.0, 0.1)  # the first is for where nothing validates
_OF_LAYERS = ["depth", "extraction_where", "outlier_rows", "outlier_test_rows", "alpha"]
MOST_CLASSES, _MOST_FEATURES = 100, 200_000


def check_applies(name: str, data: TaskData) -> None:
    """Quickly, before any probe is fitted."""
    if name == "ngrams" and len(data.labels.names) > MOST_CLASSES:
        raise ActstoreError(
            f"{data.task.name} has {len(data.labels.names):,} classes, and the ngrams baseline takes up to "
            f"{MOST_CLASSES}. type_accuracy in scores.csv is such a task's baseline."
        )


def wanted_baselines(names: Sequence[str], of_probes: Sequence[PlannedResult[Curve]]) -> list[PlannedResult[Curve]]:
    """Plan each baseline once for every task and seed of a run. It depends on no model."""
    firsts: dict[tuple[str, str, int], PlannedResult[Curve]] = {}
    for probed in of_probes if names else ():
        design = probed.subject.experiment.design
        firsts.setdefault((probed.grounds.settings.name, design.data.task.name, design.seed), probed)
    wanted = []
    for (_, task, seed), probed in firsts.items():
        splits = digest_of(probed.subject.experiment.design.split)
        inputs = named_inputs({}, probed.grounds.tasks) | {f"splits {task} {seed}": splits}
        grounds = replace(probed.grounds, inputs=inputs, other_inputs={})
        for name in names:
            place = {"task": task, "baseline": name, "seed": seed}
            wanted.append(PlannedResult([place], grounds, probed.subject, None, BASELINE_TABLES, runs_here=True))
    return wanted


def baseline_job(wanted: PlannedResult[Curve], settings: ProbeSettings) -> JobAndRecorder:
    """Make the job that scores one baseline."""
    experiment = wanted.subject.experiment.for_baselines(settings)
    score = partial(_baseline_tables, wanted.places[0]["baseline"], experiment, settings, wanted.run)
    return Job(score, uses_every_core=True), Output


def _baseline_tables(
    name: str, experiment: Experiment, settings: ProbeSettings, run: str
) -> dict[str, list[pd.DataFrame]]:
    design, rows, predictions = experiment.design, [], []
    outcomes = [FitResult(0, 0, 0, dict(_BASELINES[name](experiment, fold))) for fold in range(len(experiment.rounds))]
    for test_name, role in experiment.rounds[0].tests.items():
        key = {"run": run, "task": design.data.task.name, "baseline": name, "seed": design.seed, "test": test_name}
        test = TestSet(experiment, role, settings)
        rows.append(key | test.scores(outcomes))
        predictions.append(predictions_table(key, test, outcomes))
    return {"baseline_predictions": predictions, "baselines": [pd.DataFrame(rows).drop(columns=_OF_LAYERS)]}


def _length(experiment: Experiment, fold: int) -> Iterator[tuple[str, Prediction]]:
    data, fit = experiment.design.data, experiment.rounds[fold]
    predicted, score = predict_group_majority(data, group_by_length(data, fit.positions[TRAIN]), fit.positions[TRAIN])
    if data.labels.kind == "class":
        predicted = np.searchsorted(fit.classes(data.labels.values), predicted)
    return ((role, Prediction(predicted[rows], score[rows])) for role, rows in fit.positions.items())


def _ngrams(experiment: Experiment, fold: int) -> Iterator[tuple[str, Prediction]]:
    """Ridge on the TF-IDF of words, pairs of words, and runs of characters."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_union

    data, fit = experiment.design.data, experiment.rounds[fold]
    target, strings = experiment.targets(fold, 0, False)[0], np.asarray(data.forms, object)
    shared: dict[str, Any] = {"sublinear_tf": True, "max_features": _MOST_FEATURES}
    vectoriser = make_union(
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **shared),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), **shared),
    )
    train = vectoriser.fit_transform(strings[fit.positions[TRAIN]])
    held_out = {role: vectoriser.transform(strings[rows]) for role, rows in fit.positions.items() if role != TRAIN}
    wanted = np.eye(target.n_outputs)[target.train] if target.kind == "class" else target.train.astype(np.float64)

    def predict(model: Any, role: str) -> Prediction:
        scores = model.predict(held_out[role]).reshape(-1, target.n_outputs)
        return predict_from_scores(scores, target.kind, target.positive, cutoff=0.5)

    models = [Ridge(alpha).fit(train, wanted) for alpha in (ALPHAS if VALIDATION in held_out else ALPHAS[:1])]
    best = (
        index_of_best([validation_score(target, predict(model, VALIDATION)) for model in models])
        if len(models) > 1
        else 0
    )
    return ((role, predict(models[best], role)) for role in held_out)


_BASELINES: dict[str, Callable[[Experiment, int], Iterator[tuple[str, Prediction]]]] = {
    "ngrams": _ngrams,
    "length": _length,
}
