"""The lazy array behind `Store.select`.

`LazyActivations` reads rows only when it is indexed. A Dask array wraps it, so that xarray can compute with it.
`LazyVariable` bypasses Dask for plain indexing and loading, where Dask would read or hold more than is needed.
"""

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

_BLOCK_BYTES = 32 << 20
_MAX_READERS = 16


@dataclass(frozen=True)
class ModelRows:
    """One model's part of a selection."""

    readers: list[Layer | None]  # for each position on the layer axis, or None if the model lacks that layer
    rows: Groups  # the stored rows behind each position on the token axis
    pool: str
    heads: HeadChoice | None

    def fill(self, out: np.ndarray, layer: int, tokens: np.ndarray, dims: np.ndarray, width: int) -> None:
        """Read the values at these positions of the selection's axes into `out`, which is `(tokens, dims)`.

        What the model lacks is NaN: a whole layer, or the columns between its own width and the selection's `width`.
        """
        reader = self.readers[layer]
        if reader is None:
            out[:] = np.nan
        elif self.heads is None and np.array_equal(dims, np.arange(reader.width)):
            reader.read(self.rows.take(tokens), self.pool, out)
        else:
            values = reader.read(self.rows.take(tokens), self.pool)
            if self.heads:
                values = self.heads.apply(values)
            padding = ((0, 0), (0, width - values.shape[1]))
            out[:] = np.pad(values, padding, constant_values=np.nan)[:, dims]


@dataclass(frozen=True, eq=False)
class LazyActivations:
    """A float32 `(model, layer, token, dim)` array that is read from the store when it is indexed."""

    models: list[ModelRows]
    width: int  # of the widest model
    # The positions that are still selected on each of the four axes. An axis that an integer index dropped is 0-d.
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
        """Return how many tokens to read at once, so that a block of the widest layer fits in `_BLOCK_BYTES`."""
        stored_width = max(reader.width for model in self.models for reader in model.readers if reader)
        return max(1, _BLOCK_BYTES // (4 * stored_width))

    def __dask_tokenize__(self) -> str:
        """Give Dask a random identifier for this object, so that it does not hash all the row numbers."""
        return self._dask_token

    @cached_property
    def _dask_token(self) -> str:
        return uuid.uuid4().hex

    def narrowed(self, key: tuple[Any, ...]) -> LazyActivations:
        """Apply one index to each remaining axis on its own (outer indexing), without reading anything."""
        indexes = iter(key)
        axes = []
        for axis in self.axes:
            if axis.ndim == 0:
                axes.append(axis)
            else:
                index = next(indexes, slice(None))
                axes.append(np.asarray(axis[index]))
        return replace(self, axes=tuple(axes))

    def __getitem__(self, key: tuple[Any, ...]) -> np.ndarray:
        return self.narrowed(key).read(threads=1)

    def read(self, threads: int) -> np.ndarray:
        """Read all the selected values into one array. Each thread fills one block of one layer at a time."""
        models, layers, tokens, dims = (np.atleast_1d(axis) for axis in self.axes)
        out = np.empty((len(models), len(layers), len(tokens), len(dims)), np.float32)

        def fill(block: tuple[int, int, slice]) -> None:
            model, layer, rows = block
            self.models[models[model]].fill(out[block], layers[layer], tokens[rows], dims, self.width)

        all_blocks = list(product(range(len(models)), range(len(layers)), blocks(len(tokens), self.block_rows)))
        if threads > 1 and len(all_blocks) > 1:
            with ThreadPoolExecutor(threads) as executor:
                list(executor.map(fill, all_blocks))
        else:
            for block in all_blocks:
                fill(block)
        return out.reshape(self.shape)


_lazy_by_dask_name: WeakValueDictionary[str, LazyActivations] = WeakValueDictionary()


def as_dask_array(lazy: LazyActivations) -> da.Array:
    """Wrap lazy activations in a Dask array, and remember the pair so that `lazy_behind` can unwrap it."""
    chunk_sizes = (1, 1, lazy.block_rows, -1)
    chunks = tuple(size for size, axis in zip(chunk_sizes, lazy.axes, strict=True) if axis.ndim)
    meta = np.empty((0,) * lazy.ndim, np.float32)
    array = da.from_array(lazy, chunks, name=f"activations-{uuid.uuid4().hex}", fancy=False, meta=meta)
    _lazy_by_dask_name[array.name] = lazy
    return array


def lazy_behind(array: Any) -> LazyActivations | None:
    """Return the lazy activations that `as_dask_array` wrapped in this array, or None for any other array.

    Computing with a Dask array or assigning into it changes its name, so such an array also gives None.
    """
    return _lazy_by_dask_name.get(array.name) if isinstance(array, da.Array) else None


class LazyVariable(xr.Variable):
    """An xarray variable that hands indexing to the store, so that scattered rows do not cost whole Dask blocks.

    It has no state of its own. Its data is a plain Dask array, and once that has changed it acts as a plain variable.
    """

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        """Narrow the lazy activations if each index is a plain one and an axis remains. Otherwise defer to xarray."""
        lazy = lazy_behind(self.data)
        keys = key if isinstance(key, tuple) else (key,)
        indexes = [_plain_index(index, dim) for index, dim in zip(keys, self.dims, strict=False)]
        if lazy is None or len(keys) > self.ndim or any(index is None for index in indexes):
            return super().__getitem__(key)
        narrowed = lazy.narrowed(tuple(indexes))
        dropped = [dim for index, dim in zip(indexes, self.dims, strict=False) if isinstance(index, int)]
        dims = [dim for dim in self.dims if dim not in dropped]
        if not dims:
            return super().__getitem__(key)
        return type(self)(dims, as_dask_array(narrowed), self.attrs, self.encoding)

    @property
    def values(self) -> np.ndarray:
        """Read the values straight into one array. Dask would hold every block, and then a joined copy as well."""
        lazy = lazy_behind(self.data)
        if lazy is None:
            return super().values
        return lazy.read(threads=min(usable_cores(), _MAX_READERS))

    @values.setter
    def values(self, values: Any) -> None:
        self.data = values

    def to_numpy(self) -> np.ndarray:
        return super().to_numpy() if lazy_behind(self.data) is None else self.values


def _plain_index(index: Any, dim: Hashable) -> int | slice | np.ndarray | None:
    """Convert an xarray index of the axis `dim` to an integer, a slice, or a 1-d array of integers or booleans.

    Return None for anything else, such as a vectorised index, to which xarray gives another meaning than NumPy.
    """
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
    if index.ndim == 1 and index.dtype.kind in "iub":
        return index
    return None
