"""Reads any rows of one stored layer, fetching only the chunks that hold them. Every query of activations ends here."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from actstore.compute.widening import copy_between, is_consecutive
from actstore.store.activations.plan import ModelPlan
from actstore.store.activations.records import PartitionRecord, require_finished
from actstore.store.activations.shards import Shard
from actstore.store.io.files import Files


class LayerReader:
    """Reads the rows of one component at one layer. `records` are the completion records, by partition."""

    def __init__(
        self, files: Files, plan: ModelPlan, records: Mapping[int, PartitionRecord], component: str, layer: int
    ) -> None:
        point = (component, layer)
        self._records = {partition: record[point] for partition, record in records.items() if point in record}
        self._files = files
        self._plan = plan
        self._component = component
        self._layer = layer
        stored = plan.components[component]
        self.width = stored.width
        self.dtype = np.dtype(stored.value_dtype)

    @classmethod
    def of_finished(
        cls, files: Files, plan: ModelPlan, records: Sequence[PartitionRecord], component: str, layer: int
    ) -> "LayerReader":
        """Make a reader from the records of all partitions in order. Raise if the layer is unfinished."""
        reader = cls(files, plan, dict(enumerate(records)), component, layer)
        require_finished(plan, component, layer, len(reader._records))
        return reader

    def read(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return the `(len(rows), dim)` values of rows that are given in any order. The row -1 is read as NaN.

        The values are written into `out`, in its dtype, or else into a new float32 array.
        """
        if out is None:
            out = np.empty((len(rows), self.width), np.float32)
        out[rows < 0] = np.nan
        n_missing = np.count_nonzero(rows < 0)
        order = np.argsort(rows, kind="stable")[n_missing:]
        partitions, rows_in_partition = np.divmod(rows[order], self._plan.partition_rows)
        for run in _runs_of_equal_values(partitions):
            self._read_partition(int(partitions[run.start]), rows_in_partition[run], order[run], out)
        return out

    def _read_partition(self, partition: int, rows: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
        """Read ascending `rows` of one partition, counted from its start, into `out[targets]`."""
        stored = self._plan.components[self._component]
        record = self._records[partition]
        shard = Shard(self._files, self._plan, self._component, self._layer, partition)
        chunk_rows = stored.chunk_rows

        # Chunks that are wanted whole, in order and in their stored type, go straight into the result.
        whole_chunks = range(math.ceil(int(rows[0]) / chunk_rows), (int(rows[-1]) + 1) // chunk_rows)
        is_as_stored = stored.is_plain and out.dtype == stored.dtype and out.flags.c_contiguous
        if whole_chunks and is_as_stored and is_consecutive(rows) and is_consecutive(targets):
            direct = slice(whole_chunks.start * chunk_rows - rows[0], whole_chunks.stop * chunk_rows - rows[0])
            shard.read_into(record, whole_chunks, out[targets[0] :][direct])
            rows = np.delete(rows, direct)
            targets = np.delete(targets, direct)

        chunk_of_row = rows // chunk_rows
        chunks = chunk_of_row[np.diff(chunk_of_row, prepend=-1) > 0].tolist()
        if not chunks:
            return
        for first_chunk, values in shard.read_chunks(record, chunks):
            first_row = first_chunk * chunk_rows
            start, stop = rows.searchsorted((first_row, first_row + len(values)))
            copy_between(values, rows[start:stop] - first_row, out, targets[start:stop])


def _runs_of_equal_values(ascending: np.ndarray) -> list[slice]:
    """Return a slice for each distinct value in an ascending array of numbers that are not negative."""
    starts = np.flatnonzero(np.diff(ascending, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(ascending)])]
