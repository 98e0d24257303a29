"""The nearest class mean. For two classes the score is the projection on their difference, from its midpoint."""

from collections.abc import Iterator
from functools import partial

from actstore.compute.arrays import array_backend
from actstore.compute.jobs import Job
from actstore.probes.fitting.problem import TRAIN, FitResult, Work
from actstore.probes.fitting.statistics.passes import MomentPass, PartialSums
from actstore.probes.methods.linear import LinearMap, keep_class_means, outcomes_of
from actstore.query.reading.outliers import find_outliers


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    for features in work.layers:
        statistics = MomentPass(features, work.subsets[TRAIN], work.targets, gram=False)
        yield Job(
            partial(_fit, work.at([features]), statistics), statistics.shares(work.gpu, work.spread), statistics.memory
        )


def _fit(work: Work, statistics: MomentPass, *shares: PartialSums) -> list[FitResult]:
    with array_backend(work.gpu) as backend:
        moments, norms = statistics.moments(backend, shares)
        predictors = {}
        for view in range(statistics.features.views):
            columns = statistics.features.columns(statistics.subset, view)
            origin = moments.mean[columns]
            for index, target in enumerate(work.targets):
                means = moments.sums[index][:, columns] / moments.weights[index][:, None]
                predictors[view, index] = LinearMap(
                    backend, target, columns, origin, means.T, -(means * means).sum(axis=1) / 2
                )
        outcomes = list(outcomes_of(backend, work, statistics.features, predictors).values())
        keep_class_means(backend, work, moments, outcomes)
    for outcome in outcomes:
        outcome.details["outlier_rows"] = len(find_outliers(norms))
    return outcomes
