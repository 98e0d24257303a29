"""Groups of rows, and pooling each group into one vector."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from actstore.store.reader import LayerReader

POOLS = ("last", "first", "mean", "max")
_BLOCK_BYTES = 32 << 20


@dataclass(frozen=True)
class Groups:
    """Group `i` is `members[offsets[i]:offsets[i + 1]]`, which may be empty."""

    offsets: np.ndarray
    members: np.ndarray
    are_singles: bool = False  # known to have at most one member each, which spares passes over millions of rows

    @classmethod
    def of_sizes(cls, sizes: np.ndarray, members: np.ndarray) -> Groups:
        offsets = np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(sizes, out=offsets[1:])
        return cls(offsets, members)

    @classmethod
    def of_ranges(cls, firsts: np.ndarray, stops: np.ndarray) -> Groups:
        sizes = stops - firsts
        offsets = cls.of_sizes(sizes, firsts).offsets
        return cls(offsets, np.repeat(firsts - offsets[:-1], sizes) + np.arange(offsets[-1]))

    @classmethod
    def of_singles(cls, members: np.ndarray) -> Groups:
        """One member each, or none where it is -1."""
        if (present := members >= 0).all():
            return cls(np.arange(len(members) + 1), members, True)
        return replace(cls.of_sizes(present, members[present]), are_singles=True)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """The group of each member."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def take(self, groups: np.ndarray) -> Groups:
        if self._has_one_each:
            return Groups.of_singles(self.members[groups])
        positions = Groups.of_ranges(self.offsets[groups], self.offsets[groups + 1])
        return Groups(positions.offsets, self.members[positions.members])

    def keep_members(self, keep: np.ndarray) -> Groups:
        if keep.all():
            return self
        return Groups(np.concatenate([[0], np.cumsum(keep)])[self.offsets], self.members[keep])

    def ends(self, pool: str) -> np.ndarray:
        """Each group's first or last member, or -1 where it is empty."""
        if self._has_one_each:
            return self.members
        filled = self.sizes > 0
        ends = np.full(len(self), -1, np.int64)
        ends[filled] = self.members[(self.offsets[:-1] if pool == "first" else self.offsets[1:] - 1)[filled]]
        return ends

    def needed_for(self, pool: str) -> Groups:
        """Only the members that `pool` looks at."""
        return Groups.of_singles(self.ends(pool)) if pool in ("first", "last") and not self.are_singles else self

    @property
    def _has_one_each(self) -> bool:
        return self.are_singles and len(self.members) == len(self)


def read_pooled(reader: LayerReader, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
    """One float32 vector per group of stored rows, or NaN for an empty group."""
    if pool in ("first", "last") or groups.sizes.max(initial=0) <= 1:
        return reader.read(groups.ends(pool), out)
    if out is None:
        out = np.empty((len(groups), reader.width), np.float32)
    combine = np.add if pool == "mean" else np.maximum
    out[:] = 0 if pool == "mean" else -np.inf
    all_owners = groups.owners
    for block in blocks(len(groups.members), _BLOCK_BYTES // (4 * reader.width)):
        owners, starts = np.unique(all_owners[block], return_index=True)
        out[owners] = combine(out[owners], _reduce_runs(combine, reader.read(groups.members[block]), starts))
    if pool == "mean":
        out /= np.maximum(groups.sizes, 1).astype(np.float32)[:, None]
    out[groups.sizes == 0] = np.nan
    return out


def blocks(count: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def _reduce_runs(combine: np.ufunc, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """`combine.reduceat` over rows, which NumPy does a column at a time and many times slower than this."""
    sizes = np.diff(starts, append=len(values))
    reduced = values[starts]
    for size in np.unique(sizes[sizes > 1]):
        runs = np.flatnonzero(sizes == size)
        reduced[runs] = combine.reduce(values[starts[runs, None] + np.arange(size)], axis=1)
    return reduced
