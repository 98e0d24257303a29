"""One Zarr v3 shard: a layer's rows of one partition.

    chunk, crc32c | chunk, crc32c | ... | every chunk's crc32c again | index, crc32c

The last two parts are the footer. Zarr readers skip the repeated checksums, since the index does not point at them.
The completion record holds the footer's checksum, so any chunk can be traced to the record without reading the others.

A shard grows by being written anew with all its earlier bytes in front, so an earlier record still finds its footer.
"""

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
from actstore.store.io.ranges import GAP, ByteRange, Ranges

_ABSENT = np.iinfo(np.uint64).max
_COPIED_BYTES, _BYTES_AT_ONCE = 8 << 20, 3 << 20
_MOST_CHUNKS_AT_ONCE = 256  # the system takes 1,024 buffers


class ShardRecord(NamedTuple):
    size: int
    checksum: int
    rows: int
    error: float = 0.0  # how far packing moved a row on average, as a share of its length


NOTHING = ShardRecord(0, 0, 0)


class Shard:
    def __init__(self, files: Files, plan: ModelPlan, component: str, layer: int, partition: int) -> None:
        self._files, self._partition_rows = files, plan.partition_rows
        self._component = stored = plan.components[component]
        self._scaling = Scaling.parse(stored.scalings[str(layer)]) if stored.is_packed else None
        self._n_slots = plan.partition_rows // stored.chunk_rows
        self._name = f"({plan.label}, {component}, layer {layer})"
        self.path = plan.shard_path(component, layer, partition)

    def write(self, values: Any, kept: ShardRecord = NOTHING, *, bypass_cache: bool) -> ShardRecord:
        """Write `(rows, dim)` values or `EncodedRows` after the `kept` rows. Settling the path makes them durable."""
        if self._scaling and not isinstance(values, EncodedRows):
            packed = np.empty((len(values), self._component.row_bytes), np.int8)
            values = EncodedRows(packed, float(self._scaling.pack_into(values, packed)))
        new_rows, error = values if isinstance(values, EncodedRows) else (values, 0.0)
        are_blocks = isinstance(values, EncodedRows) and not self._scaling
        chunk_rows, n_rows = self._component.chunk_rows, kept.rows + new_rows.shape[0]
        checksums, index, unfilled = self._kept_parts(kept)
        size = kept.size

        def footer() -> bytes:
            return checksums.tobytes() + index.tobytes() + checksum(index.tobytes()).to_bytes(4, "little")

        def parts_of(chunk: int) -> list[Any]:
            rows = new_rows[max(chunk * chunk_rows - kept.rows, 0) : (chunk + 1) * chunk_rows - kept.rows]
            if are_blocks and len(rows) == chunk_rows:
                return [bfloat16.chunk_header(chunk_rows, self._component.width), rows.reshape(-1)]
            if are_blocks:
                rows = bfloat16.values_in(rows, self._component.width)
            if chunk * chunk_rows < kept.rows:
                rows = np.concatenate([unfilled, rows if isinstance(rows, np.ndarray) else rows.toarray()])
            return [encode_chunk(rows, self._component)]

        def pieces() -> Iterator[Any]:
            """A chunk at a time, so that it is written while it is still in the processor's cache."""
            nonlocal size
            yield from self._earlier_bytes(kept)
            for chunk in range(kept.rows // chunk_rows, -(-n_rows // chunk_rows)):
                parts = parts_of(chunk)
                checksums[chunk] = checksum(*parts)
                chunk_size = sum(map(len, parts)) + 4
                index[chunk] = size, chunk_size
                size += chunk_size
                yield from (*parts, checksums[chunk : chunk + 1].tobytes())
            yield footer()

        self._files.write_unsynced(self.path, pieces(), bypass_cache=bypass_cache)
        mean_error = (kept.error * kept.rows + error * new_rows.shape[0]) / n_rows
        return ShardRecord(size + len(footer()), _footer_checksum(footer()), n_rows, mean_error)

    def read_chunks(self, record: ShardRecord, chunks: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Rising chunks, several neighbours at a time: the first one's number, and their `(rows, dim)` values."""
        for first, data in self._read_checked(record, chunks):
            rows = decode_chunks(data, self._component)
            yield first, self._scaling.unpack(rows) if self._scaling else rows

    def read_into(self, record: ShardRecord, chunks: range, place: np.ndarray) -> None:
        """Chunks that are stored as plain rows, straight into a contiguous array of their type."""
        for _ in self._read_checked(record, chunks, place.view(np.uint8).reshape(len(chunks), -1)):
            pass

    def read_rows(self, record: ShardRecord, rows: np.ndarray) -> np.ndarray:
        """A few rows, in rising order, also of a layer that is unfinished."""
        chunk_rows, parts = self._component.chunk_rows, []
        for first, values in self.read_chunks(record, np.unique(rows // chunk_rows).tolist()):
            places = rows - first * chunk_rows
            parts.append(values[places[(places >= 0) & (places < len(values))]])
        return np.concatenate(parts)

    def check(self, record: ShardRecord, *, may_have_grown: bool) -> None:
        """Raise unless the size, the footer, and all the values and their checksums are as recorded."""
        with self._files.open(self.path) as file:
            checksums, index = self._read_footer(file, record, may_have_grown)
            stretches = [ByteRange(offset, size) for offset, size in index if offset != _ABSENT]
            for chunk, data in enumerate(file.read(stretches)):
                is_sound = checksum(data[:-4]) == int.from_bytes(data[-4:].tobytes(), "little") == checksums[chunk]
                if not len(data) or not is_sound:
                    raise self._bad_chunk(chunk)

    def _read_checked(
        self, record: ShardRecord, chunks: Sequence[int], places: np.ndarray | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Stored bytes, checked against the completion record."""
        with self._files.open(self.path) as file:
            checksums, index = self._read_footer(file, record)
            stretches = self._stretches(chunks, index)
            if places is not None:
                for first, stretch in stretches.items():
                    stretches[first] = stretch._replace(into=places[first - chunks[0] :][: stretch.pieces].ravel())
            for (first, stretch), data in zip(stretches.items(), file.read(list(stretches.values())), strict=True):
                expected = checksums[first : first + stretch.pieces]
                if not len(data) or checksum(data) != joined_checksum(expected, stretch.size):
                    found = map(checksum, data.reshape(stretch.pieces, -1))
                    raise self._bad_chunk(first + int(np.argmax(np.not_equal(list(found), expected))))
                yield first, data

    def _stretches(self, chunks: Sequence[int], index: list[list[int]]) -> dict[int, ByteRange]:
        """By first chunk. Neighbours go together, since threads that take turns at every chunk hold each other up."""
        counts: dict[int, int] = {}
        first = end = -1
        for chunk in chunks:
            offset, size = index[chunk]
            follows = self._component.is_plain and offset == end and chunk == first + counts[first]
            if not follows or counts[first] >= min(_BYTES_AT_ONCE // size, _MOST_CHUNKS_AT_ONCE):
                first = chunk
            counts[first], end = chunk - first + 1, offset + size
        return {first: ByteRange(index[first][0], index[first][1] - GAP, count) for first, count in counts.items()}

    def _kept_parts(self, kept: ShardRecord) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The checksums and index of the chunks that the kept rows fill, and the rows that are left over."""
        n_full, left_over = divmod(kept.rows, self._component.chunk_rows)
        checksums, index = np.zeros(self._n_slots, "<u4"), np.full((self._n_slots, 2), _ABSENT, "<u8")
        if n_full:
            with self._files.open(self.path) as file:
                checksums[:n_full], index[:n_full] = (part[:n_full] for part in self._read_footer(file, kept))
        unfilled = np.zeros(0)
        for _, data in self._read_checked(kept, [n_full]) if left_over else ():
            unfilled = decode_chunks(data, self._component)[:left_over].copy()
        return checksums, index, unfilled

    def _earlier_bytes(self, kept: ShardRecord) -> Iterator[bytes]:
        if kept.size:
            with self._files.open(self.path) as file:
                for part in blocks(kept.size, _COPIED_BYTES):
                    yield next(file.read([ByteRange(part.start, part.stop - part.start)])).tobytes()

    def _bad_chunk(self, chunk: int) -> DamagedStoreError:
        return self._files.damaged(self.path, f"{self._name} fails the checksum of chunk {chunk}")

    def _read_footer(
        self, file: Ranges, record: ShardRecord, may_have_grown: bool = True
    ) -> tuple[list[int], list[list[int]]]:
        if not (fits(record, file.size, self._partition_rows) if may_have_grown else file.size == record.size):
            raise self._files.damaged(
                self.path, f"{self._name} has {file.size:,} bytes, not the {record.size:,} written"
            )
        size = 20 * self._n_slots + 4
        footer = next(file.read([ByteRange(record.size - size, size)])).tobytes()
        index = footer[4 * self._n_slots : -4]
        if _footer_checksum(footer) != record.checksum or checksum(index).to_bytes(4, "little") != footer[-4:]:
            raise self._files.damaged(self.path, f"{self._name} is not the shard that was written")
        return np.frombuffer(footer, "<u4", self._n_slots).tolist(), np.frombuffer(index, "<u8").reshape(-1, 2).tolist()


def fits(record: ShardRecord, size: int, partition_rows: int) -> bool:
    """Whether a file of this size can be the recorded shard."""
    return size == record.size or (size > record.size and record.rows < partition_rows)


def _footer_checksum(footer: bytes) -> int:
    # Without the index's own checksum: a CRC over data and that data's CRC no longer depends on the data.
    return checksum(footer[:-4])
