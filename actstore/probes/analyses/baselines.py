"""Baselines that predict a task's labels from the examples' text alone, with no activations, on the probes' splits.

They are not an analysis of their own: `probing.py` plans and runs them for `actstore probe --baselines`.
"""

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
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, ProbeOutput, predict_from_scores
from actstore.probes.settings import ProbeSettings
from actstore.results.ledger import named_inputs

BASELINE_TABLES = ResultTables("baselines", ("baseline_predictions",))
ALPHAS = (1.0, 10.0, 0.1)  # the ridge penalties to try; the first is used if there is no validation set
MOST_CLASSES = 100
_MOST_FEATURES = 200_000
# The columns of a probe's scores that mean nothing for a baseline.
_PROBE_ONLY_COLUMNS = ["depth", "extraction_where", "outlier_rows", "outlier_test_rows", "alpha"]


def check_applies(name: str, data: TaskData) -> None:
    """Refuse a task that has too many classes for the named baseline. Call this before any probe is fitted."""
    if name == "ngrams" and len(data.labels.names) > MOST_CLASSES:
        raise ActstoreError(
            f"{data.task.name} has {len(data.labels.names):,} classes, and the ngrams baseline takes up to "
            f"{MOST_CLASSES}. type_accuracy in scores.csv is such a task's baseline."
        )


def plan_baselines(names: Sequence[str], probe_results: Sequence[PlannedResult[Curve]]) -> list[PlannedResult[Curve]]:
    """Plan each named baseline once for every run, task and seed among the probes' planned results.

    A baseline joins the probes' run, but depends only on the task's examples and splits, and on no model.
    """
    if not names:
        return []
    first_results: dict[tuple[str, str, int], PlannedResult[Curve]] = {}
    for result in probe_results:
        design = result.subject.experiment.design
        first_results.setdefault((result.cache_key.settings.name, design.data.task.name, design.seed), result)

    planned = []
    for (_, task, seed), result in first_results.items():
        splits_digest = digest_of(result.subject.experiment.design.split)
        inputs = named_inputs({}, result.cache_key.tasks) | {f"splits {task} {seed}": splits_digest}
        if result.subject.experiment.design.data.labels.kind == "number":
            inputs["baselines of numbers"] = "refitted"  # those of the first two releases were not
        cache_key = replace(result.cache_key, inputs=inputs, other_inputs={})
        for name in names:
            place = {"task": task, "baseline": name, "seed": seed}
            planned.append(
                PlannedResult([place], cache_key, result.subject, library=None, tables=BASELINE_TABLES, runs_here=True)
            )
    return planned


def baseline_job(planned: PlannedResult[Curve], settings: ProbeSettings) -> JobAndRecorder:
    """Make the job that fits and scores one baseline. It returns tables, which only need wrapping in an `Output`."""
    experiment = planned.subject.experiment.for_baselines(settings)
    score = partial(_score_baseline, planned.places[0]["baseline"], experiment, settings, planned.run)
    return Job(score, uses_every_core=True), Output


def _score_baseline(
    name: str, experiment: Experiment, settings: ProbeSettings, run: str
) -> dict[str, list[pd.DataFrame]]:
    """Fit the named baseline on each fold, score it on each test set, and return its rows by table."""
    design = experiment.design
    fits = []
    for fold in range(len(experiment.rounds)):
        fits.append(FitResult(layer=0, view=0, target=0, predictions=dict(_BASELINES[name](experiment, fold))))

    score_rows = []
    prediction_tables = []
    for test_name, role in experiment.rounds[0].tests.items():
        key = {"run": run, "task": design.data.task.name, "baseline": name, "seed": design.seed, "test": test_name}
        test = TestSet(experiment, role, settings)
        score_rows.append(key | test.scores(fits))
        prediction_tables.append(predictions_table(key, test, fits))
    scores = pd.DataFrame(score_rows).drop(columns=_PROBE_ONLY_COLUMNS)
    return {"baseline_predictions": prediction_tables, "baselines": [scores]}


def _predict_from_length(experiment: Experiment, fold: int) -> Iterator[tuple[str, ProbeOutput]]:
    """Predict the usual label of the training examples of similar length. Yield each split's role and predictions."""
    data = experiment.design.data
    fold_rows = experiment.rounds[fold]
    train = fold_rows.fitted_on
    predicted, score = predict_group_majority(data, group_by_length(data, train), train)
    if data.labels.kind == "class":  # a probe numbers only the classes that its training set has
        predicted = np.searchsorted(fold_rows.classes(data.labels.values), predicted)
    for role, examples in fold_rows.positions.items():
        yield role, ProbeOutput(predicted[examples], score[examples])


def _predict_from_ngrams(experiment: Experiment, fold: int) -> Iterator[tuple[str, ProbeOutput]]:
    """Fit ridge regression on the TF-IDF of word and character n-grams. Yield each held-out split's predictions.

    Classes are one-hot targets. The penalty is chosen on the validation set, if there is one.
    """
    from scipy.sparse import vstack
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_union

    positions = experiment.rounds[fold].positions
    target = experiment.targets(fold, 0, False)[0]  # the task itself, and not its control
    strings = np.asarray(experiment.design.data.forms, object)
    options: dict[str, Any] = {"sublinear_tf": True, "max_features": _MOST_FEATURES}
    vectoriser = make_union(
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **options),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), **options),
    )
    x_train = vectoriser.fit_transform(strings[positions[TRAIN]])
    y_train = np.eye(target.n_outputs)[target.train] if target.kind == "class" else target.train.astype(np.float64)
    x_held_out = {role: vectoriser.transform(strings[rows]) for role, rows in positions.items() if role != TRAIN}

    def predict(model: Any, role: str) -> ProbeOutput:
        scores = model.predict(x_held_out[role]).reshape(-1, target.n_outputs)
        return predict_from_scores(scores, target.kind, target.positive, cutoff=0.5)

    if VALIDATION in x_held_out:
        models = [Ridge(alpha).fit(x_train, y_train) for alpha in ALPHAS]
        validation_scores = [validation_score(target, predict(model, VALIDATION)) for model in models]
        best = models[index_of_best(validation_scores)]
    else:
        best = Ridge(ALPHAS[0]).fit(x_train, y_train)
    predictions = {role: predict(best, role) for role in x_held_out}
    if experiment.rounds[fold].refits:  # as the ridge probe is, so that both have seen the same examples
        best.fit(vstack([x_train, x_held_out[VALIDATION]]), np.append(y_train, np.asarray(target.validation)))
        predictions |= {role: predict(best, role) for role in x_held_out if role != VALIDATION}
    yield from predictions.items()


_BASELINES: dict[str, Callable[[Experiment, int], Iterator[tuple[str, ProbeOutput]]]] = {
    "ngrams": _predict_from_ngrams,
    "length": _predict_from_length,
}
