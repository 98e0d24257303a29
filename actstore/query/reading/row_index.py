"""A compact index from positions in a selection to stored rows, for `Batches`.

Selected rows are mostly consecutive, so they are run-length encoded. That takes a few bytes for each text, where a
plain array would take them for each token.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from actstore.groups import Groups, grouped_by_range
from actstore.query.selecting.selection import UnitChoice
from actstore.store.writer import ORDINARY


class _Runs(NamedTuple):
    """A sequence of numbers, stored as runs in which each number is one more than the last."""

    base: int  # subtracted from every number, so that int32 suffices
    firsts: np.ndarray  # each run's first number, less `base`
    offsets: np.ndarray  # where each run starts in the sequence, and then the sequence's length

    @classmethod
    def encode(cls, numbers: np.ndarray) -> _Runs:
        starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)  # -2 makes the first number start a run
        base = int(numbers[0]) if len(numbers) else 0
        firsts = (numbers[starts] - base).astype(np.int32)
        offsets = np.append(starts, len(numbers)).astype(np.int32)
        return cls(base, firsts, offsets)

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Return the numbers at these positions of the sequence."""
        runs = np.searchsorted(self.offsets, positions.astype(np.int32), side="right") - 1
        return self.base + positions + (self.firsts[runs] - self.offsets[runs])


@dataclass(frozen=True)
class RowIndex:
    """The selected subwords, words or texts that have a vector. Each list has an entry for each group of segments."""

    groups: list[range]
    items: list[_Runs]  # the units' numbers in the store
    rows: list[_Runs | Groups]  # their stored rows: `Groups` if some unit has several
    pool: str

    @classmethod
    def of(cls, choice: UnitChoice) -> RowIndex:
        """Index the chosen units, reading one group of segments at a time."""
        indexed = choice.map_groups(partial(_index_group, choice))
        groups, items, rows = zip(*indexed, strict=True)
        return cls(list(groups), list(items), list(rows), choice.pool)

    def __len__(self) -> int:
        return int(self._group_offsets[-1])

    def items_at(self, positions: np.ndarray) -> np.ndarray:
        """Return the numbers in the store of the units at these positions of the selection."""
        return self._numbers_at(self.items, positions)

    def items_by_group(self) -> Iterator[tuple[range, np.ndarray]]:
        """Yield each group of segments that has selected units, with their numbers in the store."""
        for group, runs in zip(self.groups, self.items, strict=True):
            if runs.offsets[-1]:
                yield group, runs.at(np.arange(runs.offsets[-1]))

    def rows_at(self, positions: np.ndarray) -> Groups:
        """Return the stored rows of the units at these positions of the selection."""
        runs = [rows for rows in self.rows if isinstance(rows, _Runs)]
        if len(runs) == len(self.rows):
            return Groups.of_singles(self._numbers_at(runs, positions))
        offsets = self._group_offsets
        pieces = []
        order = []
        for group, in_group in grouped_by_range(positions, offsets):
            rows = self.rows[group]
            local_positions = positions[in_group] - offsets[group]
            if isinstance(rows, _Runs):
                pieces.append(Groups.of_singles(rows.at(local_positions)))
            else:
                pieces.append(rows.take(local_positions))
            order.append(in_group)
        original_order = np.argsort(np.concatenate(order))
        return Groups.joined(pieces).take(original_order)

    @property
    def _group_offsets(self) -> np.ndarray:
        """Return the position in the selection at which each group of segments starts, and then the total."""
        sizes = [int(runs.offsets[-1]) for runs in self.items]
        return np.cumsum([0, *sizes])

    def _numbers_at(self, runs_by_group: list[_Runs], positions: np.ndarray) -> np.ndarray:
        """Return the numbers at these positions of the groups' sequences, taken end to end."""
        offsets = self._group_offsets
        numbers = np.empty(len(positions), np.int64)
        for group, in_group in grouped_by_range(positions, offsets):
            numbers[in_group] = runs_by_group[group].at(positions[in_group] - offsets[group])
        return numbers


def _index_group(choice: UnitChoice, group: range) -> tuple[range, _Runs, _Runs | Groups]:
    """Return a group of segments, with the numbers and the stored rows of its chosen units."""
    plan = choice.plan
    segment = group.start
    is_default_choice = choice.unit == "subword" and choice.where == "not special"
    is_one_stored_segment = len(group) == 1 and segment < len(plan.segments)
    if is_default_choice and is_one_stored_segment and ORDINARY in plan.segments[segment].tables:
        # The extraction saved the runs of tokens that are not special, so the table of tokens need not be read.
        table = choice.source.read_table(plan.table_path(ORDINARY, segment), plan.segments[segment].tables[ORDINARY])
        firsts = table["first"].to_numpy()
        sizes = table["stop"].to_numpy() - firsts
        offsets = np.cumsum(np.append(0, sizes), dtype=np.int32)
        runs = _Runs(plan.first_rows[segment], firsts, offsets)
        return group, runs, runs
    units = choice.in_group(group).with_rows()
    has_one_row_each = len(units.rows.members) == len(units)
    rows = _Runs.encode(units.rows.members) if has_one_row_each else units.rows
    return group, _Runs.encode(units.items), rows
