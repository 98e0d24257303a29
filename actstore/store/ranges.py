"""Reads byte ranges of one file: from disk without a copy, and from object storage in few requests."""

import os
from collections.abc import Iterator, Sequence
from io import FileIO
from typing import Any, Protocol

import numpy as np

_BYTES_PER_CALL, _BYTES_PER_REQUEST, _BYTES_IN_FLIGHT = 3 << 20, 8 << 20, 64 << 20
_MOST_RANGES_AT_ONCE = 256  # the system takes 1,024 buffers
ByteRange = tuple[int, int, np.ndarray | None]  # offset, size, and where to put it if the caller has a place


class Ranges(Protocol):
    size: int

    def read(self, ranges: Sequence[ByteRange]) -> Iterator[np.ndarray]:
        """Rising ranges as uint8 arrays, each valid until the next is asked for."""


class LocalRanges:
    def __init__(self, file: FileIO) -> None:
        self._file, self.size = file, file.seek(0, 2)

    def read(self, ranges: Sequence[ByteRange]) -> Iterator[np.ndarray]:
        # Several to a call, since threads that take turns at every chunk spend their time waking each other.
        calls = _adjacent(ranges, _BYTES_PER_CALL)
        scratch = np.empty(
            max((sum(size for _, size, into in call if into is None) for call in calls), default=0), np.uint8
        )
        for call in calls:
            buffers: list[Any] = []
            used, end = 0, call[0][0]
            for offset, size, into in call:
                buffers += [bytearray(offset - end), scratch[used : used + size] if into is None else into]
                end = offset + size
                if into is None:
                    used += size
            if os.preadv(self._file.fileno(), buffers, call[0][0]) != end - call[0][0]:
                buffers = [np.zeros(0, np.uint8)] * len(buffers)  # cut short just now: no checksum will match
            yield from buffers[1::2]


class RemoteRanges:
    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem, self._path, self.size = filesystem, path, int(filesystem.size(path))

    def read(self, ranges: Sequence[ByteRange]) -> Iterator[np.ndarray]:
        requests = _adjacent(ranges, _BYTES_PER_REQUEST)
        sizes = np.cumsum([sum(size for _, size, _ in request) for request in requests]) // _BYTES_IN_FLIGHT
        for wave in np.unique(sizes):
            yield from self._fetch([requests[index] for index in np.flatnonzero(sizes == wave)])

    def _fetch(self, requests: list[list[ByteRange]]) -> Iterator[np.ndarray]:
        starts, ends = [request[0][0] for request in requests], [sum(request[-1][:2]) for request in requests]
        replies = self._filesystem.cat_ranges([self._path] * len(requests), starts, ends, on_error="raise")
        for request, start, reply in zip(requests, starts, replies, strict=True):
            if isinstance(reply, Exception):
                raise reply
            for offset, size, into in request:
                data = np.frombuffer(reply, np.uint8)[offset - start : offset - start + size]
                if into is not None:
                    into[: len(data)] = data
                yield data


def _adjacent(ranges: Sequence[ByteRange], most_bytes: int) -> list[list[ByteRange]]:
    """Runs of ranges that have no more than a checksum between them."""
    runs: list[list[ByteRange]] = []
    start = end = 0
    for wanted in ranges:
        follows = runs and 0 <= wanted[0] - end <= 4 and len(runs[-1]) < _MOST_RANGES_AT_ONCE
        if not follows or wanted[0] - start > most_bytes:
            runs.append([])
            start = wanted[0]
        runs[-1].append(wanted)
        end = wanted[0] + wanted[1]
    return runs
