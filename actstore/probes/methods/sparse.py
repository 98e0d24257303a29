"""Logistic regression on the k dimensions that alone tell the classes apart best, after Gurnee et al. (2023)."""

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
from actstore.probes.methods.estimators import fitted
from actstore.probes.methods.linear import keep_class_means, raw_weights
from actstore.query.reading.outliers import find_outliers

SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    for features in work.layers:
        statistics = MomentPass(features, work.subsets[TRAIN], work.targets, gram=False)
        yield Job(partial(_fit, work.at([features]), statistics), memory=statistics.memory, uses_every_core=True)


def _fit(work: Work, statistics: MomentPass) -> list[FitResult]:
    features, outcomes = statistics.features, dict[tuple[int, int], FitResult]()
    with array_backend(work.gpu) as backend:
        moments, norms = statistics.moments(backend)
        ranked = _ranked_dimensions(backend, work, moments)
        columns = np.unique(np.concatenate(list(ranked.values())))
        kept = {
            role: np.concatenate(
                [
                    backend.to_host(block.values[:, backend.xp.asarray(columns)])
                    for block in features.blocks(subset, backend)
                ]
            )
            for role, subset in work.subsets.items()
        }
        for (view, index), dimensions in ranked.items():
            target, places = work.targets[index], np.searchsorted(columns, dimensions)
            dimensions = dimensions - features.columns(statistics.subset, view).start
            sizes = sorted({min(size, len(places)) for size in SIZES})
            if target.control_of is not None:
                sizes = [int(outcomes[view, target.control_of].details["n_dimensions"])]
            by_size = {
                size: _fit_on(
                    work, view, index, {role: rows[:, places[:size]] for role, rows in kept.items()}, dimensions[:size]
                )
                for size in sizes
            }
            outcomes[view, index] = _chosen(target, by_size)
            outcomes[view, index].details["outlier_rows"] = len(find_outliers(norms))
        keep_class_means(backend, work, moments, outcomes.values())
    return list(outcomes.values())


def _ranked_dimensions(backend: ArrayBackend, work: Work, moments: Moments) -> dict[tuple[int, int], np.ndarray]:
    """By view and target, the best columns by the share of their variance that lies between the classes' means."""
    features, train, ranked = work.layers[0], work.subsets[TRAIN], {}
    mean, scatter = moments.mean.astype(np.float32), backend.xp.zeros(len(moments.mean))
    for block in features.blocks(train, backend):
        centred = block.values - mean
        scatter += (centred * centred).sum(axis=0, dtype=np.float64)
    scatter = backend.to_host(scatter)
    for view, index in np.ndindex(features.views, len(work.targets)):
        columns = features.columns(train, view)
        sums, counts = backend.to_host(moments.sums[index][:, columns]), backend.to_host(moments.weights[index])
        between = (sums**2 / counts[:, None]).sum(axis=0)
        shares = np.divide(between, scatter[columns], out=np.zeros_like(between), where=scatter[columns] > 0)
        ranked[view, index] = columns.start + np.argsort(-shares, kind="stable")[: SIZES[-1]]
    return ranked


def _fit_on(work: Work, view: int, index: int, rows: dict[str, np.ndarray], dimensions: np.ndarray) -> FitResult:
    features, target, train = work.layers[0], work.targets[index], rows[TRAIN].astype(np.float64)
    mean, scale = train.mean(axis=0), np.where(train.std(axis=0) > 0, train.std(axis=0), 1)
    alpha = 1.0 if work.settings.alpha == "auto" else float(work.settings.alpha)
    model, converged = fitted(LogisticRegression(C=1 / alpha, max_iter=1000), (train - mean) / scale, target.train, 0)
    weight, bias = model.coef_ / scale, model.intercept_
    if target.n_outputs == 2:
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    details = {"alpha": alpha, "converged": converged, "n_dimensions": len(dimensions)}
    outcome = FitResult(features.layer, view, index, details=details)
    outcome.description["dimensions"] = ",".join(map(str, dimensions))
    for role in filter(target.is_scored_on, rows):
        outcome.predictions[role] = predict_from_scores((rows[role] - mean) @ weight.T + bias, "class", target.positive)
    if target.keep_weights:
        outcome.weights = raw_weights(weight, mean, bias)
        whole = np.zeros((len(weight), features.width(work.subsets[TRAIN])), np.float32)
        whole[:, dimensions] = outcome.weights["weight"]
        outcome.weights["weight"] = whole
    return outcome


def _chosen(target: Target, by_size: dict[int, FitResult]) -> FitResult:
    """The fewest dimensions among those that do best."""
    fits = list(by_size.values())
    if target.control_of is not None:
        return fits[0]
    best = fits[index_of_best([validation_score(target, fit.predictions[VALIDATION]) for fit in fits])]
    return replace(best, by_size={size: replace(fit, weights=None) for size, fit in by_size.items()})
