"""Measures the description length of a task's labels for `--mdl`, by the online code of Voita and Titov (2020).

The training labels are sent in portions. The first is sent with the uniform code, and each further one is coded by a
probe that was fitted on all before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from actstore.groups import blocks
from actstore.probes.data.splits import random_for
from actstore.probes.fitting.kinds import Probe
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Target, Work
from actstore.probes.methods.finding import apply_of, jobs_of
from actstore.query.reading.features import Subset

PORTION_ENDS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1)  # as shares of train
_INVERSE_TEMPERATURES = np.geomspace(0.01, 100, 33)
_SMOOTHINGS = np.geomspace(1e-5, 1, 21)
_MAX_TUNING_ROWS = 4096
_ROWS_AT_ONCE = 2048


def with_description_length(
    probe: Probe, work: Work, fit: Callable[..., list[FitResult]], *shares: Any
) -> list[FitResult]:
    """Run the job `fit(*shares)`, and add `description_length` and `compression` to the results of its real tasks."""
    results = fit(*shares)
    real_results = [result for result in results if work.targets[result.target].control_of is None]
    for index in {result.target for result in real_results}:
        target = work.targets[index]
        target_results = [result for result in real_results if result.target == index]
        fitted_layers = {result.layer for result in target_results}
        layers = [features for features in work.layers if features.layer in fitted_layers]
        bits = _code_lengths(probe, replace(work, layers=layers, targets=[target], spread=1, n_workers=1))
        uniform_length = len(target.train) * np.log2(target.n_outputs)
        for result in target_results:
            length = bits[result.layer, result.view]
            result.details |= {"description_length": length, "compression": uniform_length / length}
    return results


def _code_lengths(probe: Probe, work: Work) -> dict[tuple[int, int], float]:
    """Return, by layer and view, the bits that the online code needs for the training labels of the work's target."""
    (target,) = work.targets
    train = work.subsets[TRAIN]
    validation = work.subsets[VALIDATION]
    order = random_for(target.seed, "online code").permutation(len(train))
    portion_bounds = sorted({0, *(max(1, round(share * len(order))) for share in PORTION_ENDS)})
    bits = {(features.layer, view): 0.0 for features in work.layers for view in range(features.views)}
    for start, stop in pairwise(portion_bounds):
        sent = np.sort(order[:start])
        portion = np.sort(order[start:stop])
        classes = np.unique(target.train[sent])
        if len(classes) < 2:  # no probe can be fitted yet
            for key in bits:
                bits[key] += len(portion) * np.log2(target.n_outputs)
            continue

        renumbered = _keep_classes(target, classes)
        sent_target = replace(renumbered, train=renumbered.train[sent], keep_weights=True)
        sent_work = replace(work, subsets={TRAIN: train.take(sent), VALIDATION: validation}, targets=[sent_target])
        validation_labels = np.asarray(renumbered.validation)
        tuning_rows = np.unique(np.linspace(0, len(validation_labels) - 1, _MAX_TUNING_ROWS).astype(int))
        for job in jobs_of(probe, sent_work):
            for result in job.finish():
                coder = _Coder(probe, work, result, validation.take(tuning_rows), validation_labels[tuning_rows])
                bits[result.layer, result.view] += coder.bits(train.take(portion), renumbered.train[portion])
    return bits


def _keep_classes(target: Target, classes: np.ndarray) -> Target:
    """Return the target with these classes numbered from 0, and with the label -1 for all others."""
    new_number = np.full(target.n_outputs + 1, -1)  # the last entry is for labels that are -1 already
    new_number[classes] = np.arange(len(classes))
    return replace(
        target,
        n_outputs=len(classes),
        train=new_number[target.train],
        validation=new_number[np.asarray(target.validation)],
        positive=int(new_number[target.positive]) if target.positive in classes else None,
    )


class _Coder:
    """Turns any probe's scores into probabilities, and so into code lengths.

    The probabilities are a softmax with a temperature, smoothed toward the uniform distribution over all the task's
    classes. A class that the probe never saw gets only its part of the smoothing.
    """

    def __init__(self, probe: Probe, work: Work, result: FitResult, validation: Subset, labels: np.ndarray) -> None:
        """Choose the temperature and the smoothing that code these validation labels in the fewest bits."""
        self._probe = probe
        self._result = result
        self._n_classes = work.targets[0].n_outputs
        if work.below:
            self._layers = [features for features in work.below if features.layer <= result.layer]
        else:
            self._layers = [features for features in work.layers if features.layer == result.layer]
        scores = np.concatenate([self._scores(validation.take(rows)) for rows in blocks(len(labels), _ROWS_AT_ONCE)])
        typical_spread = np.median(scores.std(axis=1)) or 1
        inverse_temperatures = _INVERSE_TEMPERATURES / typical_spread
        lengths = [self._lengths(scores * factor, labels, _SMOOTHINGS) for factor in inverse_temperatures]
        best_temperature, best_smoothing = np.unravel_index(np.argmin(lengths), np.shape(lengths))
        self._inverse_temperature = inverse_temperatures[best_temperature]
        self._smoothing = _SMOOTHINGS[best_smoothing]

    def bits(self, subset: Subset, labels: np.ndarray) -> float:
        """Return the code length of these rows' labels."""
        by_block = []
        for rows in blocks(len(labels), _ROWS_AT_ONCE):
            logits = self._scores(subset.take(rows)) * self._inverse_temperature
            by_block.append(self._lengths(logits, labels[rows], [self._smoothing]).item())
        return sum(by_block)

    def _scores(self, subset: Subset) -> np.ndarray:
        """Return the probe's `(rows, classes)` scores."""
        apply = apply_of(self._probe)
        return apply(self._result.weights, self._layers, subset, self._result.view).astype(np.float64)

    def _lengths(self, logits: np.ndarray, labels: np.ndarray, smoothings: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the labels' code length in bits for each smoothing, which is the uniform distribution's weight."""
        unnormalised = np.exp(logits - logits.max(axis=1, keepdims=True))
        softmax_of_label = unnormalised[np.arange(len(labels)), labels] / unnormalised.sum(axis=1)
        softmax_of_label = np.where(labels >= 0, softmax_of_label, 0)
        lengths = []
        for smoothing in smoothings:
            probabilities = (1 - smoothing) * softmax_of_label + smoothing / self._n_classes
            lengths.append(-np.log2(probabilities).sum())
        return np.array(lengths)
