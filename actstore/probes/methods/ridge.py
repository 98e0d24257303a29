"""The `ridge` probe: ridge regression on one-hot labels, solved in closed form from one pass over the training rows.

It minimises `|X W + b - Y|^2 + alpha |W|^2`. Every target of a layer shares one Gram matrix and its factorisations,
which are in `ridge_systems.py`. This module makes the jobs and chooses `alpha`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from actstore.compute.arrays import ArrayBackend, array_backend
from actstore.compute.jobs import Job
from actstore.messages import ActstoreError
from actstore.probes.fitting.experiments.validation import ValidationScore, index_of_best, validation_score
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Work, real_targets
from actstore.probes.fitting.statistics.moments import Moments
from actstore.probes.fitting.statistics.overlaps import group_passes, memory_together, sum_together
from actstore.probes.fitting.statistics.passes import MomentPass, PartialSums
from actstore.probes.methods.linear import Predictor, ViewAndTarget, add_class_means, evaluate_predictors, predict_all
from actstore.probes.methods.ridge_systems import ColumnSystem, PrecisionError, RidgeSystem, RowSystem
from actstore.query.reading.features import Subset
from actstore.query.reading.kept import LayerReads
from actstore.query.reading.outliers import find_outliers

# The penalties to try, as powers of ten around a typical column's scatter. The largest is first, so that it wins ties.
ALPHA_STEPS = range(1, -6, -1)
_FINE_ALPHA_STEPS = (
    2,
    1.5,
    1,
    0.5,
    0,
    -0.5,
    -1,
    -1.5,
    -2,
    -3,
    -4,
    -5,
)  # for a fit that is refitted, to match `RidgeCV`
_MOST_WEIGHTS_TOGETHER = 1 << 20  # with more weights for each penalty, the penalties are validated one at a time
_KEPT_VALIDATION_BYTES = 128 << 20


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    """Yield a job for each layer. Several workers may share its pass over the training rows."""
    for features in work.layers:
        moment_pass = MomentPass(features, work.subsets[TRAIN], work.targets, allow_float32=True)
        shares = () if _has_few_rows(moment_pass) else moment_pass.shares(work.gpu, work.spread)
        yield Job(
            partial(_fit, work.at([features]), moment_pass), shares, moment_pass.memory, reads=work.reads(features)
        )


def jobs_together(works: Sequence[Work]) -> Iterator[tuple[Job[list[list[FitResult]]], list[int]]]:
    """Yield jobs that each fit several works at one layer from one pass, with those works' indices.

    All the works are of the same layers, and `can_share_pass` holds for each. A job returns a list of fits for each.
    """
    for features in works[0].layers:
        passes = [MomentPass(features, work.subsets[TRAIN], work.targets, allow_float32=True) for work in works]
        for group in group_passes(passes):
            group_works = [works[index].at([features]) for index in group]
            grouped = [passes[index] for index in group]
            held_out = [subset for work in group_works for subset in work.reads(features).later]
            reads = LayerReads(features, [moment_pass.subset for moment_pass in grouped], held_out)
            memory = memory_together(grouped) + grouped[0].memory
            yield Job(partial(_fit_together, group_works, grouped), (), memory, reads=reads), group


def can_share_pass(work: Work) -> bool:
    """Tell whether the work needs a Gram matrix of the columns that is costly enough to be worth sharing."""
    moment_pass = MomentPass(work.layers[0], work.subsets[TRAIN], work.targets)
    return moment_pass.is_costly and not _has_few_rows(moment_pass)


def _has_few_rows(moment_pass: MomentPass) -> bool:
    """Tell whether the dual problem, whose matrix is `(rows, rows)`, is cheaper than the normal equations.

    Outputs count against it: with very many classes, their dual solutions cost more than the smaller matrix saves.
    """
    n_outputs = max(target.n_outputs for target in moment_pass.targets)
    return len(moment_pass.subset) + 2 * n_outputs < moment_pass.features.width(moment_pass.subset)


def _fit(work: Work, moment_pass: MomentPass, *shares: PartialSums) -> list[FitResult]:
    """Fit a probe for each view and target of one layer. `shares` are the workers' sums, if they made any."""
    with array_backend(work.gpu) as backend:
        return _fit_on(backend, work, moment_pass, shares)


def _fit_together(works: Sequence[Work], passes: Sequence[MomentPass]) -> list[list[FitResult]]:
    """Sum the training rows of several works in one pass, and then fit each work."""
    if len(works) == 1:
        return [_fit(works[0], passes[0])]
    with array_backend(works[0].gpu) as backend:
        each = zip(works, passes, sum_together(backend, passes), strict=True)
        return [_fit_on(backend, work, moment_pass, [sums]) for work, moment_pass, sums in each]


def _fit_on(
    backend: ArrayBackend, work: Work, moment_pass: MomentPass, shares: Sequence[PartialSums]
) -> list[FitResult]:
    """Solve and evaluate the probes of one work at one layer."""
    if work.refits:
        return _tune_and_refit(backend, work, moment_pass, shares)
    return list(_solve_and_evaluate(backend, work, moment_pass, shares).values())


def _tune_and_refit(
    backend: ArrayBackend, work: Work, moment_pass: MomentPass, shares: Sequence[PartialSums]
) -> list[FitResult]:
    """Choose the penalties on the validation rows, and then fit with those rows too.

    The predictions for the validation rows are those of the first fit, which has not seen them.
    """
    train = work.subsets[TRAIN]
    validation = work.subsets[VALIDATION]
    all_shares: list[PartialSums] = []
    if not _has_few_rows(moment_pass):
        shares = shares or [moment_pass.sum_rows(backend)]
        origin = backend.to_host(backend.xp.asarray(shares[0].accumulator.origin))
        on_validation = [replace(target, train=np.asarray(target.validation)) for target in work.targets]
        validation_pass = replace(moment_pass, subset=validation, targets=on_validation, origin=origin)
        all_shares = [*shares, validation_pass.sum_rows(backend)]
    tuning = replace(work, subsets={TRAIN: train, VALIDATION: validation})
    tuned = _solve_and_evaluate(backend, tuning, moment_pass, shares)

    both = Subset.joined([train, validation])
    targets = [replace(target, train=np.append(target.train, np.asarray(target.validation))) for target in work.targets]
    subsets = {role: subset for role, subset in work.subsets.items() if role != VALIDATION} | {TRAIN: both}
    alphas = {key: result.details["alpha"] for key, result in tuned.items()}
    whole_work = replace(work, subsets=subsets, targets=targets)
    whole_pass = replace(moment_pass, subset=both, targets=targets)
    results = _solve_and_evaluate(backend, whole_work, whole_pass, all_shares, alphas)
    for key, result in results.items():
        result.predictions |= tuned[key].predictions
    return list(results.values())


def _solve_and_evaluate(
    backend: ArrayBackend,
    work: Work,
    moment_pass: MomentPass,
    shares: Sequence[PartialSums],
    alphas: Mapping[ViewAndTarget, float] | None = None,
) -> dict[ViewAndTarget, FitResult]:
    """Fit every view and target. If float32 products prove too inexact, the layer is summed again in float64."""
    solution = None
    with suppress(PrecisionError):
        solution = _solve(backend, work, moment_pass, shares, alphas)
    if solution is None:  # not in an `except` block, where the traceback would keep the first attempt's arrays
        solution = _solve(backend, work, replace(moment_pass, allow_float32=False), (), alphas)
    moments, predictors, details = solution
    results = evaluate_predictors(backend, work, moment_pass.features, predictors)
    add_class_means(backend, work, moments, results.values())
    for key, result in results.items():
        result.details |= details[key]
    return results


def _solve(
    backend: ArrayBackend,
    work: Work,
    moment_pass: MomentPass,
    shares: Sequence[PartialSums],
    alphas: Mapping[ViewAndTarget, float] | None,
) -> tuple[Moments, dict[ViewAndTarget, Predictor], dict[ViewAndTarget, dict[str, float]]]:
    """Compute the moments, choose the penalties unless they are given, and solve for every view and target.

    Return the moments without their large scatter matrices, the predictors, and each one's columns for `scores.csv`.
    """
    system: RidgeSystem
    if _has_few_rows(moment_pass):
        centred, moments, norms = moment_pass.load_centred(backend)
        system = RowSystem(backend, work, moments, centred)
    else:
        moments, norms = moment_pass.moments(backend, shares)
        system = ColumnSystem(backend, work, moments)
    alphas = alphas or _choose_alphas(backend, work, system)

    # Targets with the same view and penalty share a factorisation.
    views_and_alphas = {(view, alpha) for (view, _), alpha in alphas.items()}
    last_view = moment_pass.features.views - 1
    predictors: dict[ViewAndTarget, Predictor] = {}
    for view, alpha in sorted(views_and_alphas):
        targets = [index for index in range(len(work.targets)) if alphas[view, index] == alpha]
        try:
            solved = system.solve(view, alpha, targets, last_use=view == last_view)
        except np.linalg.LinAlgError as error:
            raise _singular_error(moment_pass.features.layer, alpha) from error
        for index, predictor in solved.items():
            predictors[view, index] = predictor
    n_outliers = len(find_outliers(norms))
    details = {key: {"alpha": alpha, "outlier_rows": n_outliers} for key, alpha in alphas.items()}
    return replace(moments, scatters=[]), predictors, details


def _choose_alphas(backend: ArrayBackend, work: Work, system: RidgeSystem) -> dict[ViewAndTarget, float]:
    """Return the penalty for each view and target: `--alpha`, or else the best on the validation rows.

    A control task takes the penalty of its real task, so that both probes have the same capacity.
    """
    features = work.layers[0]
    keys = list(np.ndindex(features.views, len(work.targets)))
    if work.settings.alpha != "auto":
        return dict.fromkeys(keys, float(work.settings.alpha))
    scores = _validate_alphas(backend, work, system)
    alphas = {}
    for view, index in keys:
        control_of = work.targets[index].control_of
        score_by_alpha = scores.get((view, index if control_of is None else control_of))
        if not score_by_alpha:
            raise _singular_error(features.layer, "auto")
        best = index_of_best(list(score_by_alpha.values()))
        alphas[view, index] = list(score_by_alpha)[best]
    return alphas


def _validate_alphas(
    backend: ArrayBackend, work: Work, system: RidgeSystem
) -> dict[ViewAndTarget, dict[float, ValidationScore]]:
    """Return the validation score of each penalty, for each view and real task. A singular system gets no score.

    All penalties share one reading of the validation rows, unless their weights would not fit in memory together.
    """
    features = work.layers[0]
    validation = work.subsets[VALIDATION]
    real = list(real_targets(work.targets))
    n_columns = features.views * features.width(work.subsets[TRAIN])
    n_weights = n_columns * sum(work.targets[index].n_outputs for index in real)
    one_at_a_time = n_weights > _MOST_WEIGHTS_TOGETHER
    kept_blocks = None
    if one_at_a_time and backend.can_keep(4 * len(validation) * n_columns, _KEPT_VALIDATION_BYTES):
        kept_blocks = list(features.blocks(validation, backend))

    scores: dict[ViewAndTarget, dict[float, ValidationScore]] = defaultdict(dict)
    unscored: dict[tuple[int, int, float], Predictor] = {}  # by view, target and penalty
    steps: Sequence[float] = _FINE_ALPHA_STEPS if work.refits else ALPHA_STEPS
    for step in steps:
        for view, scale in enumerate(system.scales):
            exponent = round(np.log10(scale if scale > 0 else 1)) + step
            alpha = float(f"{10.0**exponent:.3g}")
            with suppress(np.linalg.LinAlgError):
                unscored |= {(view, index, alpha): solved for index, solved in system.solve(view, alpha, real).items()}
        if one_at_a_time or step == steps[-1]:
            row_blocks = kept_blocks or features.blocks(validation, backend)
            for (view, index, alpha), prediction in predict_all(unscored, row_blocks).items():
                scores[view, index][alpha] = validation_score(work.targets[index], prediction)
            unscored = {}
    return scores


def _singular_error(layer: int, alpha: float | str) -> ActstoreError:
    return ActstoreError(
        f"At layer {layer}, --alpha {alpha} is too small beside the activations for ridge to have one solution. "
        "Give a larger --alpha."
    )
