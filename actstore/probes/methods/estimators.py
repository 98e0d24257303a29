"""Any scikit-learn classifier or regressor as a probe. It needs its rows in memory, and is not saved."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from actstore.compute.jobs import Job
from actstore.messages import ActstoreError, format_bytes
from actstore.probes.fitting.problem import TRAIN, FitResult, Prediction, Target, Work, predict_from_scores
from actstore.probes.methods.applying import scores_in_blocks
from actstore.query.reading.features import LayerFeatures, Subset
from actstore.query.reading.outliers import find_outliers

MOST_BYTES = 2 * 10**9  # of one layer's training rows, in float32


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    train = work.subsets[TRAIN]
    if (size := 4 * len(train) * work.layers[0].views * work.layers[0].width(train)) > MOST_BYTES:
        raise ActstoreError(
            f"A scikit-learn estimator needs its {len(train):,} training rows in memory: {format_bytes(size)}, "
            f"over the limit of {format_bytes(MOST_BYTES)}. Select fewer with where, or use ridge, logistic or mlp."
        )
    # One at a time, since the filter that catches a warning is the whole process's.
    return (Job(partial(_fit, work.at([layer])), memory=3 * size, uses_every_core=True) for layer in work.layers)


def fitted(estimator: Any, values: Any, labels: np.ndarray, seed: int) -> tuple[Any, bool]:
    """A fitted copy, with `seed` wherever it had none, and whether it converged."""
    unseeded = [
        name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None
    ]
    estimator = clone(estimator).set_params(**dict.fromkeys(unseeded, seed))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        estimator.fit(values, labels)
    for other in (warning for warning in caught if warning.category is not ConvergenceWarning):
        warnings.warn(other.message, stacklevel=2)
    return estimator, not any(warning.category is ConvergenceWarning for warning in caught)


def _fit(work: Work) -> list[FitResult]:
    features, train, outcomes = work.layers[0], work.subsets[TRAIN], []
    values = features.read(train)
    massive = len(find_outliers(np.sqrt(np.vecdot(values, values))))
    for view, index in np.ndindex(features.views, len(work.targets)):
        target = work.targets[index]
        estimator, converged = fitted(
            work.estimator, values[:, features.columns(train, view)].copy(), target.train, target.seed
        )
        outcomes.append(
            FitResult(features.layer, view, index, details={"converged": converged, "outlier_rows": massive})
        )
        for role in filter(target.is_scored_on, work.subsets):
            predict = partial(_predict, estimator, target, features, view)
            outcomes[-1].predictions[role] = Prediction.joined(list(scores_in_blocks(predict, work.subsets[role])))
    return outcomes


def _predict(estimator: Any, target: Target, features: LayerFeatures, view: int, block: Subset) -> Prediction:
    values = features.read(block)[:, features.columns(block, view)]
    predicted = np.ravel(estimator.predict(values.copy()))
    if target.kind == "number":
        return predict_from_scores(predicted[:, None], "number", None)
    method = next((name for name in ("decision_function", "predict_proba") if hasattr(estimator, name)), None)
    scores = getattr(estimator, method)(values) if method else np.eye(target.n_outputs)[predicted]
    if scores.ndim == 1:
        scores = np.stack([-scores / 2, scores / 2], axis=1)
    if scores.shape[1] != target.n_outputs:
        raise ActstoreError(f"{type(estimator).__name__} must give a score for each class, as 'ovr' does.")
    return Prediction(predicted.astype(np.int32), predict_from_scores(scores, "class", target.positive).score)
