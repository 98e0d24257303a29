"""The `bilstm` and `bilstm-mix` probes: a two-layer bidirectional LSTM over each span's subwords.

It reads one layer, or a scalar mix of layers. Its last states in both directions, of both spans for a pair, go through
a hidden layer to the scores.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.func import functional_call
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence

from actstore.compute.jobs import Job
from actstore.probes.fitting.problem import TRAIN, FitResult, Work
from actstore.probes.methods import mix
from actstore.probes.methods.inputs import BUFFER_BYTES, BatchLoader, Buffer, read_subwords
from actstore.probes.methods.mlp import perceptron_weights
from actstore.probes.methods.training import Hyperparameters, Weights, train_networks
from actstore.query.reading.features import LayerFeatures, Subset

DEFAULTS = Hyperparameters(
    hidden=256, batch_size=32, learning_rate=1e-3, weight_decay=0.01, patience=3, epochs=100, standardise=True
)
PAPER = replace(
    DEFAULTS,
    learning_rate=1e-4,
    patience=20,
    epochs=10**6,
    standardise=False,
    check_every=1000,
    decoupled_decay=False,
    mixing_speed=1,
)
INPUT_DROPOUT = 0.2
RECURRENT_DROPOUT = 0.3
HEAD_DROPOUT = 0.2
_LSTM_PREFIX = "lstm_"  # of the names of the LSTM's weights


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    """Yield a job for each layer. For `bilstm-mix`, that job also reads all the layers below it."""
    memory = 3 * mix.LAYERS_PER_BUFFER * BUFFER_BYTES
    for features in work.layers:
        layers = [lower for lower in work.below if lower.layer <= features.layer] if work.below else [features]
        yield Job(partial(_fit, work.at([features]), layers), memory=memory, uses_every_core=True)


def apply(
    arrays: Mapping[str, np.ndarray], layers: Sequence[LayerFeatures], subset: Subset, view: int = 0
) -> np.ndarray:
    """Return the `(examples, outputs)` scores of a saved probe."""
    buffer = read_subwords(layers, subset)
    weights = {name: torch.tensor(array).float() for name, array in arrays.items()}
    network = _BiLSTM(layers[0].vector_width, len(arrays["hidden_bias"]), len(subset.parts), len(layers))
    values = mix.apply_saved_mix(arrays, buffer.values)
    parts = [(values[part.members], part.sizes.tolist()) for part in buffer.parts]
    with torch.no_grad():
        return network.scores(weights, parts, training=False).numpy()


def _fit(work: Work, layers: list[LayerFeatures]) -> list[FitResult]:
    """Train a probe for each target on the mix of `layers`, which may be just one layer."""
    hyperparameters = (PAPER if work.settings.paper else DEFAULTS).with_settings(work.settings)
    subset = work.subsets[TRAIN]
    width = layers[0].vector_width
    subwords_per_example = sum(len(part.rows.members) for part in subset.parts) / len(subset)
    example_bytes = 4 * width * subwords_per_example * max(1, len(layers) / mix.LAYERS_PER_BUFFER)
    train, validation = BatchLoader.for_training(
        work, layers, read_subwords, example_bytes, hyperparameters.standardise
    )
    network = _BiLSTM(width, hyperparameters.hidden, len(subset.parts), len(layers))
    return [
        mix.evaluate_mix(work, layers, train, trained, apply)
        for trained in train_networks(work, network, 1, train, validation, hyperparameters)
    ]


class _BiLSTM:
    """The network, as `training.Network` describes one. It holds no weights, and an example has `n_parts` spans."""

    def __init__(self, width: int, hidden: int, n_parts: int, n_layers: int) -> None:
        self._hidden = hidden
        self._n_parts = n_parts
        self._n_layers = n_layers  # of the model, which it mixes
        self._new_lstm = partial(
            torch.nn.LSTM, width, hidden, num_layers=2, dropout=RECURRENT_DROPOUT, bidirectional=True
        )
        self._lstm = self._new_lstm(device="meta")

    def initial_weights(self, n_outputs: int) -> Weights:
        """Draw the weights of the LSTM and of the perceptron on top of it, and start the mix as an even one."""
        recurrent = {_LSTM_PREFIX + name: weight.detach() for name, weight in self._new_lstm().named_parameters()}
        head = perceptron_weights(2 * self._hidden * self._n_parts, self._hidden, n_outputs)
        return recurrent | head | mix.initial_mixing_weights(self._n_layers)

    def __call__(
        self, weights: Weights, buffer: Buffer, rows: torch.Tensor, members: torch.Tensor, training: bool
    ) -> torch.Tensor:
        """Return a batch's `(1, targets, rows, outputs)` scores. LSTMs cannot be batched, so targets run in turn."""
        top_layer = torch.tensor([self._n_layers - 1], device=rows.device)
        subwords_by_part = [part.take(rows.cpu().numpy()) for part in buffer.parts]
        # For each part, (targets, subwords, width).
        mixed_by_part = [
            mix.mix_layers(weights, buffer.values[:, subwords.members], top_layer)[0] for subwords in subwords_by_part
        ]
        weights_by_target = zip(*(weight.squeeze(0).unbind() for weight in weights.values()), strict=True)
        scores = []
        for target, tensors in enumerate(weights_by_target):
            target_weights = dict(zip(weights, tensors, strict=True))
            parts = [
                (mixed[target], subwords.sizes.tolist())
                for mixed, subwords in zip(mixed_by_part, subwords_by_part, strict=True)
            ]
            scores.append(self.scores(target_weights, parts, training))
        return torch.stack(scores)[None]

    def scores(self, weights: Weights, parts: Sequence[tuple[torch.Tensor, list[int]]], training: bool) -> torch.Tensor:
        """Return the `(examples, outputs)` scores of one network.

        `parts` has one item, or two for pairs. Each is the `(subwords, width)` vectors of all examples end to end,
        and how many subwords each example has.
        """
        spans = []
        for values, sizes in parts:
            spans += functional.dropout(values, INPUT_DROPOUT, training).split(sizes)
        lstm_weights = {
            name.removeprefix(_LSTM_PREFIX): weight for name, weight in weights.items() if name.startswith(_LSTM_PREFIX)
        }
        packed = pack_sequence(spans, enforce_sorted=False)
        _, (last_states, _) = functional_call(self._lstm.train(training), lstm_weights, (packed,))
        span_vectors = torch.cat([last_states[-2], last_states[-1]], 1)  # the top LSTM layer's two directions
        encoded = torch.cat(span_vectors.chunk(self._n_parts), 1)  # a pair's spans side by side
        encoded = functional.dropout(encoded, HEAD_DROPOUT, training)
        hidden = functional.linear(encoded, weights["hidden_weight"], weights["hidden_bias"]).relu()
        hidden = functional.dropout(hidden, HEAD_DROPOUT, training)
        return functional.linear(hidden, weights["weight"], weights["bias"])
