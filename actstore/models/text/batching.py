"""Lays windows out in batches with next to no padding.

Consecutive windows are first cut into buckets. Within a bucket they are sorted by length, and short ones are packed
several to a row, where the model allows that. In this module, a row is always a row of a batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from actstore.models.text.windows import Window
from actstore.points import Point

PACK_WIDTH = 128  # wider rows waste attention on other texts; narrower ones fit fewer sentences
# A batch may be padded by this share of its size, or by this many tokens if that is more.
_MAX_PADDING_SHARE = 0.1
_FREE_PADDING = 128
_MOST_ROWS_TO_EVEN = 4  # more rows gain little, and pack less tightly when they are narrower
# Buckets are left a little short. Packing is not perfect, and a batch for the few rows left over would be slow.
_SLACK_SHARE = 0.02
_MIN_SLACK = 96


class Change(Protocol):
    """An edit, in the form in which it is applied to a batch on its way through the model."""

    @property
    def points(self) -> Sequence[Point]:
        """Return the points whose values it changes."""

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        """Return the `(rows, length, dim)` values that the model goes on with at this point, in place of `values`."""


@dataclass(frozen=True)
class Batch:
    """The input of one forward pass, as `(rows, length)` arrays. A row holds one or more windows, and then padding."""

    ids: np.ndarray
    tokens: np.ndarray  # the row of the token table that each place supplies, or -1 for context and padding
    positions: np.ndarray  # within each window, from 0
    segments: np.ndarray  # which of its row's windows a place belongs to, or -1 for padding. Not a corpus's segments
    types: np.ndarray  # `token_type_ids`
    edited: np.ndarray  # a bit mask, with a bit for each edit's filter that selects the token
    changes: Sequence[Change] = ()

    @classmethod
    def of(cls, rows: Sequence[Sequence[Window]]) -> Batch:
        """Build a batch from the windows of each row, padding on the right to the longest row."""
        shape = (len(rows), max(map(_row_length, rows)))
        ids, positions, types, edited = np.zeros((4, *shape), np.int64)
        tokens = np.full(shape, -1)
        segments = np.full(shape, -1)
        for index, row in enumerate(rows):
            start = 0
            for number, window in enumerate(row):
                place = (index, slice(start, start + len(window)))
                ids[place] = window.ids
                tokens[place] = window.tokens
                positions[place] = np.arange(len(window))
                segments[place] = number
                types[place] = window.types
                edited[place] = window.edited
                start += len(window)
        return cls(ids, tokens, positions, segments, types, edited)

    @classmethod
    def blank(cls, shape: tuple[int, int]) -> Batch:
        """Build a batch of zeros, for hooks that need only the shape of a pass that other code makes."""
        zeros = np.zeros(shape, np.int64)
        return cls(zeros, zeros, zeros, zeros, zeros, zeros)

    def repeated(self, copies: int) -> Batch:
        """Return a batch that holds this many copies of all the rows, one whole copy after another."""
        arrays: dict[str, Any] = {
            name: np.tile(array, (copies, 1)) for name, array in vars(self).items() if name != "changes"
        }
        return replace(self, **arrays)

    def take(self, rows: np.ndarray) -> Batch:
        """Return a batch of only these rows."""
        arrays: dict[str, Any] = {name: array[rows] for name, array in vars(self).items() if name != "changes"}
        return replace(self, **arrays)

    @property
    def is_packed(self) -> bool:
        """Tell whether any row holds more than one window."""
        return bool(self.segments.max() > 0)

    @property
    def n_tokens(self) -> int:
        """Count the places that are not padding."""
        return int(np.count_nonzero(self.segments >= 0))


@dataclass(frozen=True)
class ChangeToRows:
    """A `Change` that acts on only some rows of a batch, so that one pass can try several."""

    change: Change
    rows: np.ndarray

    @property
    def points(self) -> Sequence[Point]:
        return self.change.points

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        """Return the batch's `(rows, length, dim)` values, with these rows changed."""
        changed = values.clone()
        changed[self.rows] = self.change.applied(point, values[self.rows], batch.take(self.rows))
        return changed


@dataclass(frozen=True)
class Batching:
    """The rules for making one model's batches."""

    batch_tokens: int  # the most places in a batch, padding included, unless a single window is longer
    pack_widths: tuple[int, ...]  # the row widths to pack windows into, ascending. Empty if they cannot share a row
    pads: bool  # whether rows may be padded. False where even right padding changes values
    lookahead: int = 8192  # in tokens: how far windows may be taken out of order, to fill batches
    length_switches: tuple[int, ...] = ()  # lengths above which the model acts otherwise. No row is padded past one
    changes: Sequence[Change] = ()  # for every batch

    def batches(self, windows: Sequence[Window]) -> Iterator[Batch]:
        """Yield batches that hold each of these windows once, though not in their order."""
        lengths = [len(window) for window in windows]
        for bucket in cut_into_buckets(lengths, self.batch_tokens, self.lookahead):
            for batch in self._batch_bucket(windows[bucket]):
                yield replace(batch, changes=self.changes)

    def _batch_bucket(self, windows: Sequence[Window]) -> Iterator[Batch]:
        """Yield one bucket's batches: first the windows that are too long to pack, a row each, and then the rest."""
        longest_first = sorted(windows, key=len, reverse=True)
        widths = [min(width, self.batch_tokens) for width in self.pack_widths]
        max_width = max(widths, default=0)
        # Packed rows never share a batch with longer ones, which their mask would not be right for.
        yield from self._batch_rows([[window] for window in longest_first if len(window) > max_width])
        packable = [window for window in longest_first if len(window) <= max_width]
        if packable:
            narrowest_width = next(width for width in widths if len(packable[0]) <= width)
            rows = _pack_evenly(packable, narrowest_width)
            yield from self._batch_rows(sorted(rows, key=_row_length, reverse=True))

    def _batch_rows(self, longest_first: list[list[Window]]) -> Iterator[Batch]:
        """Yield batches of consecutive rows, each with as many as it has room for."""
        rows: list[list[Window]] = []
        n_tokens = 0
        for row in longest_first:
            length = _row_length(row)
            if rows and not self._has_room(rows, n_tokens, length):
                yield Batch.of(rows)
                rows = []
                n_tokens = 0
            rows.append(row)
            n_tokens += length
        if rows:
            yield Batch.of(rows)

    def _has_room(self, rows: list[list[Window]], n_tokens: int, length: int) -> bool:
        """Tell whether a row of `length` may join these rows, which hold `n_tokens` and begin with the longest."""
        width = _row_length(rows[0])
        n_places = (len(rows) + 1) * width
        padding = n_places - n_tokens - length
        max_padding = max(_MAX_PADDING_SHARE * n_places, _FREE_PADDING) if self.pads else 0
        is_padded_past_switch = any(length <= switch < width for switch in self.length_switches)
        return n_places <= self.batch_tokens and padding <= max_padding and not is_padded_past_switch


def cut_into_buckets(lengths: Iterable[int], batch_tokens: int, lookahead: int) -> Iterator[slice]:
    """Cut windows of these lengths into buckets, and yield the slice of each. Only a bucket's windows share a batch.

    A bucket is a run of consecutive windows that almost fills as many whole batches as fit in `lookahead` tokens, and
    at least one.
    """
    n_places = batch_tokens * max(1, lookahead // batch_tokens)
    slack = max(_SLACK_SHARE * n_places, min(_MIN_SLACK, n_places / 8))
    capacity = n_places - slack
    first = 0
    stop = 0
    n_tokens = 0
    for length in lengths:
        if n_tokens and n_tokens + length > capacity:
            yield slice(first, stop)
            first = stop
            n_tokens = 0
        stop += 1
        n_tokens += length
    if n_tokens:
        yield slice(first, stop)


def _row_length(row: Sequence[Window]) -> int:
    return sum(map(len, row))


def _pack_evenly(longest_first: list[Window], width: int) -> list[list[Window]]:
    """Pack windows into rows of at most `width`. Rows that would leave much padding are made shorter and more even."""
    rows = _pack(longest_first, width)
    mean_length = math.ceil(_row_length(longest_first) / len(rows))
    if mean_length >= (1 - _MAX_PADDING_SHARE) * width or len(rows) > _MOST_ROWS_TO_EVEN:
        return rows
    for narrower in range(max(mean_length, len(longest_first[0])), width):
        evener = _pack(longest_first, narrower)
        if len(evener) <= len(rows):
            return evener
    return rows


def _pack(longest_first: list[Window], width: int) -> list[list[Window]]:
    """Pack windows into rows of `width` by best-fit decreasing: each goes to the fullest row that has room for it."""
    rows: list[list[Window]] = []
    rows_by_room: list[list[list[Window]]] = [[] for _ in range(width + 1)]  # indexed by a row's free places
    for window in longest_first:
        room = next((room for room in range(len(window), width) if rows_by_room[room]), width)
        if room == width:  # no row has room, so start one
            row: list[Window] = []
            rows.append(row)
        else:
            row = rows_by_room[room].pop()
        row.append(window)
        rows_by_room[room - len(window)].append(row)
    return rows
