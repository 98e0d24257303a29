"""Writes a model's shards from several threads, and commits each partition once all its shards are durable.

To commit a partition is to write its completion record. Extraction, copying and storing arrays all write through here.
"""

import threading
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self

from actstore.points import Point
from actstore.store.activations.plan import ModelPlan
from actstore.store.activations.records import (
    PartitionRecord,
    planned_points,
    read_record,
    read_record_or_nothing,
    record_path,
    write_record,
)
from actstore.store.activations.shards import EMPTY_SHARD, Shard, ShardRecord
from actstore.store.io.files import Files

WRITER_THREADS = 12  # they mostly wait for the disk, which needs many requests at once to reach its rate
_MOST_WAITING_BYTES = 768 << 20
MOST_CACHED_BYTES = 2 << 30  # a smaller model stays in the system's cache, for the probes that come next


class PartitionWriter:
    """A context manager that writes shards in the background. Leaving the block waits for all of them.

    At most a partition's worth of shards waits to be written at any time.
    """

    def __init__(self, files: Files, plan: ModelPlan) -> None:
        self._files = files
        self._plan = plan
        points = planned_points(plan)
        model_bytes = plan.n_rows * sum(plan.components[name].row_bytes for name, _ in points)
        self._bypass_cache = model_bytes > MOST_CACHED_BYTES
        shard_bytes = plan.partition_rows * max(component.row_bytes for component in plan.components.values())
        most_waiting = min(len(points), _MOST_WAITING_BYTES // shard_bytes)
        self._threads = ThreadPoolExecutor(WRITER_THREADS, "actstore-writer")
        self._free_slots = threading.Semaphore(max(2, most_waiting))
        self._lock = threading.Lock()
        self._written: dict[int, PartitionRecord] = {}  # by partition, the shards that are not yet committed
        self._futures: list[Future[None]] = []
        self._failure: BaseException | None = None  # the first error of any thread

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._threads.shutdown(cancel_futures=isinstance(error, KeyboardInterrupt))
        if self._failure and not error:
            raise self._failure

    def submit(
        self, first_row: int, point: Point, values: AbstractContextManager[Any], of_points: Collection[Point]
    ) -> None:
        """Queue one shard to be written, waiting if the queue is full. Raise the error of any earlier write.

        `values` is a context manager that gives the rows from `first_row` on. It is entered in a writer's thread, and
        left once they are written. The rows must lie within one partition, whose earlier rows are already committed.
        The partition is committed once all of `of_points` have been written.
        """
        self._free_slots.acquire()
        if self._failure:
            self._free_slots.release()
            raise self._failure
        self._futures = [future for future in self._futures if not future.done()]
        self._futures.append(self._threads.submit(self._write, first_row, point, values, len(of_points)))

    def start_over(self) -> None:
        """Wait for what was submitted, and forget the shards of partitions that it leaves unfinished."""
        for future in self._futures:
            future.result()
        self._written.clear()

    def _write(self, first_row: int, point: Point, values: AbstractContextManager[Any], n_points: int) -> None:
        """Write one shard, and commit its partition if it is the last of `n_points`. Keep any error for the caller."""
        partition, n_kept = divmod(first_row, self._plan.partition_rows)
        try:
            with values as rows:
                kept = self._kept_record(point, partition, n_kept)
                shard = Shard(self._files, self._plan, *point, partition)
                record = shard.write(rows, kept, bypass_cache=self._bypass_cache)
            with self._lock:
                written = self._written.setdefault(partition, {})
                written[point] = record
                is_last = len(written) == n_points
            if is_last:
                self._commit(partition, self._written.pop(partition))
        except BaseException as error:
            if self._failure is None:
                self._failure = error
        finally:
            self._free_slots.release()

    def _kept_record(self, point: Point, partition: int, n_kept: int) -> ShardRecord:
        """Return the record of a shard's first `n_kept` rows, which new rows are to follow. Raise if any are lost."""
        if n_kept == 0:
            return EMPTY_SHARD
        record = read_record(self._files, self._plan, partition).get(point, EMPTY_SHARD)
        if record.rows < n_kept:
            raise self._files.damaged(record_path(self._plan, partition), "has lost rows that were written")
        return record._replace(rows=n_kept)

    def _commit(self, partition: int, written: PartitionRecord) -> None:
        """Make the written shards durable, and then add them to the partition's completion record."""
        self._files.sync_folders(self._plan.shard_path(*point, partition) for point in written)
        earlier = read_record_or_nothing(self._files, self._plan, partition)
        write_record(self._files, self._plan, partition, earlier | written)
