"""The `sparse` probe, after Gurnee et al. (2023): logistic regression on only k of a layer's dimensions.

They are the k that each best tell the classes apart on their own. Every k in `SIZES` is fitted, and the validation
rows choose among them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression

from actstore.compute.arrays import ArrayBackend, array_backend
from actstore.compute.jobs import Job
from actstore.probes.fitting.experiments.validation import index_of_best, validation_score
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Target, Work, predict_from_scores
from actstore.probes.fitting.statistics.moments import Moments
from actstore.probes.fitting.statistics.passes import MomentPass
from actstore.probes.methods.estimators import fit_clone
from actstore.probes.methods.linear import ViewAndTarget, add_class_means, uncentred_weights
from actstore.query.reading.features import LayerFeatures, Subset
from actstore.query.reading.outliers import find_outliers

SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    """Yield a job for each layer."""
    for features in work.layers:
        moment_pass = MomentPass(features, work.subsets[TRAIN], work.targets, gram=False)
        yield Job(partial(_fit, work.at([features]), moment_pass), memory=moment_pass.memory, uses_every_core=True)


def _fit(work: Work, moment_pass: MomentPass) -> list[FitResult]:
    """Fit a probe for each view and target of one layer. A control task gets the size that its real task chose."""
    features = moment_pass.features
    results: dict[ViewAndTarget, FitResult] = {}
    with array_backend(work.gpu) as backend:
        moments, norms = moment_pass.moments(backend)
        n_outliers = len(find_outliers(norms))
        rankings = _rank_columns(backend, work, moments)
        # Only the columns that some probe uses are held in memory.
        kept_columns = np.unique(np.concatenate(list(rankings.values())))
        kept = {role: _read_columns(backend, features, subset, kept_columns) for role, subset in work.subsets.items()}
        for (view, index), ranked_columns in rankings.items():
            target = work.targets[index]
            ranked_in_kept = np.searchsorted(kept_columns, ranked_columns)
            ranked_in_view = ranked_columns - features.columns(moment_pass.subset, view).start
            if target.control_of is None:
                sizes = sorted({min(size, len(ranked_columns)) for size in SIZES})
            else:
                sizes = [int(results[view, target.control_of].details["n_dimensions"])]
            by_size = {}
            for size in sizes:
                values = {role: rows[:, ranked_in_kept[:size]] for role, rows in kept.items()}
                by_size[size] = _fit_dimensions(work, view, index, values, ranked_in_view[:size])
            result = _choose_size(target, by_size)
            result.details["outlier_rows"] = n_outliers
            results[view, index] = result
        add_class_means(backend, work, moments, results.values())
    return list(results.values())


def _rank_columns(backend: ArrayBackend, work: Work, moments: Moments) -> dict[ViewAndTarget, np.ndarray]:
    """Return the best of the layer's columns for each view and target, best first.

    A column ranks by the share of its variance that lies between the classes' means, as in ANOVA.
    """
    features = work.layers[0]
    train = work.subsets[TRAIN]
    mean = moments.mean.astype(np.float32)
    total_squares = backend.xp.zeros(len(mean))
    for block in features.blocks(train, backend):
        centred = block.values - mean
        total_squares += (centred * centred).sum(axis=0, dtype=np.float64)
    total_squares = backend.to_host(total_squares)

    rankings = {}
    for view, index in np.ndindex(features.views, len(work.targets)):
        columns = features.columns(train, view)
        class_sums = backend.to_host(moments.cross_products[index][:, columns])
        class_sizes = backend.to_host(moments.label_sums[index])
        between = (class_sums**2 / class_sizes[:, None]).sum(axis=0)
        total = total_squares[columns]
        shares = np.divide(between, total, out=np.zeros_like(between), where=total > 0)
        rankings[view, index] = columns.start + np.argsort(-shares, kind="stable")[: SIZES[-1]]
    return rankings


def _read_columns(backend: ArrayBackend, features: LayerFeatures, subset: Subset, columns: np.ndarray) -> np.ndarray:
    """Return only these columns of the subset's features, as a NumPy array."""
    on_device = backend.xp.asarray(columns)
    return np.concatenate([backend.to_host(block.values[:, on_device]) for block in features.blocks(subset, backend)])


def _fit_dimensions(
    work: Work, view: int, index: int, values: dict[str, np.ndarray], dimensions: np.ndarray
) -> FitResult:
    """Fit and evaluate a standardised logistic regression for target `index`, on these dimensions of the view.

    `values` has, by role, the rows' values in just those dimensions. Kept weights are zero in all the others.
    """
    features = work.layers[0]
    target = work.targets[index]
    train = values[TRAIN].astype(np.float64)
    mean = train.mean(axis=0)
    deviation = train.std(axis=0)
    scale = np.where(deviation > 0, deviation, 1)
    alpha = 1.0 if work.settings.alpha == "auto" else float(work.settings.alpha)
    estimator = LogisticRegression(C=1 / alpha, max_iter=1000)
    model, converged = fit_clone(estimator, (train - mean) / scale, target.train, seed=0)
    weight = model.coef_ / scale
    bias = model.intercept_
    if target.n_outputs == 2:  # scikit-learn gives only the margin, and each class needs a score
        weight = np.concatenate([-weight, weight]) / 2
        bias = np.concatenate([-bias, bias]) / 2

    details = {"alpha": alpha, "converged": converged, "n_dimensions": len(dimensions)}
    result = FitResult(features.layer, view, index, details=details)
    result.description["dimensions"] = ",".join(map(str, dimensions))
    for role, rows in values.items():
        if target.is_scored_on(role):
            result.predictions[role] = predict_from_scores((rows - mean) @ weight.T + bias, "class", target.positive)
    if target.keep_weights:
        result.weights = uncentred_weights(weight, mean, bias)
        full_width = np.zeros((len(weight), features.width(work.subsets[TRAIN])), np.float32)
        full_width[:, dimensions] = result.weights["weight"]
        result.weights["weight"] = full_width
    return result


def _choose_size(target: Target, by_size: dict[int, FitResult]) -> FitResult:
    """Return the smallest fit of those that do best on the validation rows, with all sizes in its `by_size`."""
    fits = list(by_size.values())
    if target.control_of is not None:
        return fits[0]  # a control task has only one
    best = fits[index_of_best([validation_score(target, fit.predictions[VALIDATION]) for fit in fits])]
    return replace(best, by_size={size: replace(fit, weights=None) for size, fit in by_size.items()})
