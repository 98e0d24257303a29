"""Reads stretches of one file: from disk without a copy, and from object storage in few requests."""

import os
from collections.abc import Iterator, Sequence
from io import FileIO
from typing import Any, NamedTuple, Protocol

import numpy as np

GAP = 4  # the checksum after each chunk
_BYTES_PER_REQUEST, _BYTES_IN_FLIGHT = 8 << 20, 64 << 20


class ByteRange(NamedTuple):
    """So many `pieces` of one size, with a gap between each two. They are read as one array, without the gaps."""

    offset: int
    size: int
    pieces: int = 1
    into: np.ndarray | None = None  # where the caller has a place for them

    @property
    def end(self) -> int:
        return self.offset + self.pieces * (self.size + GAP) - GAP


class Ranges(Protocol):
    size: int

    def read(self, stretches: Sequence[ByteRange]) -> Iterator[np.ndarray]:
        """Rising stretches as uint8 arrays, each valid until the next is asked for. Empty if the file ends first."""


class LocalRanges:
    def __init__(self, file: FileIO) -> None:
        self._file, self.size = file, file.seek(0, 2)

    def read(self, stretches: Sequence[ByteRange]) -> Iterator[np.ndarray]:
        scratch = np.empty(max((one.pieces * one.size for one in stretches if one.into is None), default=0), np.uint8)
        for stretch in stretches:
            data = scratch[: stretch.pieces * stretch.size] if stretch.into is None else stretch.into
            buffers: list[Any] = [bytearray(GAP)] * (2 * stretch.pieces - 1)
            buffers[::2] = data.reshape(stretch.pieces, stretch.size)
            is_whole = os.preadv(self._file.fileno(), buffers, stretch.offset) == stretch.end - stretch.offset
            yield data if is_whole else data[:0]


class RemoteRanges:
    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem, self._path, self.size = filesystem, path, int(filesystem.size(path))

    def read(self, stretches: Sequence[ByteRange]) -> Iterator[np.ndarray]:
        requests = _adjacent(stretches)
        waves = np.cumsum([request[-1].end - request[0].offset for request in requests]) // _BYTES_IN_FLIGHT
        for wave in np.unique(waves):
            yield from self._fetch([requests[index] for index in np.flatnonzero(waves == wave)])

    def _fetch(self, requests: list[list[ByteRange]]) -> Iterator[np.ndarray]:
        starts, ends = [request[0].offset for request in requests], [request[-1].end for request in requests]
        replies = self._filesystem.cat_ranges([self._path] * len(requests), starts, ends, on_error="raise")
        for request, start, reply in zip(requests, starts, replies, strict=True):
            if isinstance(reply, Exception):
                raise reply
            yield from (_cut_from(reply, start, stretch) for stretch in request)


def _cut_from(reply: bytes, start: int, stretch: ByteRange) -> np.ndarray:
    if start + len(reply) < stretch.end:
        return np.zeros(0, np.uint8)
    shape, strides = (stretch.pieces, stretch.size), (stretch.size + GAP, 1)
    pieces = np.ndarray(shape, np.uint8, reply, stretch.offset - start, strides)
    if stretch.into is None:
        return pieces.ravel()
    stretch.into.reshape(shape)[:] = pieces
    return stretch.into


def _adjacent(stretches: Sequence[ByteRange]) -> list[list[ByteRange]]:
    """Runs of stretches that have no more than a gap between them."""
    runs: list[list[ByteRange]] = []
    for stretch in stretches:
        follows = runs and 0 <= stretch.offset - runs[-1][-1].end <= GAP
        if not follows or stretch.offset - runs[-1][0].offset > _BYTES_PER_REQUEST:
            runs.append([])
        runs[-1].append(stretch)
    return runs
