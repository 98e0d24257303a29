"""The lazy array behind `select`."""

from __future__ import annotations

import uuid
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any
from weakref import WeakValueDictionary

import dask.array as da
import numpy as np
import xarray as xr

from actstore.compute.cores import usable_cores
from actstore.groups import Groups, blocks
from actstore.query.selecting.selection import HeadChoice
from actstore.query.sources.base import Layer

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


@dataclass(frozen=True, eq=False)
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

    def __dask_tokenize__(self) -> str:
        return self._token

    @cached_property
    def _token(self) -> str:
        return uuid.uuid4().hex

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


_slabs: WeakValueDictionary[str, Slab] = WeakValueDictionary()  # by the name of the Dask array that reads each


def as_dask_array(slab: Slab) -> da.Array:
    block = [size for size, axis in zip((1, 1, slab.block_rows, -1), slab.axes, strict=True) if axis.ndim]
    name, meta = f"activations-{uuid.uuid4().hex}", np.empty((0,) * slab.ndim, np.float32)
    array = da.from_array(slab, tuple(block), name=name, fancy=False, meta=meta)
    _slabs[array.name] = slab
    return array


def slab_behind(array: Any) -> Slab | None:
    """None for any other array, such as one that has been computed with or assigned into, which renames it."""
    return _slabs.get(array.name) if isinstance(array, da.Array) else None


class StoredVariable(xr.Variable):
    """Hands indexing to the store, so that scattered rows cost their chunks and not Dask's blocks.

    It has no state of its own: its data is a plain Dask array, and once that has changed it is a plain variable.
    """

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        slab, keys = slab_behind(self.data), key if isinstance(key, tuple) else (key,)
        plain = [_plain_index(index, dim) for index, dim in zip(keys, self.dims, strict=False)]
        if slab is None or len(keys) > self.ndim or any(index is None for index in plain):
            return super().__getitem__(key)
        narrowed = slab.narrowed(tuple(plain))
        dropped = [dim for index, dim in zip(plain, self.dims, strict=False) if isinstance(index, int)]
        dims = [dim for dim in self.dims if dim not in dropped]
        if not dims:
            return super().__getitem__(key)
        return type(self)(dims, as_dask_array(narrowed), self.attrs, self.encoding)

    @property
    def values(self) -> np.ndarray:
        # Straight into one array: Dask would hold every block and then a joined copy.
        slab = slab_behind(self.data)
        return super().values if slab is None else slab.read(min(usable_cores(), _MOST_READERS))

    @values.setter
    def values(self, values: Any) -> None:
        self.data = values

    def to_numpy(self) -> np.ndarray:
        return super().to_numpy() if slab_behind(self.data) is None else self.values


def _plain_index(index: Any, dim: Hashable) -> int | slice | np.ndarray | None:
    """As NumPy takes it for one axis alone. None for anything that xarray gives another meaning."""
    if isinstance(index, xr.DataArray | xr.Variable):
        if index.dims not in ((), (dim,)) or index.chunks:
            return None
        index = index.values
    if isinstance(index, slice):
        return index
    if not isinstance(index, int | np.integer | list | np.ndarray) or isinstance(index, bool):
        return None
    index = np.asarray(index)
    if index.ndim == 0 and index.dtype.kind in "iu":
        return int(index)
    return index if index.ndim == 1 and index.dtype.kind in "iub" else None
