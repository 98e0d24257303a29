"""Local files that appear whole or not at all, and survive a power cut once they have been written."""

import fcntl
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

PARTIAL_SUFFIX = ".partial"
_STAGING_BYTES = 8 << 20
_SECTOR_BYTES, _HUGE_PAGE_BYTES = 4096, 2 << 20
_this_thread = threading.local()


def write_durably(path: Path, pieces: Iterable[Any]) -> None:
    with durable_stream(path) as stream:
        stream.writelines(pieces)


@contextmanager
def durable_stream(path: Path) -> Iterator[IO[bytes]]:
    """Replaces a file in one step, and ends once that would survive a power cut."""
    with _replacing(path) as stream:
        yield stream
    sync_folder(path.parent)


def write_unsynced(path: Path, pieces: Iterable[Any], *, bypass_cache: bool) -> None:
    """Like `write_durably`, but the file's name is durable only after `sync_folder`."""
    with _replacing(path) as stream:
        if bypass_cache and _bypass_cache(stream.fileno()):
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
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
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


def _bypass_cache(file: int) -> bool:
    """Going through the system's cache takes ten times the processor time. Not every file system can do without."""
    flags = fcntl.fcntl(file, fcntl.F_GETFL)
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
        os.pwrite(file, _staging()[:_SECTOR_BYTES].data, 0)  # some accept the flag, and then refuse the write
    except (AttributeError, OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, flags)
        return False
    return True


def _write_in_sectors(file: int, pieces: Iterable[Any]) -> None:
    """Past the cache, only whole sectors of aligned memory can be written."""
    staging, filled, size = _staging(), 0, 0
    for piece in pieces:
        rest = np.frombuffer(piece, np.uint8)
        size += len(rest)
        while len(rest):
            taken = min(len(rest), len(staging) - filled)
            staging[filled : filled + taken] = rest[:taken]
            rest, filled = rest[taken:], filled + taken
            if filled == len(staging):
                _write_all(file, staging)
                filled = 0
    _write_all(file, staging[: -(-filled // _SECTOR_BYTES) * _SECTOR_BYTES])
    os.ftruncate(file, size)


def _write_all(file: int, data: np.ndarray) -> None:
    while len(data):
        data = data[os.write(file, data.data) :]


def _staging() -> np.ndarray:
    if not hasattr(_this_thread, "staging"):
        memory = np.empty(_STAGING_BYTES + _HUGE_PAGE_BYTES, np.uint8)  # in huge pages, a write is far fewer pieces
        start = -memory.ctypes.data % _HUGE_PAGE_BYTES
        _this_thread.staging = memory[start : start + _STAGING_BYTES]
    return _this_thread.staging
