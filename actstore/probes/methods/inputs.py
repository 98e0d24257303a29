"""A subset's activations as tensors for training: kept where they fit, and otherwise read a holding at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from actstore.compute.arrays import kept_share
from actstore.compute.jobs import prefetched
from actstore.groups import Groups, blocks
from actstore.probes.fitting.problem import TRAIN, VALIDATION, Work
from actstore.query.reading.features import BLOCK_ROWS, LayerFeatures, Subset, combine

BUFFER_BYTES = 256 << 20  # of one layer
CPU = torch.device("cpu")
_RUN_ROWS = 16


@dataclass(frozen=True)
class Holding:
    """Examples in memory, as `(members or layers, rows, width)`. For sequences, `parts` group rows of subwords."""

    values: torch.Tensor
    parts: tuple[Groups, ...] = ()


Read = Callable[[Sequence[LayerFeatures], Subset, torch.device], Holding]


def read_features(layers: Sequence[LayerFeatures], subset: Subset, device: torch.device = CPU) -> Holding:
    """What ridge sees, with each view of each layer as a member."""
    views, width = layers[0].views, layers[0].width(subset)
    values = _empty((len(layers), views, len(subset), width), device)
    for of_layer, layer in zip(values, layers, strict=True):
        for rows, vectors in _vectors(layer, subset, device):
            of_layer[:, rows] = combine(torch, vectors, views).reshape(-1, views, width).swapaxes(0, 1)
    return Holding(values.flatten(0, 1))


def read_parts(layers: Sequence[LayerFeatures], subset: Subset, device: torch.device = CPU) -> Holding:
    """Each part's pooled vector, side by side."""
    values = _empty((len(layers), len(subset), len(subset.parts), layers[0].vector_width), device)
    for of_layer, layer in zip(values, layers, strict=True):
        for rows, vectors in _vectors(layer, subset, device):
            for part, of_part in enumerate(vectors):
                of_layer[rows, part] = of_part
    return Holding(values.flatten(2))


def read_subwords(layers: Sequence[LayerFeatures], subset: Subset, device: torch.device = CPU) -> Holding:
    stored = np.unique(np.concatenate([part.rows.members for part in subset.parts]))
    parts = tuple(Groups(part.rows.offsets, np.searchsorted(stored, part.rows.members)) for part in subset.parts)
    return replace(read_parts(layers, Subset.of_rows(stored, subset.store), device), parts=parts)


def free_device_memory(device: torch.device) -> int:
    """For keeping more than one holding, which on a CPU is never done."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def _empty(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    if device == CPU:
        return torch.from_numpy(np.empty(shape, np.float32))  # NumPy asks for huge pages, so fewer page faults
    return torch.empty(shape, dtype=torch.float32, device=device)


def _vectors(layer: LayerFeatures, subset: Subset, device: torch.device) -> Iterator[tuple[slice, list[torch.Tensor]]]:
    """Block by block. Rows travel to a GPU as they are stored, and are widened there."""
    every = list(blocks(len(subset), BLOCK_ROWS))
    if device == CPU:
        read = prefetched(lambda rows: layer.vectors(subset.take(rows)), every, 2)
        yield from ((rows, list(map(torch.from_numpy, parts))) for rows, parts in zip(every, read, strict=True))
        return
    for rows, stored in zip(every, prefetched(lambda rows: layer.as_stored(subset.take(rows)), every, 4), strict=True):
        yield rows, [layer.of_heads(torch.from_numpy(part).to(device).float()) for part in stored]


class Inputs:
    """The order of batches is the same whether or not all rows are kept, so that no device changes a result."""

    def __init__(
        self, read: Callable[[Subset, torch.device], Holding], subset: Subset, holding_rows: int, device: torch.device
    ) -> None:
        self._read, self._subset, self._holding_rows, self.device = read, subset, holding_rows, device
        self._kept: Holding | None = None
        self.mean = self.scale = torch.zeros(0)

    @classmethod
    def of(
        cls, work: Work, layers: Sequence[LayerFeatures], read: Read, row_bytes: float, standardise: bool
    ) -> tuple[Inputs, Inputs]:
        """Train and validation, standardised as the first holding of train is."""
        device = training_device(work.gpu)
        holding_rows = max(BLOCK_ROWS // 4, int(BUFFER_BYTES // row_bytes))
        train, validation = (
            cls(partial(read, layers), work.subsets[role], holding_rows, device) for role in (TRAIN, VALIDATION)
        )
        examples = next(train._holdings(np.random.default_rng(0)))
        first = train._read_examples(examples)
        train.mean, train.scale = validation.mean, validation.scale = standardisation(first.values, standardise)
        bytes_per_example = first.values.nbytes / len(examples)
        if len(train) <= holding_rows:
            train._kept = train._standardised(first)
        del first
        for inputs in (train, validation):
            fits = len(inputs) <= holding_rows or len(inputs) * bytes_per_example <= kept_share() * free_device_memory(
                device
            )
            if inputs._kept is None and fits:
                inputs._kept = inputs._standardised(inputs._read(inputs._subset, device))
        return train, validation

    def __len__(self) -> int:
        return len(self._subset)

    def batches(
        self, size: int, random: np.random.Generator | None = None
    ) -> Iterator[tuple[Holding, torch.Tensor, torch.Tensor]]:
        """A holding, a batch's rows in it, and the same rows in the subset. Shuffled if `random` is given."""
        every = list(self._holdings(random))
        if self._kept:
            holdings: Iterator[Holding] = iter([self._kept] * len(every))
        else:
            holdings = map(self._standardised, prefetched(self._read_examples, every))
        for examples, holding in zip(every, holdings, strict=True):
            order = random.permutation(len(examples)) if random else np.arange(len(examples))
            in_holding = examples[order] if self._kept else order
            rows = torch.as_tensor(np.stack([in_holding, examples[order]]), device=self.device)
            yield from ((holding, batch[0], batch[1]) for batch in rows.split(size, dim=1))

    def _holdings(self, random: np.random.Generator | None) -> Iterator[np.ndarray]:
        """Short runs of rows from all over the subset, since it may be sorted by label."""
        runs = np.arange(len(self)) // _RUN_ROWS
        order = np.argsort(random.permutation(runs[-1] + 1)[runs], kind="stable") if random else np.arange(len(self))
        return (np.sort(rows) for rows in np.array_split(order, -(-len(self) // self._holding_rows)))

    def _read_examples(self, examples: np.ndarray) -> Holding:
        return self._read(self._subset.take(examples), self.device)

    def _standardised(self, holding: Holding) -> Holding:
        return replace(holding, values=holding.values.sub_(self.mean).div_(self.scale))


def training_device(gpu: int | None) -> torch.device:
    return CPU if gpu is None else torch.device("cuda", gpu)


def standardisation(values: torch.Tensor, standardise: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Each member's mean and scale, or else 0 and 1."""
    mean = values.mean(1, keepdim=True)
    if not standardise:
        return torch.zeros_like(mean), torch.ones_like(mean)
    squares = [
        sum((some - centre).square_().sum(0, keepdim=True) for some in rows.split(BLOCK_ROWS))
        for rows, centre in zip(values, mean, strict=True)
    ]
    scale = (torch.stack(squares) / values.shape[1]).sqrt()
    return mean, torch.where(scale > 1e-6 * mean.abs(), scale, 1)
