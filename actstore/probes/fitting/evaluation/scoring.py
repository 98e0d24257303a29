"""Turns a probe's predictions into a row of scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from actstore.messages import notify
from actstore.probes.fitting.evaluation.shortcuts import predict_group_majority
from actstore.probes.fitting.experiments.experiment import Experiment, Round
from actstore.probes.fitting.problem import CALIBRATION, TRAIN, VALIDATION, FitResult, Prediction
from actstore.probes.settings import DEFAULT_FPR, ProbeSettings
from actstore.results import metrics
from actstore.results.bootstrap import FEWEST_BOOTSTRAP_GROUPS, Bootstrap
from actstore.results.measures import Measurement, Predictions, measure

_FEWEST_TRUSTED_GROUPS = 15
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
    """A test set over all folds, with what is the same at every layer."""

    experiment: Experiment
    role: str
    settings: ProbeSettings

    @cached_property
    def positions(self) -> np.ndarray:
        return self._positions(self.role)

    def guesses(
        self, outcomes: Sequence[FitResult], *, of_control: bool = False, role: str | None = None
    ) -> Predictions:
        """From an outcome for each fold, with classes numbered as in the labels."""
        design, role = self.experiment.design, role or self.role
        values = np.asarray(design.control if of_control else design.data.labels.values)
        parts = [outcome.predictions[role] for outcome in outcomes]
        if design.data.labels.kind == "class":
            pairs = zip(self.experiment.rounds, parts, strict=True)
            parts = [part._replace(predicted=fit.classes(values)[part.predicted]) for fit, part in pairs]
        return self._with_truth(parts, values, role)

    def guessed_by(self, cells: Sequence[np.ndarray]) -> Predictions:
        """By the usual label of each example's cell, from the cells of each fold."""
        data, parts = self.experiment.design.data, []
        for fit, of_fold in zip(self.experiment.rounds, cells, strict=True):
            predicted, score = predict_group_majority(data, of_fold, fit.positions[TRAIN])
            parts.append(Prediction(predicted[fit.positions[self.role]], score[fit.positions[self.role]]))
        return self._with_truth(parts, data.labels.values, self.role)

    def measured(self, guesses: Predictions, name: str | None = None) -> Measurement:
        return measure(name or self.experiment.measure, guesses).by_group(self._groups)

    @cached_property
    def chance(self) -> Measurement:
        """What knowing nothing of an example gives."""
        if (name := self.experiment.measure) == "r2":
            return Measurement(0.0, np.zeros(self._groups.max() + 1))
        if name == "macro_f1":  # where guessing each label as often as it occurs beats always guessing one
            truth = self._majority.truth
            shares = truth.mean(axis=0) if truth.ndim == 2 else np.bincount(truth) / len(truth)
            return Measurement(metrics.share(shares[shares > 0]), np.zeros(self._groups.max() + 1))
        return self.measured(self._majority)

    def scores(self, real: Sequence[FitResult], control: Sequence[FitResult] = ()) -> dict[str, Any]:
        rounds, labels, chosen_by = self.experiment.rounds, self.experiment.design.data.labels, self.experiment.measure
        guesses, name = self.guesses(real), "r2" if labels.kind == "number" else "accuracy"
        chosen, truth = self.measured(guesses), guesses.truth
        row: dict[str, Any] = dict.fromkeys(SCORE_COLUMNS, np.nan) | {"positive": ""} | _details(real)
        row |= {
            name: measure(name, guesses).value,
            "n_train": round(np.mean([len(fit.positions[TRAIN]) for fit in rounds])),
            "n_test": len(truth),
            "chosen_by": chosen_by,
            "p_chance": chosen.less(self.chance).p_if_better,
        }
        if labels.kind == "number":
            row["r2_low"], row["r2_high"] = self._bootstrap.r2_interval(truth, guesses.predicted)
            row["spearman"] = metrics.spearman(truth, guesses.predicted)
        else:
            row |= self._label_scores(guesses)
        if guesses.positive is not None:
            row |= self._detection_scores(real, guesses)
        if f"{chosen_by}_low" not in row:
            row[f"{chosen_by}_low"], row[f"{chosen_by}_high"] = chosen.interval()
        if control:
            row[f"control_{name}"] = measure(name, self.guesses(control, of_control=True)).value
            row["selectivity"] = row[name] - row[f"control_{name}"]
        if all(VALIDATION in outcome.predictions for outcome in real):
            row["validation_score"] = measure(chosen_by, self.guesses(real, role=VALIDATION)).value
        return row

    def _label_scores(self, guesses: Predictions) -> dict[str, float]:
        truth, predicted = guesses.truth, guesses.predicted
        correct = (truth == predicted).reshape(len(truth), -1).mean(axis=1)
        low, high = self._bootstrap.mean_interval(correct)
        scores = {"accuracy_low": low, "accuracy_high": high, "macro_f1": measure("macro_f1", guesses).value}
        if truth.ndim == 2:
            scores["micro_f1"] = metrics.micro_f1(truth, predicted)
        else:
            scores["balanced_accuracy"] = measure("balanced_accuracy", guesses).value
        return scores | {"accuracy_unseen": metrics.share(correct[self._unseen]), **self._baselines}

    def _detection_scores(self, real: Sequence[FitResult], guesses: Predictions) -> dict[str, Any]:
        data, rounds, auroc = self.experiment.design.data, self.experiment.rounds, self.measured(guesses, "auroc")
        scores = {"positive": data.labels.names[data.positive or 0], "auroc": auroc.value}
        scores["auroc_low"], scores["auroc_high"] = auroc.interval()
        scores["average_precision"] = measure("average_precision", guesses).value
        thresholds = np.array([self._threshold(fit, outcome) for fit, outcome in zip(rounds, real, strict=True)])
        if np.isnan(thresholds).any():
            return scores
        is_positive, flagged = guesses.truth == data.positive, guesses.score > thresholds[guesses.folds]
        scores["recall_low"], scores["recall_high"] = self._bootstrap.ratio_interval(flagged & is_positive, is_positive)
        return scores | {
            "recall": metrics.share(flagged[is_positive]),
            "fpr": metrics.share(flagged[~is_positive]),
            "threshold": thresholds[0] if len(rounds) == 1 else np.nan,
        }

    def _threshold(self, fit: Round, outcome: FitResult) -> float:
        data, role = self.experiment.design.data, calibrating_role(self.settings)
        negatives = np.zeros(0)
        if role in outcome.predictions:
            negatives = outcome.predictions[role].score[data.labels.values[fit.positions[role]] != data.positive]
        return threshold_for(negatives, self.settings)

    def _positions(self, role: str) -> np.ndarray:
        return np.concatenate([fit.positions[role] for fit in self.experiment.rounds])

    def _with_truth(self, parts: Sequence[Prediction], values: np.ndarray, role: str) -> Predictions:
        folds = np.repeat(np.arange(len(parts)), [len(part.score) for part in parts])
        predicted, score = Prediction.joined(parts)
        return Predictions(values[self._positions(role)], predicted, score, self.experiment.design.data.positive, folds)

    @cached_property
    def _groups(self) -> np.ndarray:
        design = self.experiment.design
        distinct, groups = np.unique(design.resampled[self.positions], return_inverse=True)
        if (count := len(distinct)) < _FEWEST_TRUSTED_GROUPS:
            effect = "missing" if count < FEWEST_BOOTSTRAP_GROUPS else "likely too narrow"
            task = design.data.task.name
            notify(f"Warning: {task} is tested on only {count} texts or groups, so its intervals are {effect}.")
        return groups

    @cached_property
    def _bootstrap(self) -> Bootstrap:
        return Bootstrap(self._groups, self.experiment.design.seed)

    @cached_property
    def _unseen(self) -> np.ndarray:
        types, rounds = self.experiment.design.data.types, self.experiment.rounds
        return np.concatenate(
            [~np.isin(types[fit.positions[self.role]], types[fit.positions[TRAIN]]) for fit in rounds]
        )

    @cached_property
    def _majority(self) -> Predictions:
        return self.guessed_by([np.zeros_like(self.experiment.design.data.types)] * len(self.experiment.rounds))

    @cached_property
    def _baselines(self) -> dict[str, float]:
        data, rounds = self.experiment.design.data, self.experiment.rounds
        labels = data.labels
        return {
            "n_classes": len(rounds[0].classes(labels.values) if labels.kind == "class" else labels.names),
            "majority_accuracy": measure("accuracy", self._majority).value,
            "type_accuracy": measure("accuracy", self.guessed_by([data.types] * len(rounds))).value,
        }


def calibrating_role(settings: ProbeSettings) -> str:
    return VALIDATION if settings.calibrate is None else CALIBRATION


def threshold_for(negatives: np.ndarray, settings: ProbeSettings) -> float:
    """NaN where they are too few, unless a threshold was asked for."""
    role, fpr = calibrating_role(settings), DEFAULT_FPR if settings.fpr is None else settings.fpr
    if fpr and len(negatives) * fpr < 1:
        if not settings.wants_threshold and role != CALIBRATION:
            return np.nan
        notify(f"Warning: {len(negatives):,} negative {role} examples are too few to set --fpr {fpr}.")
    return metrics.threshold_at(negatives, fpr)


def _details(of_folds: Sequence[FitResult]) -> dict[str, float]:
    """The median over folds, or the worst where that matters."""
    worst: dict[str, Any] = {"converged": min, "outlier_rows": max, "outlier_test_rows": max, "n_dimensions": max}
    return {
        name: float(worst.get(name, np.median)([outcome.details[name] for outcome in of_folds]))
        for name in of_folds[0].details
    }
