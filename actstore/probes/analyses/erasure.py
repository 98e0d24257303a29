"""Erases a concept from each layer, and asks what a linear probe and a perceptron still recover."""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from actstore.analysis.base import JobAndRecorder, Output, PlannedResult, SavedArrays
from actstore.compute.arrays import array_backend
from actstore.compute.cluster import Cluster, open_cluster
from actstore.compute.gpus import gpu_problem
from actstore.compute.jobs import Job, run_jobs
from actstore.figures.curves import series_names
from actstore.figures.drawing import ROW_SERIES, Plot, label_layer_axes, legend_below, panels
from actstore.figures.listing import Listing, number
from actstore.figures.styles import colours
from actstore.messages import ActstoreError, notify
from actstore.probes.analyses.steering import Steering
from actstore.probes.data.sites import describe_model
from actstore.probes.erasers import ErasedLayer, Eraser, solve_eraser
from actstore.probes.fitting.bases.supervised import Curve, SupervisedAnalysis
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.problem import TRAIN, VALIDATION, Work
from actstore.probes.fitting.statistics.passes import MomentPass, PartialSums
from actstore.probes.methods.finding import jobs_of
from actstore.probes.settings import ProbeSettings
from actstore.query.store import Store, source_of
from actstore.results.saved import eraser_path
from actstore.results.view import Results
from actstore.settings import setting
from actstore.store.io.files import Location

# It chooses nothing, so that an eraser is fitted on all of train.
_ERASER = replace(PROBES["mean-diff"], name="erasure", shapes=("word", "span", "text"), most_classes=100)
_CURVES = {
    "accuracy_before": "ridge before",
    "accuracy_after": "ridge after",
    "mlp_accuracy_after": "MLP after",
    "majority_accuracy": "majority",
}


@dataclass(frozen=True, kw_only=True)
class ErasureSettings(ProbeSettings):
    task: str = setting(MISSING, "A task with up to 100 classes.", "NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "control", "none")
        if self.folds or self.tests or self.calibrate is not None or self.heads is not None or self.unit:
            raise ActstoreError(
                "Erasure takes whole vectors and one split: leave out heads, unit, folds, test and calibrate."
            )


def fit_eraser(store: Store | Location, task: str, layer: int, **settings: Any) -> Eraser:
    """The LEACE eraser of a task's classes at one layer, from the train split. Call it on `(rows, dim)` values.

    Args:
        store: A store, or its path or URL.
        task: A task with up to 100 classes.
        layer: A stored layer.
        **settings: Any field of `ProbeSettings` that chooses rows or splits, such as `model` or `where`.
    """
    analysis = Erasure(source_of(store), ErasureSettings(task=task, layers=[layer], **settings))
    if len(wanted := analysis.wanted()) > 1:
        raise ActstoreError("An eraser is of one model, component and seed. Name them.")
    solved: list[Any] = []
    with open_cluster(analysis.settings, "cupy") as cluster:
        work = analysis.work_for(wanted[0], cluster, cluster.n_workers)
        statistics = _statistics(work)
        job = Job(partial(_solve, work), statistics.shares(work.gpu, work.spread), 3 * statistics.memory)
        run_jobs(cluster, [job], lambda _, result: solved.extend(result))
    return Eraser(solved[0], _description(wanted[0], wanted[0].places[0]))


class Erasure(SupervisedAnalysis):
    name, title, table = "erase", "Erasure", "erasure"
    settings_type: ClassVar[type[ErasureSettings]] = ErasureSettings
    settings: ErasureSettings
    not_flags = (*Steering.not_flags, "heads")

    def wanted(self) -> list[PlannedResult[Curve]]:
        return list(self.plan_results([self.settings.task], [_ERASER], name_probe=False))

    def work_for(self, wanted: PlannedResult[Curve], cluster: Cluster, spread: int) -> Work:
        experiment, layer = wanted.subject.experiment, wanted.places[0]["layer"]
        targets = experiment.targets(0, 0, keep_weights=False)
        return self.work(wanted.subject, [layer], experiment.rounds[0].subsets, targets, cluster, spread)

    def jobs(self, missing: Sequence[PlannedResult[Curve]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        for wanted in missing:
            work, experiment = (
                self.work_for(wanted, cluster, -(-cluster.n_workers // len(missing))),
                wanted.subject.experiment,
            )
            fit, labels = experiment.rounds[0], experiment.design.data.labels.values
            role, numbers = next(iter(fit.tests.values())), np.full(labels.max() + 1, -1)
            numbers[fit.classes(labels)] = np.arange(len(fit.classes(labels)))
            spare = experiment.design.folds[0].spare[fit.positions[TRAIN]]
            measure = partial(_erase_and_probe, work, spare, role, numbers[labels[fit.positions[role]]])
            shares = _statistics(work).shares(work.gpu, work.spread)
            yield Job(measure, shares, uses_every_core=True), partial(self._record, wanted)

    def saved_files(self, key: dict[str, Any]) -> list[Path]:
        return [eraser_path(key)]

    def remark_on(self, results: Results) -> None:
        table = results.table(self.table)
        if (table["mlp_accuracy_after"] > table["majority_accuracy"] + 0.02).any():
            notify("An MLP still recovers the concept: LEACE erases only what is linear.")
        notify(f"For the cost to the model: actstore intervene {results.path} --edit erase --data FILE")

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        table = results.table(cls.table, run=run)
        groups = table.groupby(series_names(table, ROW_SERIES), sort=False)
        figure, axes_list = panels(len(groups))
        for axes, (series, rows) in zip(axes_list, groups, strict=False):
            label_layer_axes(axes, f"{series}: {rows['task'].iloc[0]}", "accuracy")
            means = rows.groupby("layer")[list(_CURVES)].mean()
            for (column, label), colour, style in zip(
                _CURVES.items(), colours(4), ("o-", "s-", "^-", ":"), strict=True
            ):
                axes.plot(means[column], style, label=label, color="black" if style == ":" else colour)
        legend_below(figure)
        yield Plot("erasure", "What is left after erasure", "Probes fitted anew on erased rows, and tested.", figure)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        for series, of_site in rows.groupby(series_names(rows, (*ROW_SERIES, "seed")), sort=False):
            cells = of_site[list(_CURVES)].map(number).rename(columns=_CURVES)
            cells = (
                of_site[["layer", "rank"]].join(cells).assign(change=of_site["relative_change"].map("{:.1%}".format))
            )
            yield Listing(f"Erasing {of_site['task'].iloc[0]} from {series}", "Test accuracy.", cells)

    def _record(self, wanted: PlannedResult[Curve], result: tuple[dict[str, np.ndarray], dict[str, float]]) -> Output:
        (arrays, numbers), key = result, wanted.keys[0]
        row = {**key, **numbers, "extraction_where": wanted.subject.site.plan.recipe.where}
        return Output(
            {self.table: [pd.DataFrame([row])]}, [SavedArrays(eraser_path(key), arrays, _description(wanted, key))]
        )


def _description(wanted: PlannedResult[Curve], key: dict[str, Any]) -> dict[str, Any]:
    return {**key, **describe_model(wanted.subject.site, [key["layer"]])}


def _statistics(work: Work) -> MomentPass:
    return MomentPass(work.layers[0], work.subsets[TRAIN], work.targets)


def _solve(work: Work, *shares: PartialSums) -> tuple[dict[str, np.ndarray], float]:
    with array_backend(work.gpu) as backend:
        return solve_eraser(backend, _statistics(work).moments(backend, shares)[0])


def _erase_and_probe(
    work: Work, spare: np.ndarray, role: str, truth: np.ndarray, *shares: PartialSums
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    arrays, change = _solve(work, *shares)
    majority = np.bincount(work.targets[0].train).argmax()
    work = replace(work if VALIDATION in work.subsets else _with_validation(work, spare), spread=1, n_workers=1)
    features = work.layers[0]
    erased = work.at([replace(features, readers=[ErasedLayer(features.readers[0], Eraser(arrays))])])

    def accuracy(probe: str, of_rows: Work) -> float:
        if PROBES[probe].library == "torch" and work.gpu is not None and gpu_problem("torch", work.gpu):
            of_rows = replace(of_rows, gpu=None)
        ((outcome,),) = (job.finish() for job in jobs_of(PROBES[probe], of_rows))
        return float(np.mean(outcome.predictions[role].predicted == truth))

    return arrays, {
        "accuracy_before": accuracy("ridge", work),
        "accuracy_after": accuracy("ridge", erased),
        "majority_accuracy": float(np.mean(truth == majority)),
        "mlp_accuracy_after": accuracy("mlp", erased),
        "rank": len(arrays["read"]),
        "relative_change": change,
        "n_test": len(truth),
    }


def _with_validation(work: Work, spare: np.ndarray) -> Work:
    train, target = work.subsets[TRAIN], work.targets[0]
    subsets = {**work.subsets, TRAIN: train.take(np.flatnonzero(~spare)), VALIDATION: train.take(np.flatnonzero(spare))}
    return replace(
        work, subsets=subsets, targets=[replace(target, train=target.train[~spare], validation=target.train[spare])]
    )
