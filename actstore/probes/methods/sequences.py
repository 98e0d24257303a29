"""What the `attention` and `max` probes share: each projects every token linearly, and pools the projections by text.

They keep only a few projections of each token, so a text can be of any length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from actstore.compute.jobs import Job
from actstore.groups import Groups, blocks
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Target, Work
from actstore.probes.methods import inputs
from actstore.probes.methods.applying import evaluate_probe
from actstore.probes.methods.inputs import BatchLoader, Buffer, mean_and_scale, read_parts, training_device
from actstore.probes.methods.linear import uncentred_weights
from actstore.probes.methods.training import Hyperparameters, TrainedNetwork, Weights, train_networks
from actstore.query.reading.features import BLOCK_ROWS, LayerFeatures, Subset

DEFAULTS = Hyperparameters(
    hidden=0, batch_size=16, learning_rate=1e-2, weight_decay=0.01, patience=5, epochs=100, standardise=True
)
_SAMPLED_TOKENS = 8192  # from which the mean and the scale are estimated
# The attention query is these multiples of the positive class's read-out and of a learnt correction.
_READ_OUT_FACTOR = 2.0
_CORRECTION_FACTOR = 0.1


@dataclass(frozen=True)
class PoolingProbe:
    """A kind of probe that is defined by how it pools its tokens' projections into an example's scores."""

    # It takes `(tokens, projections)` values, each token's example and the number of examples.
    # It returns `(examples, outputs)` scores.
    pool: Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]
    has_query: bool  # whether an attention logit comes first among the projections, before one for each output

    def jobs(self, work: Work) -> Iterator[Job[list[FitResult]]]:
        """Make a job for each layer."""
        memory = 3 * inputs.BUFFER_BYTES
        return (Job(partial(self._fit, work.at([layer])), memory=memory, uses_every_core=True) for layer in work.layers)

    def apply(self, arrays: Mapping[str, np.ndarray], layers: Any, subset: Subset, view: int = 0) -> np.ndarray:
        """Return the `(examples, outputs)` scores of a saved probe."""
        names = ["query", "weight"] if self.has_query else ["weight"]
        projection = np.concatenate([arrays[name] for name in names]).astype(np.float64)
        tokens = _tokens_of(subset)
        by_block = [layers[-1].read(tokens.take(rows)) @ projection.T for rows in blocks(len(tokens), BLOCK_ROWS)]
        projected = torch.as_tensor(np.concatenate(by_block))
        example_of_token = torch.as_tensor(subset.parts[0].rows.owners)
        return self.pool(projected, example_of_token, len(subset)).numpy() + arrays["bias"]

    def _fit(self, work: Work) -> list[FitResult]:
        """Train and evaluate a probe for each target at one layer."""
        hyperparameters = DEFAULTS.with_settings(work.settings)
        layer = work.layers[0]
        device = training_device(work.gpu)
        tokens = _tokens_of(work.subsets[TRAIN])
        sample = tokens.take(np.unique(np.random.default_rng(0).integers(len(tokens), size=_SAMPLED_TOKENS)))
        mean, scale = mean_and_scale(read_parts([layer], sample, device).values, hyperparameters.standardise)
        train = _SequenceLoader(layer, work.subsets[TRAIN], mean, scale)
        validation = _SequenceLoader(layer, work.subsets[VALIDATION], mean, scale)
        results = []
        # Each target trains on its own, since which class is the negative one differs between them.
        for index, target in enumerate(work.targets):
            network = _PoolingNetwork(self, layer.vector_width, _negative_class(target))
            single_target = replace(work, targets=[replace(target, control_of=None)])
            (trained,) = train_networks(single_target, network, 1, train, validation, hyperparameters)
            arrays = self._arrays_to_save(network, trained, mean.cpu().numpy().ravel(), scale.cpu().numpy().ravel())
            result = evaluate_probe(work, [layer], 0, index, arrays, self.apply)
            result.details |= trained.details
            results.append(result)
        return results

    def _arrays_to_save(
        self, network: _PoolingNetwork, trained: TrainedNetwork, mean: np.ndarray, scale: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return `weight`, `bias` and any `query` for raw activations. The query needs no bias: softmax ignores one."""
        weights = {name: torch.tensor(array) for name, array in trained.weights.items()}
        projection = network.projection(weights).numpy() / scale
        bias = trained.weights["bias"]
        if self.has_query:
            return uncentred_weights(projection[1:], mean, bias) | {"query": projection[:1]}
        return uncentred_weights(projection, mean, bias)


@dataclass(frozen=True)
class _PoolingNetwork:
    """The network, as `training.Network` describes one. It trains one member and one target at a time."""

    probe: PoolingProbe
    width: int
    negative: int | None  # of two classes. Its weights stay zero, so that only the other class is looked for

    def initial_weights(self, n_outputs: int) -> Weights:
        """Return zeros, with which both probes start as a mean over tokens."""
        query = {"query": torch.zeros(1, self.width)} if self.probe.has_query else {}
        return query | {"weight": torch.zeros(n_outputs, self.width), "bias": torch.zeros(n_outputs)}

    def projection(self, weights: Weights) -> torch.Tensor:
        """Return the `(projections, width)` matrix that each token is multiplied by: any query, then the read-outs."""
        read_outs = weights["weight"]
        if self.negative is not None:
            is_learnt = torch.arange(2, device=read_outs.device) != self.negative
            read_outs = read_outs * is_learnt[:, None]
        if not self.probe.has_query:
            return read_outs
        # The query is learnt as a correction to the positive class's read-out. Learnt freely it stays too soft to pick
        # a few tokens out of a text that is far longer than those of train.
        tied_part = 0 if self.negative is None else _READ_OUT_FACTOR * read_outs.sum(0)
        query = _CORRECTION_FACTOR * weights["query"] + tied_part
        return torch.cat([query, read_outs])

    def __call__(
        self, weights: Weights, buffer: Any, rows: torch.Tensor, members: torch.Tensor, training: bool
    ) -> torch.Tensor:
        """Return a batch's `(1, 1, rows, outputs)` scores."""
        projection = self.projection({name: values[0, 0] for name, values in weights.items()})
        tokens = buffer.parts[0].take(rows.cpu().numpy())
        if isinstance(buffer, _LongText):
            projected = buffer.project(projection)
        else:
            projected = buffer.values[0, tokens.members] @ projection.T
        example_of_token = torch.as_tensor(tokens.owners, device=projection.device)
        scores = self.probe.pool(projected, example_of_token, len(rows)) + weights["bias"][0, 0]
        return scores[None, None]


@dataclass(frozen=True)
class _LongText(Buffer):
    """Stands in for the buffer of one text that is too long to hold in memory."""

    block_readers: tuple[Callable[[], torch.Tensor], ...] = ()  # each reads some `(tokens, width)` values

    def project(self, projection: torch.Tensor) -> torch.Tensor:
        """Project every token. By gradient checkpointing, each block is freed and reread for the backward pass."""

        def project_block(read: Callable[[], torch.Tensor], projection: torch.Tensor) -> torch.Tensor:
            return read() @ projection.T

        by_block = [checkpoint(project_block, read, projection, use_reentrant=False) for read in self.block_readers]
        return torch.cat(by_block)


class _SequenceLoader(BatchLoader):
    """A loader of whole texts, whose buffers are limited by their number of tokens."""

    def __init__(self, layer: LayerFeatures, subset: Subset, mean: torch.Tensor, scale: torch.Tensor) -> None:
        tokens_per_buffer = inputs.BUFFER_BYTES // (4 * layer.vector_width)
        super().__init__(self._read_texts, subset, tokens_per_buffer, mean.device)
        self.mean = mean
        self.scale = scale
        self._layer = layer
        self._text_lengths = subset.parts[0].rows.sizes
        if self._text_lengths.sum() <= self._buffer_rows:
            self._kept = self._read_texts(subset, self.device)

    def _split_into_buffers(self, random: np.random.Generator | None) -> Iterator[np.ndarray]:
        """Yield the sorted indices of as many texts as fit in a buffer, or of one text that is longer than that."""
        order = random.permutation(len(self)) if random else np.arange(len(self))
        tokens_before = np.append(0, np.cumsum(self._text_lengths[order]))
        start = 0
        while start < len(order):
            stop = int(np.searchsorted(tokens_before, tokens_before[start] + self._buffer_rows, "right")) - 1
            stop = max(start + 1, stop)
            yield np.sort(order[start:stop])
            start = stop

    def _standardise(self, buffer: Buffer) -> Buffer:
        """Return the buffer as it is, since `_read_tokens` has already standardised it."""
        return buffer

    def _read_texts(self, subset: Subset, device: torch.device) -> Buffer:
        """Read these texts' tokens into a buffer or, if there are too many, make a `_LongText` to read them later."""
        tokens = _tokens_of(subset)
        parts = (Groups(subset.parts[0].rows.offsets, np.arange(len(tokens))),)
        if len(tokens) <= self._buffer_rows:
            return Buffer(self._read_tokens(tokens)[None], parts)
        token_blocks = blocks(len(tokens), self._buffer_rows // 2)
        block_readers = tuple(partial(self._read_tokens, tokens.take(rows)) for rows in token_blocks)
        return _LongText(torch.zeros(0), parts, block_readers)

    def _read_tokens(self, tokens: Subset) -> torch.Tensor:
        """Return the standardised `(tokens, width)` values."""
        return read_parts([self._layer], tokens, self.device).values.sub_(self.mean).div_(self.scale)[0]


def max_by_example(values: torch.Tensor, example_of_token: torch.Tensor, n_examples: int) -> torch.Tensor:
    """Reduce `(tokens, columns)` values to `(examples, columns)`, by the maximum over each example's tokens."""
    lowest = values.new_full((n_examples, values.shape[1]), -torch.inf)
    return lowest.scatter_reduce(0, example_of_token[:, None].expand_as(values), values, "amax")


def _tokens_of(subset: Subset) -> Subset:
    """Return a subset in which each token of these examples is an example of its own."""
    return Subset.of_rows(subset.parts[0].rows.members, subset.store)


def _negative_class(target: Target) -> int | None:
    """Return which of two classes is not the positive one, by default the first. Other targets have none."""
    if target.kind != "class" or target.n_outputs != 2:
        return None
    return 0 if target.positive is None else 1 - target.positive
