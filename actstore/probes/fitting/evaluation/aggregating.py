"""From the scores of a text's subwords or words to the text's own."""

from dataclasses import replace

import numpy as np

from actstore.probes.fitting.evaluation.scoring import calibrating_role, threshold_for
from actstore.probes.fitting.experiments.experiment import Experiment, Round
from actstore.probes.fitting.problem import VALIDATION, FitResult, Prediction
from actstore.probes.settings import AGGREGATES, DEFAULT_WINDOW, ProbeSettings
from actstore.results import metrics


def aggregated(scores: np.ndarray, sizes: np.ndarray, how: str, window: int | None) -> np.ndarray:
    """No text may be empty. One that is shorter than the window has its mean."""
    starts, window = np.cumsum(sizes) - sizes, window or DEFAULT_WINDOW
    if how == "mean":
        return np.add.reduceat(scores, starts) / sizes
    if how == "window":
        totals, ends = np.append(0, np.cumsum(scores)), np.arange(1, len(scores) + 1)
        widths, firsts = np.repeat(np.minimum(sizes, window), sizes), np.repeat(starts, sizes)
        scores = np.where(ends - widths >= firsts, (totals[ends] - totals[(ends - widths).clip(0)]) / widths, -np.inf)
    return np.maximum.reduceat(scores, starts)


def of_texts(
    parts: Prediction, sizes: np.ndarray, how: str, window: int | None, positive: int | None, cutoff: float | None
) -> Prediction:
    """With a `cutoff`, there are two classes and it decides between them. Otherwise classes and sets are voted on."""
    score, owners = aggregated(parts.score, sizes, how, window), np.repeat(np.arange(len(sizes)), sizes)
    if parts.predicted.dtype.kind == "f":
        return Prediction(score, score)
    if parts.predicted.ndim == 2:
        votes = np.add.reduceat(parts.predicted, np.cumsum(sizes) - sizes, dtype=np.int64)
        return Prediction(2 * votes > sizes[:, None], score)
    if cutoff is not None and positive is not None:
        return Prediction(np.where(score > cutoff, positive, 1 - positive).astype(np.int32), score)
    count = parts.predicted.max() + 1
    votes = np.bincount(owners * count + parts.predicted, minlength=len(sizes) * count).reshape(len(sizes), count)
    return Prediction(votes.argmax(axis=1).astype(np.int32), score)


def over_texts(
    outcome: FitResult, experiment: Experiment, fit: Round, settings: ProbeSettings, is_control: bool
) -> FitResult:
    """With a prediction for each text, and a threshold and a cutoff for every way to use the probe."""
    data, parts, sizes = experiment.design.data, outcome.predictions, fit.part_sizes
    thresholds, cutoffs, positive = {}, {}, None
    if data.positive is not None and not is_control:
        classes, role = fit.classes(data.labels.values).tolist(), calibrating_role(settings)
        positive, is_positive = classes.index(data.positive), data.labels.values == data.positive
        if role in parts:
            is_negative = ~is_positive[fit.positions[role]]
            thresholds[str(settings.unit)] = threshold_for(
                parts[role].score[np.repeat(is_negative, sizes[role])], settings
            )
        for how in AGGREGATES:
            if role in parts:
                scores = aggregated(parts[role].score, sizes[role], how, settings.window)
                thresholds[how] = threshold_for(scores[is_negative], settings)
            if len(classes) == 2:
                scores = aggregated(parts[VALIDATION].score, sizes[VALIDATION], how, settings.window)
                cutoffs[how] = metrics.best_cutoff(is_positive[fit.positions[VALIDATION]], scores)
    how = settings.aggregate or "mean"
    predictions = {
        role: of_texts(parts[role], sizes[role], how, settings.window, positive, cutoffs.get(how)) for role in parts
    }
    about = {"unit": settings.unit, "aggregate": how, "window": settings.window or DEFAULT_WINDOW, "cutoffs": cutoffs}
    about["thresholds"] = {name: value for name, value in thresholds.items() if not np.isnan(value)}
    return replace(outcome, predictions=predictions, description=outcome.description | about)
