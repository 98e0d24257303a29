"""Steering: do class means, added to activations, move a perceptron's prediction to that class?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, replace
from functools import partial
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import softmax

from actstore.analysis.base import JobAndRecorder, Output, PlannedResult
from actstore.analysis.driver import analyse_store
from actstore.compute.arrays import array_backend
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.figures.curves import is_per_head, series_names
from actstore.figures.drawing import ROW_SERIES, Plot, label_layer_axes, legend_below, panels, shade
from actstore.figures.listing import Listing, number
from actstore.figures.styles import marker
from actstore.messages import ActstoreError, notify
from actstore.probes.data.splits import random_for
from actstore.probes.fitting.bases.supervised import Curve, SupervisedAnalysis, by_curve
from actstore.probes.fitting.experiments.experiment import Experiment
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.problem import TRAIN, VALIDATION, Work
from actstore.probes.fitting.statistics.passes import MomentPass
from actstore.probes.settings import ProbeSettings
from actstore.query.store import Store
from actstore.results.view import Results
from actstore.settings import setting
from actstore.store.io.files import Location

METHODS, STRENGTHS, STEERED_EXAMPLES = ("contrast", "difference"), (1, 5, 10, 20, 100), 1000
_JUDGE = replace(PROBES["mlp"], name="steering", kinds=("class",), shapes=("word", "span", "text"), most_classes=100)
_STEERED = "steered"
_NO_MODEL = (
    "steer moves a probe's input and does not run the model. `actstore intervene` asks whether the model uses it."
)


@dataclass(frozen=True, kw_only=True)
class SteeringSettings(ProbeSettings):
    task: str = setting(MISSING, "A task with up to 100 classes.", "NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "control", "none")
        if self.folds or self.tests or self.calibrate is not None:
            raise ActstoreError("Steering uses one train and one test split: leave out folds, test and calibrate.")
        if self.unit:
            raise ActstoreError("Steering takes one vector for each example: leave out unit.")


def steer(store: Store | Location, task: str, *, out: Location | None = None, **settings: Any) -> Results:
    """Steer test examples toward every class but their own, by both methods and at every strength.

    Args:
        store: A store, or its path or URL.
        task: A task with up to 100 classes.
        out: A results folder to add to. `results.steering` has the table. Default: a temporary one.
        **settings: Any field of `ProbeSettings` that applies to the `mlp` probe, which judges the result.
    """
    return analyse_store(Steering, store, out, task=task, **settings)


class Steering(SupervisedAnalysis):
    name, title, table = "steer", "Steering", "steering"
    settings_type: ClassVar[type[SteeringSettings]] = SteeringSettings
    settings: SteeringSettings
    not_flags = (
        *("alpha", "intercept", "control", "folds", "test", "calibrate", "positive", "fpr", "save_probes"),
        *("head_predictions", "unit", "aggregate", "window", "choose_by", "baselines", "mdl"),
    )

    def wanted(self) -> list[PlannedResult[Curve]]:
        return list(self.plan_results([self.settings.task], [_JUDGE], name_probe=False))

    def jobs(self, missing: Sequence[PlannedResult[Curve]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        from actstore.probes.methods.mlp import in_groups_of_layers

        for curve, results in by_curve(missing).items():
            subsets, truth = _rows(curve.experiment)
            work = self.work(curve, list(results), subsets, curve.experiment.targets(0, 0, True), cluster)
            for some in in_groups_of_layers(work):
                yield Job(partial(_steer, some, truth), uses_every_core=True), partial(self._record, results)

    def _record(
        self, results: Mapping[int, PlannedResult[Curve]], effects: list[tuple[int, int, dict[str, Any]]]
    ) -> Output:
        rows = [
            {**results[layer].keys[view], **numbers, "extraction_where": results[layer].subject.site.plan.recipe.where}
            for layer, view, numbers in effects
        ]
        return Output({self.table: [pd.DataFrame(rows)]})

    def remark_on(self, results: Results) -> None:
        notify(_NO_MODEL)

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        table = results.table(cls.table, run=run)
        table = table[~is_per_head(table)]
        if not len(table):
            return
        groups = table.groupby([series_names(table, ROW_SERIES), "method"], sort=False)
        figure, axes_list = panels(2 * len(groups), columns=4, width=2.7, height=2.4)
        for changes, flips, ((series, method), rows) in zip(axes_list[::2], axes_list[1::2], groups, strict=False):
            for axes, column in ((changes, "probability_change"), (flips, "flip_rate")):
                label_layer_axes(axes, f"{series}: {method}", column.replace("_", " "))
                curves = rows.pivot_table(column, "layer", "strength")
                for index, (strength, curve) in enumerate(curves.items()):
                    colour = shade("plasma_r", 0.15 + 0.2 * index)
                    axes.plot(curve, marker=marker(index), color=colour, label=f"strength {strength}")
                axes.set_ylim(min(0, curves.min().min()) - 0.03, 1.03)
        legend_below(figure)
        caption = "Of the class steered toward, as judged by a perceptron on the same layer. " + _NO_MODEL
        yield Plot("steering", "Steering", caption, figure)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        for (series, task, method), of_method in rows.groupby([series_names(rows), "task", "method"], sort=False):
            means = of_method.groupby(["layer", "strength"])[["flip_rate", "probability_change"]].mean()
            spelt = means.map(lambda mean: number(mean, ".2f"))
            cells = (spelt["flip_rate"] + " / " + spelt["probability_change"]).unstack().add_prefix("strength ")
            yield Listing(
                f"Steering {task} in {series}: {method}", "Flip rate / probability change.", cells.reset_index()
            )


def _rows(experiment: Experiment) -> tuple[dict[str, Any], np.ndarray]:
    """Train, validation and a sample of the test examples whose class train has, with that sample's classes."""
    fit, labels = experiment.rounds[0], experiment.design.data.labels.values
    role, classes = next(iter(fit.tests.values())), fit.classes(labels)
    known = np.flatnonzero(np.isin(labels[fit.positions[role]], classes))
    if not len(known):
        raise ActstoreError(f"No test example of {experiment.design.data.task.name} has a class that train has.")
    chosen = np.sort(random_for(experiment.design.seed, "steer").permutation(known)[:STEERED_EXAMPLES])
    subsets = {TRAIN: fit.subsets[TRAIN], VALIDATION: fit.subsets[VALIDATION], _STEERED: fit.subsets[role].take(chosen)}
    return subsets, np.searchsorted(classes, labels[fit.positions[role][chosen]])


def _steer(work: Work, truth: np.ndarray) -> list[tuple[int, int, dict[str, Any]]]:
    """A layer, a view and its numbers, for each method and strength."""
    from actstore.probes.methods import mlp

    rows, subset = [], work.subsets[_STEERED]
    for outcome in mlp.fit(work):
        features, arrays = next(read for read in work.layers if read.layer == outcome.layer), outcome.weights or {}
        columns = features.columns(subset, outcome.view)
        with array_backend(None) as host:
            moments, _ = MomentPass(features, work.subsets[TRAIN], work.targets, gram=False).moments(host)
        means = moments.class_means(0)[:, columns]
        # The first layer is linear, so a vector can be added after it instead of before.
        hidden = mlp.to_hidden(arrays, features.read(subset)[:, columns])
        shared = {"accuracy": np.mean(outcome.predictions[_STEERED].predicted == truth), "n_examples": len(truth)}
        for effect in _effects(partial(mlp.from_hidden, arrays), hidden, means @ arrays["hidden_weight"].T, truth):
            rows.append((outcome.layer, outcome.view, {**effect, **shared}))
    return rows


def _effects(scores_of: Any, values: np.ndarray, means: np.ndarray, truth: np.ndarray) -> Iterator[dict[str, Any]]:
    before = softmax(scores_of(values), axis=1)
    others = (means.sum(axis=0) - means) / (len(means) - 1)
    for method, strength in product(METHODS, STRENGTHS):
        changes, flips = [], []
        for target in range(len(means)):
            steered = truth != target
            vectors = (
                means[target] - strength * others[target]
                if method == "contrast"
                else strength * (means[target] - means[truth[steered]])
            )
            after = softmax(scores_of(values[steered] + vectors), axis=1)
            changes.append(after[:, target] - before[steered, target])
            flips.append((after.argmax(axis=1) == target)[before[steered].argmax(axis=1) != target])
        flipped = np.concatenate(flips)
        rates = {
            "probability_change": np.concatenate(changes).mean(),
            "flip_rate": flipped.mean() if len(flipped) else np.nan,
        }
        yield {"method": method, "strength": strength, **rates}
