"""Writes local files so that they appear whole or not at all, and survive a power cut once they are written.

A file is written under a temporary name, synced, and renamed. The rename is durable once its folder is synced too.
"""

import fcntl
import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

PARTIAL_SUFFIX = ".partial"
_BUFFER_BYTES = 8 << 20
_SECTOR_BYTES = 4096
_HUGE_PAGE_BYTES = 2 << 20
_this_thread = threading.local()


def write_durably(path: Path, pieces: Iterable[Any]) -> None:
    """Replace a file with the concatenation of `pieces`, which are bytes or other buffers."""
    with durable_stream(path) as stream:
        stream.writelines(pieces)


@contextmanager
def durable_stream(path: Path) -> Iterator[IO[bytes]]:
    """Yield a stream whose content replaces a file in one step. The block ends once that would survive a power cut."""
    with _replacing(path) as stream:
        yield stream
    sync_folder(path.parent)


def write_unsynced(path: Path, pieces: Iterable[Any], *, bypass_cache: bool) -> None:
    """Write a file like `write_durably`, but leave it to the caller to make its name durable with `sync_folder`.

    With `bypass_cache`, use direct I/O where the file system allows it.
    """
    with _replacing(path) as stream:
        if bypass_cache and _enable_direct_io(stream.fileno()):
            _write_in_sectors(stream.fileno(), pieces)
        else:
            stream.writelines(pieces)


def create_if_absent(path: Path, data: bytes) -> bool:
    """Write a file unless it exists, and tell whether it was written. Of several that try at once, one succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(path, "xb") as file:
            file.write(data)
    except FileExistsError:
        return False
    return True


def sync_folder(path: Path) -> None:
    """Make the names of the files in a folder survive a power cut."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a stream to a temporary file. If the block succeeds, sync that file and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with open(partial, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _enable_direct_io(file: int) -> bool:
    """Try to switch a file descriptor to direct I/O, and tell whether that worked. Not every file system allows it.

    Going through the system's cache takes ten times the processor time.
    """
    flags = fcntl.fcntl(file, fcntl.F_GETFL)
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
        os.pwrite(file, _aligned_buffer()[:_SECTOR_BYTES].data, 0)  # some accept the flag, and then refuse the write
    except (AttributeError, OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, flags)
        return False
    return True


def _write_in_sectors(file: int, pieces: Iterable[Any]) -> None:
    """Write `pieces` with direct I/O, which takes only whole sectors of aligned memory.

    They are gathered in an aligned buffer. The last write is rounded up to a sector, and the excess is then cut off.
    """
    buffer = _aligned_buffer()
    filled = 0
    file_size = 0
    for piece in pieces:
        rest = np.frombuffer(piece, np.uint8)
        file_size += len(rest)
        while len(rest):
            taken = min(len(rest), len(buffer) - filled)
            buffer[filled : filled + taken] = rest[:taken]
            rest = rest[taken:]
            filled += taken
            if filled == len(buffer):
                _write_all(file, buffer)
                filled = 0
    n_sectors = math.ceil(filled / _SECTOR_BYTES)
    _write_all(file, buffer[: n_sectors * _SECTOR_BYTES])
    os.ftruncate(file, file_size)


def _write_all(file: int, data: np.ndarray) -> None:
    """Write all of `data`, although one system call may take only a part."""
    while len(data):
        n_written = os.write(file, data.data)
        data = data[n_written:]


def _aligned_buffer() -> np.ndarray:
    """Return this thread's buffer for direct I/O, which is made on first use and starts on a huge page."""
    if not hasattr(_this_thread, "buffer"):
        # The system splits a write from huge pages into far fewer pieces.
        memory = np.empty(_BUFFER_BYTES + _HUGE_PAGE_BYTES, np.uint8)
        start = -memory.ctypes.data % _HUGE_PAGE_BYTES
        _this_thread.buffer = memory[start : start + _BUFFER_BYTES]
    return _this_thread.buffer
