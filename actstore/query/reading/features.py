"""Examples' feature vectors, read from a layer block by block and never held whole."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.compute.buffers import BufferPool
from actstore.compute.cores import usable_cores
from actstore.compute.jobs import prefetched
from actstore.compute.widening import converted
from actstore.groups import Groups, blocks
from actstore.query.selecting.selection import HeadChoice
from actstore.query.sources.base import Layer
from actstore.query.sources.pooling import only_picks

BLOCK_ROWS = 2048
_GPU_BLOCK_ROWS, _GPU_READERS = 4096, 6
_MOST_BLOCK_BYTES = 128 << 20  # which only rows as wide as an autoencoder's features reach
Empty = Callable[[tuple[int, int], np.dtype], np.ndarray]
_buffers = BufferPool()


class Pooling(NamedTuple):
    """For each example, the stored rows that `pool` makes one of its vectors from."""

    rows: Groups
    pool: str


@dataclass(frozen=True)
class Subset:
    """Some examples of one store."""

    parts: tuple[Pooling, ...]  # two for pairs
    store: int = 0

    @classmethod
    def of_rows(cls, rows: np.ndarray, store: int = 0) -> Subset:
        """An example for each of these stored rows."""
        return cls((Pooling(Groups.of_singles(rows), "last"),), store)

    def __len__(self) -> int:
        return len(self.parts[0].rows)

    @property
    def has_rows(self) -> np.ndarray:
        return np.all([part.rows.sizes > 0 for part in self.parts], axis=0)

    def take(self, examples: np.ndarray | slice) -> Subset:
        chosen = np.arange(*examples.indices(len(self))) if isinstance(examples, slice) else examples
        return Subset(tuple(Pooling(part.rows.take(chosen), part.pool) for part in self.parts), self.store)

    def digest(self) -> str:
        """Equal for subsets with the same features."""
        digest = hashlib.sha256(repr([self.store, *(part.pool for part in self.parts)]).encode())
        for part in self.parts:
            digest.update(part.rows.offsets.astype(np.int64).tobytes() + part.rows.members.astype(np.int64).tobytes())
        return digest.hexdigest()


class FeatureBlock(NamedTuple):
    rows: slice
    values: Array  # (rows, views * width) float32
    norms: Array  # of each example's stored vector; for a pair, the larger


@dataclass(frozen=True)
class LayerFeatures:
    """One layer, in each store that is read. A view is a run of columns that gets a probe of its own."""

    layer: int
    readers: list[Layer]
    heads: HeadChoice | None = None
    views: int = 1

    @property
    def vector_width(self) -> int:
        return self.heads.width(self.readers[0].width) if self.heads else self.readers[0].width

    def width(self, subset: Subset) -> int:
        """Of one view's features."""
        return self.vector_width // self.views * (4 if len(subset.parts) == 2 else 1)

    def columns(self, subset: Subset, view: int) -> slice:
        return slice(view * self.width(subset), (view + 1) * self.width(subset))

    def vectors(self, subset: Subset, empty: Empty = np.empty) -> list[np.ndarray]:
        """Each part's pooled vectors, in float32."""
        reader = self.readers[subset.store]
        shape = len(subset), reader.width
        return [self.of_heads(reader.read(*part, empty(shape, np.dtype(np.float32)))) for part in subset.parts]

    def as_stored(self, subset: Subset, empty: Empty = np.empty) -> list[np.ndarray]:
        """Each part's rows in as few bytes as the store has them in. A GPU widens them, and then takes `of_heads`."""
        reader = self.readers[subset.store]
        shape = len(subset), reader.width
        dtypes = [reader.dtype if only_picks(*part) else np.dtype(np.float32) for part in subset.parts]
        return [reader.read(*part, empty(shape, dtype)) for part, dtype in zip(subset.parts, dtypes, strict=True)]

    def of_heads(self, vectors: Array) -> Array:
        return self.heads.apply(vectors) if self.heads and self.views == 1 else vectors

    def read(self, subset: Subset) -> np.ndarray:
        return combine(np, self.vectors(subset), self.views)

    def blocks(
        self, subset: Subset, backend: ArrayBackend, *, with_norms: bool = True, is_light: bool = False
    ) -> Iterator[FeatureBlock]:
        """Work that `is_light` waits for its reading, so it gets larger blocks from two threads."""
        return self._gpu_blocks(subset, backend) if backend.on_gpu else self._cpu_blocks(subset, with_norms, is_light)

    def _at_most(self, rows: int) -> int:
        return max(1, min(rows, _MOST_BLOCK_BYTES // (4 * self.readers[0].width)))

    def _cpu_blocks(self, subset: Subset, with_norms: bool, is_light: bool) -> Iterator[FeatureBlock]:
        def read(rows: slice) -> FeatureBlock:
            vectors = self.vectors(subset.take(rows), _buffers.empty)
            norms = np.sqrt(np.max([np.vecdot(values, values) for values in vectors], axis=0)) if with_norms else None
            return FeatureBlock(rows, combine(np, vectors, self.views), norms)

        row_blocks = blocks(len(subset), self._at_most(BLOCK_ROWS * (3 if is_light else 1)))
        if usable_cores() == 1:  # checksums and widening in a thread of their own would take a second core
            return map(read, row_blocks)
        return prefetched(read, row_blocks, 2 if is_light else 1)

    def _gpu_blocks(self, subset: Subset, backend: ArrayBackend) -> Iterator[FeatureBlock]:
        xp = backend.xp

        def read(rows: slice) -> tuple[slice, list[np.ndarray]]:
            return rows, self.as_stored(subset.take(rows), backend.host_buffer)

        for rows, stored in prefetched(read, blocks(len(subset), self._at_most(_GPU_BLOCK_ROWS)), _GPU_READERS):
            vectors = [self.of_heads(xp.asarray(part).astype(np.float32, copy=False)) for part in stored]
            norms = xp.sqrt(xp.stack([(values * values).sum(axis=1) for values in vectors]).max(axis=0))
            yield FeatureBlock(rows, combine(xp, vectors, self.views), norms)


class InMemoryRows:
    """Some tokens' values, read as a stored layer is."""

    def __init__(self, tokens: np.ndarray, values: np.ndarray) -> None:
        self._tokens, self._values = tokens, values
        self.width, self.dtype = values.shape[1], values.dtype

    def read(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((len(rows), self.width), np.float32) if out is None else out
        out[:] = converted(self._values[np.searchsorted(self._tokens, rows)], out.dtype)
        return out


def block_rows(backend: ArrayBackend) -> int:
    return _GPU_BLOCK_ROWS if backend.on_gpu else BLOCK_ROWS


def combine(xp: Any, vectors: list[Array], views: int = 1) -> Array:
    """A word, span or text is its vector. A pair is `[a; b; a * b; |a - b|]`, view by view."""
    if len(vectors) == 1:
        return vectors[0]
    a, b = (values.reshape(len(values), views, -1) for values in vectors)
    return xp.concatenate([a, b, a * b, abs(a - b)], axis=2).reshape(len(a), -1)
