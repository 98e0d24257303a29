"""Description length by the online code of Voita and Titov (2020).

The first labels are sent as they are. Each further share is coded by a probe that was fitted on all before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from actstore.groups import blocks
from actstore.probes.data.splits import random_for
from actstore.probes.fitting.kinds import Probe
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Work
from actstore.probes.methods.finding import apply_of, jobs_of
from actstore.query.reading.features import Subset

SHARES = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1)
_SHARPNESS, _DOUBTS = np.geomspace(0.01, 100, 33), np.geomspace(1e-5, 1, 21)
_MOST_CALIBRATING, _ROWS_AT_ONCE = 4096, 2048


def with_description_length(
    probe: Probe, work: Work, fit: Callable[..., list[FitResult]], *shares: Any
) -> list[FitResult]:
    """Runs a job, and adds the columns to the outcomes of its real tasks."""
    outcomes = fit(*shares)
    real = [outcome for outcome in outcomes if work.targets[outcome.target].control_of is None]
    for index in {outcome.target for outcome in real}:
        target, of_target = work.targets[index], [outcome for outcome in real if outcome.target == index]
        layers = [features for features in work.layers if features.layer in {outcome.layer for outcome in of_target}]
        bits = _code_lengths(probe, replace(work, layers=layers, targets=[target], spread=1, n_workers=1))
        for outcome in of_target:
            length = bits[outcome.layer, outcome.view]
            uniform = len(target.train) * np.log2(target.n_outputs)
            outcome.details |= {"description_length": length, "compression": uniform / length}
    return outcomes


def _code_lengths(probe: Probe, work: Work) -> dict[tuple[int, int], float]:
    """In bits, by layer and view."""
    (target,), train = work.targets, work.subsets[TRAIN]
    order, uniform = random_for(target.seed, "online code").permutation(len(train)), np.log2(target.n_outputs)
    ends = sorted({0, *(max(1, round(share * len(order))) for share in SHARES)})
    places = [(features.layer, view) for features in work.layers for view in range(features.views)]
    bits = dict.fromkeys(places, 0.0)
    for known, stop in pairwise(ends):
        sent, coded = np.sort(order[:known]), np.sort(order[known:stop])
        if len(classes := np.unique(target.train[sent])) < 2:
            bits = {place: length + len(coded) * uniform for place, length in bits.items()}
            continue
        numbers = np.full(target.n_outputs + 1, -1)  # the last is for -1, a class that train lacks
        numbers[classes] = np.arange(len(classes))
        labels, held_out = numbers[target.train], numbers[np.asarray(target.validation)]
        positive = int(numbers[target.positive]) if target.positive in classes else None
        smaller = replace(target, n_outputs=len(classes), train=labels[sent], validation=held_out, positive=positive)
        subsets = {TRAIN: train.take(sent), VALIDATION: work.subsets[VALIDATION]}
        some = np.unique(np.linspace(0, len(held_out) - 1, _MOST_CALIBRATING).astype(int))
        for job in jobs_of(probe, replace(work, subsets=subsets, targets=[replace(smaller, keep_weights=True)])):
            for outcome in job.finish():
                coder = _Coder(probe, work, outcome, subsets[VALIDATION].take(some), held_out[some])
                bits[outcome.layer, outcome.view] += coder.bits(train.take(coded), labels[coded])
    return bits


class _Coder:
    """Makes probabilities of any probe's scores: a softmax mixed with the uniform code, both tuned on validation."""

    def __init__(self, probe: Probe, work: Work, outcome: FitResult, validation: Subset, labels: np.ndarray) -> None:
        self._probe, self._outcome, self._classes = probe, outcome, work.targets[0].n_outputs
        self._layers = [lower for lower in work.below if lower.layer <= outcome.layer]
        self._layers = self._layers or [layer for layer in work.layers if layer.layer == outcome.layer]
        scores = np.concatenate([self._scores(validation.take(rows)) for rows in blocks(len(labels), _ROWS_AT_ONCE)])
        sharpness = _SHARPNESS / (np.median(scores.std(axis=1)) or 1)
        lengths = [self._lengths(scores * factor, labels, _DOUBTS) for factor in sharpness]
        sharpest, doubt = np.unravel_index(np.argmin(lengths), np.shape(lengths))
        self._sharpness, self._doubt = sharpness[sharpest], _DOUBTS[[doubt]]

    def bits(self, subset: Subset, labels: np.ndarray) -> float:
        return sum(
            self._lengths(self._scores(subset.take(rows)) * self._sharpness, labels[rows], self._doubt).item()
            for rows in blocks(len(labels), _ROWS_AT_ONCE)
        )

    def _scores(self, subset: Subset) -> np.ndarray:
        return apply_of(self._probe)(self._outcome.weights, self._layers, subset, self._outcome.view).astype(np.float64)

    def _lengths(self, scores: np.ndarray, labels: np.ndarray, doubts: Sequence[float] | np.ndarray) -> np.ndarray:
        """For each share of the uniform code."""
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        shares = np.where(labels >= 0, odds[np.arange(len(labels)), labels] / odds.sum(axis=1), 0)
        return np.array([-np.log2((1 - doubt) * shares + doubt / self._classes).sum() for doubt in doubts])
