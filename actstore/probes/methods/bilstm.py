"""A two-layer bidirectional LSTM over each span's subwords, on one layer or on a scalar mix of layers.

Its last states in both directions, of both spans for a pair, go through a hidden layer to the scores.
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
from actstore.probes.methods.inputs import BUFFER_BYTES, Holding, Inputs, read_subwords
from actstore.probes.methods.mlp import perceptron_weights
from actstore.probes.methods.training import Schedule, Weights, train_all
from actstore.query.reading.features import LayerFeatures, Subset

USUAL = Schedule(
    hidden=256, batch_size=32, learning_rate=1e-3, weight_decay=0.01, patience=3, epochs=100, standardise=True
)
PAPER = replace(
    USUAL,
    learning_rate=1e-4,
    patience=20,
    epochs=10**6,
    standardise=False,
    check_every=1000,
    decoupled_decay=False,
    mixing_speed=1,
)
INPUT_DROPOUT, RECURRENT_DROPOUT, OTHER_DROPOUT = 0.2, 0.3, 0.2
_LSTM = "lstm_"


def jobs(work: Work) -> Iterator[Job[list[FitResult]]]:
    for features in work.layers:
        layers = [lower for lower in work.below if lower.layer <= features.layer] or [features]
        yield Job(
            partial(_fit, work.at([features]), layers),
            memory=3 * mix.LAYERS_PER_HOLDING * BUFFER_BYTES,
            uses_every_core=True,
        )


def apply(
    arrays: Mapping[str, np.ndarray], layers: Sequence[LayerFeatures], subset: Subset, view: int = 0
) -> np.ndarray:
    holding, weights = (
        read_subwords(layers, subset),
        {name: torch.tensor(array).float() for name, array in arrays.items()},
    )
    encoder = _Encoder(layers[0].vector_width, len(arrays["hidden_bias"]), len(subset.parts), len(layers))
    values = mix.mixed_values(arrays, holding.values)
    with torch.no_grad():
        return encoder.scores(
            weights, [(values[part.members], part.sizes.tolist()) for part in holding.parts], False
        ).numpy()


def _fit(work: Work, layers: list[LayerFeatures]) -> list[FitResult]:
    schedule, subset = (PAPER if work.settings.paper else USUAL).with_settings(work.settings), work.subsets[TRAIN]
    subwords = sum(len(part.rows.members) for part in subset.parts) / len(subset)
    row_bytes = 4 * layers[0].vector_width * subwords * max(1, len(layers) / mix.LAYERS_PER_HOLDING)
    train, validation = Inputs.of(work, layers, read_subwords, row_bytes, schedule.standardise)
    encoder = _Encoder(layers[0].vector_width, schedule.hidden, len(subset.parts), len(layers))
    return [
        mix.mixed_outcome(work, layers, train, trained, apply)
        for trained in train_all(work, encoder, 1, train, validation, schedule)
    ]


class _Encoder:
    def __init__(self, width: int, hidden: int, parts: int, n_layers: int) -> None:
        self._hidden, self._parts, self._n_layers = hidden, parts, n_layers
        self._new_lstm = partial(
            torch.nn.LSTM, width, hidden, num_layers=2, dropout=RECURRENT_DROPOUT, bidirectional=True
        )
        self._lstm = self._new_lstm(device="meta")

    def initial_weights(self, outputs: int) -> Weights:
        recurrent = {_LSTM + name: weight.detach() for name, weight in self._new_lstm().named_parameters()}
        return (
            recurrent
            | perceptron_weights(2 * self._hidden * self._parts, self._hidden, outputs)
            | mix.mixing_weights(self._n_layers)
        )

    def __call__(
        self, weights: Weights, holding: Holding, rows: torch.Tensor, members: torch.Tensor, training: bool
    ) -> torch.Tensor:
        top = torch.tensor([self._n_layers - 1], device=rows.device)
        spans = [part.take(rows.cpu().numpy()) for part in holding.parts]
        mixed = [mix.mix(weights, holding.values[:, span.members], top)[0] for span in spans]
        by_target = zip(*(weight.squeeze(0).unbind() for weight in weights.values()), strict=True)
        scores = [
            self.scores(
                dict(zip(weights, of_target, strict=True)),
                [(m[target], s.sizes.tolist()) for m, s in zip(mixed, spans, strict=True)],
                training,
            )
            for target, of_target in enumerate(by_target)
        ]
        return torch.stack(scores)[None]

    def scores(self, weights: Weights, parts: Sequence[tuple[torch.Tensor, list[int]]], training: bool) -> torch.Tensor:
        """Of one network, from each part's subwords end to end and how many each example has."""
        spans = [
            span for values, sizes in parts for span in functional.dropout(values, INPUT_DROPOUT, training).split(sizes)
        ]
        recurrent = {name.removeprefix(_LSTM): weight for name, weight in weights.items() if name.startswith(_LSTM)}
        _, (states, _) = functional_call(
            self._lstm.train(training), recurrent, (pack_sequence(spans, enforce_sorted=False),)
        )
        encoded = torch.cat(torch.cat([states[-2], states[-1]], 1).chunk(self._parts), 1)
        hidden = functional.linear(
            functional.dropout(encoded, OTHER_DROPOUT, training), weights["hidden_weight"], weights["hidden_bias"]
        )
        return functional.linear(
            functional.dropout(hidden.relu(), OTHER_DROPOUT, training), weights["weight"], weights["bias"]
        )
