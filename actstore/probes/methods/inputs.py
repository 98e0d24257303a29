"""A subset's activations as tensors for training: kept where they fit, and otherwise read a window at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from actstore.compute.jobs import prefetched
from actstore.probes.features import BLOCK_ROWS, LayerFeatures, PartRows, Subset
from actstore.probes.problem import TRAIN, VALIDATION, Work
from actstore.query.groups import Groups, blocks

WINDOW_BYTES = 256 << 20  # of one layer
_RUN_ROWS = 16


@dataclass(frozen=True)
class Window:
    """`(members or layers, rows, width)` values. For sequences, rows are subwords, and `parts` group them."""

    values: torch.Tensor
    parts: tuple[Groups, ...] = ()


Read = Callable[[Sequence[LayerFeatures], Subset], Window]


def read_features(layers: Sequence[LayerFeatures], subset: Subset) -> Window:
    """What ridge sees, with each view of each layer as a member."""
    views, width = layers[0].views, layers[0].width(subset)
    values = np.empty((len(layers), views, len(subset), width), np.float32)
    for own, layer in zip(values, layers, strict=True):
        for rows in blocks(len(subset), BLOCK_ROWS):
            own[:, rows] = layer.read(subset.take(rows)).reshape(-1, views, width).swapaxes(0, 1)
    return Window(torch.from_numpy(values).flatten(0, 1))


def read_parts(layers: Sequence[LayerFeatures], subset: Subset) -> Window:
    """Each part's pooled vector, side by side."""
    values = np.empty((len(layers), len(subset), len(subset.parts) * layers[0].vector_width), np.float32)
    for own, layer in zip(values, layers, strict=True):
        np.concatenate(layer.vectors(subset), axis=1, out=own)
    return Window(torch.from_numpy(values))


def read_subwords(layers: Sequence[LayerFeatures], subset: Subset) -> Window:
    stored = np.unique(np.concatenate([part.rows.members for part in subset.parts]))
    parts = tuple(Groups(part.rows.offsets, np.searchsorted(stored, part.rows.members)) for part in subset.parts)
    return replace(
        read_parts(layers, Subset((PartRows(Groups.of_singles(stored), "last"),), subset.store)), parts=parts
    )


class Inputs:
    def __init__(
        self, read: Callable[[Subset], Window], subset: Subset, window_rows: int, device: torch.device
    ) -> None:
        self._read, self._subset, self._window_rows, self.device = read, subset, window_rows, device
        self._kept: Window | None = None
        self.mean = self.scale = torch.zeros(0)

    @classmethod
    def of(
        cls, work: Work, layers: Sequence[LayerFeatures], read: Read, row_bytes: float, standardise: bool
    ) -> tuple[Inputs, Inputs]:
        """Train and validation, standardised as the first window of train is."""
        device = torch.device("cpu" if work.gpu is None else f"cuda:{work.gpu}")
        window_rows = max(BLOCK_ROWS // 4, int(WINDOW_BYTES // row_bytes))
        train, validation = (
            cls(lambda own: read(layers, own), work.subsets[role], window_rows, device) for role in (TRAIN, VALIDATION)
        )
        first = train._read(train._subset.take(next(train._windows(np.random.default_rng(0)))))
        mean = first.values.mean(1, keepdim=True) * standardise
        scale = torch.stack(
            [
                (own - centre).square_().mean(0, keepdim=True).sqrt()
                for own, centre in zip(first.values, mean, strict=True)
            ]
        )
        scale = torch.where((scale > 1e-6 * mean.abs()) & standardise, scale, 1)
        train.mean, train.scale = validation.mean, validation.scale = mean, scale
        train._kept = train._prepared(first) if len(train) <= window_rows else None
        validation._kept = (
            validation._prepared(validation._read(validation._subset)) if len(validation) <= window_rows else None
        )
        return train, validation

    def __len__(self) -> int:
        return len(self._subset)

    def batches(
        self, size: int, random: np.random.Generator | None = None
    ) -> Iterator[tuple[Window, torch.Tensor, torch.Tensor]]:
        """A window, a batch's rows in it, and the same rows in the subset. Shuffled if `random` is given."""
        every = list(self._windows(random))
        windows = (
            [self._kept]
            if self._kept
            else map(self._prepared, prefetched(lambda rows: self._read(self._subset.take(rows)), every))
        )
        for examples, window in zip(every, windows, strict=True):
            order = random.permutation(len(examples)) if random else np.arange(len(examples))
            rows = torch.as_tensor(np.stack([order, examples[order]]), device=self.device)
            yield from ((window, batch[0], batch[1]) for batch in rows.split(size, dim=1))

    def _windows(self, random: np.random.Generator | None) -> Iterator[np.ndarray]:
        """Short runs of rows from all over the subset, since it may be sorted by label."""
        runs = np.arange(len(self)) // _RUN_ROWS
        order = np.argsort(random.permutation(runs[-1] + 1)[runs], kind="stable") if random else np.arange(len(self))
        return (np.sort(rows) for rows in np.array_split(order, -(-len(self) // self._window_rows)))

    def _prepared(self, window: Window) -> Window:
        return replace(window, values=window.values.sub_(self.mean).div_(self.scale).to(self.device))
