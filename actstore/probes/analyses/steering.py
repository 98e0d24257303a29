"""Steering, which adds class means to stored activations and measures whether an MLP probe then predicts that class.

It never runs the model. With m the class means and s the strength, the vector that steers toward a class is
`m[target] - s * mean(m[others])` for the method `contrast`, and `s * (m[target] - m[true class])` for `difference`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
from actstore.messages import ActstoreError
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
from actstore.spellings import singular_or_plural
from actstore.store.io.files import Location

METHODS = ("contrast", "difference")
STRENGTHS = (1, 5, 10, 20, 100)
STEERED_EXAMPLES = 1000  # the most test examples that are steered
# The probe that judges the steered activations.
_JUDGE = replace(PROBES["mlp"], name="steering", kinds=("class",), shapes=("word", "span", "text"), most_classes=100)
_STEERED = "steered"  # the role of the steered examples, beside `TRAIN` and `VALIDATION`
_MODEL_IS_NOT_RUN = (
    "steer moves a probe's input and does not run the model. `actstore intervene` asks whether the model uses it."
)


@dataclass(frozen=True, kw_only=True)
class SteeringSettings(ProbeSettings):
    """The settings of `steer`. It fits no control task."""

    task: str = setting(MISSING, "The task whose classes are steered toward. It may have up to 100.", "NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "control", "none")
        if self.folds or self.tests or self.calibrate is not None:
            raise ActstoreError("Steering uses one train and one test split: leave out folds, test and calibrate.")
        if self.unit:
            raise ActstoreError("Steering takes one vector for each example: leave out unit.")


@singular_or_plural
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
    """The analysis behind `steer`. A planned result is one layer, with a row for each method and strength."""

    name = "steer"
    title = "Steering"
    table = "steering"
    settings_type: ClassVar[type[SteeringSettings]] = SteeringSettings
    settings: SteeringSettings
    not_flags = (
        *("alpha", "intercept", "control", "folds", "test", "calibrate", "positive", "fpr", "save_probes"),
        *("head_predictions", "unit", "aggregate", "window", "choose_by", "baselines", "mdl"),
    )

    def planned_results(self) -> list[PlannedResult[Curve]]:
        """Plan a result for each site, seed and layer."""
        return list(self.plan_results([self.settings.task], [_JUDGE], name_probe=False))

    def jobs(self, missing: Sequence[PlannedResult[Curve]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield a job for each group of layers whose MLPs are trained together."""
        from actstore.probes.methods.mlp import in_groups_of_layers

        for curve, results_by_layer in by_curve(missing).items():
            subsets, truth = _choose_examples(curve.experiment)
            targets = curve.experiment.targets(0, 0, keep_weights=True)
            work = self.work(curve, list(results_by_layer), subsets, targets, cluster)
            for layer_group in in_groups_of_layers(work):
                job = Job(partial(_train_and_steer, layer_group, truth), uses_every_core=True)
                yield job, partial(self._record, results_by_layer)

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        """Give each site's highest flip rate at the lowest strength, averaged over seeds."""
        gentle = rows[rows["strength"] == rows["strength"].min()].dropna(subset="flip_rate")
        for (series, task), site_rows in gentle.groupby([series_names(gentle), "task"], sort=False):
            means: Any = site_rows.groupby(["layer", "method"])["flip_rate"].mean()
            layer, method = means.idxmax()
            yield (
                f"{series}: at strength {site_rows['strength'].iloc[0]:g}, steering flips at most {means.max():.0%} of "
                f"a perceptron's predictions of {task}, at layer {layer} by {method}."
            )

    @classmethod
    def caveats(cls, rows: pd.DataFrame, settings: Mapping[str, Any]) -> Iterator[str]:
        yield _MODEL_IS_NOT_RUN

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        """Plot the probability change and the flip rate by layer, for each site and method. Skip single heads."""
        table = results.table(cls.table, run=run)
        table = table[~is_per_head(table)]
        if not len(table):
            return
        groups = table.groupby([series_names(table, ROW_SERIES), "method"], sort=False)
        figure, axes_list = panels(2 * len(groups), columns=2, height=1.9)
        for left, right, ((series, method), rows) in zip(axes_list[::2], axes_list[1::2], groups, strict=False):
            _draw_by_strength(left, rows, "probability_change", f"{series}: {method}")
            _draw_by_strength(right, rows, "flip_rate", f"{series}: {method}")
        legend_below(figure)
        caption = "Of the class steered toward, as judged by a perceptron on the same layer."
        keys = [*ROW_SERIES, "method", "layer", "strength"]
        numbers = table.groupby(keys, as_index=False, sort=False)[["probability_change", "flip_rate"]].mean()
        yield Plot("steering", "Steering", caption, figure, numbers)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        """List the flip rate and the probability change by layer and strength, for each site, task and method."""
        for (series, task, method), method_rows in rows.groupby([series_names(rows), "task", "method"], sort=False):
            means = method_rows.groupby(["layer", "strength"])[["flip_rate", "probability_change"]].mean()
            formatted = means.map(lambda mean: number(mean, ".2f"))
            both = formatted["flip_rate"] + " / " + formatted["probability_change"]
            cells = both.unstack().add_prefix("strength ").reset_index()
            yield Listing(f"Steering {task} in {series}: {method}", "Flip rate / probability change.", cells)

    def _record(
        self, results_by_layer: Mapping[int, PlannedResult[Curve]], effects: list[tuple[int, int, dict[str, Any]]]
    ) -> Output:
        """Turn what `_train_and_steer` returned into rows of the table."""
        rows = []
        for layer, view, numbers in effects:
            result = results_by_layer[layer]
            rows.append({**result.keys[view], **numbers, "extraction_where": result.subject.site.plan.recipe.where})
        return Output({self.table: [pd.DataFrame(rows)]})


def _draw_by_strength(axes: Any, rows: pd.DataFrame, column: str, title: str) -> None:
    """Draw one column by layer, averaged over seeds, with a line for each strength."""
    label_layer_axes(axes, title, column.replace("_", " "))
    curves = rows.pivot_table(values=column, index="layer", columns="strength")
    for index, (strength, curve) in enumerate(curves.items()):
        colour = shade("plasma_r", 0.15 + 0.2 * index)
        axes.plot(curve, marker=marker(index), color=colour, label=f"strength {strength}")
    axes.set_ylim(min(0, curves.min().min()) - 0.03, 1.03)


def _choose_examples(experiment: Experiment) -> tuple[dict[str, Any], np.ndarray]:
    """Return the rows to train on, to validate on and to steer, by role, and the class numbers of those to steer.

    The steered examples are a random sample of the test examples whose class occurs in the training set.
    """
    fold_rows = experiment.rounds[0]
    labels = experiment.design.data.labels.values
    classes = fold_rows.classes(labels)
    test_role = next(iter(fold_rows.tests.values()))
    test_labels = labels[fold_rows.positions[test_role]]
    eligible = np.flatnonzero(np.isin(test_labels, classes))
    if not len(eligible):
        raise ActstoreError(f"No test example of {experiment.design.data.task.name} has a class that train has.")
    chosen = np.sort(random_for(experiment.design.seed, "steer").permutation(eligible)[:STEERED_EXAMPLES])
    subsets = {
        TRAIN: fold_rows.subsets[TRAIN],
        VALIDATION: fold_rows.subsets[VALIDATION],
        _STEERED: fold_rows.subsets[test_role].take(chosen),
    }
    return subsets, np.searchsorted(classes, test_labels[chosen])


def _train_and_steer(work: Work, truth: np.ndarray) -> list[tuple[int, int, dict[str, Any]]]:
    """Train an MLP on each layer and view, and measure steering on it. `truth` is the steered examples' classes.

    Return `(layer, view, numbers)` for each method and strength.
    """
    from actstore.probes.methods import mlp

    steered_rows = work.subsets[_STEERED]
    features_by_layer = {features.layer: features for features in work.layers}
    effects = []
    for fit in mlp.fit(work):
        features = features_by_layer[fit.layer]
        weights = fit.weights or {}
        columns = features.columns(steered_rows, fit.view)
        with array_backend(None) as host:
            moments, _ = MomentPass(features, work.subsets[TRAIN], work.targets, gram=False).moments(host)
        class_means = moments.class_means(0)[:, columns]
        # The MLP's first layer is linear, so a vector can be added after it instead of before.
        hidden = mlp.to_hidden(weights, features.read(steered_rows)[:, columns])
        hidden_means = class_means @ weights["hidden_weight"].T
        accuracy = np.mean(fit.predictions[_STEERED].predicted == truth)
        for effect in _steering_effects(partial(mlp.from_hidden, weights), hidden, hidden_means, truth):
            effects.append((fit.layer, fit.view, {**effect, "accuracy": accuracy, "n_examples": len(truth)}))
    return effects


def _steering_effects(
    logits_of: Callable[[np.ndarray], np.ndarray], values: np.ndarray, means: np.ndarray, truth: np.ndarray
) -> Iterator[dict[str, Any]]:
    """Steer every example toward every class but its own, and yield the mean effects of each method and strength.

    `values` is `(examples, dim)`, `means` is `(classes, dim)`, and `logits_of` maps values to class logits.
    `probability_change` is the rise in the target class's probability. `flip_rate` is how often the target class
    becomes the prediction, where it was not already.
    """
    before = softmax(logits_of(values), axis=1)
    means_of_others = (means.sum(axis=0) - means) / (len(means) - 1)
    for method, strength in product(METHODS, STRENGTHS):
        changes = []
        flips = []
        for target in range(len(means)):
            is_steered = truth != target
            if method == "contrast":
                vectors = means[target] - strength * means_of_others[target]
            else:
                vectors = strength * (means[target] - means[truth[is_steered]])
            after = softmax(logits_of(values[is_steered] + vectors), axis=1)
            changes.append(after[:, target] - before[is_steered, target])
            could_flip = before[is_steered].argmax(axis=1) != target
            flips.append(after[could_flip].argmax(axis=1) == target)
        flipped = np.concatenate(flips)
        yield {
            "method": method,
            "strength": strength,
            "probability_change": np.concatenate(changes).mean(),
            "flip_rate": flipped.mean() if len(flipped) else np.nan,
        }
