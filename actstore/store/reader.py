"""Reads any rows of one layer, and only the chunks that hold them."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from actstore.compute.widening import converted, copy_rows
from actstore.groups import runs_worth_copying
from actstore.store.files import Files
from actstore.store.plan import ModelPlan
from actstore.store.records import PartitionRecord, require_finished
from actstore.store.shards import Shard


class LayerReader:
    """Refuses a layer that is unfinished."""

    def __init__(
        self, files: Files, plan: ModelPlan, records: Sequence[PartitionRecord], component: str, layer: int
    ) -> None:
        self._records = [record[component, layer] for record in records if (component, layer) in record]
        require_finished(plan, component, layer, len(self._records))
        self._files, self._plan, self._component, self._layer = files, plan, component, layer
        stored = plan.components[component]
        self.width, self.dtype = stored.width, np.dtype(stored.value_dtype)

    def read(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The `(len(rows), dim)` values of stored rows in any order, as float32 unless `out` is not. Row -1 is NaN."""
        if out is None:
            out = np.empty((len(rows), self.width), np.float32)
        out[rows < 0] = np.nan
        order = np.argsort(rows, kind="stable")[np.count_nonzero(rows < 0) :]
        partitions, rows_in_partition = np.divmod(rows[order], self._plan.partition_rows)
        for run in _runs(partitions):
            self._read_partition(int(partitions[run.start]), rows_in_partition[run], order[run], out)
        return out

    def _read_partition(self, partition: int, rows: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
        stored = self._plan.components[self._component]
        chunks, rows_in_chunk = np.divmod(rows, stored.chunk_rows)
        runs = _runs(chunks)
        places: list[np.ndarray | None] = [None] * len(runs)
        consecutive = bool(np.all(np.diff(rows) == 1) and np.all(np.diff(targets) == 1))
        stretch = out[targets[0] : targets[0] + len(rows)]
        is_as_stored = out.dtype == stored.dtype and not (stored.compressed or stored.sparse)
        if consecutive and stretch.flags.c_contiguous and is_as_stored:
            whole = stretch[-rows[0] % stored.chunk_rows :]
            whole = whole[: len(whole) - len(whole) % stored.chunk_rows].view(np.uint8)
            first, count = int(rows_in_chunk[0] > 0), len(whole) // stored.chunk_rows
            places[first : first + count] = whole.reshape(count, stored.chunk_rows * whole.shape[1])
        shard = Shard(self._files, self._plan, self._component, self._layer, partition)
        numbers = chunks[[run.start for run in runs]].tolist()
        values = shard.read_chunks(self._records[partition], numbers, places)
        # With a gap after each chunk, so that no run crosses from one into the next.
        unplaced = np.repeat([place is None for place in places], [run.stop - run.start for run in runs])
        copies = runs_worth_copying((rows + chunks)[unplaced], targets[unplaced], self.width)
        by_chunk = groupby(copies or (), lambda copy: copy[0].start // (stored.chunk_rows + 1))
        copies_in = {number: list(of_chunk) for number, of_chunk in by_chunk}
        for position, chunk in values:
            run, number = runs[position], numbers[position]
            if copies is None:
                out[targets[run]] = converted(chunk[rows_in_chunk[run]], out.dtype)
                continue
            first = number * (stored.chunk_rows + 1)
            for source, target in copies_in[number]:
                copy_rows(chunk[source.start - first : source.stop - first], out[target])


def _runs(ascending: np.ndarray) -> list[slice]:
    """The stretches of equal values."""
    starts = np.flatnonzero(np.diff(ascending, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(ascending)])]
