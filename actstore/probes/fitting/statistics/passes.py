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

    def sum_rows(self, backend: ArrayBackend, rows: slice = slice(None)) -> PartialSums:
        """Read these rows of the subset, and return their sums.

        When products are float32, rows with a large norm are set aside, and added in float64 in blocks of their own.
        """
        xp = backend.xp
        subset = self.subset.take(rows)
        labels = [target.train[rows] for target in self.targets]
        origin = estimate_centre(self.features, self.subset) if self.origin is None else self.origin
        accumulator = Accumulator.empty(backend, origin, self.features.views if self.gram else 0, self._encodings())

        n_multiplications = len(self.subset) * len(origin) * self.features.width(subset)
        is_costly = self.gram and n_multiplications >= MIN_FLOAT32_MULTIPLICATIONS
        uses_float32 = self.allow_float32 and is_costly and backend.prefers_float32
        scratch_shape = (min(len(subset), block_rows(backend)), len(origin))
        scratch = xp.empty(scratch_shape, np.float32 if uses_float32 else np.float64)

        def add(positions: slice | np.ndarray, values: Array, scratch: Array = None) -> None:
            accumulator.update(backend, values, [target_labels[positions] for target_labels in labels], scratch)

        norms = []
        large_positions: list[np.ndarray] = []
        large_values: list[Array] = []
        for block in self.features.blocks(subset, backend):
            block_norms = backend.to_host(block.norms)
            norms.append(block_norms)
            is_large = block_norms > _LARGE_NORM_FACTOR * np.median(block_norms)
            if uses_float32 and is_large.any():
                large_rows = np.flatnonzero(is_large)
                large_positions.append(block.rows.start + large_rows)
                large_values.append(block.values[xp.asarray(large_rows)])
                usual_rows = np.flatnonzero(~is_large)
                add(block.rows.start + usual_rows, _take_rows(backend, block.values, usual_rows, scratch), scratch)
            else:
                add(block.rows, block.values, scratch)

            n_set_aside = sum(map(len, large_positions))
            is_last_block = block.rows.stop == len(subset)
            if large_positions and (is_last_block or n_set_aside > BLOCK_ROWS // 2):
                add(np.concatenate(large_positions), xp.concatenate(large_values))
                large_positions.clear()
                large_values.clear()
        return PartialSums(accumulator, np.concatenate(norms))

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
        accumulator = Accumulator.empty(backend, mean, 0, self._encodings())
        # With the rows as their own scratch space, this also centres them in place.
        accumulator.update(backend, rows, [target.train for target in self.targets], scratch=rows)
        return rows, accumulator.finish(backend), norms

    def _encodings(self) -> list[LabelEncoding]:
        return [LabelEncoding(target.kind, target.n_outputs) for target in self.targets]

    def _sum_on_worker(self, gpu: int | None, rows: slice) -> PartialSums:
        """Sum these rows, and return the sums as NumPy arrays, which Dask can send to another worker."""
        with array_backend(gpu) as backend:
            accumulator, norms = self.sum_rows(backend, rows)
            return PartialSums(accumulator.copied(backend.to_host), norms)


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
