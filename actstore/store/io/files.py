"""Reads and writes the files under a store's root, on a disk or at any fsspec URL.

All of a store's I/O goes through `Files`. This module also encodes the two kinds of small file that a store has: JSON
documents that carry their own checksum, and Parquet tables.
"""

import copy
import io
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import pandas as pd
from fsspec.implementations.local import LocalFileSystem

from actstore.compute.checksums import checksum
from actstore.messages import ActstoreError, DamagedStoreError
from actstore.options import WrongTypeError
from actstore.store.io.durable import PARTIAL_SUFFIX, create_if_absent, sync_folder, write_durably, write_unsynced
from actstore.store.io.ranges import LocalRangeReader, RangeReader, RemoteRangeReader

Location = str | os.PathLike[str]
LOCKS = ".locks"  # the folder of lock files
_FILE_EXISTS_STATUSES = (409, 412)  # HTTP's answers when a conditional write meets another write, or the file


def is_served(location: Location) -> bool:
    """Tell whether a location is the URL of `actstore serve`, as opposed to a place that holds a store's files."""
    return os.fspath(location).lower().startswith(("http://", "https://"))


class Files:
    """Reads and writes files by their paths relative to a store's root. A file appears whole or not at all.

    `local_path` is the root if it is on a disk, and None if it is in object storage.
    """

    def __init__(self, location: Location) -> None:
        if not isinstance(location, str | os.PathLike):
            raise WrongTypeError(f"Give the store's path or URL here, and not a {type(location).__name__}.")
        self.location = os.fspath(location)
        if is_served(location):
            raise ActstoreError(f"{location} is a served store, which is read-only. Run this where its files are.")
        try:
            # Listings are not cached, because other processes write here too.
            self._fs, self._root = fsspec.url_to_fs(self.location, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            advice = " Install actstore with the s3 extra." if self.location.startswith("s3") else ""
            raise ActstoreError(f"Cannot open {self.location}: {error}.{advice}") from error
        self.local_path = Path(self._root) if isinstance(self._fs, LocalFileSystem) else None
        self._require_lock: Callable[[], None] | None = None

    @property
    def url(self) -> str:
        """Return the root's absolute path or URL, which is the same however the location was spelt."""
        return str(self.local_path.resolve() if self.local_path else self._fs.unstrip_protocol(self._full_path("")))

    def guarded_by(self, require_lock: Callable[[], None]) -> "Files":
        """Return a copy that calls `require_lock` before every change, for a writer that can lose its lock."""
        guarded = copy.copy(self)
        guarded._require_lock = require_lock
        return guarded

    def exists(self, path: str = "") -> bool:
        with self._reporting_connection_errors():
            return bool(self._fs.exists(self._full_path(path)))

    def size_inside(self, path: str) -> int | None:
        """Return a file's size in bytes, or None if it is missing, a folder, or a link that leads out of the store."""
        full_path = self._full_path(path)
        if self.local_path and not Path(full_path).resolve().is_relative_to(self.local_path.resolve()):
            return None
        with self._reporting_connection_errors():
            return int(self._fs.size(full_path)) if self._fs.isfile(full_path) else None

    def names_in(self, path: str = "") -> list[str]:
        """List the sorted names in a folder, without locks and half-written files. A missing folder has none."""
        with self._reporting_connection_errors():
            entries = self._fs.ls(self._full_path(path), detail=False) if self.exists(path) else []
        names = (entry.rstrip("/").rpartition("/")[2] for entry in entries)
        return sorted(name for name in names if not name.endswith(PARTIAL_SUFFIX) and name != LOCKS)

    def sizes_under(self, path: str) -> dict[str, int]:
        """Return the size of every file in a folder and below it, by its path from the root. This takes one listing."""
        with self._reporting_connection_errors():
            found = self._fs.find(self._full_path(path), detail=True)
        return {name.removeprefix(self._full_path("") + "/"): int(entry["size"]) for name, entry in found.items()}

    @contextmanager
    def open(self, path: str) -> Iterator[RangeReader]:
        """Open a file for reading byte ranges. A missing file is reported as damage to the store."""
        with self._reporting_missing_file(path):
            if self.local_path is None:
                yield RemoteRangeReader(self._fs, self._full_path(path))
                return
            with io.FileIO(self._full_path(path)) as file:
                yield LocalRangeReader(file)

    def read(self, path: str) -> bytes:
        """Read a whole file. A missing file is reported as damage to the store."""
        with self._reporting_missing_file(path):
            return bytes(self._fs.cat_file(self._full_path(path)))

    def write(self, path: str, *pieces: Any) -> None:
        """Replace a file, durably and in one step, with the concatenation of `pieces`."""
        if self.local_path:
            self._check_lock()
            write_durably(Path(self._full_path(path)), pieces)
        else:
            self._upload(path, pieces)

    def write_unsynced(self, path: str, pieces: Iterable[Any], *, bypass_cache: bool) -> None:
        """Write one of many files. None of them is sure to survive a power cut before `sync_folders` is called."""
        if self.local_path:
            self._check_lock()
            write_unsynced(Path(self._full_path(path)), pieces, bypass_cache=bypass_cache)
        else:
            self._upload(path, pieces)

    def sync_folders(self, paths: Iterable[str]) -> None:
        """Make the files at `paths` durable after `write_unsynced`, by syncing their folders.

        The folders are synced back to back, so that a journalling file system commits once for all of them.
        """
        if self.local_path:
            for folder in {Path(self._full_path(path)).parent for path in paths}:
                sync_folder(folder)

    def create(self, path: str, data: bytes) -> bool:
        """Write a file unless it exists, and tell whether it was written."""
        if self.local_path:
            return create_if_absent(Path(self._full_path(path)), data)
        with self._reporting_connection_errors():
            try:
                self._fs.pipe_file(self._full_path(path), data, mode="create")
            except OSError as error:
                if isinstance(error, FileExistsError) or _http_status(error) in _FILE_EXISTS_STATUSES:
                    return False
                raise
        return True

    @contextmanager
    def temporary(self, path: str) -> Iterator[None]:
        """Create an empty file for the duration of the block. Then delete it, and the folders that it alone needed."""
        new_folders = []
        if self.local_path:
            new_folders = [folder for folder in Path(self._full_path(path)).parents if not folder.exists()]
        self.write(path, b"")
        try:
            yield
        finally:
            self.delete(path)
            with suppress(OSError):
                for folder in new_folders:
                    folder.rmdir()

    def delete(self, path: str) -> None:
        """Delete a file or a whole folder, if it is there."""
        self._check_lock()
        if self.exists(path):
            self._fs.rm(self._full_path(path), recursive=True)

    def write_document(self, path: str, content: Any) -> None:
        """Write JSON with a checksum of its content."""
        self.write(path, json.dumps({"checksum": _content_checksum(content), "content": content}, indent=1).encode())

    def read_document(self, path: str, parse: Callable[[bytes], Any] | None = None) -> Any:
        """Read what `write_document` wrote. `parse` takes the place of `content_of`, which it should call."""
        data = self.read(path)
        try:
            return (parse or content_of)(data)
        except DamagedStoreError as error:
            raise self.damaged(path, str(error)) from error

    def read_checked(self, path: str, expected_checksum: int) -> bytes:
        """Read a whole file, and raise `DamagedStoreError` unless it has the expected checksum."""
        data = self.read(path)
        if checksum(data) != expected_checksum:
            raise self.damaged(path, "fails its checksum")
        return data

    def read_table(self, path: str, expected_checksum: int, columns: Collection[str] | None = None) -> pd.DataFrame:
        """Read a Parquet file and check its checksum. With `columns`, return only those of them that it has."""
        return decode_table(self.read_checked(path, expected_checksum), columns)

    def damaged(self, path: str, cause: str) -> DamagedStoreError:
        """Build the error for a damaged file. `cause` continues a sentence that begins with the path."""
        return DamagedStoreError(
            f"The store {self.location} is damaged: {path} {cause}.\n"
            f"Run `actstore verify {self.location} --repair`, then the extract command again."
        )

    def _check_lock(self) -> None:
        """Raise if these files are guarded by a lock that has been lost."""
        if self._require_lock:
            self._require_lock()

    def _upload(self, path: str, pieces: Iterable[Any]) -> None:
        data = b"".join(pieces)
        self._check_lock()
        with self._reporting_connection_errors():
            self._fs.pipe_file(self._full_path(path), data)

    @contextmanager
    def _reporting_missing_file(self, path: str) -> Iterator[None]:
        """Report a missing file within the block as damage to the store."""
        with self._reporting_connection_errors():
            try:
                yield
            except FileNotFoundError as error:
                raise self.damaged(path, "is missing") from error

    @contextmanager
    def _reporting_connection_errors(self) -> Iterator[None]:
        """Turn any error of remote storage within the block into an `ActstoreError`. A disk's errors pass through."""
        try:
            yield
        except Exception as error:  # each kind of storage has its own errors for credentials and connections
            if self.local_path or isinstance(error, ActstoreError):
                raise
            raise ActstoreError(f"Cannot reach {self.location}: {error}") from error

    def _full_path(self, path: str) -> str:
        return f"{self._root.rstrip('/')}/{path}".rstrip("/")


def content_of(document: bytes) -> Any:
    """Check what `Files.write_document` wrote, and return its content. The error says only what is wrong with it."""
    try:
        parsed = json.loads(document)
        if parsed["checksum"] == _content_checksum(parsed["content"]):
            return parsed["content"]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedStoreError("cannot be parsed") from error
    raise DamagedStoreError("fails its checksum")


def encode_table(table: pd.DataFrame) -> bytes:
    return bytes(table.to_parquet(index=False, compression="zstd"))


def decode_table(data: bytes, columns: Collection[str] | None = None) -> pd.DataFrame:
    """Decode a Parquet file. With `columns`, decode only those of them that it has."""
    import pyarrow.parquet as pq

    file = pq.ParquetFile(io.BytesIO(data))
    if columns:
        columns = [name for name in file.schema_arrow.names if name in columns]
    return file.read(columns).to_pandas()


def _http_status(error: OSError) -> int | None:
    """Return the HTTP status behind an error of s3fs, if it has one.

    s3fs raises `FileExistsError` only on a detail of Amazon's answer, which MinIO and others leave out.
    """
    return getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")


def _content_checksum(content: Any) -> int:
    """Compute a checksum of JSON content that does not depend on the order of keys or on white space."""
    return checksum(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
