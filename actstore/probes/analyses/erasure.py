"""Erases a task's classes from each layer with LEACE, and measures what a ridge probe and an MLP can still recover.

`probes/erasers.py` solves for an eraser from a layer's covariance and class sums. This module gathers those, fits the
probes on the erased activations, and saves the erasers for `actstore intervene`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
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
from actstore.probes.fitting.experiments.experiment import Experiment
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.problem import TRAIN, VALIDATION, Work
from actstore.probes.fitting.statistics.passes import MomentPass, PartialSums
from actstore.probes.methods.finding import jobs_of
from actstore.probes.settings import ProbeSettings
from actstore.query.store import Store, source_of
from actstore.results.saved import eraser_path
from actstore.results.view import Results
from actstore.settings import setting
from actstore.spellings import singular_or_plural
from actstore.store.io.files import Location

# An eraser's splits are planned like those of `mean-diff`. That probe tunes nothing, so no training example is set
# aside for validation, and the eraser is fitted on all of them.
_ERASER = replace(PROBES["mean-diff"], name="erasure", shapes=("word", "span", "text"), most_classes=100)
_ACCURACY_TITLES = {
    "accuracy_before": "ridge before",
    "accuracy_after": "ridge after",
    "mlp_accuracy_after": "MLP after",
    "majority_accuracy": "majority",
}
_RECOVERY_MARGIN = 0.02  # an MLP that beats the majority class by more than this has recovered the concept


@dataclass(frozen=True, kw_only=True)
class ErasureSettings(ProbeSettings):
    """The settings of `actstore erase`. It fits no control task."""

    task: str = setting(MISSING, "The task whose classes are erased. It may have up to 100.", "NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "control", "none")
        if self.folds or self.tests or self.calibrate is not None or self.heads is not None or self.unit:
            raise ActstoreError(
                "Erasure takes whole vectors and one split: leave out heads, unit, folds, test and calibrate."
            )


@singular_or_plural
def fit_eraser(store: Store | Location, task: str, layer: int, **settings: Any) -> Eraser:
    """Fit the LEACE eraser of a task's classes at one layer, on the train split. Call it on `(rows, dim)` values.

    Args:
        store: A store, or its path or URL.
        task: A task with up to 100 classes.
        layer: A stored layer.
        **settings: Any field of `ProbeSettings` that chooses rows or splits, such as `model` or `where`.
    """
    analysis = Erasure(source_of(store), ErasureSettings(task=task, layers=[layer], **settings))
    planned = analysis.planned_results()
    if len(planned) > 1:
        raise ActstoreError("An eraser is of one model, component and seed. Name them.")
    result = planned[0]
    solutions: list[Any] = []
    with open_cluster(analysis.settings, "cupy") as cluster:
        work = analysis.work_for(result, cluster, cluster.n_workers)
        moment_pass = _moment_pass(work)
        job = Job(partial(_solve, work), moment_pass.shares(work.gpu, work.spread), 3 * moment_pass.memory)
        run_jobs(cluster, [job], lambda _, solution: solutions.append(solution))
    arrays, _ = solutions[0]
    return Eraser(arrays, _describe_eraser(result, result.places[0]))


class Erasure(SupervisedAnalysis):
    """The analysis behind `actstore erase`. A planned result is one layer's eraser, with the accuracies around it."""

    name = "erase"
    title = "Erasure"
    table = "erasure"
    settings_type: ClassVar[type[ErasureSettings]] = ErasureSettings
    settings: ErasureSettings
    not_flags = (*Steering.not_flags, "heads")

    def planned_results(self) -> list[PlannedResult[Curve]]:
        """Plan a result for each site, seed and layer."""
        return list(self.plan_results([self.settings.task], [_ERASER], name_probe=False))

    def work_for(self, planned: PlannedResult[Curve], cluster: Cluster, spread: int) -> Work:
        """Gather the layer, rows and labels of one result. `spread` is how many workers may read that layer."""
        experiment = planned.subject.experiment
        layer = planned.places[0]["layer"]
        targets = experiment.targets(0, 0, keep_weights=False)
        return self.work(planned.subject, [layer], experiment.rounds[0].subsets, targets, cluster, spread)

    def jobs(self, missing: Sequence[PlannedResult[Curve]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield for each result a job that fits the eraser and the probes, and the function that records it."""
        spread = math.ceil(cluster.n_workers / len(missing))
        for result in missing:
            work = self.work_for(result, cluster, spread)
            experiment = result.subject.experiment
            round_rows = experiment.rounds[0]
            test_role = next(iter(round_rows.tests.values()))
            may_validate = experiment.design.folds[0].spare[round_rows.positions[TRAIN]]
            erase = partial(_erase_and_probe, work, may_validate, test_role, _class_numbers(experiment, test_role))
            shares = _moment_pass(work).shares(work.gpu, work.spread)
            reads = work.reads(work.layers[0], rereads_train=True)
            yield Job(erase, shares, uses_every_core=True, reads=reads), partial(self._record, result)

    def saved_files(self, key: dict[str, Any]) -> list[Path]:
        return [eraser_path(key)]

    def remark_on(self, results: Results) -> None:
        """Give the caveats, and name the command that measures the cost to the model."""
        super().remark_on(results)
        notify(f"For the cost to the model: actstore intervene {results.path} --edit erase --data FILE")

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        """Give each site's accuracies, averaged over seeds, at the layer where there was most to erase."""
        for series, site_rows in rows.groupby(series_names(rows, ROW_SERIES), sort=False):
            means = site_rows.groupby("layer")[list(_ACCURACY_TITLES)].mean()
            layer = means["accuracy_before"].idxmax()
            before, after, mlp_after, majority = map(number, means.loc[layer])
            of_seeds = ", as a mean over seeds" if site_rows["seed"].nunique() > 1 else ""
            yield (
                f"{series}, layer {layer}{of_seeds}: erasing {site_rows['task'].iloc[0]} takes ridge "
                f"from {before} to {after}. An MLP then gets {mlp_after}, and the majority class {majority}."
            )

    @classmethod
    def caveats(cls, rows: pd.DataFrame, settings: Mapping[str, Any]) -> Iterator[str]:
        if (rows["mlp_accuracy_after"] > rows["majority_accuracy"] + _RECOVERY_MARGIN).any():
            yield "An MLP still recovers the concept: LEACE erases only what is linear."

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        """Plot the accuracies before and after erasure by layer, averaged over seeds, in a panel for each site."""
        table = results.table(cls.table, run=run)
        groups = table.groupby(series_names(table, ROW_SERIES), sort=False)
        figure, axes_list = panels(len(groups))
        line_formats = ("o-", "s-", "^-", ":")
        line_colours = [*colours(4)[:3], "black"]
        for axes, (series, rows) in zip(axes_list, groups, strict=False):
            label_layer_axes(axes, f"{series}: {rows['task'].iloc[0]}", "accuracy")
            means = rows.groupby("layer")[list(_ACCURACY_TITLES)].mean()
            for column, line_format, colour in zip(_ACCURACY_TITLES, line_formats, line_colours, strict=True):
                axes.plot(means[column], line_format, label=_ACCURACY_TITLES[column], color=colour)
        legend_below(figure)
        numbers = table.groupby([*ROW_SERIES, "layer"], as_index=False, sort=False)[list(_ACCURACY_TITLES)].mean()
        caption = "Probes fitted anew on erased rows, and tested."
        yield Plot("erasure", "What is left after erasure", caption, figure, numbers)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        """List, for each site and seed, every layer's eraser rank, accuracies and relative change."""
        for series, site_rows in rows.groupby(series_names(rows, (*ROW_SERIES, "seed")), sort=False):
            accuracies = site_rows[list(_ACCURACY_TITLES)].map(number).rename(columns=_ACCURACY_TITLES)
            changes = site_rows["relative_change"].map("{:.1%}".format)
            cells = site_rows[["layer", "rank"]].join(accuracies).assign(change=changes)
            yield Listing(f"Erasing {site_rows['task'].iloc[0]} from {series}", "Test accuracy.", cells)

    def _record(
        self, planned: PlannedResult[Curve], returned: tuple[dict[str, np.ndarray], dict[str, float]]
    ) -> Output:
        """Turn what `_erase_and_probe` returned into a row of the table and a saved eraser."""
        arrays, numbers = returned
        key = planned.keys[0]
        row = {**key, **numbers, "extraction_where": planned.subject.site.plan.recipe.where}
        eraser = SavedArrays(eraser_path(key), arrays, _describe_eraser(planned, key))
        return Output({self.table: [pd.DataFrame([row])]}, [eraser])


def _describe_eraser(planned: PlannedResult[Curve], key: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON that goes with an eraser: its identifying columns, and the model that it was fitted on."""
    return {**key, **describe_model(planned.subject.site, [key["layer"]])}


def _class_numbers(experiment: Experiment, role: str) -> np.ndarray:
    """Return one split's labels as a probe numbers them: by their place among the training set's classes, or -1."""
    round_rows = experiment.rounds[0]
    labels = experiment.design.data.labels.values
    classes = round_rows.classes(labels)
    numbers = np.full(labels.max() + 1, -1)
    numbers[classes] = np.arange(len(classes))
    return numbers[labels[round_rows.positions[role]]]


def _moment_pass(work: Work) -> MomentPass:
    """Return the pass over the training rows that gives their mean, covariance and class sums."""
    return MomentPass(work.layers[0], work.subsets[TRAIN], work.targets)


def _solve(work: Work, *shares: PartialSums) -> tuple[dict[str, np.ndarray], float]:
    """Return the eraser's arrays, and how far it moves a row relative to the rows' spread.

    `shares` are the sums that workers have made of the training rows. If there are none, the rows are read here.
    """
    with array_backend(work.gpu) as backend:
        moments, _ = _moment_pass(work).moments(backend, shares)
        return solve_eraser(backend, moments)


def _erase_and_probe(
    work: Work, may_validate: np.ndarray, test_role: str, truth: np.ndarray, *shares: PartialSums
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Fit an eraser, and test probes before and after it. Return its arrays, and its numbers for the table.

    `may_validate` marks the training rows that the probes validate on if there is no validation set. `truth` is the
    class numbers of the test set, and `shares` are as for `_solve`.
    """
    arrays, relative_change = _solve(work, *shares)
    majority_class = np.bincount(work.targets[0].train).argmax()
    if VALIDATION not in work.subsets:
        work = _split_off_validation(work, may_validate)
    work = replace(work, spread=1, n_workers=1)  # the probes are fitted within this job
    features = work.layers[0]
    erased_features = replace(features, readers=[ErasedLayer(features.readers[0], Eraser(arrays))])
    erased = work.at([erased_features])
    return arrays, {
        "accuracy_before": _test_accuracy("ridge", work, test_role, truth),
        "accuracy_after": _test_accuracy("ridge", erased, test_role, truth),
        "majority_accuracy": float(np.mean(truth == majority_class)),
        "mlp_accuracy_after": _test_accuracy("mlp", erased, test_role, truth),
        "rank": len(arrays["read"]),
        "relative_change": relative_change,
        "n_test": len(truth),
    }


def _test_accuracy(probe_name: str, work: Work, test_role: str, truth: np.ndarray) -> float:
    """Fit a probe on one layer in this process, and return its accuracy on the test set."""
    probe = PROBES[probe_name]
    # The GPU was chosen for CuPy, and PyTorch may be unable to use it.
    if probe.library == "torch" and work.gpu is not None and gpu_problem("torch", work.gpu):
        work = replace(work, gpu=None)
    (job,) = jobs_of(probe, work)
    (fit,) = job.finish()
    return float(np.mean(fit.predictions[test_role].predicted == truth))


def _split_off_validation(work: Work, is_validation: np.ndarray) -> Work:
    """Move the marked training rows, with their labels, into a validation set."""
    train = work.subsets[TRAIN]
    subsets = {
        **work.subsets,
        TRAIN: train.take(np.flatnonzero(~is_validation)),
        VALIDATION: train.take(np.flatnonzero(is_validation)),
    }
    labels = work.targets[0].train
    target = replace(work.targets[0], train=labels[~is_validation], validation=labels[is_validation])
    return replace(work, subsets=subsets, targets=[target])
