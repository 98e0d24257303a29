"""The files under a store's root, at any fsspec URL."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import google_crc32c
import pandas as pd
from fsspec.implementations.local import LocalFileSystem

from actstore.messages import ActstoreError, DamagedStoreError
from actstore.store.ranges import LocalRanges, Ranges, RemoteRanges

Location = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
LOCKS = ".locks"


def is_served(location: Location) -> bool:
    return os.fspath(location).lower().startswith(("http://", "https://"))


def checksum(data: Any) -> int:
    return int(google_crc32c.value(data))


def write_durably(path: Path, pieces: Iterable[Any]) -> None:
    with durable_stream(path) as stream:
        stream.writelines(pieces)


@contextmanager
def durable_stream(path: Path) -> Iterator[IO[bytes]]:
    """Replaces a local file in one step, and ends once that would survive a power cut."""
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
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Files:
    """Reads and writes by path relative to the root. A file appears whole or not at all."""

    def __init__(self, location: Location) -> None:
        self.location = os.fspath(location)
        if is_served(location):
            raise ActstoreError(f"{location} is a served store, which is read-only. Run this where its files are.")
        try:
            self._fs, self._root = fsspec.url_to_fs(self.location, use_listings_cache=False)  # others write too
        except (ImportError, ValueError) as error:
            advice = " Install actstore with the s3 extra." * self.location.startswith("s3")
            raise ActstoreError(f"Cannot open {self.location}: {error}.{advice}") from error
        self.local_path = Path(self._root) if isinstance(self._fs, LocalFileSystem) else None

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
            write_durably(Path(self._full(path)), pieces)
        else:
            with self._reaching():
                self._fs.pipe_file(self._full(path), b"".join(pieces))

    def create(self, path: str, data: bytes) -> bool:
        """Write a file unless it exists, and tell whether it was written."""
        with self._reaching(), suppress(FileExistsError):
            self._fs.pipe_file(self._full(path), data, mode="create")
            return True
        return False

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
        if self.exists(path):
            self._fs.rm(self._full(path), recursive=True)

    def write_document(self, path: str, content: Any) -> None:
        """Write JSON with a checksum of its content."""
        self.write(path, json.dumps({"checksum": _content_checksum(content), "content": content}, indent=1).encode())

    def read_document(self, path: str) -> Any:
        data = self.read(path)
        try:
            document = json.loads(data)
            if document["checksum"] == _content_checksum(document["content"]):
                return document["content"]
        except (ValueError, KeyError, TypeError) as error:
            raise self.damaged(path, "cannot be parsed") from error
        raise self.damaged(path, "fails its checksum")

    def read_table(self, path: str, expected_checksum: int) -> pd.DataFrame:
        data = self.read(path)
        if checksum(data) != expected_checksum:
            raise self.damaged(path, "fails its checksum")
        return pd.read_parquet(io.BytesIO(data))

    def damaged(self, path: str, cause: str) -> DamagedStoreError:
        return DamagedStoreError(
            f"The store {self.location} is damaged: {path} {cause}.\n"
            f"Run `actstore verify {self.location} --repair`, then the extract command again."
        )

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


def encode_table(table: pd.DataFrame) -> bytes:
    return bytes(table.to_parquet(index=False, compression="zstd"))


def _content_checksum(content: Any) -> int:
    return checksum(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
