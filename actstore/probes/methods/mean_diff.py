"""The `mean-diff` probe, which predicts the class whose mean is nearest.

For two classes, the score is a row's dot product with the difference of their means, measured from their midpoint.
"""

from collections.abc import Iterator
from functools import partial

from actstore.compute.arrays import array_backend
from actstore.compute.jobs import Job
from actstore.probes.fitting.problem import TRAIN, FitResult, Work
from actstore.probes.fitting.statistics.passes import MomentPass, PartialSums
from actstore.probes.methods.linear import LinearMap, add_class_means, evaluate_predictors
from actstore.query.reading.outliers import find_outliers


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    """Yield a job for each layer. Several workers may share its pass over the training rows."""
    for features in work.layers:
        moment_pass = MomentPass(features, work.subsets[TRAIN], work.targets, gram=False)
        shares = moment_pass.shares(work.gpu, work.spread)
        yield Job(
            partial(_fit, work.at([features]), moment_pass), shares, moment_pass.memory, reads=work.reads(features)
        )


def _fit(work: Work, moment_pass: MomentPass, *shares: PartialSums) -> list[FitResult]:
    """Fit a probe for each view and target of one layer. `shares` are the workers' sums, if they made any.

    The class mean `m` that is nearest to `x` is the one with the highest `x @ m - |m|^2 / 2`, which is linear in `x`.
    """
    features = moment_pass.features
    with array_backend(work.gpu) as backend:
        moments, norms = moment_pass.moments(backend, shares)
        predictors = {}
        for view in range(features.views):
            columns = features.columns(moment_pass.subset, view)
            origin = moments.mean[columns]
            for index, target in enumerate(work.targets):
                centred_means = moments.cross_products[index][:, columns] / moments.label_sums[index][:, None]
                bias = -(centred_means * centred_means).sum(axis=1) / 2
                predictors[view, index] = LinearMap(backend, target, columns, origin, centred_means.T, bias)
        results = list(evaluate_predictors(backend, work, features, predictors).values())
        add_class_means(backend, work, moments, results)
    n_outliers = len(find_outliers(norms))
    for result in results:
        result.details["outlier_rows"] = n_outliers
    return results
