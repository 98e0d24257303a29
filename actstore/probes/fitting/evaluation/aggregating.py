"""Combines the scores of a text's subwords or words into one score for the text, as `--unit` needs.

In this module, a part is a subword or a word. Arrays of parts run text after text, and `sizes` says how many parts
each text has. No text may be empty.
"""

from dataclasses import replace

import numpy as np

from actstore.probes.fitting.evaluation.scoring import calibration_role, threshold_for
from actstore.probes.fitting.experiments.experiment import Experiment, Round
from actstore.probes.fitting.problem import VALIDATION, FitResult, ProbeOutput
from actstore.probes.settings import AGGREGATES, DEFAULT_WINDOW, ProbeSettings
from actstore.results import metrics


def aggregate_scores(scores: np.ndarray, sizes: np.ndarray, how: str, window: int | None) -> np.ndarray:
    """Return each text's score: the `mean` or the `max` of its parts' scores, or their highest mean in a `window`."""
    starts = np.cumsum(sizes) - sizes
    if how == "mean":
        return np.add.reduceat(scores, starts) / sizes
    if how == "window":
        scores = _window_means(scores, sizes, starts, window or DEFAULT_WINDOW)
    return np.maximum.reduceat(scores, starts)


def aggregate_prediction(
    parts: ProbeOutput, sizes: np.ndarray, how: str, window: int | None, positive: int | None, cutoff: float | None
) -> ProbeOutput:
    """Turn a prediction for each part into one for each text.

    `cutoff` is for two classes: a text is positive if its aggregated score is above it. Without one, a text gets the
    class that most of its parts have, or each property of a set that over half of them have.
    """
    score = aggregate_scores(parts.score, sizes, how, window)
    is_regression = parts.predicted.dtype.kind == "f"
    if is_regression:
        return ProbeOutput(score, score)
    is_set = parts.predicted.ndim == 2
    if is_set:
        votes = np.add.reduceat(parts.predicted, np.cumsum(sizes) - sizes, dtype=np.int64)
        return ProbeOutput(2 * votes > sizes[:, None], score)
    if cutoff is not None and positive is not None:
        negative = 1 - positive
        return ProbeOutput(np.where(score > cutoff, positive, negative).astype(np.int32), score)
    n_texts = len(sizes)
    n_classes = parts.predicted.max() + 1
    text_of_part = np.repeat(np.arange(n_texts), sizes)
    votes = np.bincount(text_of_part * n_classes + parts.predicted, minlength=n_texts * n_classes)
    return ProbeOutput(votes.reshape(n_texts, n_classes).argmax(axis=1).astype(np.int32), score)


def aggregate_fit_result(
    result: FitResult, experiment: Experiment, fold: Round, settings: ProbeSettings, is_control: bool
) -> FitResult:
    """Return the result of a probe that was fitted on parts, with a prediction for each text in their place.

    Its description gains thresholds and cutoffs for every aggregate, so that the saved probe can be used with any.
    """
    data = experiment.design.data
    positive = None
    thresholds = {}
    cutoffs = {}
    if data.positive is not None and not is_control:
        classes = fold.classes(data.labels.values).tolist()
        positive = classes.index(data.positive)
        is_positive = data.labels.values == data.positive
        thresholds = _thresholds(result, fold, is_positive, settings)
        if len(classes) == 2:
            cutoffs = _cutoffs(result, fold, is_positive, settings)

    how = settings.aggregate or "mean"
    predictions = {
        role: aggregate_prediction(parts, fold.part_sizes[role], how, settings.window, positive, cutoffs.get(how))
        for role, parts in result.predictions.items()
    }
    description = result.description | {
        "unit": settings.unit,
        "aggregate": how,
        "window": settings.window or DEFAULT_WINDOW,
        "cutoffs": cutoffs,
        "thresholds": thresholds,
    }
    return replace(result, predictions=predictions, description=description)


def _thresholds(result: FitResult, fold: Round, is_positive: np.ndarray, settings: ProbeSettings) -> dict[str, float]:
    """Return the thresholds that keep false positives at `--fpr`: for single parts, and for each aggregate.

    Any that has too few negative examples to set it is left out. `is_positive` covers every example of the design.
    """
    role = calibration_role(settings)
    if role not in result.predictions:
        return {}
    part_scores = result.predictions[role].score
    sizes = fold.part_sizes[role]
    is_negative = ~is_positive[fold.positions[role]]
    thresholds = {str(settings.unit): threshold_for(part_scores[np.repeat(is_negative, sizes)], settings)}
    for how in AGGREGATES:
        text_scores = aggregate_scores(part_scores, sizes, how, settings.window)
        thresholds[how] = threshold_for(text_scores[is_negative], settings)
    return {name: threshold for name, threshold in thresholds.items() if not np.isnan(threshold)}


def _cutoffs(result: FitResult, fold: Round, is_positive: np.ndarray, settings: ProbeSettings) -> dict[str, float]:
    """Return, for each aggregate, the score that best separates the two classes of the validation texts."""
    part_scores = result.predictions[VALIDATION].score
    cutoffs = {}
    for how in AGGREGATES:
        text_scores = aggregate_scores(part_scores, fold.part_sizes[VALIDATION], how, settings.window)
        cutoffs[how] = metrics.best_cutoff(is_positive[fold.positions[VALIDATION]], text_scores)
    return cutoffs


def _window_means(scores: np.ndarray, sizes: np.ndarray, starts: np.ndarray, window: int) -> np.ndarray:
    """Return the mean of the `window` scores that end at each part, or -inf if they would start before its text.

    A text that is shorter than the window is one window.
    """
    cumulative = np.append(0, np.cumsum(scores))
    widths = np.repeat(np.minimum(sizes, window), sizes)
    window_stops = np.arange(1, len(scores) + 1)
    window_starts = window_stops - widths
    means = (cumulative[window_stops] - cumulative[window_starts.clip(0)]) / widths
    is_within_text = window_starts >= np.repeat(starts, sizes)
    return np.where(is_within_text, means, -np.inf)
