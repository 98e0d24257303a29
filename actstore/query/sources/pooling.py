"""Pools each group of stored rows, such as a word's tokens, into one vector."""

from typing import Protocol

import numpy as np

from actstore.groups import Groups, blocks

_BLOCK_BYTES = 32 << 20


class RowReader(Protocol):
    """Anything that gives a layer's rows by their numbers."""

    width: int
    dtype: np.dtype

    def read(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Read rows in any order, as float32 unless `out` has another type. Row -1 gives NaN."""


def only_picks(groups: Groups, pool: str) -> bool:
    """Tell whether each group's vector is just one of its stored rows, so that pooling needs no arithmetic."""
    return pool in ("first", "last") or bool(groups.sizes.max(initial=0) <= 1)


def read_pooled(reader: RowReader, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
    """Pool each group of stored rows into one vector, and return `(groups, width)`. An empty group gives NaN.

    For `mean`, `max` and `sum`, the rows are read a block at a time and accumulated in float32.
    """
    if only_picks(groups, pool):
        return reader.read(groups.ends(pool), out)
    if out is None:
        out = np.empty((len(groups), reader.width), np.float32)
    combine = np.maximum if pool == "max" else np.add
    out[:] = -np.inf if pool == "max" else 0
    group_of_member = groups.owners
    for block in blocks(len(groups.members), _BLOCK_BYTES // (4 * reader.width)):
        groups_in_block, starts = np.unique(group_of_member[block], return_index=True)
        reduced = _reduce_runs(combine, reader.read(groups.members[block]), starts)
        out[groups_in_block] = combine(out[groups_in_block], reduced)
    if pool == "mean":
        out /= np.maximum(groups.sizes, 1).astype(np.float32)[:, None]
    out[groups.sizes == 0] = np.nan
    return out


def _reduce_runs(combine: np.ufunc, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Reduce each run of rows to one row. Run `i` goes from `starts[i]` to the next start.

    This equals `combine.reduceat(values, starts)`, which works a column at a time and is many times slower.
    """
    sizes = np.diff(starts, append=len(values))
    reduced = values[starts]
    for size in np.unique(sizes[sizes > 1]):
        runs = np.flatnonzero(sizes == size)
        rows = starts[runs, None] + np.arange(size)  # (runs, size)
        reduced[runs] = combine.reduce(values[rows], axis=1)
    return reduced
