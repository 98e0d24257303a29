"""Finds the rows of `batches` by their place in the selection, in a few bytes for each text and not for each token."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from actstore.groups import Groups, grouped_by_range
from actstore.query.selecting.selection import UnitChoice
from actstore.store.writer import ORDINARY


class _Runs(NamedTuple):
    """Numbers that mostly rise by one."""

    base: int
    firsts: np.ndarray
    places: np.ndarray  # where each run starts among the numbers, and last how many those are

    @classmethod
    def of(cls, numbers: np.ndarray) -> _Runs:
        starts, base = np.flatnonzero(np.diff(numbers, prepend=-2) != 1), int(numbers[0]) if len(numbers) else 0
        return cls(base, (numbers[starts] - base).astype(np.int32), np.append(starts, len(numbers)).astype(np.int32))

    def at(self, positions: np.ndarray) -> np.ndarray:
        runs = np.searchsorted(self.places, positions.astype(np.int32), side="right") - 1
        return self.base + positions + (self.firsts[runs] - self.places[runs])


@dataclass(frozen=True)
class RowIndex:
    """The units of a selection that have a vector, and their stored rows, by group of segments."""

    items: list[_Runs]
    rows: list[_Runs | Groups]
    pool: str

    @classmethod
    def of(cls, choice: UnitChoice) -> RowIndex:
        items, rows = zip(*choice.by_group(partial(_index_group, choice)), strict=True)
        return cls(list(items), list(rows), choice.pool)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def items_at(self, positions: np.ndarray) -> np.ndarray:
        return self._numbers_at(self.items, positions)

    def rows_at(self, positions: np.ndarray) -> Groups:
        if len(runs := [rows for rows in self.rows if isinstance(rows, _Runs)]) == len(self.rows):
            return Groups.of_singles(self._numbers_at(runs, positions))
        firsts, pieces, order = self._firsts, [], []
        for index, places in grouped_by_range(positions, firsts):
            rows, within = self.rows[index], positions[places] - firsts[index]
            pieces.append(Groups.of_singles(rows.at(within)) if isinstance(rows, _Runs) else rows.take(within))
            order.append(places)
        return Groups.joined(pieces).take(np.argsort(np.concatenate(order)))

    @property
    def _firsts(self) -> np.ndarray:
        return np.cumsum([0, *(int(runs.places[-1]) for runs in self.items)])

    def _numbers_at(self, by_segment: list[_Runs], positions: np.ndarray) -> np.ndarray:
        firsts, numbers = self._firsts, np.empty(len(positions), np.int64)
        for index, places in grouped_by_range(positions, firsts):
            numbers[places] = by_segment[index].at(positions[places] - firsts[index])
        return numbers


def _index_group(choice: UnitChoice, group: range) -> tuple[_Runs, _Runs | Groups]:
    plan = choice.plan
    index = group.start
    tables = plan.segments[index].tables if len(group) == 1 and index < len(plan.segments) else {}
    if (choice.unit, choice.where) == ("subword", "not special") and ORDINARY in tables:
        runs = choice.source.read_table(plan.table_path(ORDINARY, index), tables[ORDINARY])
        firsts = runs["first"].to_numpy()
        places = np.cumsum(np.append(0, runs["stop"].to_numpy() - firsts), dtype=np.int32)
        ordinary = _Runs(plan.first_rows[index], firsts, places)
        return ordinary, ordinary
    units = choice.in_group(group).with_rows()
    are_single = len(units.rows.members) == len(units)
    return _Runs.of(units.items), _Runs.of(units.rows.members) if are_single else units.rows
