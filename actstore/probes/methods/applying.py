"""Scores a fitted probe with the same function that later runs it from its saved arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from actstore.groups import blocks
from actstore.probes.fitting.problem import FitResult, Prediction, Work, predict_from_scores
from actstore.query.reading.features import LayerFeatures, Subset

T = TypeVar("T")
Apply = Callable[[Mapping[str, np.ndarray], Sequence[LayerFeatures], Subset, int], np.ndarray]
_ROWS_AT_ONCE = 512


def scores_in_blocks(score: Callable[[Subset], T], subset: Subset) -> Iterator[T]:
    return (score(subset.take(rows)) for rows in blocks(len(subset), _ROWS_AT_ONCE))


def predict(
    score: Callable[[Subset], np.ndarray], subset: Subset, kind: str, positive: int | None, cutoff: float = 0.0
) -> Prediction:
    return Prediction.joined(
        [predict_from_scores(scores, kind, positive, cutoff) for scores in scores_in_blocks(score, subset)]
    )


def outcome_of(
    work: Work, layers: Sequence[LayerFeatures], view: int, index: int, arrays: dict[str, np.ndarray], apply: Apply
) -> FitResult:
    target = work.targets[index]
    outcome = FitResult(layers[-1].layer, view, index, weights=arrays if target.keep_weights else None)
    for role, subset in work.subsets.items():
        if target.is_scored_on(role):
            outcome.predictions[role] = predict(
                lambda block: apply(arrays, layers, block, view), subset, target.kind, target.positive
            )
    return outcome
