"""Writes, reads and checks one Zarr v3 shard, which holds a layer's rows of one partition. Its bytes are:

    chunk, crc32c | chunk, crc32c | ... | every chunk's crc32c again | index, crc32c

The last two parts are the footer. Zarr readers skip the repeated checksums, since the index does not point at them.
The completion record holds the footer's checksum, so any chunk can be traced to the record without reading the others.

A shard grows by being written anew with all its earlier bytes in front, so an earlier record still finds its footer.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from actstore.compute.checksums import checksum, joined_checksum
from actstore.groups import blocks
from actstore.messages import DamagedStoreError
from actstore.store.activations import bfloat16
from actstore.store.activations.chunks import EncodedRows, decode_chunks, encode_chunk
from actstore.store.activations.packing import Scaling
from actstore.store.activations.plan import ModelPlan
from actstore.store.io.files import Files
from actstore.store.io.ranges import GAP, ByteRange, RangeReader

_ABSENT = np.iinfo(np.uint64).max  # Zarr's offset and size of a chunk that was not written
_CHECKSUM_BYTES = 4
_INDEX_ENTRY_BYTES = 16  # a chunk's offset and size
_BYTES_PER_COPY = 8 << 20
_BYTES_PER_READ = 3 << 20
_MOST_CHUNKS_PER_READ = 256  # one system call takes up to 1,024 buffers


class ShardRecord(NamedTuple):
    """What a completion record says about one shard: its bytes, its footer's checksum, and its number of rows."""

    size: int
    checksum: int
    rows: int
    error: float = 0.0  # how far packing moved a row on average, as a share of its length


EMPTY_SHARD = ShardRecord(0, 0, 0)


class Shard:
    """The file of one component, layer and partition. Every read is checked against the shard's record."""

    def __init__(self, files: Files, plan: ModelPlan, component: str, layer: int, partition: int) -> None:
        stored = plan.components[component]
        self._files = files
        self._partition_rows = plan.partition_rows
        self._component = stored
        self._scaling = Scaling.parse(stored.scalings[str(layer)]) if stored.is_packed else None
        self._n_chunks = plan.partition_rows // stored.chunk_rows  # of a full shard. The footer has room for them all
        self._name = f"({plan.label}, {component}, layer {layer})"
        self.path = plan.shard_path(component, layer, partition)

    def write(self, values: Any, kept: ShardRecord = EMPTY_SHARD, *, bypass_cache: bool) -> ShardRecord:
        """Write `(rows, dim)` values or `EncodedRows` after the `kept` rows, and return the shard's new record.

        The file is durable only once the caller has passed its path to `Files.sync_folders`.
        """
        if self._scaling and not isinstance(values, EncodedRows):
            packed = np.empty((len(values), self._component.row_bytes), np.int8)
            values = EncodedRows(packed, float(self._scaling.pack_into(values, packed)))
        if isinstance(values, EncodedRows):
            new_rows, error = values
            are_bfloat16_blocks = self._scaling is None
        else:
            new_rows = values
            error = 0.0
            are_bfloat16_blocks = False
        chunk_rows = self._component.chunk_rows
        n_rows = kept.rows + new_rows.shape[0]
        checksums, index, left_over = self._kept_parts(kept)
        size = kept.size

        def encode(chunk: int) -> list[Any]:
            """Return the buffers that make up one chunk. The first new chunk starts with any left-over kept rows."""
            start = chunk * chunk_rows - kept.rows  # among the new rows
            rows = new_rows[max(start, 0) : start + chunk_rows]
            if are_bfloat16_blocks:
                if len(rows) == chunk_rows:
                    return [bfloat16.chunk_header(chunk_rows, self._component.width), rows.reshape(-1)]
                rows = bfloat16.values_in(rows, self._component.width)
            if start < 0:
                dense = rows if isinstance(rows, np.ndarray) else rows.toarray()
                rows = np.concatenate([left_over, dense])
            return [encode_chunk(rows, self._component)]

        def file_content() -> Iterator[Any]:
            """Yield the file's bytes, and fill in `checksums`, `index` and `size` on the way.

            One chunk is encoded at a time, so that it is written while it is still in the processor's cache.
            """
            nonlocal size
            yield from self._earlier_bytes(kept)
            for chunk in range(kept.rows // chunk_rows, math.ceil(n_rows / chunk_rows)):
                buffers = encode(chunk)
                checksums[chunk] = checksum(*buffers)
                chunk_size = sum(map(len, buffers)) + _CHECKSUM_BYTES
                index[chunk] = (size, chunk_size)
                size += chunk_size
                yield from buffers
                yield checksums[chunk : chunk + 1].tobytes()
            yield _encode_footer(checksums, index)

        self._files.write_unsynced(self.path, file_content(), bypass_cache=bypass_cache)
        footer = _encode_footer(checksums, index)
        mean_error = (kept.error * kept.rows + error * new_rows.shape[0]) / n_rows
        return ShardRecord(size + len(footer), _footer_checksum(footer), n_rows, mean_error)

    def read_chunks(self, record: ShardRecord, chunks: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Read ascending chunks, several neighbours at a time. Yield the first's number and their `(rows, dim)` values.

        An array is valid only until the next is asked for.
        """
        for first, data in self._read_checked(record, chunks):
            rows = decode_chunks(data, self._component)
            if self._scaling:
                rows = self._scaling.unpack(rows)
            yield first, rows

    def read_into(self, record: ShardRecord, chunks: range, out: np.ndarray) -> None:
        """Read chunks that are stored as plain rows straight into a contiguous array of their type."""
        bytes_by_chunk = out.view(np.uint8).reshape(len(chunks), -1)
        for _ in self._read_checked(record, chunks, bytes_by_chunk):
            pass

    def read_rows(self, record: ShardRecord, rows: np.ndarray) -> np.ndarray:
        """Read a few ascending rows, counted from the shard's start. The rest of the layer may be unfinished."""
        chunk_rows = self._component.chunk_rows
        parts = []
        for first, values in self.read_chunks(record, np.unique(rows // chunk_rows).tolist()):
            positions = rows - first * chunk_rows
            is_here = (positions >= 0) & (positions < len(values))
            parts.append(values[positions[is_here]])
        return np.concatenate(parts)

    def check(self, record: ShardRecord, *, may_have_grown: bool) -> None:
        """Raise unless the size, the footer, and all the values and their checksums are as recorded.

        With `may_have_grown`, accept a longer file if an append can have extended it since the record was written.
        """
        with self._files.open(self.path) as file:
            checksums, index = self._read_footer(file, record, may_have_grown)
            ranges = [ByteRange(offset, size) for offset, size in index if offset != _ABSENT]
            for chunk, data in enumerate(file.read(ranges)):
                computed = checksum(data[:-_CHECKSUM_BYTES])
                written = int.from_bytes(data[-_CHECKSUM_BYTES:].tobytes(), "little")
                if not len(data) or computed != written or computed != checksums[chunk]:
                    raise self._bad_chunk_error(chunk)

    def _read_checked(
        self, record: ShardRecord, chunks: Sequence[int], out: np.ndarray | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the first chunk's number and the stored bytes of each run of chunks, after checking their checksums.

        If `out` is given, the chunks must be consecutive, and are read into that `(chunks, bytes)` array.
        """
        with self._files.open(self.path) as file:
            checksums, index = self._read_footer(file, record)
            ranges = self._byte_ranges(chunks, index)
            if out is not None:
                for first, byte_range in ranges.items():
                    start = first - chunks[0]
                    ranges[first] = byte_range._replace(into=out[start : start + byte_range.pieces].ravel())
            arrays = file.read(list(ranges.values()))
            for (first, byte_range), data in zip(ranges.items(), arrays, strict=True):
                expected = checksums[first : first + byte_range.pieces]
                if not len(data) or checksum(data) != joined_checksum(expected, byte_range.size):
                    found = [checksum(piece) for piece in data.reshape(byte_range.pieces, -1)]
                    first_wrong = int(np.argmax(np.not_equal(found, expected)))
                    raise self._bad_chunk_error(first + first_wrong)
                yield first, data

    def _byte_ranges(self, chunks: Sequence[int], index: list[list[int]]) -> dict[int, ByteRange]:
        """Return the ranges to read for ascending chunks, by the number of each range's first chunk.

        Plain chunks that are neighbours share a range, since threads that take turns at every chunk hold each other up.
        """
        counts: dict[int, int] = {}  # by first chunk, how many chunks a range has
        first = -1
        previous_end = -1
        for chunk in chunks:
            offset, size = index[chunk]
            follows = self._component.is_plain and offset == previous_end and chunk == first + counts[first]
            if not follows or counts[first] >= min(_BYTES_PER_READ // size, _MOST_CHUNKS_PER_READ):
                first = chunk
            counts[first] = chunk - first + 1
            previous_end = offset + size
        ranges = {}
        for first, count in counts.items():
            offset, size = index[first]
            ranges[first] = ByteRange(offset, size - GAP, count)
        return ranges

    def _kept_parts(self, kept: ShardRecord) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the checksums and the index of the chunks that the kept rows fill, and the kept rows left over.

        The checksums and the index have a full shard's length, so that new chunks can be entered in them.
        """
        n_full, n_left_over = divmod(kept.rows, self._component.chunk_rows)
        checksums = np.zeros(self._n_chunks, "<u4")
        index = np.full((self._n_chunks, 2), _ABSENT, "<u8")
        if n_full:
            with self._files.open(self.path) as file:
                kept_checksums, kept_index = self._read_footer(file, kept)
            checksums[:n_full] = kept_checksums[:n_full]
            index[:n_full] = kept_index[:n_full]
        left_over = np.zeros(0)
        if n_left_over:
            for _, data in self._read_checked(kept, [n_full]):
                left_over = decode_chunks(data, self._component)[:n_left_over].copy()
        return checksums, index, left_over

    def _earlier_bytes(self, kept: ShardRecord) -> Iterator[bytes]:
        """Yield the file as it was when `kept` was recorded, footer included, a block at a time."""
        if kept.size:
            with self._files.open(self.path) as file:
                for block in blocks(kept.size, _BYTES_PER_COPY):
                    yield _read_bytes(file, block.start, block.stop - block.start)

    def _bad_chunk_error(self, chunk: int) -> DamagedStoreError:
        return self._files.damaged(self.path, f"{self._name} fails the checksum of chunk {chunk}")

    def _read_footer(
        self, file: RangeReader, record: ShardRecord, may_have_grown: bool = True
    ) -> tuple[list[int], list[list[int]]]:
        """Return each chunk's checksum, and each chunk's `[offset, size]`. Raise unless they are those of `record`."""
        may_be_longer = may_have_grown and matches_size(record, file.size, self._partition_rows)
        if file.size != record.size and not may_be_longer:
            cause = f"{self._name} has {file.size:,} bytes, not the {record.size:,} written"
            raise self._files.damaged(self.path, cause)
        footer_size = (_CHECKSUM_BYTES + _INDEX_ENTRY_BYTES) * self._n_chunks + _CHECKSUM_BYTES
        footer = _read_bytes(file, record.size - footer_size, footer_size)
        index = footer[_CHECKSUM_BYTES * self._n_chunks : -_CHECKSUM_BYTES]
        if _footer_checksum(footer) != record.checksum or _checksum_bytes(index) != footer[-_CHECKSUM_BYTES:]:
            raise self._files.damaged(self.path, f"{self._name} is not the shard that was written")
        checksums = np.frombuffer(footer, "<u4", self._n_chunks).tolist()
        return checksums, np.frombuffer(index, "<u8").reshape(-1, 2).tolist()


def matches_size(record: ShardRecord, size: int, partition_rows: int) -> bool:
    """Tell whether a file of this size can be the recorded shard. One that was not full may have grown since."""
    return size == record.size or (size > record.size and record.rows < partition_rows)


def _read_bytes(file: RangeReader, offset: int, size: int) -> bytes:
    return next(file.read([ByteRange(offset, size)])).tobytes()


def _encode_footer(checksums: np.ndarray, index: np.ndarray) -> bytes:
    """Join the chunks' checksums, the `(chunks, 2)` index of their offsets and sizes, and the index's checksum."""
    return checksums.tobytes() + index.tobytes() + _checksum_bytes(index.tobytes())


def _checksum_bytes(data: bytes) -> bytes:
    """Return the checksum of `data` as it is written in a shard."""
    return checksum(data).to_bytes(_CHECKSUM_BYTES, "little")


def _footer_checksum(footer: bytes) -> int:
    """Compute the checksum of a footer that the completion record holds.

    It leaves out the index's own checksum, because a CRC over data and that data's CRC no longer depends on the data.
    """
    return checksum(footer[:-_CHECKSUM_BYTES])
