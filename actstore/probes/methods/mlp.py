"""The `mlp` probe: a perceptron with one hidden layer of ReLU units.

The probes of several layers, heads and control tasks train as one batched model. Each view of each layer is one of its
members (see `training.py`).
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from actstore.compute.jobs import Job
from actstore.compute.onednn import weighted_sums
from actstore.groups import blocks
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Work
from actstore.probes.methods.applying import evaluate_probe
from actstore.probes.methods.inputs import BUFFER_BYTES, BatchLoader, Buffer, read_features
from actstore.probes.methods.linear import uncentred_weights
from actstore.probes.methods.training import Hyperparameters, Weights, linear_weights, train_networks
from actstore.probes.settings import ProbeSettings
from actstore.query.reading.features import LayerFeatures, Subset

DEFAULTS = Hyperparameters(
    hidden=64, batch_size=None, learning_rate=1e-3, weight_decay=0.01, patience=5, epochs=100, standardise=True
)
_JOB_BYTES = 1400 << 20


def hyperparameters_for(settings: ProbeSettings) -> Hyperparameters:
    """Return the defaults, overridden by the user's settings. `--paper` turns standardising off."""
    return replace(DEFAULTS, standardise=not settings.paper).with_settings(settings)


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    """Make a job for each group of layers that train together."""
    return (Job(partial(fit, group), memory=_JOB_BYTES, uses_every_core=True) for group in in_groups_of_layers(work))


def in_groups_of_layers(work: Work) -> Iterator[Work]:
    """Split the work into groups of as many layers as fit in one job's memory, or fewer if workers would be idle."""
    bytes_per_layer = 0
    for role in (TRAIN, VALIDATION):
        n_bytes = _row_bytes(work) * len(work.subsets[role])
        # Rows that need several buffers have up to three in memory, since the next are read ahead.
        bytes_per_layer += n_bytes if n_bytes <= BUFFER_BYTES else 3 * BUFFER_BYTES
    n_layers = len(work.layers)
    max_group_size = max(1, _JOB_BYTES // bytes_per_layer)
    n_groups = max(math.ceil(n_layers / max_group_size), min(work.n_workers, n_layers))
    return (work.at(work.layers[group]) for group in blocks(n_layers, math.ceil(n_layers / n_groups)))


def fit(work: Work) -> list[FitResult]:
    """Train and evaluate a probe for each layer, view and target."""
    hyperparameters = hyperparameters_for(work.settings)
    views = work.layers[0].views
    train, validation = BatchLoader.for_training(
        work, work.layers, read_features, _row_bytes(work), hyperparameters.standardise
    )
    network = _Perceptron(work.layers[0].width(work.subsets[TRAIN]), hyperparameters.hidden)
    results = []
    for trained in train_networks(work, network, len(work.layers) * views, train, validation, hyperparameters):
        # The standardisation goes into the hidden layer, so that the saved probe takes raw activations.
        mean = train.mean[trained.member, 0].cpu().numpy()
        scale = train.scale[trained.member, 0].cpu().numpy()
        hidden = uncentred_weights(trained.weights["hidden_weight"] / scale, mean, trained.weights["hidden_bias"])
        arrays = trained.weights | {"hidden_weight": hidden["weight"], "hidden_bias": hidden["bias"]}
        layer, view = divmod(trained.member, views)
        result = evaluate_probe(work, [work.layers[layer]], view, trained.target, arrays, apply)
        result.details |= trained.details
        results.append(result)
    return results


def apply(
    arrays: Mapping[str, np.ndarray], layers: Sequence[LayerFeatures], subset: Subset, view: int = 0
) -> np.ndarray:
    """Return the `(rows, outputs)` scores of a saved probe."""
    values = layers[-1].read(subset)[:, layers[-1].columns(subset, view)]
    return from_hidden(arrays, to_hidden(arrays, values))


def to_hidden(arrays: Mapping[str, np.ndarray], values: np.ndarray) -> np.ndarray:
    """Return a saved probe's `(rows, hidden)` pre-activations for `(rows, width)` values."""
    return values.astype(np.float64) @ arrays["hidden_weight"].T + arrays["hidden_bias"]


def from_hidden(arrays: Mapping[str, np.ndarray], hidden: np.ndarray) -> np.ndarray:
    """Apply ReLU and a saved probe's output layer to `(rows, hidden)` pre-activations."""
    return hidden.clip(0).astype(np.float32) @ arrays["weight"].T + arrays["bias"]


def perceptron_weights(n_inputs: int, hidden: int, n_outputs: int) -> Weights:
    """Draw the initial `hidden_weight`, `hidden_bias`, `weight` and `bias` of one perceptron."""
    return linear_weights(n_inputs, hidden, "hidden_") | linear_weights(hidden, n_outputs)


def output_layer(weights: Weights, hidden: torch.Tensor) -> torch.Tensor:
    """Finish a batched perceptron's forward pass, and return `(members, targets, rows, outputs)` scores.

    `hidden` is the `(members, targets, hidden, rows)` product with the first layer's weights, before its bias.
    """
    activations = (hidden + weights["hidden_bias"][..., None]).relu_()
    return (weights["weight"] @ activations + weights["bias"][..., None]).mT


@dataclass(frozen=True)
class _Perceptron:
    """The network, as `training.Network` describes one."""

    width: int
    hidden: int

    def initial_weights(self, n_outputs: int) -> Weights:
        return perceptron_weights(self.width, self.hidden, n_outputs)

    def __call__(
        self, weights: Weights, buffer: Buffer, rows: torch.Tensor, members: torch.Tensor, training: bool
    ) -> torch.Tensor:
        """Return a batch's `(members, targets, rows, outputs)` scores."""
        # This is `buffer.values[members][:, rows]`, with one copy.
        flat_rows = (members[:, None] * buffer.values.shape[1] + rows).flatten()
        values = buffer.values.flatten(0, 1).index_select(0, flat_rows).view(len(members), len(rows), -1)
        # A task and its control read the same rows, so their first layers are one product.
        hidden = weighted_sums(weights["hidden_weight"].flatten(1, 2), values)
        return output_layer(weights, hidden.unflatten(1, (-1, self.hidden)))


def _row_bytes(work: Work) -> int:
    """Return the size of one example's features at one layer, in float32."""
    return 4 * work.layers[0].views * work.layers[0].width(work.subsets[TRAIN])
