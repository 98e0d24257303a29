"""Lays windows out in batches with next to no padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from actstore.extract.windows import Window

PACK_WIDTH = 128  # wider rows waste attention on other texts; narrower ones fit fewer sentences
_PADDING_SHARE, _FREE_PADDING = 0.1, 64


@dataclass(frozen=True)
class Batch:
    """`(rows, length)` arrays. Padding is on the right, and is segment -1."""

    ids: np.ndarray
    tokens: np.ndarray
    positions: np.ndarray
    segments: np.ndarray  # which of its row's windows a place belongs to

    @classmethod
    def of(cls, rows: Sequence[Sequence[Window]]) -> Batch:
        shape = len(rows), max(sum(map(len, row)) for row in rows)
        ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        tokens, segments = np.full(shape, -1), np.full(shape, -1)
        for index, row in enumerate(rows):
            start = 0
            for segment, window in enumerate(row):
                place = index, slice(start, start + len(window))
                ids[place], tokens[place] = window.ids, window.tokens
                positions[place], segments[place] = np.arange(len(window)), segment
                start += len(window)
        return cls(ids, tokens, positions, segments)

    @property
    def is_packed(self) -> bool:
        return bool(self.segments.max() > 0)

    @property
    def n_tokens(self) -> int:
        return int(np.count_nonzero(self.segments >= 0))


@dataclass(frozen=True)
class Batching:
    """How a model may be fed."""

    batch_tokens: int
    pack_width: int  # 0 where texts cannot share a row
    pads: bool  # False where even right padding changes values

    def batches(self, windows: Sequence[Window]) -> Iterator[Batch]:
        width = min(self.pack_width, self.batch_tokens)
        longest_first = sorted(windows, key=len, reverse=True)
        yield from self._sorted_batches([window for window in longest_first if len(window) > width])
        rows = _pack([window for window in longest_first if len(window) <= width], width)
        n_batches = -(-len(rows) // (self.batch_tokens // width)) if rows else 0
        for index in range(n_batches):
            yield Batch.of(rows[index * len(rows) // n_batches : (index + 1) * len(rows) // n_batches])

    def _sorted_batches(self, longest_first: list[Window]) -> Iterator[Batch]:
        rows: list[list[Window]] = []
        filled = 0
        for window in longest_first:
            places = (len(rows) + 1) * len(rows[0][0]) if rows else 0
            allowed = max(_PADDING_SHARE * places, _FREE_PADDING) if self.pads else 0
            if places > self.batch_tokens or places - filled - len(window) > allowed:
                yield Batch.of(rows)
                rows, filled = [], 0
            rows.append([window])
            filled += len(window)
        if rows:
            yield Batch.of(rows)


def _pack(longest_first: list[Window], width: int) -> list[list[Window]]:
    """Best-fit decreasing: each window goes to the fullest row that has room."""
    rows: list[list[Window]] = []
    rows_by_room: list[list[list[Window]]] = [[] for _ in range(width + 1)]
    for window in longest_first:
        room = next((room for room in range(len(window), width) if rows_by_room[room]), width)
        if room == width:
            rows.append([])
        row = rows[-1] if room == width else rows_by_room[room].pop()
        row.append(window)
        rows_by_room[room - len(window)].append(row)
    return rows
