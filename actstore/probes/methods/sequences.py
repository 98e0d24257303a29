"""What `attention` and `max` share. Both need only a few projections of each token, so a text can be of any length."""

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
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Work
from actstore.probes.methods import inputs
from actstore.probes.methods.applying import outcome_of
from actstore.probes.methods.inputs import Holding, Inputs, read_parts, standardisation, training_device
from actstore.probes.methods.linear import raw_weights
from actstore.probes.methods.training import Schedule, Weights, train_all
from actstore.query.reading.features import BLOCK_ROWS, LayerFeatures, Subset

USUAL = Schedule(
    hidden=0, batch_size=16, learning_rate=1e-2, weight_decay=0.01, patience=5, epochs=100, standardise=True
)
_SAMPLED_TOKENS = 8192
_TIE, _QUERY_RATE = 2.0, 0.1


@dataclass(frozen=True)
class Pooler:
    """`pool` takes `(tokens, projections)`, each token's example and their number, and gives `(examples, outputs)`."""

    pool: Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]
    has_query: bool  # as its first projection

    def jobs(self, work: Work) -> Iterator[Job[list[FitResult]]]:
        memory = 3 * inputs.BUFFER_BYTES
        return (Job(partial(self._fit, work.at([layer])), memory=memory, uses_every_core=True) for layer in work.layers)

    def apply(self, arrays: Mapping[str, np.ndarray], layers: Any, subset: Subset, view: int = 0) -> np.ndarray:
        weight, rows = np.concatenate([arrays[name] for name in self._names]).astype(np.float64), subset.parts[0].rows
        tokens = _tokens_of(subset)
        projected = [layers[-1].read(tokens.take(some)) @ weight.T for some in blocks(len(tokens), BLOCK_ROWS)]
        return (
            self.pool(torch.as_tensor(np.concatenate(projected)), torch.as_tensor(rows.owners), len(rows)).numpy()
            + arrays["bias"]
        )

    @property
    def _names(self) -> list[str]:
        return ["query", "weight"] if self.has_query else ["weight"]

    def _fit(self, work: Work) -> list[FitResult]:
        schedule, layer = USUAL.with_settings(work.settings), work.layers[0]
        device, tokens = training_device(work.gpu), _tokens_of(work.subsets[TRAIN])
        some = np.unique(np.random.default_rng(0).integers(len(tokens), size=_SAMPLED_TOKENS))
        mean, scale = standardisation(read_parts([layer], tokens.take(some), device).values, schedule.standardise)
        train, validation = (_Sequences(layer, work.subsets[role], mean, scale) for role in (TRAIN, VALIDATION))
        origin, spread, outcomes = mean.cpu().numpy().ravel(), scale.cpu().numpy().ravel(), []
        # Targets have networks of their own, since which class is the negative one differs.
        for index, target in enumerate(work.targets):
            is_binary = (target.kind, target.n_outputs) == ("class", 2)
            network = _Network(
                self, layer.vector_width, (0 if target.positive is None else 1 - target.positive) if is_binary else None
            )
            alone = replace(work, targets=[replace(target, control_of=None)])
            (trained,) = train_all(alone, network, 1, train, validation, schedule)
            learnt = network.projections({name: torch.tensor(array) for name, array in trained.weights.items()})
            *query, weight = np.split(learnt.numpy() / spread, [1] if self.has_query else [])
            arrays = raw_weights(weight, origin, trained.weights["bias"]) | dict(zip(["query"], query, strict=False))
            outcomes.append(outcome_of(work, [layer], 0, index, arrays, self.apply))
            outcomes[-1].details |= trained.details
        return outcomes


@dataclass(frozen=True)
class _Network:
    pooler: Pooler
    width: int
    negative: int | None  # of two classes. Its weights stay zero, so that only the other is looked for

    def initial_weights(self, outputs: int) -> Weights:
        """From zero, both probes start as a mean over tokens."""
        query = {"query": torch.zeros(1, self.width)} if self.pooler.has_query else {}
        return query | {"weight": torch.zeros(outputs, self.width), "bias": torch.zeros(outputs)}

    def projections(self, weights: Weights) -> torch.Tensor:
        weight = weights["weight"]
        if self.negative is not None:
            weight = weight * (torch.arange(2, device=weight.device) != self.negative)[:, None]
        if not self.pooler.has_query:
            return weight
        # The query is learnt as a correction to the positive class's read-out. Learnt freely it stays too soft to pick
        # a few tokens out of a text that is far longer than those of train.
        tied = 0 if self.negative is None else _TIE * weight.sum(0)
        return torch.cat([_QUERY_RATE * weights["query"] + tied, weight])

    def __call__(
        self, weights: Weights, holding: Any, rows: torch.Tensor, members: torch.Tensor, training: bool
    ) -> torch.Tensor:
        weight = self.projections({name: values[0, 0] for name, values in weights.items()})
        tokens = holding.parts[0].take(rows.cpu().numpy())
        if isinstance(holding, _LongText):
            projected = holding.projected(weight)
        else:
            projected = holding.values[0, tokens.members] @ weight.T
        owners = torch.as_tensor(tokens.owners, device=weight.device)
        return (self.pooler.pool(projected, owners, len(rows)) + weights["bias"][0, 0])[None, None]


@dataclass(frozen=True)
class _LongText(Holding):
    """Too long to hold. Its blocks are read for the forward pass, and again for the backward one."""

    blocks: tuple[Callable[[], torch.Tensor], ...] = ()

    def projected(self, weight: torch.Tensor) -> torch.Tensor:
        def project(read: Callable[[], torch.Tensor], weight: torch.Tensor) -> torch.Tensor:
            return read() @ weight.T

        return torch.cat([checkpoint(project, read, weight, use_reentrant=False) for read in self.blocks])


class _Sequences(Inputs):
    """A holding has as many texts as fit by their tokens."""

    def __init__(self, layer: LayerFeatures, subset: Subset, mean: torch.Tensor, scale: torch.Tensor) -> None:
        super().__init__(self._read_texts, subset, inputs.BUFFER_BYTES // (4 * layer.vector_width), mean.device)
        self.mean, self.scale, self._layer, self._sizes = mean, scale, layer, subset.parts[0].rows.sizes
        if self._sizes.sum() <= self._holding_rows:
            self._kept = self._read_texts(subset, self.device)

    def _holdings(self, random: np.random.Generator | None) -> Iterator[np.ndarray]:
        order = random.permutation(len(self)) if random else np.arange(len(self))
        ends, first = np.append(0, np.cumsum(self._sizes[order])), 0
        while first < len(order):
            stop = max(first + 1, int(np.searchsorted(ends, ends[first] + self._holding_rows, "right")) - 1)
            yield np.sort(order[first:stop])
            first = stop

    def _standardised(self, holding: Holding) -> Holding:
        return holding  # as it was read

    def _read_texts(self, subset: Subset, device: torch.device) -> Holding:
        tokens = _tokens_of(subset)
        parts = (Groups(subset.parts[0].rows.offsets, np.arange(len(tokens))),)
        if len(tokens) <= self._holding_rows:
            return Holding(self._read_tokens(tokens)[None], parts)
        pieces = (
            partial(self._read_tokens, tokens.take(some)) for some in blocks(len(tokens), self._holding_rows // 2)
        )
        return _LongText(torch.zeros(0), parts, tuple(pieces))

    def _read_tokens(self, tokens: Subset) -> torch.Tensor:
        return read_parts([self._layer], tokens, self.device).values.sub_(self.mean).div_(self.scale)[0]


def _tokens_of(subset: Subset) -> Subset:
    return Subset.of_rows(subset.parts[0].rows.members, subset.store)


def highest_of_each(values: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    start = values.new_full((count, values.shape[1]), -torch.inf)
    return start.scatter_reduce(0, owners[:, None].expand_as(values), values, "amax")
