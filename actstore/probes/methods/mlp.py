"""A perceptron with one hidden layer of rectified units. Layers, heads and controls train as one batched model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from actstore.compute.jobs import Job
from actstore.compute.onednn import weighted_sums
from actstore.groups import blocks
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Work
from actstore.probes.methods.applying import outcome_of
from actstore.probes.methods.inputs import BUFFER_BYTES, Holding, Inputs, read_features
from actstore.probes.methods.linear import raw_weights
from actstore.probes.methods.training import Schedule, Weights, linear_weights, train_all
from actstore.probes.settings import ProbeSettings
from actstore.query.reading.features import LayerFeatures, Subset

USUAL = Schedule(
    hidden=64, batch_size=None, learning_rate=1e-3, weight_decay=0.01, patience=5, epochs=100, standardise=True
)
_JOB_BYTES = 1400 << 20


def schedule_for(settings: ProbeSettings) -> Schedule:
    return replace(USUAL, standardise=not settings.paper).with_settings(settings)


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    return (Job(partial(fit, some), memory=_JOB_BYTES, uses_every_core=True) for some in in_groups_of_layers(work))


def in_groups_of_layers(work: Work) -> Iterator[Work]:
    """As many layers as fit in memory together, unless workers would then be idle."""
    sizes = [_row_bytes(work) * len(work.subsets[role]) for role in (TRAIN, VALIDATION)]
    fitting = max(1, _JOB_BYTES // sum(size if size <= BUFFER_BYTES else 3 * BUFFER_BYTES for size in sizes))
    groups = max(-(-len(work.layers) // fitting), min(work.n_workers, len(work.layers)))
    return (work.at(work.layers[some]) for some in blocks(len(work.layers), -(-len(work.layers) // groups)))


def fit(work: Work) -> list[FitResult]:
    schedule, views = schedule_for(work.settings), work.layers[0].views
    train, validation = Inputs.of(work, work.layers, read_features, _row_bytes(work), schedule.standardise)
    network, outcomes = _Perceptron(work.layers[0].width(work.subsets[TRAIN]), schedule.hidden), []
    for trained in train_all(work, network, len(work.layers) * views, train, validation, schedule):
        mean, scale = (values[trained.member, 0].cpu().numpy() for values in (train.mean, train.scale))
        raw = raw_weights(trained.weights["hidden_weight"] / scale, mean, trained.weights["hidden_bias"])
        arrays = trained.weights | {f"hidden_{name}": values for name, values in raw.items()}
        layer, view = divmod(trained.member, views)
        outcomes.append(outcome_of(work, [work.layers[layer]], view, trained.target, arrays, apply))
        outcomes[-1].details |= trained.details
    return outcomes


def apply(
    arrays: Mapping[str, np.ndarray], layers: Sequence[LayerFeatures], subset: Subset, view: int = 0
) -> np.ndarray:
    return from_hidden(arrays, to_hidden(arrays, layers[-1].read(subset)[:, layers[-1].columns(subset, view)]))


def to_hidden(arrays: Mapping[str, np.ndarray], values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64) @ arrays["hidden_weight"].T + arrays["hidden_bias"]


def from_hidden(arrays: Mapping[str, np.ndarray], hidden: np.ndarray) -> np.ndarray:
    return hidden.clip(0).astype(np.float32) @ arrays["weight"].T + arrays["bias"]


def perceptron_weights(inputs: int, hidden: int, outputs: int) -> Weights:
    return linear_weights(inputs, hidden, "hidden_") | linear_weights(hidden, outputs)


def output_layer(weights: Weights, hidden: torch.Tensor) -> torch.Tensor:
    """From `(members, targets, hidden, rows)` sums, before their bias."""
    rectified = (hidden + weights["hidden_bias"][..., None]).relu_()
    return (weights["weight"] @ rectified + weights["bias"][..., None]).mT


@dataclass(frozen=True)
class _Perceptron:
    width: int
    hidden: int

    def initial_weights(self, outputs: int) -> Weights:
        return perceptron_weights(self.width, self.hidden, outputs)

    def __call__(
        self, weights: Weights, holding: Holding, rows: torch.Tensor, members: torch.Tensor, training: bool
    ) -> torch.Tensor:
        places = (members[:, None] * holding.values.shape[1] + rows).flatten()
        values = holding.values.flatten(0, 1).index_select(0, places).view(len(members), len(rows), -1)
        # A task and its control read the same rows, so their first layers are one product.
        hidden = weighted_sums(weights["hidden_weight"].flatten(1, 2), values)
        return output_layer(weights, hidden.unflatten(1, (-1, self.hidden)))


def _row_bytes(work: Work) -> int:
    return 4 * work.layers[0].views * work.layers[0].width(work.subsets[TRAIN])
