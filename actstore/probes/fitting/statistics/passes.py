"""One pass over a layer's rows into an accumulator. The rows can be shared out among workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend, array_backend
from actstore.groups import blocks
from actstore.probes.fitting.problem import Target
from actstore.probes.fitting.statistics.moments import Accumulator, Moments, Outputs
from actstore.query.reading.features import BLOCK_ROWS, LayerFeatures, Subset, block_rows

_ORIGIN_ROWS = 64
FEWEST_ROUNDED = 2 * 10**9  # multiplications in a Gram matrix. Fewer take no time in float64
_LARGE = 4  # times a block's median norm. Such rows would swamp the others' digits, so they stay in float64


class PartialSums(NamedTuple):
    accumulator: Accumulator
    norms: np.ndarray  # of each row


@dataclass(frozen=True)
class MomentPass:
    features: LayerFeatures
    subset: Subset
    targets: Sequence[Target] = ()
    gram: bool = True
    origin: np.ndarray | None = None  # for passes over other rows whose sums are to be merged
    may_round: bool = False  # products may be float32, for a caller that looks at `Moments.rounding`

    @property
    def memory(self) -> int:
        width, views = self.features.width(self.subset), self.features.views
        outputs = sum(target.n_outputs for target in self.targets)
        grams = 3 * width if self.gram else 0
        return 8 * views * width * (grams + 2 * outputs + 3 * BLOCK_ROWS)

    def shares(self, gpu: int | None, spread: int) -> list[Callable[[], PartialSums]]:
        """Functions whose results `tally` takes. None where the rows are not worth sharing out."""
        count = min(spread, len(self.subset) // BLOCK_ROWS)
        ranges = blocks(len(self.subset), -(-len(self.subset) // count)) if count > 1 else []
        return [partial(self._on_host, gpu, rows) for rows in ranges]

    def moments(self, backend: ArrayBackend, shares: Sequence[PartialSums] = ()) -> tuple[Moments, np.ndarray]:
        """Of all rows, with each row's norm."""
        accumulator, norms = self.tally(backend, shares)
        return accumulator.finish(backend), norms

    def tally(self, backend: ArrayBackend, shares: Sequence[PartialSums] = ()) -> PartialSums:
        """Of all rows: summed from `shares`, or read now if there are none."""
        if not shares:
            return self.over(backend, slice(None))
        accumulator = shares[0].accumulator.copied(backend.xp.array)  # since Dask may need the original again
        for share in shares[1:]:
            accumulator.merge(share.accumulator.copied(backend.xp.asarray))
        return PartialSums(accumulator, np.concatenate([share.norms for share in shares]))

    def over(self, backend: ArrayBackend, rows: slice | np.ndarray) -> PartialSums:
        subset, labels = self.subset.take(rows), [target.train[rows] for target in self.targets]
        origin = estimate_centre(self.features, self.subset) if self.origin is None else self.origin
        outputs = [Outputs(target.kind, target.n_outputs) for target in self.targets]
        accumulator = Accumulator.empty(backend, origin, self.features.views if self.gram else 0, outputs)
        size = len(self.subset) * len(origin) * self.features.width(subset)
        rounds = self.may_round and self.gram and size >= FEWEST_ROUNDED and backend.prefers_float32
        shape, norms = (min(len(subset), block_rows(backend)), len(origin)), []
        scratch = backend.xp.empty(shape, np.float32 if rounds else np.float64)
        large: list[tuple[np.ndarray, Array]] = []  # rows and their values, until there is a block of them

        def add(rows: slice | np.ndarray, values: Array, room: Array = None) -> None:
            accumulator.update(backend, values, [of_target[rows] for of_target in labels], room)

        for block in self.features.blocks(subset, backend):
            block_norms = backend.to_host(block.norms)
            is_large = block_norms > _LARGE * np.median(block_norms)
            if rounds and is_large.any():
                large_rows = np.flatnonzero(is_large)
                large.append((block.rows.start + large_rows, block.values[backend.xp.asarray(large_rows)]))
                usual_rows = np.flatnonzero(~is_large)
                add(block.rows.start + usual_rows, _take_rows(backend, block.values, usual_rows, scratch), scratch)
            else:
                add(block.rows, block.values, scratch)
            if large and (block.rows.stop == len(subset) or sum(len(rows) for rows, _ in large) > BLOCK_ROWS // 2):
                row_parts, value_parts = zip(*large, strict=True)
                add(np.concatenate(row_parts), backend.xp.concatenate(value_parts))
                large.clear()
            norms.append(block_norms)
        return PartialSums(accumulator, np.concatenate(norms))

    def held(self, backend: ArrayBackend) -> tuple[Array, Moments, np.ndarray]:
        """The centred rows in float64, their moments without a scatter, and their norms. For few rows."""
        read = [(block.values.astype(np.float64), block.norms) for block in self.features.blocks(self.subset, backend)]
        rows, norms = (
            backend.xp.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*read, strict=True)
        )
        outputs = [Outputs(target.kind, target.n_outputs) for target in self.targets]
        accumulator = Accumulator.empty(backend, backend.to_host(rows.sum(axis=0)) / len(rows), 0, outputs)
        accumulator.update(backend, rows, [target.train for target in self.targets], rows)
        return rows, accumulator.finish(backend), backend.to_host(norms)

    def _on_host(self, gpu: int | None, rows: slice) -> PartialSums:
        with array_backend(gpu) as backend:
            accumulator, norms = self.over(backend, rows)
            return PartialSums(accumulator.copied(backend.to_host), norms)


def _take_rows(backend: ArrayBackend, values: Array, rows: np.ndarray, scratch: Array) -> Array:
    """Return `values[rows]`. On a CPU it goes into `scratch`, since fresh memory costs more than the copy."""
    if backend.on_gpu:
        return values[backend.xp.asarray(rows)]
    return np.take(values, rows, axis=0, out=scratch[: len(rows)], mode="clip")


def estimate_centre(features: LayerFeatures, subset: Subset) -> np.ndarray:
    """A point near the rows' mean, whatever massive ones are among the first."""
    return np.median(features.read(subset.take(slice(_ORIGIN_ROWS))), axis=0)
