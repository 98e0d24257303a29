"""Shuffled batches of one layer, for training on more rows than fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from actstore.compute.jobs import prefetched
from actstore.messages import ActstoreError
from actstore.query.reading.row_index import RowIndex
from actstore.query.sources.base import Layer


@dataclass(frozen=True)
class Shuffling:
    batch_size: int
    seed: int
    rank: int
    world_size: int
    drop_last: bool
    run_rows: int  # neighbours are read together, since a chunk is the least that can be read
    buffer_rows: int


class Batches:
    """A sequence of `(rows, dim)` float32 arrays, which is also a PyTorch dataset for `batch_size=None`.

    Short runs of rows are shuffled over the whole layer and shared out among ranks. A buffer of runs is then read at
    once and shuffled row by row. `position` is the `start` that would go on after the last batch iterated over.
    """

    def __init__(self, reader: Layer, units: RowIndex, shuffling: Shuffling, start: int) -> None:
        size, ranks, count = shuffling.batch_size, shuffling.world_size, len(units)
        if size < 1 or not 0 <= shuffling.rank < ranks or shuffling.seed < 0:
            raise ActstoreError(
                "batches needs a batch_size from 1, a seed from 0, and a rank from 0 to below world_size."
            )
        self._reader, self._units, self._shuffling = reader, units, shuffling
        self._total = count // ranks // size if shuffling.drop_last else -(-count // (ranks * size))
        if not 0 < self._total <= count // ranks:
            raise ActstoreError(f"{count:,} rows cannot give {ranks} ranks the same number of batches of {size:,}.")
        if not 0 <= start <= self._total:
            raise ActstoreError(f"start must be from 0 to {self._total:,}, the number of batches, not {start}.")
        self._start = self.position = start
        first, stop = (rank * count // ranks for rank in (shuffling.rank, shuffling.rank + 1))
        # A rank with one row fewer than the others may have to keep a row back for its last batch.
        numbers = np.arange(self._total + 1)
        self._bounds = np.minimum(first + numbers * size, stop - (self._total - numbers))
        self._per_buffer = max(1, shuffling.buffer_rows // size)
        self._run_starts = np.random.default_rng(shuffling.seed).permutation(np.arange(0, count, shuffling.run_rows))
        self._run_offsets = np.cumsum(np.append(0, np.minimum(shuffling.run_rows, count - self._run_starts)))
        self._kept: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        return self._total - self._start

    def __iter__(self) -> Iterator[np.ndarray]:
        self.position = self._start
        buffers = range(self._start // self._per_buffer, -(-self._total // self._per_buffer))
        for buffer, values in zip(buffers, prefetched(self._read, buffers), strict=True):
            for batch in range(
                max(self._start, buffer * self._per_buffer), min(self._total, (buffer + 1) * self._per_buffer)
            ):
                self.position = batch + 1
                yield values[self._within_buffer(batch)].copy()

    def __getitem__(self, index: int) -> np.ndarray:
        """Quick in order, and slow at random."""
        batch = range(self._start, self._total)[index]
        if self._kept is None or self._kept[0] != batch // self._per_buffer:
            self._kept = batch // self._per_buffer, self._read(batch // self._per_buffer)
        return self._kept[1][self._within_buffer(batch)].copy()

    def tokens(self, index: int) -> np.ndarray:
        """The `token` coordinate, as in `select`, of each row of a batch."""
        batch = range(self._start, self._total)[index]
        return self._units.items_at(self._rows(batch // self._per_buffer)[self._within_buffer(batch)])

    def _rows(self, buffer: int) -> np.ndarray:
        places = np.arange(
            self._bounds[buffer * self._per_buffer], self._bounds[min((buffer + 1) * self._per_buffer, self._total)]
        )
        runs = np.searchsorted(self._run_offsets, places, side="right") - 1
        random = np.random.default_rng([self._shuffling.seed, self._shuffling.rank, buffer])
        return random.permutation(self._run_starts[runs] + places - self._run_offsets[runs])

    def _read(self, buffer: int) -> np.ndarray:
        return self._reader.read(self._units.rows_at(self._rows(buffer)), self._units.pool)

    def _within_buffer(self, batch: int) -> slice:
        return slice(*(self._bounds[batch : batch + 2] - self._bounds[batch - batch % self._per_buffer]))
