"""NumPy helpers for groups of rows, such as the tokens of each word, and for cutting rows into blocks and runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

POOLS = ("last", "first", "mean", "max", "sum")
BLENDING_POOLS = POOLS[2:]  # those that combine a group's rows, as opposed to picking one
_FEWEST_RUN_VALUES = 4096  # how many values an average run needs for a slice per run to pay


@dataclass(frozen=True)
class Groups:
    """A ragged array of row numbers, laid out like a CSR matrix.

    Group `i` is `members[offsets[i]:offsets[i + 1]]`, which may be empty.
    """

    offsets: np.ndarray
    members: np.ndarray
    are_singles: bool = False  # known to have at most one member each, which spares passes over millions of rows

    @classmethod
    def of_sizes(cls, sizes: np.ndarray, members: np.ndarray) -> Groups:
        """Cut `members` into consecutive groups of these sizes."""
        offsets = np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(sizes, out=offsets[1:])
        return cls(offsets, members)

    @classmethod
    def of_ranges(cls, firsts: np.ndarray, stops: np.ndarray) -> Groups:
        """Make groups of consecutive numbers: group `i` is `range(firsts[i], stops[i])`."""
        sizes = stops - firsts
        offsets = cls.of_sizes(sizes, firsts).offsets
        return cls(offsets, np.repeat(firsts - offsets[:-1], sizes) + np.arange(offsets[-1]))

    @classmethod
    def of_singles(cls, members: np.ndarray) -> Groups:
        """Make a group of each member, or an empty group where the member is -1."""
        is_present = members >= 0
        if is_present.all():
            return cls(np.arange(len(members) + 1), members, are_singles=True)
        return replace(cls.of_sizes(is_present, members[is_present]), are_singles=True)

    @classmethod
    def joined(cls, parts: Sequence[Groups]) -> Groups:
        """Concatenate the groups of several parts, of which there may be none."""
        empty = np.zeros(0, np.int64)
        sizes = np.concatenate([empty, *(part.sizes for part in parts)])
        members = np.concatenate([empty, *(part.members for part in parts)])
        return replace(cls.of_sizes(sizes, members), are_singles=all(part.are_singles for part in parts))

    def shifted(self, by: int) -> Groups:
        """Add `by` to every member."""
        return replace(self, members=self.members + by) if by else self

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """Return the number of the group that each member is in."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def take(self, groups: np.ndarray) -> Groups:
        """Return the groups that have these numbers, in this order."""
        if self._has_one_each:
            return Groups.of_singles(self.members[groups])
        positions = Groups.of_ranges(self.offsets[groups], self.offsets[groups + 1])
        return Groups(positions.offsets, self.members[positions.members])

    def keep_members(self, keep: np.ndarray) -> Groups:
        """Filter the members by `keep`, which has an entry for each. Every group stays, even if it becomes empty."""
        if keep.all():
            return self
        n_kept_before = np.concatenate([[0], np.cumsum(keep)])
        return Groups(n_kept_before[self.offsets], self.members[keep])

    def ends(self, pool: str) -> np.ndarray:
        """Return each group's first member if `pool` is `first`, and otherwise its last. An empty group gives -1."""
        if self._has_one_each:
            return self.members
        filled = self.sizes > 0
        ends = np.full(len(self), -1, np.int64)
        positions = self.offsets[:-1] if pool == "first" else self.offsets[1:] - 1
        ends[filled] = self.members[positions[filled]]
        return ends

    def needed_for(self, pool: str) -> Groups:
        """Keep only the members that this kind of pooling reads."""
        if pool in ("first", "last") and not self.are_singles:
            return Groups.of_singles(self.ends(pool))
        return self

    def hashes(self) -> np.ndarray:
        """Return a 64-bit hash of each group, which is equal for groups that have the same members."""
        mixed = self.members.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)  # SplitMix64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        return np.diff(np.cumulative_sum(mixed, include_initial=True)[self.offsets])

    @property
    def _has_one_each(self) -> bool:
        """Tell whether every group is known to have exactly one member."""
        return self.are_singles and len(self.members) == len(self)


def blocks(count: int, size: int) -> Iterator[slice]:
    """Cut `range(count)` into slices of `size` items, or of one if `size` is less. The last may be shorter."""
    size = max(size, 1)
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def grouped_by_range(numbers: np.ndarray, firsts: Sequence[int] | np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Sort numbers into the ranges that start at the ascending `firsts`.

    Yield the index of each range that gets any, with the positions in `numbers` of those that it gets.
    """
    range_of_number = np.searchsorted(firsts, numbers, side="right") - 1
    smallest_dtype = np.min_scalar_type(len(firsts))  # NumPy sorts small integers by radix, which is quicker
    order = np.argsort(range_of_number.astype(smallest_dtype), kind="stable")
    ends = np.cumsum(np.bincount(range_of_number))
    positions_by_range = np.split(order, ends[:-1])
    return ((index, positions) for index, positions in enumerate(positions_by_range) if len(positions))


def runs_worth_copying(sources: np.ndarray, targets: np.ndarray, width: int) -> list[tuple[slice, slice]] | None:
    """Split a copy of rows from `sources` to `targets` into pairs of slices, each consecutive on both sides.

    Slices copy once, where index arrays copy twice. Return None if the runs, of rows with `width` values, are so
    small that a step for each would cost more than it saves.
    """
    starts_run = (np.diff(sources, prepend=-2) != 1) | (np.diff(targets, prepend=-2) != 1)
    starts = np.flatnonzero(starts_run)
    if len(sources) * width < _FEWEST_RUN_VALUES * len(starts):
        return None
    sizes = np.diff(starts, append=len(sources))
    runs = zip(sources[starts].tolist(), targets[starts].tolist(), sizes.tolist(), strict=True)
    return [(slice(source, source + size), slice(target, target + size)) for source, target, size in runs]


def linked(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Merge two groupings of the same rows, so that rows that share a group in either stay together.

    Each array gives every row's group. So does the result, whose groups are numbered from 0. They are the connected
    components of the graph in which each row links its group in `one` to its group in `other`.
    """
    one = np.unique(one, return_inverse=True)[1]
    other = np.unique(other, return_inverse=True)[1]
    if np.array_equal(one, other):
        return one
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    other = one.max() + 1 + other  # so that no two groups share a node
    n_nodes = other.max() + 1
    links = coo_matrix((np.ones(len(one), bool), (one, other)), shape=(n_nodes, n_nodes))
    _, component_of_node = connected_components(links, directed=False)
    return component_of_node[one].astype(np.int64)
