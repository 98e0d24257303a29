"""Turns a probe's predictions into a row of scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from actstore.messages import notify
from actstore.probes.fitting import metrics
from actstore.probes.fitting.experiment import Experiment, Round
from actstore.probes.fitting.problem import CALIBRATION, TRAIN, VALIDATION, Outcome, Prediction
from actstore.probes.settings import DEFAULT_FPR, ProbeSettings

_FEWEST_TRUSTED_GROUPS = 15
SCORE_COLUMNS = [
    *("accuracy", "accuracy_low", "accuracy_high", "macro_f1", "micro_f1", "control_accuracy", "selectivity"),
    *("accuracy_unseen", "majority_accuracy", "type_accuracy", "auroc", "positive", "recall", "fpr", "threshold"),
    *("r2", "r2_low", "r2_high", "control_r2", "spearman", "validation_score", "alpha"),
    *("n_train", "n_test", "n_classes", "outlier_rows"),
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

    def predictions(self, outcomes: Sequence[Outcome]) -> Prediction:
        """Of the real task, from its outcome in each fold, with classes numbered as in the labels."""
        return self._gathered(outcomes, self.role, self.experiment.design.data.labels.values)

    def scores(self, real: Sequence[Outcome], control: Sequence[Outcome]) -> dict[str, Any]:
        design, rounds = self.experiment.design, self.experiment.rounds
        labels, prediction = design.data.labels, self.predictions(real)
        truth, name = labels.values[self.positions], "r2" if labels.kind == "number" else "accuracy"
        row: dict[str, Any] = dict.fromkeys(SCORE_COLUMNS, np.nan) | {"positive": ""}
        row |= {key: float(np.median([outcome.details[key] for outcome in real])) for key in real[0].details}
        if "converged" in row:
            row["converged"] = float(all(outcome.details["converged"] for outcome in real))
        row |= {
            name: _main_metric(labels.kind, truth, prediction.predicted),
            "n_train": round(np.mean([len(fit.positions[TRAIN]) for fit in rounds])),
            "n_test": len(truth),
            "outlier_rows": max(outcome.details.get("outlier_rows", np.nan) for outcome in real),
        }
        if labels.kind == "number":
            row["r2_low"], row["r2_high"] = self._bootstrap.r2_interval(truth, prediction.predicted)
            row["spearman"] = metrics.spearman(truth, prediction.predicted)
        else:
            row |= self._label_scores(truth, prediction.predicted)
        if design.data.positive is not None:
            row |= self._detection_scores(real, truth == design.data.positive, prediction.score)
        if design.control is not None:
            guessed = self._gathered(control, self.role, design.control).predicted
            row[f"control_{name}"] = _main_metric(labels.kind, design.control[self.positions], guessed)
            row["selectivity"] = row[name] - row[f"control_{name}"]
        if all(VALIDATION in fit.positions for fit in rounds):
            guessed = self._gathered(real, VALIDATION, labels.values).predicted
            row["validation_score"] = _main_metric(labels.kind, labels.values[self._positions(VALIDATION)], guessed)
        return row

    def _label_scores(self, truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        correct = (truth == predicted).reshape(len(truth), -1).mean(axis=1)
        low, high = self._bootstrap.mean_interval(correct)
        scores = {"accuracy_low": low, "accuracy_high": high, "macro_f1": metrics.macro_f1(truth, predicted)}
        if truth.ndim == 2:
            scores["micro_f1"] = metrics.micro_f1(truth, predicted)
        return scores | {"accuracy_unseen": metrics.share(correct[self._unseen]), **self._baselines}

    def _detection_scores(self, real: Sequence[Outcome], is_positive: np.ndarray, score: np.ndarray) -> dict[str, Any]:
        data, rounds = self.experiment.design.data, self.experiment.rounds
        # Fold by fold, since each fold's probe has a scale of its own.
        ends = np.cumsum([len(fit.positions[self.role]) for fit in rounds])[:-1]
        by_fold = list(map(metrics.auroc, np.split(is_positive, ends), np.split(score, ends)))
        scores = {"positive": data.labels.names[data.positive or 0], "auroc": pd.Series(by_fold).mean()}
        thresholds = [self._threshold(fit, outcome) for fit, outcome in zip(rounds, real, strict=True)]
        if np.isnan(thresholds).any():
            return scores
        flagged = score > np.repeat(thresholds, [len(fit.positions[self.role]) for fit in rounds])
        return scores | {
            "recall": metrics.share(flagged[is_positive]),
            "fpr": metrics.share(flagged[~is_positive]),
            "threshold": thresholds[0] if len(rounds) == 1 else np.nan,
        }

    def _threshold(self, fit: Round, outcome: Outcome) -> float:
        data, role = self.experiment.design.data, calibrating_role(self.settings)
        negatives = np.zeros(0)
        if role in fit.positions:
            negatives = outcome.predictions[role].score[data.labels.values[fit.positions[role]] != data.positive]
        return threshold_for(negatives, self.settings)

    def _positions(self, role: str) -> np.ndarray:
        return np.concatenate([fit.positions[role] for fit in self.experiment.rounds])

    def _gathered(self, outcomes: Sequence[Outcome], role: str, values: np.ndarray) -> Prediction:
        parts = [outcome.predictions[role] for outcome in outcomes]
        if self.experiment.design.data.labels.kind == "class":
            pairs = zip(self.experiment.rounds, parts, strict=True)
            parts = [part._replace(predicted=fit.classes(values)[part.predicted]) for fit, part in pairs]
        return Prediction.joined(parts)

    @cached_property
    def _bootstrap(self) -> metrics.Bootstrap:
        data = self.experiment.design.data
        if (count := len(np.unique(data.groups[self.positions]))) < _FEWEST_TRUSTED_GROUPS:
            effect = "missing" if count < metrics.FEWEST_BOOTSTRAP_GROUPS else "likely too narrow"
            notify(
                f"Warning: {data.task.name} is tested on only {count} texts or groups, so its intervals are {effect}."
            )
        return metrics.Bootstrap(data.groups[self.positions], self.experiment.design.seed)

    @cached_property
    def _unseen(self) -> np.ndarray:
        types, rounds = self.experiment.design.data.types, self.experiment.rounds
        return np.concatenate(
            [~np.isin(types[fit.positions[self.role]], types[fit.positions[TRAIN]]) for fit in rounds]
        )

    @cached_property
    def _baselines(self) -> dict[str, float]:
        data, rounds = self.experiment.design.data, self.experiment.rounds
        values = data.labels.values.reshape(len(data.types), -1).astype(np.int64)
        baselines: dict[str, float] = {
            "n_classes": len(rounds[0].classes(values[:, 0])) if data.labels.kind == "class" else values.shape[1]
        }
        for name, types in (("majority_accuracy", np.zeros_like(data.types)), ("type_accuracy", data.types)):
            guesses = [
                np.stack([_usual_label(column, types, fit.positions[TRAIN]) for column in values.T], axis=1)[
                    fit.positions[self.role]
                ]
                for fit in rounds
            ]
            baselines[name] = metrics.share(np.concatenate(guesses) == values[self.positions])
        return baselines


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


def _main_metric(kind: str, truth: np.ndarray, predicted: np.ndarray) -> float:
    return metrics.r2(truth, predicted) if kind == "number" else metrics.share(truth == predicted)


def _usual_label(labels: np.ndarray, types: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Each example's type's most frequent label in train. Ties and unseen types go to the commoner label."""
    overall = np.bincount(labels[train])
    pairs, counts = np.unique(types[train] * len(overall) + labels[train], return_counts=True)
    table = pd.DataFrame({"type": pairs // len(overall), "label": pairs % len(overall), "count": counts})
    best = table.iloc[np.lexsort([-overall[table["label"]], -counts])].drop_duplicates("type")
    usual = np.full(types.max() + 1, overall.argmax())
    usual[best["type"]] = best["label"]
    return usual[types]
