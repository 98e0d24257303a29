"""Reads examples' feature vectors from a layer block by block, so that probes never hold them all.

A `Subset` says which stored rows make up each example, whatever the layer. `LayerFeatures` reads them at one layer.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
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
_GPU_BLOCK_ROWS = 4096
_GPU_READERS = 6
_MAX_BLOCK_BYTES = 128 << 20  # which only rows as wide as an autoencoder's features reach
Allocate = Callable[[tuple[int, int], np.dtype], np.ndarray]  # such as `np.empty`
_buffers = BufferPool()


class Pooling(NamedTuple):
    """Each example's stored rows, and how to pool them into one vector."""

    rows: Groups
    pool: str


@dataclass(frozen=True)
class Subset:
    """The stored rows behind some examples of one store."""

    parts: tuple[Pooling, ...]  # one for each vector of an example: two for pairs, and otherwise one
    store: int = 0  # its index in `LayerFeatures.readers`: 0 is the probed store

    @classmethod
    def of_rows(cls, rows: np.ndarray, store: int = 0) -> Subset:
        """Make a subset in which each of these stored rows is an example."""
        return cls((Pooling(Groups.of_singles(rows), "last"),), store)

    @classmethod
    def joined(cls, subsets: Sequence[Subset]) -> Subset:
        """Concatenate subsets that have the same store and poolings."""
        parts = []
        for same_part in zip(*(subset.parts for subset in subsets), strict=True):
            parts.append(Pooling(Groups.joined([part.rows for part in same_part]), same_part[0].pool))
        return cls(tuple(parts), subsets[0].store)

    def __len__(self) -> int:
        return len(self.parts[0].rows)

    @property
    def has_rows(self) -> np.ndarray:
        """Return a mask of the examples that have at least one stored row in every part."""
        return np.all([part.rows.sizes > 0 for part in self.parts], axis=0)

    def take(self, examples: np.ndarray | slice) -> Subset:
        """Keep the examples at these positions."""
        positions = np.arange(*examples.indices(len(self))) if isinstance(examples, slice) else examples
        parts = tuple(Pooling(part.rows.take(positions), part.pool) for part in self.parts)
        return Subset(parts, self.store)

    def digest(self) -> str:
        """Hash the store's index, the poolings and the rows. Subsets with equal digests have the same features."""
        digest = hashlib.sha256(repr([self.store, *(part.pool for part in self.parts)]).encode())
        for part in self.parts:
            digest.update(part.rows.offsets.astype(np.int64).tobytes())
            digest.update(part.rows.members.astype(np.int64).tobytes())
        return digest.hexdigest()


class FeatureBlock(NamedTuple):
    """The features of some consecutive examples of a subset."""

    rows: slice  # their positions in the subset
    values: Array  # (rows, views * width) float32
    norms: Array  # (rows,) the norm of each example's vector, or for a pair the larger of its two


@dataclass(frozen=True)
class LayerFeatures:
    """Reads the features of any subset at one layer.

    A view is a run of columns that gets a probe of its own. There is one view, or one for each attention head.
    """

    layer: int
    readers: list[Layer]  # one for each store that is read
    heads: HeadChoice | None = None
    views: int = 1

    @property
    def vector_width(self) -> int:
        """Return the width of one vector after the choice of heads, with all its views."""
        stored_width = self.readers[0].width
        return self.heads.width(stored_width) if self.heads else stored_width

    def width(self, subset: Subset) -> int:
        """Return the number of features in one view. A pair has four times as many: see `combine`."""
        view_width = self.vector_width // self.views
        return 4 * view_width if len(subset.parts) == 2 else view_width

    def columns(self, subset: Subset, view: int) -> slice:
        """Return the columns of a block's values that belong to one view."""
        width = self.width(subset)
        return slice(view * width, (view + 1) * width)

    def vectors(self, subset: Subset, empty: Allocate = np.empty) -> list[np.ndarray]:
        """Return a float32 `(examples, vector_width)` array of pooled vectors for each part of the subset."""
        reader = self.readers[subset.store]
        shape = (len(subset), reader.width)
        vectors = []
        for part in subset.parts:
            pooled = reader.read(part.rows, part.pool, empty(shape, np.dtype(np.float32)))
            vectors.append(self.of_heads(pooled))
        return vectors

    def as_stored(self, subset: Subset, empty: Allocate = np.empty) -> list[np.ndarray]:
        """Return each part's pooled vectors with all their heads, in the stored dtype unless pooling needs float32.

        This sends a GPU as few bytes as possible. The GPU then converts them to float32, and applies `of_heads`.
        """
        reader = self.readers[subset.store]
        shape = (len(subset), reader.width)
        vectors = []
        for part in subset.parts:
            dtype = reader.dtype if only_picks(part.rows, part.pool) else np.dtype(np.float32)
            vectors.append(reader.read(part.rows, part.pool, empty(shape, dtype)))
        return vectors

    def of_heads(self, vectors: Array) -> Array:
        """Apply the choice of heads to whole vectors. If each head is a view, all are kept as they are."""
        if self.heads and self.views == 1:
            return self.heads.apply(vectors)
        return vectors

    def read(self, subset: Subset) -> np.ndarray:
        """Read all of a subset's features at once, as float32 `(examples, views * width)`."""
        return combine(np, self.vectors(subset), self.views)

    def blocks(
        self, subset: Subset, backend: ArrayBackend, *, with_norms: bool = True, is_read_bound: bool = False
    ) -> Iterator[FeatureBlock]:
        """Iterate over a subset's features in order, as arrays of the backend. Later blocks are read ahead.

        The keywords matter only on a CPU. Without `with_norms`, each block's `norms` is None. `is_read_bound` says that
        the caller does little work on each block, so it gets larger blocks from two threads.
        """
        if backend.on_gpu:
            return self._gpu_blocks(subset, backend)
        return self._cpu_blocks(subset, with_norms, is_read_bound)

    def _cap_block_rows(self, rows: int) -> int:
        """Reduce a number of rows, if need be, so that a block of them fits in `_MAX_BLOCK_BYTES`."""
        row_bytes = 4 * self.readers[0].width
        return max(1, min(rows, _MAX_BLOCK_BYTES // row_bytes))

    def _cpu_blocks(self, subset: Subset, with_norms: bool, is_read_bound: bool) -> Iterator[FeatureBlock]:
        def read(rows: slice) -> FeatureBlock:
            vectors = self.vectors(subset.take(rows), _buffers.empty)
            norms = None
            if with_norms:
                squared_norms = [np.vecdot(values, values) for values in vectors]
                norms = np.sqrt(np.max(squared_norms, axis=0))
            return FeatureBlock(rows, combine(np, vectors, self.views), norms)

        block_size = 3 * BLOCK_ROWS if is_read_bound else BLOCK_ROWS
        row_blocks = blocks(len(subset), self._cap_block_rows(block_size))
        if usable_cores() == 1:  # checksums and conversion in a thread of their own would take a second core
            return map(read, row_blocks)
        n_threads = 2 if is_read_bound else 1
        return prefetched(read, row_blocks, n_threads)

    def _gpu_blocks(self, subset: Subset, backend: ArrayBackend) -> Iterator[FeatureBlock]:
        """Read blocks in their stored dtype in several threads, and make features of them on the GPU."""
        xp = backend.xp

        def read(rows: slice) -> tuple[slice, list[np.ndarray]]:
            return rows, self.as_stored(subset.take(rows), backend.host_buffer)

        row_blocks = blocks(len(subset), self._cap_block_rows(_GPU_BLOCK_ROWS))
        for rows, stored in prefetched(read, row_blocks, _GPU_READERS):
            vectors = [self.of_heads(xp.asarray(part).astype(np.float32, copy=False)) for part in stored]
            squared_norms = xp.stack([(values * values).sum(axis=1) for values in vectors])
            norms = xp.sqrt(squared_norms.max(axis=0))
            yield FeatureBlock(rows, combine(xp, vectors, self.views), norms)


class InMemoryRows:
    """A `RowReader` over values in memory, such as a running model's, so that they are pooled as stored rows are.

    `values` is `(len(tokens), width)`, and `tokens` are its rows' token numbers in rising order.
    """

    def __init__(self, tokens: np.ndarray, values: np.ndarray) -> None:
        self._tokens = tokens
        self._values = values
        self.width = values.shape[1]
        self.dtype = values.dtype

    def read(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return the values of the tokens numbered `rows`, as float32 unless `out` has another type."""
        if out is None:
            out = np.empty((len(rows), self.width), np.float32)
        positions = np.searchsorted(self._tokens, rows)
        out[:] = converted(self._values[positions], out.dtype)
        return out


def block_rows(backend: ArrayBackend) -> int:
    """Return the usual number of examples in a block on this backend."""
    return _GPU_BLOCK_ROWS if backend.on_gpu else BLOCK_ROWS


def combine(xp: Any, vectors: list[Array], views: int = 1) -> Array:
    """Make features from the `(examples, width)` vectors of each part. `xp` is NumPy or CuPy.

    A word, span or text has one vector, which is its features. A pair's are `[a; b; a * b; |a - b|]`, view by view.
    """
    if len(vectors) == 1:
        return vectors[0]
    a, b = (values.reshape(len(values), views, -1) for values in vectors)
    return xp.concatenate([a, b, a * b, abs(a - b)], axis=2).reshape(len(a), -1)
