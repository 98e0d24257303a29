"""What the linear probes share: their fitted maps, running many of those over one read of the rows, and saving them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.probes.fitting.problem import TRAIN, FitResult, ProbeOutput, Target, Work, predict_from_scores
from actstore.probes.fitting.statistics.moments import Moments
from actstore.query.reading.features import FeatureBlock, LayerFeatures, Subset
from actstore.query.reading.outliers import find_outliers

K = TypeVar("K", bound=Hashable)
ViewAndTarget = tuple[int, int]  # a view of the layer, and an index into `Work.targets`


class Predictor(Protocol):
    """A fitted linear probe, with its arrays still on the backend."""

    def predict(self, values: Array, cache: dict[int, Array]) -> ProbeOutput:
        """Predict a block of rows, given the columns of every view.

        All predictors get the same `cache` for one block, so that they can share its centred or whitened values.
        """

    def weights(self) -> dict[str, np.ndarray]:
        """Return `weight` and `bias` such that the scores are `x @ weight.T + bias` for raw activations `x`."""


@dataclass(frozen=True)
class LinearMap:
    """A `Predictor` whose scores are `(x[:, columns] - origin) @ weight + bias`, in float64."""

    backend: ArrayBackend
    target: Target
    columns: slice
    origin: Array  # (width,). Maps that have the very same array centre a block only once
    weight: Array  # (width, outputs)
    bias: Array  # (outputs,)
    cutoff: float = 0.0  # for set labels, the score from which a property is predicted

    def predict(self, values: Array, cache: dict[int, Array]) -> ProbeOutput:
        if id(self.origin) not in cache:
            cache[id(self.origin)] = values[:, self.columns] - self.origin
        scores = cache[id(self.origin)] @ self.weight + self.bias
        return predict_from_scores(scores, self.target.kind, self.target.positive, self.cutoff, self.backend)

    def weights(self) -> dict[str, np.ndarray]:
        to_host = self.backend.to_host
        return uncentred_weights(to_host(self.weight).T, to_host(self.origin), to_host(self.bias))


def uncentred_weights(weight: np.ndarray, origin: np.ndarray, bias: np.ndarray) -> dict[str, np.ndarray]:
    """Rewrite `(x - origin) @ weight.T + bias` as a float32 `weight` and a float64 `bias` for `x` itself."""
    # The bias follows from the rounded weights, so that a large mean still cancels.
    rounded = np.ascontiguousarray(weight, np.float32)
    return {"weight": rounded, "bias": bias.astype(np.float64) - rounded @ origin.astype(np.float64)}


def add_class_means(backend: ArrayBackend, work: Work, moments: Moments, results: Iterable[FitResult]) -> None:
    """Add `class_means` to the kept weights of two-class probes. An edit along one is measured in their distance."""
    for result in results:
        target = work.targets[result.target]
        if result.weights and target.kind == "class" and target.n_outputs == 2:
            means = moments.class_means(result.target)
            columns = work.layers[0].columns(work.subsets[TRAIN], result.view)
            result.weights["class_means"] = backend.to_host(means[:, columns]).astype(np.float32)


def predict_all(predictors: Mapping[K, Predictor], blocks: Iterable[FeatureBlock]) -> dict[K, ProbeOutput]:
    """Run every predictor over one pass of the blocks, and return each one's prediction for all the rows."""
    by_block: dict[K, list[ProbeOutput]] = defaultdict(list)
    for block in blocks:
        cache: dict[int, Array] = {}
        for key, predictor in predictors.items():
            by_block[key].append(predictor.predict(block.values, cache))
    return {key: ProbeOutput.joined(predictions) for key, predictions in by_block.items()}


def evaluate_predictors(
    backend: ArrayBackend, work: Work, features: LayerFeatures, predictors: Mapping[ViewAndTarget, Predictor]
) -> dict[ViewAndTarget, FitResult]:
    """Run each predictor on every subset that its target is scored on, and count the outliers among those rows."""
    results = {}
    for (view, index), predictor in predictors.items():
        weights = predictor.weights() if work.targets[index].keep_weights else None
        results[view, index] = FitResult(features.layer, view, index, weights=weights)

    norms = []

    def read_and_note_norms(subset: Subset) -> Iterator[FeatureBlock]:
        for block in features.blocks(subset, backend):
            norms.append(backend.to_host(block.norms))
            yield block

    for role, subset in work.subsets.items():
        scored = {
            (view, index): predictor
            for (view, index), predictor in predictors.items()
            if work.targets[index].is_scored_on(role)
        }
        if scored:
            for key, prediction in predict_all(scored, read_and_note_norms(subset)).items():
                results[key].predictions[role] = prediction
    n_outliers = len(find_outliers(np.concatenate(norms))) if norms else 0
    for result in results.values():
        result.details["outlier_test_rows"] = n_outliers
    return results


def apply(
    arrays: Mapping[str, np.ndarray], layers: Sequence[LayerFeatures], subset: Subset, view: int = 0
) -> np.ndarray:
    """Return the `(rows, outputs)` scores of any saved linear probe, in float64."""
    values = layers[-1].read(subset)[:, layers[-1].columns(subset, view)]
    return values.astype(np.float64) @ arrays["weight"].T + arrays["bias"]
