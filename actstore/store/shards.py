"""One Zarr v3 shard: a layer's rows of one partition.

    chunk, crc32c | chunk, crc32c | ... | every chunk's crc32c again | index, crc32c

The last two parts are the footer. Zarr readers skip the repeated checksums, since the index does not point at them.
The completion record holds the footer's checksum, so any chunk can be traced to the record without reading the others.

A shard grows by being written anew with all its earlier bytes in front, so an earlier record still finds its footer.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from actstore.compute.checksums import checksum
from actstore.groups import blocks
from actstore.messages import DamagedStoreError
from actstore.store.chunks import decode_chunk, encode_chunk
from actstore.store.files import Files
from actstore.store.packing import Scaling, mean_error
from actstore.store.plan import ModelPlan
from actstore.store.ranges import Ranges

_ABSENT = np.iinfo(np.uint64).max
_COPIED_BYTES = 8 << 20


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
        """Write `(rows, dim)` values after the `kept` rows. They are durable once the shard's path has been settled."""
        chunk_rows, n_rows = self._component.chunk_rows, kept.rows + values.shape[0]
        checksums, index, unfilled = self._kept_parts(kept)
        error_sums = [kept.error * kept.rows]
        size = kept.size

        def footer() -> bytes:
            return checksums.tobytes() + index.tobytes() + checksum(index.tobytes()).to_bytes(4, "little")

        def stored_rows(chunk: int) -> Any:
            rows = values[max(chunk * chunk_rows - kept.rows, 0) : (chunk + 1) * chunk_rows - kept.rows]
            if self._scaling:
                packed = self._scaling.pack(rows)
                error_sums.append(len(rows) * mean_error(rows, self._scaling.unpack(packed)))
                rows = packed
            if chunk * chunk_rows >= kept.rows:
                return rows
            return np.concatenate([unfilled, rows if isinstance(rows, np.ndarray) else rows.toarray()])

        def pieces() -> Iterator[Any]:
            """A chunk at a time, so that it is written while it is still in the processor's cache."""
            nonlocal size
            yield from self._earlier_bytes(kept)
            for chunk in range(kept.rows // chunk_rows, -(-n_rows // chunk_rows)):
                data = encode_chunk(stored_rows(chunk), self._component)
                checksums[chunk] = checksum(data)
                index[chunk] = size, len(data) + 4
                size += len(data) + 4
                yield from (data, checksums[chunk : chunk + 1].tobytes())
            yield footer()

        self._files.write_unsettled(self.path, pieces(), bypass_cache=bypass_cache)
        return ShardRecord(size + len(footer()), _footer_checksum(footer()), n_rows, sum(error_sums) / n_rows)

    def read_chunks(
        self, record: ShardRecord, chunks: Sequence[int], places: Sequence[np.ndarray | None]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each chunk's position in `chunks` and its `(chunk_rows, dim)` values, checked against the completion record.

        A chunk that has a place for its stored bytes is read straight into it instead, and checked there.
        """
        for position, rows in self._read_stored(record, chunks, places):
            yield position, self._scaling.unpack(rows) if self._scaling else rows

    def _read_stored(
        self, record: ShardRecord, chunks: Sequence[int], places: Sequence[np.ndarray | None]
    ) -> Iterator[tuple[int, np.ndarray]]:
        with self._files.open(self.path) as file:
            checksums, index = self._read_footer(file, record)
            ranges = [
                (index[chunk][0], index[chunk][1] - 4, place) for chunk, place in zip(chunks, places, strict=True)
            ]
            for position, ((_, size, place), data) in enumerate(zip(ranges, file.read(ranges), strict=True)):
                if len(data) != size or checksum(data) != checksums[chunks[position]]:
                    raise self._bad_chunk(chunks[position])
                if place is None:
                    yield position, decode_chunk(data, self._component)

    def read_rows(self, record: ShardRecord, rows: np.ndarray) -> np.ndarray:
        """A few rows, in rising order, also of a layer that is unfinished."""
        chunk_of_row, places = np.divmod(rows, self._component.chunk_rows)
        chunks = np.unique(chunk_of_row).tolist()
        read = self.read_chunks(record, chunks, [None] * len(chunks))
        return np.concatenate([values[places[chunk_of_row == chunks[position]]] for position, values in read])

    def check(self, record: ShardRecord, *, may_have_grown: bool) -> None:
        """Raise unless the size, the footer, and all the values and their checksums are as recorded."""
        with self._files.open(self.path) as file:
            checksums, index = self._read_footer(file, record, may_have_grown)
            ranges = [(offset, size, None) for offset, size in index if offset != _ABSENT]
            for chunk, data in enumerate(file.read(ranges)):
                if not checksum(data[:-4]) == int.from_bytes(data[-4:].tobytes(), "little") == checksums[chunk]:
                    raise self._bad_chunk(chunk)

    def _kept_parts(self, kept: ShardRecord) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The checksums and index of the chunks that the kept rows fill, and the rows that are left over."""
        n_full, left_over = divmod(kept.rows, self._component.chunk_rows)
        checksums, index = np.zeros(self._n_slots, "<u4"), np.full((self._n_slots, 2), _ABSENT, "<u8")
        if n_full:
            with self._files.open(self.path) as file:
                checksums[:n_full], index[:n_full] = (part[:n_full] for part in self._read_footer(file, kept))
        unfilled = (
            [rows[:left_over].copy() for _, rows in self._read_stored(kept, [n_full], [None])] if left_over else []
        )
        return checksums, index, unfilled[0] if unfilled else np.zeros(0)

    def _earlier_bytes(self, kept: ShardRecord) -> Iterator[bytes]:
        if kept.size:
            with self._files.open(self.path) as file:
                for part in blocks(kept.size, _COPIED_BYTES):
                    yield next(file.read([(part.start, part.stop - part.start, None)])).tobytes()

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
        footer = next(file.read([(record.size - size, size, None)])).tobytes()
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
