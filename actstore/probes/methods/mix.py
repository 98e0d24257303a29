"""Scalar mixing: a perceptron on `gamma * sum(softmax(s)[l] * layer[l])`, with `gamma` and `s` learnt.

The result at a layer mixes that layer and all below it, so the last layer's is the full mix.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from actstore.compute.jobs import Job
from actstore.probes.fitting.problem import TRAIN, FitResult, Work
from actstore.probes.methods import mlp
from actstore.probes.methods.applying import Apply, outcome_of
from actstore.probes.methods.inputs import BUFFER_BYTES, Holding, Inputs, read_parts
from actstore.probes.methods.training import Trained, Weights, train_all
from actstore.query.reading.features import LayerFeatures, Subset, combine

LAYERS_PER_HOLDING = 4  # a holding of all the layers may be as large as this many holdings of one


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    yield Job(partial(_fit, work), memory=3 * LAYERS_PER_HOLDING * BUFFER_BYTES, uses_every_core=True)


def apply(
    arrays: Mapping[str, np.ndarray], layers: Sequence[LayerFeatures], subset: Subset, view: int = 0
) -> np.ndarray:
    mixed = mixed_values(arrays, read_parts(layers, subset).values).numpy()
    return mlp.from_hidden(arrays, mlp.to_hidden(arrays, combine(np, np.split(mixed, len(subset.parts), axis=1))))


def mixing_weights(n_layers: int) -> Weights:
    return {"mixing": torch.zeros(n_layers), "mixing_scale": torch.ones(1)}


def mix(weights: Weights, values: torch.Tensor, tops: torch.Tensor) -> torch.Tensor:
    """From `(layers, rows, width)` to `(members, targets, rows, width)`. Each member sees layers up to its top."""
    unseen = torch.arange(len(values), device=values.device) > tops[:, None, None]
    shares = weights["mixing"].masked_fill(unseen, -torch.inf).softmax(-1)
    return torch.tensordot(shares * weights["mixing_scale"], values, 1)


def mixed_values(arrays: Mapping[str, np.ndarray], values: torch.Tensor) -> torch.Tensor:
    """What `mix` gave in training, from raw activations and a saved probe."""
    mean, scale, shares, gamma = (torch.tensor(arrays[name]) for name in ("mean", "scale", "layer_weights", "gamma"))
    return torch.tensordot(shares * gamma, (values - mean) / scale, 1)


def mixed_outcome(
    work: Work, layers: Sequence[LayerFeatures], train: Inputs, trained: Trained, apply: Apply
) -> FitResult:
    """`layers` are those that this network mixed: the first of those that were read."""
    arrays = dict(trained.weights)
    shares = torch.from_numpy(arrays.pop("mixing")[: len(layers)]).softmax(0).numpy()
    arrays |= {"layer_weights": shares, "gamma": arrays.pop("mixing_scale")}
    arrays |= {"mean": train.mean[: len(layers)].cpu().numpy(), "scale": train.scale[: len(layers)].cpu().numpy()}
    outcome = outcome_of(work, layers, 0, trained.target, arrays, apply)
    outcome.details |= trained.details
    outcome.mixing = (
        {features.layer: float(share) for features, share in zip(layers, shares, strict=True)} if work.below else {}
    )
    return outcome


def _fit(work: Work) -> list[FitResult]:
    schedule, subset = mlp.schedule_for(work.settings), work.subsets[TRAIN]
    # By the model's depth, so that a layer's batches do not depend on which other layers are asked for.
    row_bytes = 4 * len(subset.parts) * work.below[0].vector_width * work.depth / LAYERS_PER_HOLDING
    train, validation = Inputs.of(work, work.below, read_parts, row_bytes, schedule.standardise)
    tops = [features.layer - work.below[0].layer for features in work.layers]
    network = _Mix(
        torch.tensor(tops, device=train.device), len(subset.parts), work.below[0].width(subset), schedule.hidden
    )
    return [
        mixed_outcome(work, work.below[: tops[trained.member] + 1], train, trained, apply)
        for trained in train_all(work, network, len(tops), train, validation, schedule)
    ]


@dataclass(frozen=True)
class _Mix:
    tops: torch.Tensor
    parts: int
    width: int
    hidden: int

    def initial_weights(self, outputs: int) -> Weights:
        return mlp.perceptron_weights(self.width, self.hidden, outputs) | mixing_weights(int(self.tops.max()) + 1)

    def __call__(
        self, weights: Weights, holding: Holding, rows: torch.Tensor, members: torch.Tensor, training: bool
    ) -> torch.Tensor:
        mixed = mix(weights, holding.values.index_select(1, rows), self.tops[members])
        features = combine(torch, list(mixed.flatten(0, 2).chunk(self.parts, 1))).unflatten(0, mixed.shape[:3])
        return mlp.output_layer(weights, weights["hidden_weight"] @ features.mT)
