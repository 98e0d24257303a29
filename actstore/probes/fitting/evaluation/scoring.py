"""Computes a row of `scores.csv` from a probe's predictions: metrics, confidence intervals and simple baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from actstore.messages import notify
from actstore.probes.fitting.evaluation.shortcuts import predict_group_majority
from actstore.probes.fitting.experiments.experiment import Experiment, Round
from actstore.probes.fitting.problem import CALIBRATION, TRAIN, VALIDATION, FitResult, ProbeOutput
from actstore.probes.settings import DEFAULT_FPR, ProbeSettings
from actstore.results import metrics
from actstore.results.chance import Chance, against_chance, chance_level
from actstore.results.estimates import FEWEST_GROUPS_FOR_R2, FEWEST_POSITIVES_IN_FOLD, Estimate
from actstore.results.measures import FEWEST_GROUPS, Predictions, measure

SCORE_COLUMNS = [
    *("accuracy", "accuracy_low", "accuracy_high", "macro_f1", "micro_f1", "control_accuracy", "selectivity"),
    *("accuracy_unseen", "majority_accuracy", "type_accuracy", "auroc", "positive", "recall", "fpr", "threshold"),
    *("r2", "r2_low", "r2_high", "control_r2", "spearman", "validation_score", "alpha"),
    *("n_train", "n_test", "n_classes", "outlier_rows", "depth", "extraction_where"),
    *("outlier_test_rows", "balanced_accuracy", "average_precision"),
    *("auroc_low", "auroc_high", "recall_low", "recall_high", "chosen_by", "p_chance"),
]


@dataclass(frozen=True)
class TestSet:
    """One test set of an experiment, with the examples of all folds end to end. It scores every layer's results.

    What is the same at every layer, such as the baselines, is computed once.
    """

    experiment: Experiment
    role: str
    settings: ProbeSettings

    @cached_property
    def positions(self) -> np.ndarray:
        """Return the test examples, as indices into the design's arrays."""
        return self._positions_of(self.role)

    def predictions(
        self, results: Sequence[FitResult], *, of_control: bool = False, role: str | None = None
    ) -> Predictions:
        """Join the predictions of each fold's result, and pair them with the true labels or the control task's.

        Classes are renumbered from each fold's own to those of the task. `role` takes other examples than this set's.
        """
        design = self.experiment.design
        role = role or self.role
        labels = np.asarray(design.control if of_control else design.data.labels.values)
        by_fold = [result.predictions[role] for result in results]
        if design.data.labels.kind == "class":
            by_fold = [
                ProbeOutput(fold.classes(labels)[prediction.predicted], prediction.score)
                for fold, prediction in zip(self.experiment.rounds, by_fold, strict=True)
            ]
        return self._pair_with_labels(by_fold, labels, role)

    def group_majority_predictions(self, groups_by_fold: Sequence[np.ndarray]) -> Predictions:
        """Predict each test example's label as the majority label of its group in train. Each fold has its groups."""
        data = self.experiment.design.data
        by_fold = []
        for fold, groups in zip(self.experiment.rounds, groups_by_fold, strict=True):
            predicted, score = predict_group_majority(data, groups, fold.fitted_on)
            tested = fold.positions[self.role]
            by_fold.append(ProbeOutput(predicted[tested], score[tested]))
        return self._pair_with_labels(by_fold, data.labels.values, self.role)

    def estimate(self, predictions: Predictions, metric: str | None = None) -> Estimate:
        """Compute a metric, by default the experiment's, ready for intervals and tests that take groups as wholes."""
        return Estimate.of(metric or self.experiment.measure, predictions, self._resampling_groups)

    def against_chance(self, estimate: Estimate, predictions: Predictions) -> Chance:
        """Test whether these predictions, whose metric is `estimate`, beat chance."""
        return against_chance(estimate, predictions, self._resampling_groups, self._majority)

    def chance_level(self, predictions: Predictions) -> float:
        """Return the experiment's metric for a predictor that knows nothing about an example."""
        return chance_level(self.experiment.measure, predictions, self._majority)

    def scores(self, real: Sequence[FitResult], control: Sequence[FitResult] = ()) -> dict[str, Any]:
        """Return one layer's row of scores, from each fold's result for the task and for its control task."""
        is_regression = self.experiment.design.data.labels.kind == "number"
        main_metric = "r2" if is_regression else "accuracy"
        chosen_by = self.experiment.measure
        predictions = self.predictions(real)
        chosen_score = self.estimate(predictions)
        main_score = chosen_score if chosen_by == main_metric else self.estimate(predictions, main_metric)

        row: dict[str, Any] = dict.fromkeys(SCORE_COLUMNS, np.nan)
        row["positive"] = ""
        row |= _combine_details(real)
        row[main_metric] = main_score.value
        row[f"{main_metric}_low"], row[f"{main_metric}_high"] = main_score.interval()
        row["n_train"] = round(np.mean([len(fold.fitted_on) for fold in self.experiment.rounds]))
        row["n_test"] = len(predictions.truth)
        row["chosen_by"] = chosen_by
        row["p_chance"] = self.against_chance(chosen_score, predictions).p
        if is_regression:
            row["spearman"] = metrics.spearman(predictions.truth, predictions.predicted)
        else:
            row |= self._classification_scores(predictions)
        if predictions.positive is not None:
            row |= self._detection_scores(real, predictions)
        if f"{chosen_by}_low" not in row:
            row[f"{chosen_by}_low"], row[f"{chosen_by}_high"] = chosen_score.interval()
        if chosen_score.is_biased:
            notify(
                f"Warning: a fold of {self.experiment.design.data.task.name} has under {FEWEST_POSITIVES_IN_FOLD} "
                "positive examples, so its average precision is too high and gets no interval. Use fewer folds."
            )
        if control:
            control_score = measure(main_metric, self.predictions(control, of_control=True)).value
            row[f"control_{main_metric}"] = control_score
            row["selectivity"] = row[main_metric] - control_score
        if all(VALIDATION in result.predictions for result in real):
            row["validation_score"] = measure(chosen_by, self.predictions(real, role=VALIDATION)).value
        return row

    def _classification_scores(self, predictions: Predictions) -> dict[str, float]:
        """Return the columns for classes or sets: F1, accuracy on unseen forms and baselines."""
        truth = predictions.truth
        # For a set, this is the share of an example's properties that are right.
        correct = (truth == predictions.predicted).reshape(len(truth), -1).mean(axis=1)
        scores = {"macro_f1": measure("macro_f1", predictions).value}
        if truth.ndim == 2:
            scores["micro_f1"] = metrics.micro_f1(truth, predictions.predicted)
        else:
            scores["balanced_accuracy"] = measure("balanced_accuracy", predictions).value
        scores["accuracy_unseen"] = metrics.share(correct[self._has_unseen_form])
        return scores | self._baseline_columns

    def _detection_scores(self, real: Sequence[FitResult], predictions: Predictions) -> dict[str, Any]:
        """Return the positive class's AUROC and average precision and, if each fold has a threshold, recall and FPR."""
        data = self.experiment.design.data
        folds = self.experiment.rounds
        auroc = self.estimate(predictions, "auroc")
        scores: dict[str, Any] = {"positive": data.labels.names[data.positive or 0], "auroc": auroc.value}
        scores["auroc_low"], scores["auroc_high"] = auroc.interval()
        scores["average_precision"] = measure("average_precision", predictions).value

        thresholds = np.array([self._threshold(fold, result) for fold, result in zip(folds, real, strict=True)])
        if np.isnan(thresholds).any():
            return scores
        is_positive = predictions.truth == data.positive
        flagged = predictions.score > thresholds[predictions.folds]
        recall = Estimate.of_proportion(flagged, is_positive, self._resampling_groups, len(folds))
        scores["recall"] = recall.value
        scores["recall_low"], scores["recall_high"] = recall.interval()
        scores["fpr"] = metrics.share(flagged[~is_positive])
        scores["threshold"] = thresholds[0] if len(folds) == 1 else np.nan
        return scores

    def _threshold(self, fold: Round, result: FitResult) -> float:
        """Set one fold's threshold from the scores of its negative calibration or validation examples."""
        data = self.experiment.design.data
        role = calibration_role(self.settings)
        negative_scores = np.zeros(0)
        if role in result.predictions:
            is_negative = data.labels.values[fold.positions[role]] != data.positive
            negative_scores = result.predictions[role].score[is_negative]
        return threshold_for(negative_scores, self.settings)

    def _positions_of(self, role: str) -> np.ndarray:
        """Return the examples of `role`, fold after fold, as indices into the design's arrays."""
        return np.concatenate([fold.positions[role] for fold in self.experiment.rounds])

    def _pair_with_labels(self, by_fold: Sequence[ProbeOutput], labels: np.ndarray, role: str) -> Predictions:
        """Join each fold's prediction for `role`, and add the truth from `labels`, which cover the whole design."""
        fold_of_example = np.repeat(np.arange(len(by_fold)), [len(prediction.score) for prediction in by_fold])
        predicted, score = ProbeOutput.joined(by_fold)
        truth = labels[self._positions_of(role)]
        return Predictions(truth, predicted, score, self.experiment.design.data.positive, fold_of_example)

    @cached_property
    def _resampling_groups(self) -> np.ndarray:
        """Number from 0 the text or group that each test example is resampled with. Warn if there are few of them."""
        design = self.experiment.design
        distinct, groups = np.unique(design.resampled[self.positions], return_inverse=True)
        n_groups = len(distinct)
        fewest = FEWEST_GROUPS_FOR_R2 if design.data.labels.kind == "number" else FEWEST_GROUPS
        if n_groups < fewest:
            notify(
                f"Warning: {design.data.task.name} is tested on only {n_groups} texts or groups, so its intervals are "
                f"missing. They need {fewest}."
            )
        return groups

    @cached_property
    def _has_unseen_form(self) -> np.ndarray:
        """Tell for each test example whether its lower-case form is absent from its fold's training examples."""
        types = self.experiment.design.data.types
        by_fold = [
            ~np.isin(types[fold.positions[self.role]], types[fold.positions[TRAIN]]) for fold in self.experiment.rounds
        ]
        return np.concatenate(by_fold)

    @cached_property
    def _majority(self) -> np.ndarray:
        """Return the commonest label of the examples that any fold trains on.

        Each fold's own would be worse than chance, since a class that is common in a fold is rare in the others.
        """
        data = self.experiment.design.data
        train = np.unique(np.concatenate([fold.fitted_on for fold in self.experiment.rounds]))
        return predict_group_majority(data, np.zeros(len(data.store), np.int64), train).predicted[0]

    @cached_property
    def _baseline_columns(self) -> dict[str, float]:
        """Return the number of classes, and the accuracies of the overall majority label and of each form's own."""
        data = self.experiment.design.data
        folds = self.experiment.rounds
        classes = folds[0].classes(data.labels.values) if data.labels.kind == "class" else data.labels.names
        by_form = self.group_majority_predictions([data.types] * len(folds))
        return {
            "n_classes": len(classes),
            "majority_accuracy": float(np.mean(by_form.truth == self._majority)),
            "type_accuracy": measure("accuracy", by_form).value,
        }


def calibration_role(settings: ProbeSettings) -> str:
    """Return the role whose negative examples set the threshold."""
    return VALIDATION if settings.calibrate is None else CALIBRATION


def threshold_for(negative_scores: np.ndarray, settings: ProbeSettings) -> float:
    """Return the threshold that at most the share `--fpr` of these negative examples' scores exceed.

    If they are too few to show such a rate, return NaN. But if the user asked for a threshold, warn and set one.
    """
    role = calibration_role(settings)
    fpr = DEFAULT_FPR if settings.fpr is None else settings.fpr
    if fpr and len(negative_scores) * fpr < 1:
        was_asked_for = settings.wants_threshold or role == CALIBRATION
        if not was_asked_for:
            return np.nan
        notify(f"Warning: {len(negative_scores):,} negative {role} examples are too few to set --fpr {fpr}.")
    return metrics.threshold_at(negative_scores, fpr)


def _combine_details(by_fold: Sequence[FitResult]) -> dict[str, float]:
    """Combine each of the folds' details, such as `alpha`, into its median, or its worst value where that matters."""
    worst: dict[str, Any] = {"converged": min, "outlier_rows": max, "outlier_test_rows": max, "n_dimensions": max}
    combined = {}
    for name in by_fold[0].details:
        combine = worst.get(name, np.median)
        combined[name] = float(combine([result.details[name] for result in by_fold]))
    return combined
