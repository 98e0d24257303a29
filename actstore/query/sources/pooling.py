"""Pools each group of rows into one vector."""

from typing import Protocol

import numpy as np

from actstore.groups import Groups, blocks

_BLOCK_BYTES = 32 << 20


class RowReader(Protocol):
    width: int
    dtype: np.dtype

    def read(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Rows in any order, as float32 unless `out` is not. Row -1 is NaN."""


def only_picks(groups: Groups, pool: str) -> bool:
    """Whether each group's vector is a stored row as it is."""
    return pool in ("first", "last") or bool(groups.sizes.max(initial=0) <= 1)


def read_pooled(reader: RowReader, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
    """One float32 vector per group of stored rows, or NaN for an empty group."""
    if only_picks(groups, pool):
        return reader.read(groups.ends(pool), out)
    if out is None:
        out = np.empty((len(groups), reader.width), np.float32)
    combine = np.maximum if pool == "max" else np.add
    out[:] = -np.inf if pool == "max" else 0
    all_owners = groups.owners
    for block in blocks(len(groups.members), _BLOCK_BYTES // (4 * reader.width)):
        owners, starts = np.unique(all_owners[block], return_index=True)
        out[owners] = combine(out[owners], _reduce_runs(combine, reader.read(groups.members[block]), starts))
    if pool == "mean":
        out /= np.maximum(groups.sizes, 1).astype(np.float32)[:, None]
    out[groups.sizes == 0] = np.nan
    return out


def _reduce_runs(combine: np.ufunc, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """`combine.reduceat` over rows, which NumPy does a column at a time and many times slower than this."""
    sizes = np.diff(starts, append=len(values))
    reduced = values[starts]
    for size in np.unique(sizes[sizes > 1]):
        runs = np.flatnonzero(sizes == size)
        reduced[runs] = combine.reduce(values[starts[runs, None] + np.arange(size)], axis=1)
    return reduced
