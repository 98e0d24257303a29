"""Loads activations as batches of tensors, for the probes that PyTorch trains.

Examples are read into a buffer of limited size, and batches are drawn from that. If all examples fit in memory, one
buffer of them all is kept instead. A part of an example is one of its spans: a pair has two, and all others have one.
"""

from __future__ import annotations

import math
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

BUFFER_BYTES = 256 << 20  # for each layer
CPU = torch.device("cpu")
_RUN_ROWS = 16  # this many neighbouring examples go into the same buffer


@dataclass(frozen=True)
class Buffer:
    """The activations of some examples, in memory."""

    values: torch.Tensor  # (layers or views of layers, rows, width)
    parts: tuple[Groups, ...] = ()  # where the rows are subwords: for each part, each example's rows in `values`


ReadBuffer = Callable[[Sequence[LayerFeatures], Subset, torch.device], Buffer]


def read_features(layers: Sequence[LayerFeatures], subset: Subset, device: torch.device = CPU) -> Buffer:
    """Read the same features that ridge sees, as `(layers * views, examples, width)`."""
    views = layers[0].views
    width = layers[0].width(subset)
    values = _empty((len(layers), views, len(subset), width), device)
    for layer_values, layer in zip(values, layers, strict=True):
        for rows, vectors in _read_blocks(layer, subset, device):
            layer_values[:, rows] = combine(torch, vectors, views).reshape(-1, views, width).swapaxes(0, 1)
    return Buffer(values.flatten(0, 1))


def read_parts(layers: Sequence[LayerFeatures], subset: Subset, device: torch.device = CPU) -> Buffer:
    """Read the pooled vectors of each example's parts side by side, as `(layers, examples, parts * width)`."""
    values = _empty((len(layers), len(subset), len(subset.parts), layers[0].vector_width), device)
    for layer_values, layer in zip(values, layers, strict=True):
        for rows, vectors in _read_blocks(layer, subset, device):
            for part, part_vectors in enumerate(vectors):
                layer_values[rows, part] = part_vectors
    return Buffer(values.flatten(2))


def read_subwords(layers: Sequence[LayerFeatures], subset: Subset, device: torch.device = CPU) -> Buffer:
    """Read the examples' subwords unpooled, as `(layers, subwords, width)`. One that several share is read once."""
    stored_rows = np.unique(np.concatenate([part.rows.members for part in subset.parts]))
    parts = tuple(Groups(part.rows.offsets, np.searchsorted(stored_rows, part.rows.members)) for part in subset.parts)
    buffer = read_parts(layers, Subset.of_rows(stored_rows, subset.store), device)
    return replace(buffer, parts=parts)


def training_device(gpu: int | None) -> torch.device:
    return CPU if gpu is None else torch.device("cuda", gpu)


def free_device_memory(device: torch.device) -> int:
    """Return the bytes that are free for keeping more than one buffer's examples. On a CPU, that is never done."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def mean_and_scale(values: torch.Tensor, standardise: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each column's mean and standard deviation, or 0 and 1 if not `standardise`. A constant one's scale is 1.

    `values` is `(layers, rows, width)`, and both results are `(layers, 1, width)`.
    """
    mean = values.mean(1, keepdim=True)
    if not standardise:
        return torch.zeros_like(mean), torch.ones_like(mean)
    sums_of_squares = []
    for layer_values, layer_mean in zip(values, mean, strict=True):
        row_blocks = layer_values.split(BLOCK_ROWS)
        sums_of_squares.append(sum((block - layer_mean).square_().sum(0, keepdim=True) for block in row_blocks))
    scale = (torch.stack(sums_of_squares) / values.shape[1]).sqrt()
    return mean, torch.where(scale > 1e-6 * mean.abs(), scale, 1)


class BatchLoader:
    """Yields a subset's examples in batches, standardised by `mean` and `scale`.

    The order of batches is the same whether or not all examples are kept in memory, so no device changes a result.
    """

    def __init__(
        self, read: Callable[[Subset, torch.device], Buffer], subset: Subset, buffer_rows: int, device: torch.device
    ) -> None:
        self._read = read
        self._subset = subset
        self._buffer_rows = buffer_rows
        self._kept: Buffer | None = None  # all examples, if they fit
        self.device = device
        self.mean = torch.zeros(0)
        self.scale = torch.zeros(0)

    @classmethod
    def for_training(
        cls, work: Work, layers: Sequence[LayerFeatures], read: ReadBuffer, example_bytes: float, standardise: bool
    ) -> tuple[BatchLoader, BatchLoader]:
        """Return loaders for train and validation, both standardised by the statistics of one buffer of train.

        `example_bytes` is how much of `BUFFER_BYTES` one example counts for.
        """
        device = training_device(work.gpu)
        buffer_rows = max(BLOCK_ROWS // 4, int(BUFFER_BYTES // example_bytes))
        train = cls(partial(read, layers), work.subsets[TRAIN], buffer_rows, device)
        validation = cls(partial(read, layers), work.subsets[VALIDATION], buffer_rows, device)

        first_examples = next(train._split_into_buffers(np.random.default_rng(0)))
        first_buffer = train._read_examples(first_examples)
        train.mean, train.scale = mean_and_scale(first_buffer.values, standardise)
        validation.mean = train.mean
        validation.scale = train.scale
        measured_example_bytes = first_buffer.values.nbytes / len(first_examples)
        if len(train) <= buffer_rows:
            train._kept = train._standardise(first_buffer)
        del first_buffer
        train._keep_all_if_they_fit(measured_example_bytes)
        validation._keep_all_if_they_fit(measured_example_bytes)
        return train, validation

    def __len__(self) -> int:
        return len(self._subset)

    def batches(
        self, size: int, random: np.random.Generator | None = None
    ) -> Iterator[tuple[Buffer, torch.Tensor, torch.Tensor]]:
        """Yield one epoch's batches, shuffled if `random` is given.

        Each is a buffer, the indices of the batch's examples in that buffer, and their indices in the subset.
        """
        examples_by_buffer = list(self._split_into_buffers(random))
        if self._kept:
            buffers: Iterator[Buffer] = iter([self._kept] * len(examples_by_buffer))
        else:
            buffers = map(self._standardise, prefetched(self._read_examples, examples_by_buffer))
        for examples, buffer in zip(examples_by_buffer, buffers, strict=True):
            order = random.permutation(len(examples)) if random else np.arange(len(examples))
            in_subset = examples[order]
            in_buffer = in_subset if self._kept else order
            indices = torch.as_tensor(np.stack([in_buffer, in_subset]), device=self.device)
            for batch in indices.split(size, dim=1):
                yield buffer, batch[0], batch[1]

    def _keep_all_if_they_fit(self, example_bytes: float) -> None:
        """Read all examples now and keep them, if they fit in one buffer or in a share of the GPU's free memory."""
        if self._kept is not None:
            return
        fits_in_buffer = len(self) <= self._buffer_rows
        if fits_in_buffer or len(self) * example_bytes <= kept_share() * free_device_memory(self.device):
            self._kept = self._standardise(self._read(self._subset, self.device))

    def _split_into_buffers(self, random: np.random.Generator | None) -> Iterator[np.ndarray]:
        """Yield the sorted indices of each buffer's examples.

        With `random`, a buffer gets short runs of examples from all over the subset, which may be sorted by label.
        """
        order = np.arange(len(self))
        if random:
            run_of_example = order // _RUN_ROWS
            place_of_run = random.permutation(run_of_example[-1] + 1)
            order = np.argsort(place_of_run[run_of_example], kind="stable")
        n_buffers = math.ceil(len(self) / self._buffer_rows)
        return (np.sort(examples) for examples in np.array_split(order, n_buffers))

    def _read_examples(self, examples: np.ndarray) -> Buffer:
        return self._read(self._subset.take(examples), self.device)

    def _standardise(self, buffer: Buffer) -> Buffer:
        """Standardise a buffer's values in place, and return it."""
        return replace(buffer, values=buffer.values.sub_(self.mean).div_(self.scale))


def _empty(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Allocate an uninitialised float32 tensor."""
    if device == CPU:
        return torch.from_numpy(np.empty(shape, np.float32))  # NumPy asks for huge pages, so fewer page faults
    return torch.empty(shape, dtype=torch.float32, device=device)


def _read_blocks(
    layer: LayerFeatures, subset: Subset, device: torch.device
) -> Iterator[tuple[slice, list[torch.Tensor]]]:
    """Yield each block's slice of the subset, with the float32 `(rows, width)` vectors of each part on the device.

    Rows travel to a GPU in the type that they are stored in, and are converted there.
    """
    row_blocks = list(blocks(len(subset), BLOCK_ROWS))
    if device == CPU:
        as_float32 = prefetched(lambda rows: layer.vectors(subset.take(rows)), row_blocks, 2)
        for rows, parts in zip(row_blocks, as_float32, strict=True):
            yield rows, [torch.from_numpy(part) for part in parts]
    else:
        as_stored = prefetched(lambda rows: layer.as_stored(subset.take(rows)), row_blocks, 4)
        for rows, parts in zip(row_blocks, as_stored, strict=True):
            yield rows, [layer.of_heads(torch.from_numpy(part).to(device).float()) for part in parts]
