"""One Zarr v3 shard: a layer's rows of one partition.

    chunk, crc32c | chunk, crc32c | ... | every chunk's crc32c again | index, crc32c

The last two parts are the footer. Zarr readers skip the repeated checksums, since the index does not point at them.
The completion record holds the footer's checksum, so any chunk can be traced to the record without reading the others.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from actstore.compute.checksums import checksum
from actstore.messages import DamagedStoreError
from actstore.store.files import Files
from actstore.store.plan import Component, ModelPlan
from actstore.store.ranges import Ranges

BLOSC: dict[str, Any] = {"cname": "lz4", "clevel": 1}  # zstd saves a fifth more, at many times the cost
_ABSENT = np.iinfo(np.uint64).max


class ShardRecord(NamedTuple):
    size: int
    checksum: int


class Shard:
    def __init__(self, files: Files, plan: ModelPlan, component: str, layer: int, partition: int) -> None:
        self._files = files
        self._component = plan.components[component]
        self._n_slots = plan.partition_rows // self._component.chunk_rows
        self._n_chunks = -(-len(plan.rows_of(partition)) // self._component.chunk_rows)
        self._name = f"({plan.label}, {component}, layer {layer})"
        self.path = plan.shard_path(component, layer, partition)

    def write(self, values: np.ndarray, *, bypass_cache: bool) -> ShardRecord:
        """Write `(rows, dim)` values. They are durable once the shard's path has been settled."""
        chunk_rows = self._component.chunk_rows
        index = np.full((self._n_slots, 2), _ABSENT, "<u8")
        checksums = np.zeros(self._n_slots, "<u4")

        def footer() -> bytes:
            return checksums.tobytes() + index.tobytes() + checksum(index.tobytes()).to_bytes(4, "little")

        def pieces() -> Iterator[Any]:
            """A chunk at a time, so that it is written while it is still in the processor's cache."""
            offset = 0
            for chunk in range(self._n_chunks):
                data = _encode(values[chunk * chunk_rows : (chunk + 1) * chunk_rows], self._component)
                checksums[chunk] = checksum(data)
                index[chunk] = offset, len(data) + 4
                offset += len(data) + 4
                yield from (data, checksums[chunk : chunk + 1].tobytes())
            yield footer()

        self._files.write_unsettled(self.path, pieces(), bypass_cache=bypass_cache)
        return ShardRecord(int(index[self._n_chunks - 1].sum()) + len(footer()), _footer_checksum(footer()))

    def read_chunks(
        self, record: ShardRecord, chunks: Sequence[int], places: Sequence[np.ndarray | None]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each chunk's position in `chunks` and its `(chunk_rows, dim)` values, checked against the completion record.

        A chunk that has a place for its stored bytes is read straight into it instead, and checked there.
        """
        with self._files.open(self.path) as file:
            checksums, index = self._read_footer(file, record)
            ranges = [
                (index[chunk][0], index[chunk][1] - 4, place) for chunk, place in zip(chunks, places, strict=True)
            ]
            for position, ((_, size, place), data) in enumerate(zip(ranges, file.read(ranges), strict=True)):
                if len(data) != size or checksum(data) != checksums[chunks[position]]:
                    raise self._bad_chunk(chunks[position])
                if place is None:
                    yield position, _decode(data, self._component)

    def read_rows(self, record: ShardRecord, rows: np.ndarray) -> np.ndarray:
        """A few rows, in rising order, also of a layer that is unfinished."""
        chunk_of_row, places = np.divmod(rows, self._component.chunk_rows)
        chunks = np.unique(chunk_of_row).tolist()
        read = self.read_chunks(record, chunks, [None] * len(chunks))
        return np.concatenate([values[places[chunk_of_row == chunks[position]]] for position, values in read])

    def check(self, record: ShardRecord) -> None:
        """Raise unless the size, the footer, and all the values and their checksums are as recorded."""
        with self._files.open(self.path) as file:
            checksums, index = self._read_footer(file, record)
            ranges = [(offset, size, None) for offset, size in index[: self._n_chunks]]
            for chunk, data in enumerate(file.read(ranges)):
                if not checksum(data[:-4]) == int.from_bytes(data[-4:].tobytes(), "little") == checksums[chunk]:
                    raise self._bad_chunk(chunk)

    def _bad_chunk(self, chunk: int) -> DamagedStoreError:
        return self._files.damaged(self.path, f"{self._name} fails the checksum of chunk {chunk}")

    def _read_footer(self, file: Ranges, record: ShardRecord) -> tuple[list[int], list[list[int]]]:
        if file.size != record.size:
            raise self._files.damaged(
                self.path, f"{self._name} has {file.size:,} bytes, not the {record.size:,} written"
            )
        size = 20 * self._n_slots + 4
        footer = next(file.read([(file.size - size, size, None)])).tobytes()
        index = footer[4 * self._n_slots : -4]
        if _footer_checksum(footer) != record.checksum or checksum(index).to_bytes(4, "little") != footer[-4:]:
            raise self._files.damaged(self.path, f"{self._name} is not the shard that was written")
        return np.frombuffer(footer, "<u4", self._n_slots).tolist(), np.frombuffer(index, "<u8").reshape(-1, 2).tolist()


def _footer_checksum(footer: bytes) -> int:
    # Without the index's own checksum: a CRC over data and that data's CRC no longer depends on the data.
    return checksum(footer[:-4])


def _encode(rows: np.ndarray, component: Component) -> np.ndarray:
    if len(rows) < component.chunk_rows:
        rows = np.pad(rows, ((0, component.chunk_rows - len(rows)), (0, 0)), constant_values=np.nan)
    rows = np.ascontiguousarray(rows, component.dtype)
    if component.compressed:
        from numcodecs import Blosc

        return np.frombuffer(Blosc(**BLOSC, shuffle=Blosc.SHUFFLE).encode(rows), np.uint8)
    return rows.reshape(-1).view(np.uint8)


def _decode(data: np.ndarray, component: Component) -> np.ndarray:
    if component.compressed:
        from numcodecs import Blosc

        data = np.frombuffer(Blosc().decode(data), np.uint8)
    return data.view(component.dtype).reshape(component.chunk_rows, component.width)
