"""Fits any scikit-learn classifier or regressor as a probe. It needs its training rows in memory, and is not saved."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from actstore.compute.jobs import Job
from actstore.messages import ActstoreError, format_bytes
from actstore.probes.fitting.problem import TRAIN, FitResult, ProbeOutput, Target, Work, predict_from_scores
from actstore.probes.methods.applying import map_blocks
from actstore.query.reading.features import LayerFeatures, Subset
from actstore.query.reading.outliers import find_outliers

MAX_BYTES = 2 * 10**9  # of one layer's training rows, in float32


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    """Make a job for each layer. Raise an error if a layer's training rows are too large to hold."""
    train = work.subsets[TRAIN]
    n_bytes = 4 * len(train) * work.layers[0].views * work.layers[0].width(train)
    if n_bytes > MAX_BYTES:
        raise ActstoreError(
            f"A scikit-learn estimator needs its {len(train):,} training rows in memory: {format_bytes(n_bytes)}, "
            f"over the limit of {format_bytes(MAX_BYTES)}. Select fewer with where, or use ridge, logistic or mlp."
        )
    # `uses_every_core` runs them one at a time, since the filter that catches a warning is the whole process's.
    return (Job(partial(_fit, work.at([layer])), memory=3 * n_bytes, uses_every_core=True) for layer in work.layers)


def fit_clone(estimator: Any, values: Any, labels: np.ndarray, seed: int) -> tuple[Any, bool]:
    """Fit a clone of the estimator, with `seed` for each unset `random_state`. Return it, and whether it converged.

    Convergence warnings are swallowed, and all others are passed on.
    """
    parameters = estimator.get_params()
    seeds = {name: seed for name, value in parameters.items() if name.endswith("random_state") and value is None}
    estimator = clone(estimator).set_params(**seeds)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        estimator.fit(values, labels)
    converged = True
    for warning in caught:
        if warning.category is ConvergenceWarning:
            converged = False
        else:
            warnings.warn(warning.message, stacklevel=2)
    return estimator, converged


def _fit(work: Work) -> list[FitResult]:
    """Fit and evaluate the estimator for each view and target of one layer."""
    features = work.layers[0]
    train = work.subsets[TRAIN]
    values = features.read(train)
    n_outliers = len(find_outliers(np.sqrt(np.vecdot(values, values))))
    results = []
    for view, index in np.ndindex(features.views, len(work.targets)):
        target = work.targets[index]
        columns = features.columns(train, view)
        estimator, converged = fit_clone(work.estimator, values[:, columns].copy(), target.train, target.seed)
        result = FitResult(features.layer, view, index, details={"converged": converged, "outlier_rows": n_outliers})
        predict = partial(_predict_block, estimator, target, features, view)
        for role, subset in work.subsets.items():
            if target.is_scored_on(role):
                result.predictions[role] = ProbeOutput.joined(list(map_blocks(predict, subset)))
        results.append(result)
    return results


def _predict_block(estimator: Any, target: Target, features: LayerFeatures, view: int, block: Subset) -> ProbeOutput:
    """Predict some rows. The labels come from the estimator's own `predict`, whatever its scores would say."""
    values = features.read(block)[:, features.columns(block, view)]
    predicted = np.ravel(estimator.predict(values.copy()))
    if target.kind == "number":
        return predict_from_scores(predicted[:, None], "number", None)
    if hasattr(estimator, "decision_function"):
        scores = estimator.decision_function(values)
    elif hasattr(estimator, "predict_proba"):
        scores = estimator.predict_proba(values)
    else:
        scores = np.eye(target.n_outputs)[predicted]
    if scores.ndim == 1:  # the margin between two classes
        scores = np.stack([-scores / 2, scores / 2], axis=1)
    if scores.shape[1] != target.n_outputs:
        raise ActstoreError(f"{type(estimator).__name__} must give a score for each class, as 'ovr' does.")
    return ProbeOutput(predicted.astype(np.int32), predict_from_scores(scores, "class", target.positive).score)
