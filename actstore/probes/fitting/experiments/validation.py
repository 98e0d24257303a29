"""Which measure suits a task, and choosing by it on validation rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from actstore.messages import ActstoreError
from actstore.probes.data.design import TaskData
from actstore.probes.fitting.problem import Prediction, Target
from actstore.probes.settings import ProbeSettings
from actstore.results.measures import RANKING, Predictions, measure

RARE_SHARE = 0.1
NEGLIGIBLE = 0.002  # of a measure of ranking
_OF_KIND = {"number": ("r2",), "set": ("accuracy", "macro_f1"), "class": ("accuracy", "balanced_accuracy", "macro_f1")}


class Merit(NamedTuple):
    value: float
    accuracy: float
    tolerance: float


def choose_measure(data: TaskData, settings: ProbeSettings) -> str:
    """Accuracy, unless always guessing the usual label would get nearly all of it."""
    kind, values = data.labels.kind, data.labels.values[data.store == 0]
    valid = [*_OF_KIND[kind], *(RANKING if data.positive is not None else ())]
    if settings.choose_by not in (None, *valid):
        advice = " Name a class with --positive." if kind == "class" else ""
        raise ActstoreError(
            f"{data.task.name} cannot be chosen by {settings.choose_by}, only by {', '.join(valid)}.{advice}"
        )
    if settings.choose_by or settings.paper or kind == "number":
        return settings.choose_by or valid[0]
    if kind == "set":
        return "macro_f1" if values.mean() < RARE_SHARE else "accuracy"
    if data.positive is not None:
        return "accuracy" if RARE_SHARE <= np.mean(values == data.positive) <= 1 - RARE_SHARE else "auroc"
    return "balanced_accuracy" if np.bincount(values).max() > (1 - RARE_SHARE) * len(values) else "accuracy"


def validation_score(target: Target, prediction: Prediction) -> Merit:
    truth = np.asarray(target.validation)
    if target.kind == "number":  # the order of R², also where the rows are too few to have one
        return Merit(-float(np.mean((prediction.predicted - truth) ** 2)), 0, 0)
    value = measure(target.measure, Predictions(truth, *prediction, target.positive)).value
    accuracy = float(np.mean(prediction.predicted == truth))
    return Merit(0 if np.isnan(value) else value, accuracy, NEGLIGIBLE if target.measure in RANKING else 0)


def index_of_best(merits: Sequence[Merit]) -> int:
    """The first of the best. A probe can rank well and yet never predict the rare class, so accuracy settles a tie."""
    highest = max(candidate.value for candidate in merits)
    tied = [index for index, candidate in enumerate(merits) if candidate.value >= highest - candidate.tolerance]
    return max(tied, key=lambda index: merits[index].accuracy)
