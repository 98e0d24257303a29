"""The `mix` probe: a perceptron on the scalar mix `gamma * sum(softmax(s)[l] * layer[l])`, with `gamma` and `s` learnt.

The result at a layer mixes that layer and all below it, so the last layer's is the full mix. The mixes for all layers
train together, each as one member of a batched model (see `training.py`). `bilstm.py` mixes layers with this code too.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from actstore.compute.jobs import Job
from actstore.probes.fitting.problem import TRAIN, FitResult, Work
from actstore.probes.methods import mlp
from actstore.probes.methods.applying import Apply, evaluate_probe
from actstore.probes.methods.inputs import BUFFER_BYTES, BatchLoader, Buffer, read_parts
from actstore.probes.methods.training import TrainedNetwork, Weights, train_networks
from actstore.query.reading.features import LayerFeatures, Subset, combine

LAYERS_PER_BUFFER = 4  # a buffer of all the layers may be as large as this many buffers of one layer


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    """Yield one job for all layers, since their mixes read the same rows."""
    yield Job(partial(_fit, work), memory=3 * LAYERS_PER_BUFFER * BUFFER_BYTES, uses_every_core=True)


def apply(
    arrays: Mapping[str, np.ndarray], layers: Sequence[LayerFeatures], subset: Subset, view: int = 0
) -> np.ndarray:
    """Return the `(examples, outputs)` scores of a saved probe. A pair's spans are mixed first, and then combined."""
    mixed = apply_saved_mix(arrays, read_parts(layers, subset).values).numpy()
    features = combine(np, np.split(mixed, len(subset.parts), axis=1))
    return mlp.from_hidden(arrays, mlp.to_hidden(arrays, features))


def initial_mixing_weights(n_layers: int) -> Weights:
    """Return the logits `s` and the scale `gamma` of a mix that is the plain mean of the layers."""
    return {"mixing": torch.zeros(n_layers), "mixing_scale": torch.ones(1)}


def mix_layers(weights: Weights, values: torch.Tensor, top_layers: torch.Tensor) -> torch.Tensor:
    """Mix `(layers, rows, width)` values into `(members, targets, rows, width)`, in training.

    `top_layers` has, for each member, the index in `values` of the highest layer that it may use.
    """
    is_above_top = torch.arange(len(values), device=values.device) > top_layers[:, None, None]
    layer_weights = weights["mixing"].masked_fill(is_above_top, -torch.inf).softmax(-1)
    return torch.tensordot(layer_weights * weights["mixing_scale"], values, 1)


def apply_saved_mix(arrays: Mapping[str, np.ndarray], values: torch.Tensor) -> torch.Tensor:
    """Standardise raw `(layers, rows, width)` values and mix them into `(rows, width)`, with a saved probe's arrays."""
    standardised = (values - torch.tensor(arrays["mean"])) / torch.tensor(arrays["scale"])
    layer_weights = torch.tensor(arrays["layer_weights"]) * torch.tensor(arrays["gamma"])
    return torch.tensordot(layer_weights, standardised, 1)


def evaluate_mix(
    work: Work, layers: Sequence[LayerFeatures], train: BatchLoader, trained: TrainedNetwork, apply: Apply
) -> FitResult:
    """Convert a trained network's mix into the arrays that are saved, and evaluate the probe with `apply`.

    `layers` are those that this network mixed, which are the first of those that `train` read.
    """
    n_layers = len(layers)
    arrays = dict(trained.weights)
    layer_weights = torch.from_numpy(arrays.pop("mixing")[:n_layers]).softmax(0).numpy()
    arrays["layer_weights"] = layer_weights
    arrays["gamma"] = arrays.pop("mixing_scale")
    arrays["mean"] = train.mean[:n_layers].cpu().numpy()
    arrays["scale"] = train.scale[:n_layers].cpu().numpy()
    result = evaluate_probe(work, layers, 0, trained.target, arrays, apply)
    result.details |= trained.details
    if work.below:  # plain `bilstm` has a mix of one layer, which is not worth reporting
        result.mixing = {features.layer: float(weight) for features, weight in zip(layers, layer_weights, strict=True)}
    return result


def _fit(work: Work) -> list[FitResult]:
    """Train and evaluate, for each of `work.layers` and each target, the mix of that layer and those below it."""
    hyperparameters = mlp.hyperparameters_for(work.settings)
    subset = work.subsets[TRAIN]
    lowest = work.below[0]
    # This goes by the model's depth, so that a layer's batches do not depend on which other layers are asked for.
    example_bytes = 4 * len(subset.parts) * lowest.vector_width * work.depth / LAYERS_PER_BUFFER
    train, validation = BatchLoader.for_training(
        work, work.below, read_parts, example_bytes, hyperparameters.standardise
    )
    top_layers = [features.layer - lowest.layer for features in work.layers]
    network = _MixNetwork(
        torch.tensor(top_layers, device=train.device), len(subset.parts), lowest.width(subset), hyperparameters.hidden
    )
    results = []
    for trained in train_networks(work, network, len(top_layers), train, validation, hyperparameters):
        mixed_layers = work.below[: top_layers[trained.member] + 1]
        results.append(evaluate_mix(work, mixed_layers, train, trained, apply))
    return results


@dataclass(frozen=True)
class _MixNetwork:
    """A scalar mix and a perceptron, as `training.Network` describes a network."""

    top_layers: torch.Tensor  # for each member, the index of the highest layer that it mixes
    n_parts: int  # 2 for pairs, and otherwise 1
    width: int  # of the perceptron's input
    hidden: int

    def initial_weights(self, n_outputs: int) -> Weights:
        n_layers = int(self.top_layers.max()) + 1
        return mlp.perceptron_weights(self.width, self.hidden, n_outputs) | initial_mixing_weights(n_layers)

    def __call__(
        self, weights: Weights, buffer: Buffer, rows: torch.Tensor, members: torch.Tensor, training: bool
    ) -> torch.Tensor:
        """Return a batch's `(members, targets, rows, outputs)` scores."""
        mixed = mix_layers(weights, buffer.values.index_select(1, rows), self.top_layers[members])
        vectors_by_part = list(mixed.flatten(0, 2).chunk(self.n_parts, 1))
        features = combine(torch, vectors_by_part).unflatten(0, mixed.shape[:3])
        return mlp.output_layer(weights, weights["hidden_weight"] @ features.mT)
