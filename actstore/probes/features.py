"""Examples' feature vectors, read from a layer block by block and never held whole."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.compute.jobs import prefetched
from actstore.query.groups import Groups, blocks
from actstore.query.selection import HeadChoice
from actstore.query.source import Layer

BLOCK_ROWS = 2048
_GPU_BLOCK_ROWS, _GPU_READERS = 4096, 6


class PartRows(NamedTuple):
    """For each example, the stored rows that `pool` makes one of its vectors from."""

    rows: Groups
    pool: str


@dataclass(frozen=True)
class Subset:
    """Some examples of one store."""

    parts: tuple[PartRows, ...]  # two for pairs
    store: int = 0

    def __len__(self) -> int:
        return len(self.parts[0].rows)

    @property
    def has_rows(self) -> np.ndarray:
        return np.all([part.rows.sizes > 0 for part in self.parts], axis=0)

    def take(self, examples: np.ndarray | slice) -> Subset:
        chosen = np.arange(*examples.indices(len(self))) if isinstance(examples, slice) else examples
        return Subset(tuple(PartRows(part.rows.take(chosen), part.pool) for part in self.parts), self.store)

    def digest(self) -> str:
        """Equal for subsets with the same features."""
        digest = hashlib.sha256(repr([self.store, *(part.pool for part in self.parts)]).encode())
        for part in self.parts:
            digest.update(part.rows.offsets.astype(np.int64).tobytes() + part.rows.members.astype(np.int64).tobytes())
        return digest.hexdigest()


class Block(NamedTuple):
    rows: slice
    values: Array  # (rows, views * width) float32
    norms: np.ndarray  # of each example's stored vector; for a pair, the larger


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

    def vectors(self, subset: Subset) -> list[np.ndarray]:
        """Each part's pooled vectors."""
        pooled = [self.readers[subset.store].read(*part) for part in subset.parts]
        return [self.heads.apply(values) for values in pooled] if self.heads and self.views == 1 else pooled

    def read(self, subset: Subset) -> np.ndarray:
        return combine(np, self.vectors(subset), self.views)

    def blocks(self, subset: Subset, backend: ArrayBackend) -> Iterator[Block]:
        def read(rows: slice) -> tuple[slice, list[np.ndarray], np.ndarray]:
            vectors = self.vectors(subset.take(rows))
            return rows, vectors, np.sqrt(np.max([np.vecdot(values, values) for values in vectors], axis=0))

        size, ahead = block_rows(backend), _GPU_READERS if backend.on_gpu else 1
        for rows, vectors, norms in prefetched(read, blocks(len(subset), size), ahead):
            yield Block(rows, combine(backend.xp, [backend.xp.asarray(part) for part in vectors], self.views), norms)


def block_rows(backend: ArrayBackend) -> int:
    return _GPU_BLOCK_ROWS if backend.on_gpu else BLOCK_ROWS


def combine(xp: Any, vectors: list[Array], views: int = 1) -> Array:
    """A word, span or text is its vector. A pair is `[a; b; a * b; |a - b|]`, view by view."""
    if len(vectors) == 1:
        return vectors[0]
    a, b = (values.reshape(len(values), views, -1) for values in vectors)
    return xp.concatenate([a, b, a * b, abs(a - b)], axis=2).reshape(len(a), -1)
