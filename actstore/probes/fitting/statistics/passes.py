"""Reads some rows of a layer once, block by block, and sums their moments. Workers can each take a share of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend, array_backend
from actstore.groups import blocks
from actstore.probes.fitting.problem import Target
from actstore.probes.fitting.statistics.moments import Accumulator, LabelEncoding, Moments
from actstore.query.reading.features import BLOCK_ROWS, LayerFeatures, Subset, block_rows

MIN_FLOAT32_MULTIPLICATIONS = 2 * 10**9  # a Gram matrix that needs fewer takes no time in float64
_CENTRE_ROWS = 64
# A row whose norm is this many times its block's median would swamp the others' digits, so it stays in float64.
_LARGE_NORM_FACTOR = 4


class PartialSums(NamedTuple):
    """The uncentred sums of some rows, which can still be merged with those of other rows."""

    accumulator: Accumulator
    norms: np.ndarray  # the norm of each row, for counting outliers


@dataclass(frozen=True)
class MomentPass:
    """A pass over the rows `subset` of one layer that computes their `Moments`."""

    features: LayerFeatures
    subset: Subset
    targets: Sequence[Target] = ()  # their training labels must be those of `subset`
    gram: bool = True  # whether to compute scatter matrices
    origin: np.ndarray | None = None  # passes whose sums will be merged need the same one. Default: `estimate_centre`
    allow_float32: bool = False  # only for a caller that checks `Moments.rounding` or needs no exact scatter

    @property
    def memory(self) -> int:
        """Estimate the most bytes that the pass holds at once."""
        width = self.features.width(self.subset)
        n_outputs = sum(target.n_outputs for target in self.targets)
        gram_rows = 3 * width if self.gram else 0
        return 8 * self.features.views * width * (gram_rows + 2 * n_outputs + 3 * BLOCK_ROWS)

    def shares(self, gpu: int | None, spread: int) -> list[Callable[[], PartialSums]]:
        """Split the pass into at most `spread` functions for workers to run. `moments` takes their results.

        The list is empty if the rows are too few to be worth splitting.
        """
        n_rows = len(self.subset)
        n_shares = min(spread, n_rows // BLOCK_ROWS)
        if n_shares <= 1:
            return []
        return [partial(self._sum_on_worker, gpu, rows) for rows in blocks(n_rows, math.ceil(n_rows / n_shares))]

    def moments(self, backend: ArrayBackend, shares: Sequence[PartialSums] = ()) -> tuple[Moments, np.ndarray]:
        """Return the moments of all rows, and each row's norm. Merge `shares` if there are any, or else read now."""
        sums = _merge_shares(backend, shares) if shares else self.sum_rows(backend)
        return sums.accumulator.finish(backend), sums.norms

    @property
    def is_costly(self) -> bool:
        """Tell whether the Gram matrix needs enough arithmetic for any saving to matter."""
        width = self.features.width(self.subset)
        return self.gram and len(self.subset) * self.features.views * width**2 >= MIN_FLOAT32_MULTIPLICATIONS

    def product_type(self, backend: ArrayBackend) -> type:
        """Return the type in which to multiply each block."""
        return np.float32 if self.allow_float32 and self.is_costly and backend.prefers_float32 else np.float64

    def sum_rows(self, backend: ArrayBackend, rows: slice = slice(None)) -> PartialSums:
        """Read these rows of the subset, and return their sums."""
        subset = self.subset.take(rows)
        origin = estimate_centre(self.features, self.subset) if self.origin is None else self.origin
        accumulator = Accumulator.empty(backend, origin, self.features.views if self.gram else 0, self.encodings())
        scratch = backend.xp.empty((min(len(subset), block_rows(backend)), len(origin)), self.product_type(backend))
        summer = RowSummer(backend, accumulator, [target.train[rows] for target in self.targets], scratch)
        norms = []
        for block in self.features.blocks(subset, backend):
            norms.append(backend.to_host(block.norms))
            summer.add(np.arange(block.rows.start, block.rows.stop), block.values, norms[-1])
        return PartialSums(summer.finish(), np.concatenate(norms))

    def load_centred(self, backend: ArrayBackend) -> tuple[Array, Moments, np.ndarray]:
        """Read all rows into memory, which suits only few of them.

        Return the centred `(rows, columns)` values in float64, their moments without scatters, and each row's norm.
        """
        value_blocks = []
        norm_blocks = []
        for block in self.features.blocks(self.subset, backend):
            value_blocks.append(block.values.astype(np.float64))
            norm_blocks.append(block.norms)
        rows = backend.xp.concatenate(value_blocks) if len(value_blocks) > 1 else value_blocks[0]
        norms = backend.to_host(backend.xp.concatenate(norm_blocks))
        mean = backend.to_host(rows.sum(axis=0)) / len(rows)
        accumulator = Accumulator.empty(backend, mean, 0, self.encodings())
        # With the rows as their own scratch space, this also centres them in place.
        accumulator.update(backend, rows, [target.train for target in self.targets], scratch=rows)
        return rows, accumulator.finish(backend), norms

    def encodings(self) -> list[LabelEncoding]:
        return [LabelEncoding(target.kind, target.n_outputs) for target in self.targets]

    def _sum_on_worker(self, gpu: int | None, rows: slice) -> PartialSums:
        """Sum these rows, and return the sums as NumPy arrays, which Dask can send to another worker."""
        with array_backend(gpu) as backend:
            accumulator, norms = self.sum_rows(backend, rows)
            return PartialSums(accumulator.copied(backend.to_host), norms)


class RowSummer:
    """Adds blocks of rows to an accumulator, with products in the type of `scratch`, which must hold any block.

    When that is float32, rows with a large norm are set aside, and added in float64 in blocks of their own.
    """

    def __init__(
        self, backend: ArrayBackend, accumulator: Accumulator, labels: Sequence[np.ndarray], scratch: Array
    ) -> None:
        """Take over the accumulator. `labels` has each of its targets' labels for all rows."""
        self._backend = backend
        self._accumulator = accumulator
        self._labels = labels
        self._scratch = scratch
        self._large_positions: list[np.ndarray] = []
        self._large_values: list[Array] = []

    def add(self, positions: np.ndarray, values: Array, norms: np.ndarray) -> None:
        """Add the rows that have these positions in the labels."""
        is_large = norms > _LARGE_NORM_FACTOR * np.median(norms)
        if self._scratch.dtype == np.float32 and is_large.any():
            self._large_positions.append(positions[is_large])
            self._large_values.append(values[self._backend.xp.asarray(np.flatnonzero(is_large))])
            positions = positions[~is_large]
            values = _take_rows(self._backend, values, np.flatnonzero(~is_large), self._scratch)
        self._update(positions, values, self._scratch)
        if sum(map(len, self._large_positions)) > BLOCK_ROWS // 2:
            self._add_large_rows()

    def finish(self) -> Accumulator:
        """Return the sums of all rows."""
        self._add_large_rows()
        return self._accumulator

    def _add_large_rows(self) -> None:
        if self._large_positions:
            self._update(np.concatenate(self._large_positions), self._backend.xp.concatenate(self._large_values), None)
            self._large_positions.clear()
            self._large_values.clear()

    def _update(self, positions: np.ndarray, values: Array, scratch: Array) -> None:
        self._accumulator.update(self._backend, values, [labels[positions] for labels in self._labels], scratch)


def estimate_centre(features: LayerFeatures, subset: Subset) -> np.ndarray:
    """Return a vector near the rows' mean: the median of the first few, which an outlier among them does not move."""
    first_rows = features.read(subset.take(slice(_CENTRE_ROWS)))
    return np.median(first_rows, axis=0)


def _merge_shares(backend: ArrayBackend, shares: Sequence[PartialSums]) -> PartialSums:
    """Add up the workers' sums on the backend. They are left unchanged, since Dask may need them again."""
    accumulator = shares[0].accumulator.copied(backend.xp.array)
    for share in shares[1:]:
        accumulator.merge(share.accumulator.copied(backend.xp.asarray))
    return PartialSums(accumulator, np.concatenate([share.norms for share in shares]))


def _take_rows(backend: ArrayBackend, values: Array, rows: np.ndarray, scratch: Array) -> Array:
    """Return `values[rows]`. On a CPU it goes into `scratch`, since fresh memory costs more than the copy."""
    if backend.on_gpu:
        return values[backend.xp.asarray(rows)]
    return np.take(values, rows, axis=0, out=scratch[: len(rows)], mode="clip")
