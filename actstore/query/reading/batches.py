"""Shuffled batches of one or more layers, for training on more rows than memory holds. `Store.batches` makes them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actstore.compute.jobs import prefetched
from actstore.messages import ActstoreError
from actstore.query.reading.columns import ColumnOnDisk
from actstore.query.reading.row_index import RowIndex
from actstore.query.sources.base import Layer


@dataclass(frozen=True)
class Shuffling:
    """How rows are shuffled and shared out. `Store.batches` describes the first five fields."""

    batch_size: int
    seed: int
    rank: int
    world_size: int
    drop_last: bool
    run_rows: int  # this many neighbours stay together until they are read, since a read fetches whole chunks
    buffer_rows: int  # this many are read at once, and then shuffled row by row


class Aligned(NamedTuple):
    """Several layers and columns of the same rows, each by its key in a batch."""

    layers: Mapping[Any, Layer]
    columns: Mapping[str, ColumnOnDisk]


class Batches:
    """A sequence of `(rows, dim)` float32 arrays, which is also a PyTorch dataset for `batch_size=None`.

    With `points`, each batch is instead a dictionary of such arrays and of any columns, all for the same rows.

    Short runs of rows are shuffled over the whole layer and shared out among ranks. A buffer of runs is then read at
    once and shuffled row by row. To resume after the last batch that was iterated over, pass `position` as `start`.
    """

    def __init__(self, reader: Layer | Aligned, units: RowIndex, shuffling: Shuffling, start: int) -> None:
        batch_size = shuffling.batch_size
        world_size = shuffling.world_size
        n_rows = len(units)
        if batch_size < 1 or not 0 <= shuffling.rank < world_size or shuffling.seed < 0:
            raise ActstoreError(
                "batches needs a batch_size from 1, a seed from 0, and a rank from 0 to below world_size."
            )
        if shuffling.drop_last:
            n_batches = n_rows // world_size // batch_size
        else:
            n_batches = -(-n_rows // (world_size * batch_size))  # rounded up
        if not 0 < n_batches <= n_rows // world_size:
            raise ActstoreError(
                f"{n_rows:,} rows cannot give {world_size} ranks the same number of batches of {batch_size:,}."
            )
        if not 0 <= start <= n_batches:
            raise ActstoreError(f"start must be from 0 to {n_batches:,}, the number of batches, not {start}.")
        self._reader = reader
        self._units = units
        self._shuffling = shuffling
        self._n_batches = n_batches
        self._batches_per_buffer = max(1, shuffling.buffer_rows // batch_size)
        self._start = start
        self.position = start
        self._cached_buffer: tuple[int, Any] | None = None  # its number and its values, for `__getitem__`

        # The shuffled runs, end to end, form one sequence that all ranks agree on. For each run, these hold where it
        # starts in the selection and where it starts in that sequence.
        random = np.random.default_rng(shuffling.seed)
        self._run_starts = random.permutation(np.arange(0, n_rows, shuffling.run_rows))
        run_sizes = np.minimum(shuffling.run_rows, n_rows - self._run_starts)
        self._run_offsets = np.cumsum(np.append(0, run_sizes))

        # This rank cuts its share of the sequence into batches. If it has one row fewer than the other ranks, it may
        # have to keep a row back for its last batch.
        first = shuffling.rank * n_rows // world_size
        stop = (shuffling.rank + 1) * n_rows // world_size
        batches = np.arange(n_batches + 1)
        batches_left = n_batches - batches
        self._batch_offsets = np.minimum(first + batches * batch_size, stop - batches_left)

    def __len__(self) -> int:
        return self._n_batches - self._start

    def __iter__(self) -> Iterator[Any]:
        """Yield the batches in order, reading the next buffer meanwhile, and keep `position` up to date."""
        self.position = self._start
        n_buffers = -(-self._n_batches // self._batches_per_buffer)  # rounded up
        buffers = range(self._start // self._batches_per_buffer, n_buffers)
        for buffer, values in zip(buffers, prefetched(self._read_buffer, buffers), strict=True):
            batches = self._batches_in(buffer)
            for batch in range(max(self._start, batches.start), batches.stop):
                self.position = batch + 1
                yield self._cut(values, batch)

    def __getitem__(self, index: int) -> Any:
        """Return one batch. Its whole buffer is read and kept, so access in order is quick and random access slow."""
        batch = range(self._start, self._n_batches)[index]
        buffer = batch // self._batches_per_buffer
        if self._cached_buffer is None or self._cached_buffer[0] != buffer:
            self._cached_buffer = None  # so that two are not held at once
            self._cached_buffer = (buffer, self._read_buffer(buffer))
        _, values = self._cached_buffer
        return self._cut(values, batch)

    def tokens(self, index: int) -> np.ndarray:
        """Return the `token` coordinate, as in `select`, of each row of a batch."""
        batch = range(self._start, self._n_batches)[index]
        positions = self._shuffled_positions(batch // self._batches_per_buffer)
        return self._units.items_at(positions[self._slice_in_buffer(batch)])

    def _batches_in(self, buffer: int) -> range:
        """Return the numbers of the batches that a buffer holds."""
        first = buffer * self._batches_per_buffer
        return range(first, min(first + self._batches_per_buffer, self._n_batches))

    def _shuffled_positions(self, buffer: int) -> np.ndarray:
        """Return the positions in the selection of a buffer's rows, in the seeded order in which they are given."""
        batches = self._batches_in(buffer)
        in_sequence = np.arange(self._batch_offsets[batches.start], self._batch_offsets[batches.stop])
        runs = np.searchsorted(self._run_offsets, in_sequence, side="right") - 1
        positions = self._run_starts[runs] + in_sequence - self._run_offsets[runs]
        random = np.random.default_rng([self._shuffling.seed, self._shuffling.rank, buffer])
        return random.permutation(positions)

    def _read_buffer(self, buffer: int) -> Any:
        """Read a buffer's vectors, already shuffled: an array, or a dictionary of them for aligned batches."""
        positions = self._shuffled_positions(buffer)
        rows = self._units.rows_at(positions)
        if not isinstance(self._reader, Aligned):
            return self._reader.read(rows, self._units.pool)
        vectors = {key: layer.read(rows, self._units.pool) for key, layer in self._reader.layers.items()}
        return vectors | {name: column.at(positions) for name, column in self._reader.columns.items()}

    def _cut(self, values: Any, batch: int) -> Any:
        """Return a batch's part of its buffer's values, as a copy, so that keeping it does not keep the buffer."""
        rows = self._slice_in_buffer(batch)
        if isinstance(values, dict):
            return {key: array[rows].copy() for key, array in values.items()}
        return values[rows].copy()

    def _slice_in_buffer(self, batch: int) -> slice:
        """Return the rows of its buffer that a batch takes."""
        first_batch = batch - batch % self._batches_per_buffer
        buffer_offset = self._batch_offsets[first_batch]
        return slice(self._batch_offsets[batch] - buffer_offset, self._batch_offsets[batch + 1] - buffer_offset)
