"""Fitted linear maps, and running them over the rows that they are scored on."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.probes.fitting.problem import TRAIN, FitResult, Prediction, Target, Work, predict_from_scores
from actstore.probes.fitting.statistics.moments import Moments
from actstore.query.reading.features import FeatureBlock, LayerFeatures, Subset
from actstore.query.reading.outliers import find_outliers

K = TypeVar("K", bound=Hashable)


class Predictor(Protocol):
    def predict(self, values: Array, shared: dict[int, Array]) -> Prediction:
        """From a block of every view's columns. `shared` lasts for the block, for work that predictors can share."""

    def weights(self) -> dict[str, np.ndarray]:
        """`weight` and `bias` such that the scores are `x @ weight.T + bias` for raw activations `x`."""


@dataclass(frozen=True)
class LinearMap:
    """Scores are `(x[:, columns] - origin) @ weight + bias`, in float64."""

    backend: ArrayBackend
    target: Target
    columns: slice
    origin: Array
    weight: Array
    bias: Array
    cutoff: float = 0.0

    def predict(self, values: Array, shared: dict[int, Array]) -> Prediction:
        if id(self.origin) not in shared:
            shared[id(self.origin)] = values[:, self.columns] - self.origin
        scores = shared[id(self.origin)] @ self.weight + self.bias
        return predict_from_scores(scores, self.target.kind, self.target.positive, self.cutoff, self.backend)

    def weights(self) -> dict[str, np.ndarray]:
        weight, origin, bias = map(self.backend.to_host, (self.weight, self.origin, self.bias))
        return raw_weights(weight.T, origin, bias)


def raw_weights(weight: np.ndarray, origin: np.ndarray, bias: np.ndarray) -> dict[str, np.ndarray]:
    # The bias follows from the rounded weights, so that a large mean still cancels.
    rounded = np.ascontiguousarray(weight, np.float32)
    return {"weight": rounded, "bias": bias.astype(np.float64) - rounded @ origin.astype(np.float64)}


def keep_class_means(backend: ArrayBackend, work: Work, moments: Moments, outcomes: Iterable[FitResult]) -> None:
    """With the weights of a probe of two classes, since an edit along it is measured in their distance."""
    for outcome in outcomes:
        target = work.targets[outcome.target]
        if outcome.weights and (target.kind, target.n_outputs) == ("class", 2):
            means = moments.class_means(outcome.target)
            columns = work.layers[0].columns(work.subsets[TRAIN], outcome.view)
            outcome.weights["class_means"] = backend.to_host(means[:, columns]).astype(np.float32)


def predict_all(predictors: Mapping[K, Predictor], blocks: Iterable[FeatureBlock]) -> dict[K, Prediction]:
    parts: dict[K, list[Prediction]] = defaultdict(list)
    for block in blocks:
        shared: dict[int, Array] = {}
        for key, predictor in predictors.items():
            parts[key].append(predictor.predict(block.values, shared))
    return {key: Prediction.joined(blocks_of_key) for key, blocks_of_key in parts.items()}


def outcomes_of(
    backend: ArrayBackend, work: Work, features: LayerFeatures, predictors: Mapping[tuple[int, int], Predictor]
) -> dict[tuple[int, int], FitResult]:
    """Score predictors, which are keyed by view and target, on every subset but train."""
    outcomes = {
        (view, target): FitResult(features.layer, view, target, weights=predictor.weights() if keep else None)
        for (view, target), predictor in predictors.items()
        for keep in [work.targets[target].keep_weights]
    }
    norms = []

    def read(subset: Subset) -> Iterator[FeatureBlock]:
        for block in features.blocks(subset, backend):
            norms.append(backend.to_host(block.norms))
            yield block

    for role, subset in work.subsets.items():
        if wanted := {
            key: predictor for key, predictor in predictors.items() if work.targets[key[1]].is_scored_on(role)
        }:
            for key, prediction in predict_all(wanted, read(subset)).items():
                outcomes[key].predictions[role] = prediction
    massive = len(find_outliers(np.concatenate(norms))) if norms else 0
    for outcome in outcomes.values():
        outcome.details["outlier_test_rows"] = massive
    return outcomes


def apply(
    arrays: Mapping[str, np.ndarray], layers: Sequence[LayerFeatures], subset: Subset, view: int = 0
) -> np.ndarray:
    values = layers[-1].read(subset)[:, layers[-1].columns(subset, view)]
    return values.astype(np.float64) @ arrays["weight"].T + arrays["bias"]
