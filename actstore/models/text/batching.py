"""Lays windows out in batches with next to no padding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from actstore.models.text.windows import Window
from actstore.points import Point

PACK_WIDTH = 128  # wider rows waste attention on other texts; narrower ones fit fewer sentences
_PADDING_SHARE, _FREE_PADDING = 0.1, 128
_SLACK_SHARE, _LEAST_SLACK = 0.02, 96  # packing is not perfect, and a batch for the few rows left over would be slow


class Change(Protocol):
    """What is done to a batch on its way through the model."""

    @property
    def points(self) -> Sequence[Point]: ...

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        """New `(rows, length, dim)` values."""


@dataclass(frozen=True)
class Batch:
    """`(rows, length)` arrays. Padding is on the right, and is segment -1."""

    ids: np.ndarray
    tokens: np.ndarray
    positions: np.ndarray
    segments: np.ndarray  # which of its row's windows a place belongs to
    types: np.ndarray  # `token_type_ids`
    edited: np.ndarray  # a bit for each filter of the edits that selects it
    changes: Sequence[Change] = ()

    @classmethod
    def of(cls, rows: Sequence[Sequence[Window]]) -> Batch:
        shape = len(rows), max(map(_length, rows))
        ids, positions, types, edited = np.zeros((4, *shape), np.int64)
        tokens, segments = np.full(shape, -1), np.full(shape, -1)
        for index, row in enumerate(rows):
            start = 0
            for segment, window in enumerate(row):
                place = index, slice(start, start + len(window))
                ids[place], tokens[place], types[place] = window.ids, window.tokens, window.types
                positions[place], segments[place], edited[place] = np.arange(len(window)), segment, window.edited
                start += len(window)
        return cls(ids, tokens, positions, segments, types, edited)

    @classmethod
    def blank(cls, shape: tuple[int, int]) -> Batch:
        """For a pass that others make, of which hooks need only the shape."""
        zeros = np.zeros(shape, np.int64)
        return cls(zeros, zeros, zeros, zeros, zeros, zeros)

    def repeated(self, copies: int) -> Batch:
        arrays: dict[str, Any] = {
            name: np.tile(array, (copies, 1)) for name, array in vars(self).items() if name != "changes"
        }
        return replace(self, **arrays)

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
    pack_widths: tuple[int, ...]  # rising; none where texts cannot share a row
    pads: bool  # False where even right padding changes values
    lookahead: int = 8192  # in tokens: how far windows may be taken out of order, to fill batches
    length_switches: tuple[int, ...] = ()  # no row is padded past one of these
    changes: Sequence[Change] = ()  # for every batch

    def batches(self, windows: Sequence[Window]) -> Iterator[Batch]:
        for lot in cut_into_buckets([len(window) for window in windows], self.batch_tokens, self.lookahead):
            yield from (replace(batch, changes=self.changes) for batch in self._reordered(windows[lot]))

    def _reordered(self, windows: Sequence[Window]) -> Iterator[Batch]:
        longest_first = sorted(windows, key=len, reverse=True)
        widths = [min(width, self.batch_tokens) for width in self.pack_widths]
        # Packed rows never share a batch with longer ones, which their mask would not be right for.
        yield from self._grouped([[window] for window in longest_first if len(window) > max(widths, default=0)])
        if fitting := [window for window in longest_first if len(window) <= max(widths, default=0)]:
            width = next(width for width in widths if len(fitting[0]) <= width)
            yield from self._grouped(sorted(_pack(fitting, width), key=_length, reverse=True))

    def _grouped(self, longest_first: list[list[Window]]) -> Iterator[Batch]:
        rows: list[list[Window]] = []
        filled = 0
        for row in longest_first:
            places = (len(rows) + 1) * _length(rows[0]) if rows else 0
            allowed = max(_PADDING_SHARE * places, _FREE_PADDING) if self.pads else 0
            is_full = places > self.batch_tokens or places - filled - _length(row) > allowed
            if rows and (is_full or any(_length(row) <= switch < _length(rows[0]) for switch in self.length_switches)):
                yield Batch.of(rows)
                rows, filled = [], 0
            rows.append(row)
            filled += _length(row)
        if rows:
            yield Batch.of(rows)


def cut_into_buckets(lengths: Iterable[int], batch_tokens: int, lookahead: int) -> Iterator[slice]:
    """Runs of windows that fill a whole number of batches. Only the windows of one lot ever share a batch."""
    places = batch_tokens * max(1, lookahead // batch_tokens)
    capacity = places - max(_SLACK_SHARE * places, min(_LEAST_SLACK, places / 8))
    first = stop = tokens = 0
    for length in lengths:
        if tokens and tokens + length > capacity:
            yield slice(first, stop)
            first, tokens = stop, 0
        stop, tokens = stop + 1, tokens + length
    if tokens:
        yield slice(first, stop)


def _length(row: Sequence[Window]) -> int:
    return sum(map(len, row))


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
