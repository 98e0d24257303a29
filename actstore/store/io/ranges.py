"""Reads byte ranges of one file: from a disk without a copy, and from object storage in few requests.

`Files.open` returns one of the two readers. Shards use them to fetch only the chunks that a read needs.
"""

import os
from collections.abc import Iterator, Sequence
from io import FileIO
from typing import Any, NamedTuple, Protocol

import numpy as np

GAP = 4  # the bytes between two chunks of a shard, which hold the first one's checksum
_BYTES_PER_REQUEST = 8 << 20
_BYTES_IN_FLIGHT = 64 << 20


class ByteRange(NamedTuple):
    """One or more pieces of `size` bytes, with `GAP` bytes between each two. They are read without the gaps."""

    offset: int
    size: int
    pieces: int = 1
    into: np.ndarray | None = None  # a uint8 array to read into, if the caller has one

    @property
    def end(self) -> int:
        """Return the offset just after the last piece."""
        return self.offset + self.pieces * (self.size + GAP) - GAP


class RangeReader(Protocol):
    """An open file of `size` bytes."""

    size: int

    def read(self, ranges: Sequence[ByteRange]) -> Iterator[np.ndarray]:
        """Yield a uint8 array for each of the ranges, which must be in ascending order.

        An array is valid only until the next is asked for. It is empty if the file ends before its range does.
        """


class LocalRangeReader:
    """Reads ranges of a file on a disk."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)

    def read(self, ranges: Sequence[ByteRange]) -> Iterator[np.ndarray]:
        """Yield each range, read by one system call that puts its pieces side by side and discards the gaps."""
        scratch_size = max((one.pieces * one.size for one in ranges if one.into is None), default=0)
        scratch = np.empty(scratch_size, np.uint8)
        for byte_range in ranges:
            data = byte_range.into
            if data is None:
                data = scratch[: byte_range.pieces * byte_range.size]
            # The buffers alternate: a piece, a gap, a piece, and so on.
            buffers: list[Any] = [bytearray(GAP)] * (2 * byte_range.pieces - 1)
            buffers[::2] = data.reshape(byte_range.pieces, byte_range.size)
            n_read = os.preadv(self._file.fileno(), buffers, byte_range.offset)
            is_whole = n_read == byte_range.end - byte_range.offset
            yield data if is_whole else data[:0]


class RemoteRangeReader:
    """Reads ranges of a file through an fsspec file system."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self.size = int(filesystem.size(path))

    def read(self, ranges: Sequence[ByteRange]) -> Iterator[np.ndarray]:
        """Yield each range. Neighbours share a request, and requests go out in batches of about `_BYTES_IN_FLIGHT`."""
        requests = _group_into_requests(ranges)
        request_sizes = [request[-1].end - request[0].offset for request in requests]
        batch_of_request = np.cumsum(request_sizes) // _BYTES_IN_FLIGHT
        for batch in np.unique(batch_of_request):
            yield from self._fetch([requests[index] for index in np.flatnonzero(batch_of_request == batch)])

    def _fetch(self, requests: list[list[ByteRange]]) -> Iterator[np.ndarray]:
        """Send these requests at once, and yield the bytes of each of their ranges."""
        starts = [request[0].offset for request in requests]
        ends = [request[-1].end for request in requests]
        replies = self._filesystem.cat_ranges([self._path] * len(requests), starts, ends, on_error="raise")
        for request, start, reply in zip(requests, starts, replies, strict=True):
            if isinstance(reply, Exception):
                raise reply
            for byte_range in request:
                yield _cut_from(reply, start, byte_range)


def _cut_from(reply: bytes, start: int, byte_range: ByteRange) -> np.ndarray:
    """Take a range out of a reply that begins at offset `start`. Return an empty array if the reply is too short."""
    if start + len(reply) < byte_range.end:
        return np.zeros(0, np.uint8)
    shape = (byte_range.pieces, byte_range.size)
    strides = (byte_range.size + GAP, 1)
    pieces = np.ndarray(shape, np.uint8, reply, byte_range.offset - start, strides)
    if byte_range.into is None:
        return pieces.ravel()
    byte_range.into.reshape(shape)[:] = pieces
    return byte_range.into


def _group_into_requests(ranges: Sequence[ByteRange]) -> list[list[ByteRange]]:
    """Group ranges that have at most a gap between them, up to about `_BYTES_PER_REQUEST` in each group."""
    requests: list[list[ByteRange]] = []
    for byte_range in ranges:
        if requests and _can_join(requests[-1], byte_range):
            requests[-1].append(byte_range)
        else:
            requests.append([byte_range])
    return requests


def _can_join(request: list[ByteRange], byte_range: ByteRange) -> bool:
    """Tell whether a range directly follows a request that still has room."""
    follows = 0 <= byte_range.offset - request[-1].end <= GAP
    has_room = byte_range.offset - request[0].offset <= _BYTES_PER_REQUEST
    return follows and has_room
