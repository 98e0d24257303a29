"""Reads any rows of one layer, and only the chunks that hold them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from actstore.compute.widening import converted, copy_rows
from actstore.groups import runs_worth_copying
from actstore.store.activations.plan import ModelPlan
from actstore.store.activations.records import PartitionRecord, require_finished
from actstore.store.activations.shards import Shard
from actstore.store.io.files import Files


class LayerReader:
    """Reads the partitions that `records` has, by their numbers."""

    def __init__(
        self, files: Files, plan: ModelPlan, records: Mapping[int, PartitionRecord], component: str, layer: int
    ) -> None:
        point = component, layer
        self._records = {partition: record[point] for partition, record in records.items() if point in record}
        self._files, self._plan, self._component, self._layer = files, plan, component, layer
        stored = plan.components[component]
        self.width, self.dtype = stored.width, np.dtype(stored.value_dtype)

    @classmethod
    def of_finished(
        cls, files: Files, plan: ModelPlan, records: Sequence[PartitionRecord], component: str, layer: int
    ) -> "LayerReader":
        """Refuse a layer that is unfinished."""
        reader = cls(files, plan, dict(enumerate(records)), component, layer)
        require_finished(plan, component, layer, len(reader._records))
        return reader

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
        stored, record = self._plan.components[self._component], self._records[partition]
        shard, chunk_rows = Shard(self._files, self._plan, self._component, self._layer, partition), stored.chunk_rows
        filled = range(-(-int(rows[0]) // chunk_rows), (int(rows[-1]) + 1) // chunk_rows)
        is_as_stored = stored.is_plain and out.dtype == stored.dtype and out.flags.c_contiguous
        if filled and is_as_stored and _is_run(rows) and _is_run(targets):
            placed = slice(filled.start * chunk_rows - rows[0], filled.stop * chunk_rows - rows[0])
            shard.read_into(record, filled, out[targets[0] :][placed])
            rows, targets = np.delete(rows, placed), np.delete(targets, placed)
        chunks = rows // chunk_rows
        wanted = chunks[np.diff(chunks, prepend=-1) > 0].tolist()
        for first, values in shard.read_chunks(record, wanted) if wanted else ():
            start = first * chunk_rows
            some = slice(*rows.searchsorted((start, start + len(values))))
            _copy(values, rows[some] - start, out, targets[some])


def _copy(values: np.ndarray, rows: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
    """`out[targets] = values[rows]`, which as it stands would copy each row twice."""
    if _is_run(targets):
        place = out[targets[0] : targets[-1] + 1]
        if _is_run(rows):
            copy_rows(values[rows[0] : rows[-1] + 1], place)
        elif values.dtype == out.dtype:
            values.take(rows, axis=0, out=place, mode="clip")  # any other mode makes a buffer
        else:
            copy_rows(values[rows], place)
    elif (runs := runs_worth_copying(rows, targets, values.shape[1])) is None:
        out[targets] = converted(values[rows], out.dtype)
    else:
        for source, target in runs:
            copy_rows(values[source], out[target])


def _is_run(numbers: np.ndarray) -> bool:
    return bool(numbers[-1] - numbers[0] == len(numbers) - 1 and (numbers[1:] > numbers[:-1]).all())


def _runs(ascending: np.ndarray) -> list[slice]:
    """The stretches of equal values."""
    starts = np.flatnonzero(np.diff(ascending, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(ascending)])]
