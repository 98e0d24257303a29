"""Chooses the metric that suits a task, and compares candidate fits by that metric on the validation rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from actstore.messages import ActstoreError
from actstore.probes.data.design import TaskData
from actstore.probes.fitting.problem import ProbeOutput, Target
from actstore.probes.settings import ProbeSettings
from actstore.results.measures import RANKING, Predictions, measure

RARE_SHARE = 0.1  # a label that is rarer than this makes accuracy misleading
NEGLIGIBLE_GAIN = 0.002  # in AUROC or average precision
_MEASURES_BY_KIND = {
    "number": ("r2",),
    "set": ("accuracy", "macro_f1"),
    "class": ("accuracy", "balanced_accuracy", "macro_f1"),
}


class ValidationScore(NamedTuple):
    """How well one candidate fit does on the validation rows."""

    value: float  # higher is better
    accuracy: float  # breaks ties
    tolerance: float  # a value that is this close to the best one ties with it


def choose_measure(data: TaskData, settings: ProbeSettings) -> str:
    """Return the name of the metric by which to choose hyperparameters and the best layer.

    That is `--choose-by` if it was given, and R² for numbers. Otherwise it is accuracy, unless the labels are so
    imbalanced that always predicting the majority would score nearly all of it. `--paper` keeps accuracy even then.
    """
    kind = data.labels.kind
    allowed = list(_MEASURES_BY_KIND[kind])
    if data.positive is not None:
        allowed += RANKING
    if settings.choose_by not in (None, *allowed):
        advice = " Name a class with --positive." if kind == "class" else ""
        raise ActstoreError(
            f"{data.task.name} cannot be chosen by {settings.choose_by}, only by {', '.join(allowed)}.{advice}"
        )
    if settings.choose_by:
        return settings.choose_by
    if settings.paper or kind == "number":
        return allowed[0]

    labels = data.labels.values[data.store == 0]  # those of the probed store
    if kind == "set":
        return "macro_f1" if labels.mean() < RARE_SHARE else "accuracy"
    if data.positive is not None:
        positive_share = np.mean(labels == data.positive)
        return "accuracy" if RARE_SHARE <= positive_share <= 1 - RARE_SHARE else "auroc"
    one_class_dominates = np.bincount(labels).max() > (1 - RARE_SHARE) * len(labels)
    return "balanced_accuracy" if one_class_dominates else "accuracy"


def validation_score(target: Target, prediction: ProbeOutput) -> ValidationScore:
    """Score a prediction of the target's validation rows by the target's metric. An undefined metric counts as 0."""
    truth = np.asarray(target.validation)
    if target.kind == "number":
        # The negative squared error ranks fits as R² does, and is defined even where the rows are too few for R².
        squared_error = float(np.mean((prediction.predicted - truth) ** 2))
        return ValidationScore(-squared_error, accuracy=0, tolerance=0)
    value = measure(target.measure, Predictions(truth, prediction.predicted, prediction.score, target.positive)).value
    return ValidationScore(
        value=0 if np.isnan(value) else value,
        accuracy=float(np.mean(prediction.predicted == truth)),
        tolerance=NEGLIGIBLE_GAIN if target.measure in RANKING else 0,
    )


def index_of_best(scores: Sequence[ValidationScore]) -> int:
    """Return the index of the best score. A tie goes to the higher accuracy, and then to the earlier candidate.

    Accuracy breaks ties because a probe can rank well and yet never predict the rare class.
    """
    highest = max(score.value for score in scores)
    tied = [index for index, score in enumerate(scores) if score.value >= highest - score.tolerance]
    return max(tied, key=lambda index: scores[index].accuracy)
