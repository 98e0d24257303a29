"""Groups of rows, such as the tokens of each word, and blocks of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

POOLS = ("last", "first", "mean", "max", "sum")
BLENDING_POOLS = POOLS[2:]  # as opposed to those that pick one row
_FEWEST_RUN_VALUES = 4096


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

    @classmethod
    def joined(cls, parts: Sequence[Groups]) -> Groups:
        none = np.zeros(0, np.int64)
        sizes, members = (
            np.concatenate([none, *(p.sizes for p in parts)]),
            np.concatenate([none, *(p.members for p in parts)]),
        )
        return replace(cls.of_sizes(sizes, members), are_singles=all(part.are_singles for part in parts))

    def shifted(self, by: int) -> Groups:
        return replace(self, members=self.members + by) if by else self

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


def blocks(count: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def grouped_by_range(numbers: np.ndarray, firsts: Sequence[int] | np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each range that holds some of the numbers, with their places. `firsts` are where the ranges start."""
    ranges = np.searchsorted(firsts, numbers, side="right") - 1
    order = np.argsort(ranges.astype(np.min_scalar_type(len(firsts))), kind="stable")
    ends = np.cumsum(np.bincount(ranges))
    return ((index, places) for index, places in enumerate(np.split(order, ends[:-1])) if len(places))


def runs_worth_copying(sources: np.ndarray, targets: np.ndarray, width: int) -> list[tuple[slice, slice]] | None:
    """The runs of rows that are neighbours on both sides, since slices copy once where index arrays copy twice.

    None where the runs are so small that a step for each would cost more than that.
    """
    starts = np.flatnonzero((np.diff(sources, prepend=-2) != 1) | (np.diff(targets, prepend=-2) != 1))
    if len(sources) * width < _FEWEST_RUN_VALUES * len(starts):
        return None
    runs = zip(
        sources[starts].tolist(), targets[starts].tolist(), np.diff(starts, append=len(sources)).tolist(), strict=True
    )
    return [(slice(source, source + size), slice(target, target + size)) for source, target, size in runs]


def linked(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Numbers from 0 for the groups that result when rows that share a number in either array stay together."""
    one, other = (np.unique(numbers, return_inverse=True)[1] for numbers in (one, other))
    if np.array_equal(one, other):
        return one
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    other = one.max() + 1 + other
    links = coo_matrix((np.ones(len(one), bool), (one, other)), shape=(other.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][one].astype(np.int64)
