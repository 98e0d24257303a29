"""Ridge regression on one-hot labels, solved in closed form from streamed statistics.

Minimises `|X W + b - Y|^2 + alpha |W|^2`. Every target of a layer shares one Gram matrix and its factorisations.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from actstore.compute.arrays import ArrayBackend, array_backend
from actstore.compute.jobs import Job
from actstore.messages import ActstoreError
from actstore.probes.fitting.experiments.validation import Merit, index_of_best, validation_score
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Work, real_targets
from actstore.probes.fitting.statistics.moments import Moments
from actstore.probes.fitting.statistics.passes import MomentPass, PartialSums
from actstore.probes.methods.linear import Predictor, keep_class_means, outcomes_of, predict_all
from actstore.probes.methods.ridge_systems import ColumnSystem, RowSystem, System, TooRoughError
from actstore.query.reading.outliers import find_outliers

ALPHA_STEPS = range(1, -6, -1)  # powers of ten around a typical feature's scatter, largest first so that it wins ties
_MOST_WEIGHTS_TOGETHER, _KEPT_VALIDATION_BYTES = 1 << 20, 128 << 20
_Key = tuple[int, int]  # view, target


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    for features in work.layers:
        statistics = MomentPass(features, work.subsets[TRAIN], work.targets, may_round=True)
        shares = () if _has_few_rows(statistics) else statistics.shares(work.gpu, work.spread)
        yield Job(partial(_fit, work.at([features]), statistics), shares, statistics.memory)


def _has_few_rows(statistics: MomentPass) -> bool:
    """With very many classes, each one's solution in the rows' space would cost more than the Gram matrix saves."""
    rows, outputs = len(statistics.subset), max(target.n_outputs for target in statistics.targets)
    return rows + 2 * outputs < statistics.features.width(statistics.subset)


def _fit(work: Work, statistics: MomentPass, *shares: PartialSums) -> list[FitResult]:
    with array_backend(work.gpu) as backend:
        solved = None
        with suppress(TooRoughError):
            solved = _solved(backend, work, statistics, shares)
        moments, predictors, details = solved or _solved(backend, work, replace(statistics, may_round=False), ())
        outcomes = outcomes_of(backend, work, statistics.features, predictors)
        keep_class_means(backend, work, moments, outcomes.values())
    for key, outcome in outcomes.items():
        outcome.details |= details[key]
    return list(outcomes.values())


def _solved(
    backend: ArrayBackend, work: Work, statistics: MomentPass, shares: Sequence[PartialSums]
) -> tuple[Moments, dict[_Key, Predictor], dict[_Key, dict[str, float]]]:
    system: System
    if _has_few_rows(statistics):
        rows, moments, norms = statistics.held(backend)
        system = RowSystem(backend, work, moments, rows)
    else:
        moments, norms = statistics.moments(backend, shares)
        system = ColumnSystem(backend, work, moments)
    alphas, predictors = _choose_alphas(backend, work, system), dict[_Key, Predictor]()
    for view, alpha in sorted({(view, alpha) for (view, _), alpha in alphas.items()}):
        targets = [target for target in range(len(work.targets)) if alphas[view, target] == alpha]
        try:
            solved = system.solve(view, alpha, targets, last_use=view == statistics.features.views - 1)
        except np.linalg.LinAlgError as error:
            raise _singular(statistics.features.layer, alpha) from error
        predictors |= {(view, target): predictor for target, predictor in solved.items()}
    massive = len(find_outliers(norms))
    details = {key: {"alpha": alpha, "outlier_rows": massive} for key, alpha in alphas.items()}
    return replace(moments, scatters=[]), predictors, details


def _choose_alphas(backend: ArrayBackend, work: Work, system: System) -> dict[_Key, float]:
    """A control task takes the penalty of its real task, so that both probes have the same capacity."""
    features, real = work.layers[0], list(real_targets(work.targets))
    views = range(features.views)
    if work.settings.alpha != "auto":
        return {(view, target): float(work.settings.alpha) for view in views for target in range(len(work.targets))}
    predictors: dict[tuple[int, int, float], Predictor] = {}
    tried: dict[_Key, dict[float, Merit]] = defaultdict(dict)
    validation, size = work.subsets[VALIDATION], features.views * features.width(work.subsets[TRAIN])
    # All penalties share one reading of the validation rows, unless their weights would not fit together.
    are_large = size * sum(work.targets[index].n_outputs for index in real) > _MOST_WEIGHTS_TOGETHER
    keeps = are_large and backend.can_keep(4 * len(validation) * size, _KEPT_VALIDATION_BYTES)
    kept = list(features.blocks(validation, backend)) if keeps else None
    for step in ALPHA_STEPS:
        for view, scale in enumerate(system.scales):
            alpha = float(f"1e{round(np.log10(scale if scale > 0 else 1)) + step}")
            with suppress(np.linalg.LinAlgError):
                predictors |= {(view, index, alpha): found for index, found in system.solve(view, alpha, real).items()}
        if are_large or step == ALPHA_STEPS[-1]:
            rows = kept or features.blocks(validation, backend)
            for (view, index, alpha), guessed in predict_all(predictors, rows).items():
                tried[view, index][alpha] = validation_score(work.targets[index], guessed)
            predictors = {}
    if len(tried) < len(views) * len(real):
        raise _singular(features.layer, "auto")
    best = {key: list(merits)[index_of_best(list(merits.values()))] for key, merits in tried.items()}
    owners = [index if target.control_of is None else target.control_of for index, target in enumerate(work.targets)]
    return {(view, target): best[view, owner] for view in views for target, owner in enumerate(owners)}


def _singular(layer: int, alpha: float | str) -> ActstoreError:
    return ActstoreError(
        f"At layer {layer}, --alpha {alpha} is too small beside the activations for ridge to have one solution. "
        "Give a larger --alpha."
    )
