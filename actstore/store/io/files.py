"""The files under a store's root, at any fsspec URL."""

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
from actstore.store.io.durable import PARTIAL_SUFFIX, create_if_absent, sync_folder, write_durably, write_unsynced
from actstore.store.io.ranges import LocalRanges, Ranges, RemoteRanges

Location = str | os.PathLike[str]
LOCKS = ".locks"
_ALREADY_THERE = (409, 412)  # a conditional write met another, or the file itself


def is_served(location: Location) -> bool:
    return os.fspath(location).lower().startswith(("http://", "https://"))


class Files:
    """Reads and writes by path relative to the root. A file appears whole or not at all."""

    def __init__(self, location: Location) -> None:
        self.location = os.fspath(location)
        if is_served(location):
            raise ActstoreError(f"{location} is a served store, which is read-only. Run this where its files are.")
        try:
            self._fs, self._root = fsspec.url_to_fs(self.location, use_listings_cache=False)  # others write too
        except (ImportError, ValueError) as error:
            advice = " Install actstore with the s3 extra." if self.location.startswith("s3") else ""
            raise ActstoreError(f"Cannot open {self.location}: {error}.{advice}") from error
        self.local_path = Path(self._root) if isinstance(self._fs, LocalFileSystem) else None
        self._require_lock: Callable[[], None] | None = None

    @property
    def url(self) -> str:
        """The same for every spelling of this place."""
        return str(self.local_path.resolve() if self.local_path else self._fs.unstrip_protocol(self._full("")))

    def guarded_by(self, require_lock: Callable[[], None]) -> "Files":
        """The same files, for a writer whose lock can be lost. `require_lock` is called before every change."""
        guarded = copy.copy(self)
        guarded._require_lock = require_lock
        return guarded

    def exists(self, path: str = "") -> bool:
        with self._reaching():
            return bool(self._fs.exists(self._full(path)))

    def size_inside(self, path: str) -> int | None:
        """None for a folder, for nothing, and for a link that leads out of the store."""
        if self.local_path and not Path(self._full(path)).resolve().is_relative_to(self.local_path.resolve()):
            return None
        with self._reaching():
            return int(self._fs.size(self._full(path))) if self._fs.isfile(self._full(path)) else None

    def names_in(self, path: str = "") -> list[str]:
        with self._reaching():
            entries = self._fs.ls(self._full(path), detail=False) if self.exists(path) else []
        names = (entry.rstrip("/").rpartition("/")[2] for entry in entries)
        return sorted(name for name in names if not name.endswith(PARTIAL_SUFFIX) and name != LOCKS)

    def sizes_under(self, path: str) -> dict[str, int]:
        """Every file in a folder and below it, from one listing."""
        with self._reaching():
            found = self._fs.find(self._full(path), detail=True)
        return {name.removeprefix(self._full("") + "/"): int(entry["size"]) for name, entry in found.items()}

    @contextmanager
    def open(self, path: str) -> Iterator[Ranges]:
        with self._reporting_loss(path):
            if self.local_path is None:
                yield RemoteRanges(self._fs, self._full(path))
                return
            with io.FileIO(self._full(path)) as file:
                yield LocalRanges(file)

    def read(self, path: str) -> bytes:
        with self._reporting_loss(path):
            return bytes(self._fs.cat_file(self._full(path)))

    def write(self, path: str, *pieces: Any) -> None:
        if self.local_path:
            self._check_lock()
            write_durably(Path(self._full(path)), pieces)
        else:
            self._upload(path, pieces)

    def write_unsynced(self, path: str, pieces: Iterable[Any], *, bypass_cache: bool) -> None:
        """For one of many files. None of them is sure to survive a power cut before `settle`."""
        if self.local_path:
            self._check_lock()
            write_unsynced(Path(self._full(path)), pieces, bypass_cache=bypass_cache)
        else:
            self._upload(path, pieces)

    def settle(self, paths: Iterable[str]) -> None:
        """Back to back, so that a journalling file system commits once for all of them."""
        if self.local_path:
            for folder in {Path(self._full(path)).parent for path in paths}:
                sync_folder(folder)

    def create(self, path: str, data: bytes) -> bool:
        """Write a file unless it exists, and tell whether it was written."""
        if self.local_path:
            return create_if_absent(Path(self._full(path)), data)
        with self._reaching():
            try:
                self._fs.pipe_file(self._full(path), data, mode="create")
            except OSError as error:
                if isinstance(error, FileExistsError) or _http_status(error) in _ALREADY_THERE:
                    return False
                raise
        return True

    @contextmanager
    def temporary(self, path: str) -> Iterator[None]:
        """An empty file that lasts for the block, and leaves no folder behind that it alone needed."""
        made = [folder for folder in Path(self._full(path)).parents if self.local_path and not folder.exists()]
        self.write(path, b"")
        try:
            yield
        finally:
            self.delete(path)
            with suppress(OSError):
                for folder in made:
                    folder.rmdir()

    def delete(self, path: str) -> None:
        """Delete a file or a whole folder, if it is there."""
        self._check_lock()
        if self.exists(path):
            self._fs.rm(self._full(path), recursive=True)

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
        data = self.read(path)
        if checksum(data) != expected_checksum:
            raise self.damaged(path, "fails its checksum")
        return data

    def read_table(self, path: str, expected_checksum: int, columns: Collection[str] | None = None) -> pd.DataFrame:
        return decode_table(self.read_checked(path, expected_checksum), columns)

    def damaged(self, path: str, cause: str) -> DamagedStoreError:
        return DamagedStoreError(
            f"The store {self.location} is damaged: {path} {cause}.\n"
            f"Run `actstore verify {self.location} --repair`, then the extract command again."
        )

    def _check_lock(self) -> None:
        if self._require_lock:
            self._require_lock()

    def _upload(self, path: str, pieces: Iterable[Any]) -> None:
        data = b"".join(pieces)
        self._check_lock()
        with self._reaching():
            self._fs.pipe_file(self._full(path), data)

    @contextmanager
    def _reporting_loss(self, path: str) -> Iterator[None]:
        with self._reaching():
            try:
                yield
            except FileNotFoundError as error:
                raise self.damaged(path, "is missing") from error

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each kind of storage has its own errors for credentials and connections
            if self.local_path or isinstance(error, ActstoreError):
                raise
            raise ActstoreError(f"Cannot reach {self.location}: {error}") from error

    def _full(self, path: str) -> str:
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
    """Only those of `columns` that it has are decoded."""
    import pyarrow.parquet as pq

    file = pq.ParquetFile(io.BytesIO(data))
    return file.read(columns and [name for name in file.schema_arrow.names if name in columns]).to_pandas()


def _http_status(error: OSError) -> int | None:
    """s3fs knows an existing file only by a detail of Amazon's answer, which MinIO and others leave out."""
    return getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")


def _content_checksum(content: Any) -> int:
    return checksum(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
