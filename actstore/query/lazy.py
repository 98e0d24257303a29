"""The Dask array behind `select`."""

from __future__ import annotations

import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.system import CPU_COUNT

from actstore.groups import Groups, blocks
from actstore.query.selection import HeadChoice
from actstore.query.source import Layer

_BLOCK_BYTES, _MOST_READERS = 32 << 20, 16


@dataclass(frozen=True)
class ModelRows:
    """One model's part of a selection. A layer it does not have has no reader."""

    readers: list[Layer | None]
    rows: Groups
    pool: str
    heads: HeadChoice | None

    def fill(self, out: np.ndarray, layer: int, tokens: np.ndarray, dims: np.ndarray, width: int) -> None:
        reader = self.readers[layer]
        if reader is None:
            out[:] = np.nan
        elif self.heads is None and np.array_equal(dims, np.arange(reader.width)):
            reader.read(self.rows.take(tokens), self.pool, out)
        else:
            values = reader.read(self.rows.take(tokens), self.pool)
            values = self.heads.apply(values) if self.heads else values
            out[:] = np.pad(values, ((0, 0), (0, width - values.shape[1])), constant_values=np.nan)[:, dims]


@dataclass(frozen=True)
class Slab:
    """A `(model, layer, token, dim)` array that is read when indexed. A 0-d entry of `axes` is a dropped axis."""

    models: list[ModelRows]
    width: int
    axes: tuple[np.ndarray, ...]
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.axes if axis.ndim)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def block_rows(self) -> int:
        stored_width = max(reader.width for model in self.models for reader in model.readers if reader)
        return max(1, _BLOCK_BYTES // (4 * stored_width))

    def narrowed(self, key: tuple[Any, ...]) -> Slab:
        """Index each remaining axis on its own, without reading."""
        keys = iter(key)
        return replace(self, axes=tuple(np.asarray(a[next(keys, slice(None))]) if a.ndim else a for a in self.axes))

    def __getitem__(self, key: tuple[Any, ...]) -> np.ndarray:
        return self.narrowed(key).read(threads=1)

    def read(self, threads: int) -> np.ndarray:
        models, layers, tokens, dims = (np.atleast_1d(axis) for axis in self.axes)
        out = np.empty((len(models), len(layers), len(tokens), len(dims)), np.float32)

        def fill(block: tuple[int, int, slice]) -> None:
            model, layer, rows = block
            self.models[models[model]].fill(out[block], layers[layer], tokens[rows], dims, self.width)

        places = list(product(range(len(models)), range(len(layers)), blocks(len(tokens), self.block_rows)))
        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 and len(places) > 1 else map)(fill, places))
        return out.reshape(self.shape)


class LazyActivations(da.Array):
    """A Dask array that hands indexing to the store, so that scattered rows cost their chunks and not their blocks."""

    _slab: Slab | None = None
    _slab_name = ""

    @classmethod
    def of(cls, slab: Slab) -> LazyActivations:
        block = [size for size, axis in zip((1, 1, slab.block_rows, -1), slab.axes, strict=True) if axis.ndim]
        name = f"activations-{uuid.uuid4().hex}"
        plain = da.from_array(slab, tuple(block), name, fancy=False, meta=np.empty((0,) * slab.ndim, np.float32))
        array = cls(plain.dask, plain.name, plain.chunks, meta=plain._meta)
        array._slab, array._slab_name = slab, name
        return array

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        slab = self._unchanged_slab()
        if slab is not None and len(key) <= self.ndim and _indexes_axes_separately(key):
            narrowed = slab.narrowed(key)
            if narrowed.ndim:
                return LazyActivations.of(narrowed)
        return super().__getitem__(key)

    def __array__(self, dtype: Any = None, copy: bool | None = None, **options: Any) -> np.ndarray:
        slab = self._unchanged_slab()
        if slab is None:
            return super().__array__(dtype, copy=copy, **options)
        # Straight into one array: Dask would hold every block and then a joined copy.
        return np.asarray(slab.read(min(CPU_COUNT + 1, _MOST_READERS)), dtype)

    def read(self, key: tuple[Any, ...]) -> np.ndarray:
        """`np.asarray(self[key])` for one block, without building a graph."""
        slab = self._unchanged_slab()
        return np.asarray(self[key]) if slab is None else slab[key]

    def _unchanged_slab(self) -> Slab | None:
        # Assigning into a Dask array renames it.
        return self._slab if self.name == self._slab_name else None


def _indexes_axes_separately(key: tuple[Any, ...]) -> bool:
    arrays = [part for part in key if not isinstance(part, slice | int | np.integer) or isinstance(part, bool)]
    return len(arrays) <= 1 and all(isinstance(part, np.ndarray) and part.ndim == 1 for part in arrays)
