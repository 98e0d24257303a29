"""Runs a fitted probe over rows, block by block. It is tested by the same `apply` that runs it once saved."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from actstore.groups import blocks
from actstore.probes.fitting.problem import FitResult, ProbeOutput, Work, predict_from_scores
from actstore.query.reading.features import LayerFeatures, Subset

T = TypeVar("T")
# A probe's `apply(arrays, layers, subset, view)`, which returns `(rows, outputs)` scores.
Apply = Callable[[Mapping[str, np.ndarray], Sequence[LayerFeatures], Subset, int], np.ndarray]
_ROWS_AT_ONCE = 512


def map_blocks(function: Callable[[Subset], T], subset: Subset) -> Iterator[T]:
    """Yield the result of `function` for each block of the subset's rows, so that few are in memory at once."""
    return (function(subset.take(rows)) for rows in blocks(len(subset), _ROWS_AT_ONCE))


def predict_in_blocks(
    score: Callable[[Subset], np.ndarray], subset: Subset, kind: str, positive: int | None, cutoff: float = 0.0
) -> ProbeOutput:
    """Predict every row of the subset, given a function that returns a block's `(rows, outputs)` scores."""
    by_block = [predict_from_scores(scores, kind, positive, cutoff) for scores in map_blocks(score, subset)]
    return ProbeOutput.joined(by_block)


def evaluate_probe(
    work: Work, layers: Sequence[LayerFeatures], view: int, index: int, arrays: dict[str, np.ndarray], apply: Apply
) -> FitResult:
    """Run the probe with the weights `arrays` on every subset that `work.targets[index]` is scored on.

    `layers` are those that it reads. The result counts as that of the last one.
    """
    target = work.targets[index]
    result = FitResult(layers[-1].layer, view, index, weights=arrays if target.keep_weights else None)

    def score(block: Subset) -> np.ndarray:
        return apply(arrays, layers, block, view)

    for role, subset in work.subsets.items():
        if target.is_scored_on(role):
            result.predictions[role] = predict_in_blocks(score, subset, target.kind, target.positive)
    return result
