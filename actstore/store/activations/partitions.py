"""Writes shards from several threads, and each partition's record once all its shards are durable."""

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
from actstore.store.activations.shards import NOTHING, Shard
from actstore.store.io.files import Files

WRITER_THREADS = 12  # they mostly wait for the disk, which needs many requests at once to reach its rate
_MOST_WAITING_BYTES = 768 << 20
MOST_CACHED_BYTES = 2 << 30  # a smaller model stays in the system's cache, for the probes that come next


class PartitionWriter:
    """At most a partition's worth of shards waits to be written. Leaving the block waits for all of them."""

    def __init__(self, files: Files, plan: ModelPlan) -> None:
        self._files, self._plan = files, plan
        points = planned_points(plan)
        self._bypass_cache = (
            plan.n_rows * sum(plan.components[name].row_bytes for name, _ in points) > MOST_CACHED_BYTES
        )
        shard_bytes = plan.partition_rows * max(component.row_bytes for component in plan.components.values())
        self._threads = ThreadPoolExecutor(WRITER_THREADS, "actstore-writer")
        self._places = threading.Semaphore(max(2, min(len(points), _MOST_WAITING_BYTES // shard_bytes)))
        self._lock = threading.Lock()
        self._written: dict[int, PartitionRecord] = {}
        self._futures: list[Future[None]] = []
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._threads.shutdown(cancel_futures=isinstance(error, KeyboardInterrupt))
        if self._failure and not error:
            raise self._failure

    def submit(
        self, first_row: int, point: Point, values: AbstractContextManager[Any], of_points: Collection[Point]
    ) -> None:
        """`values` is entered in a writer's thread, and left once they are written. The last of `of_points` commits.

        They lie within one partition, whose rows before `first_row` are already committed.
        """
        self._places.acquire()
        if self._failure:
            self._places.release()
            raise self._failure
        self._futures = [future for future in self._futures if not future.done()]
        self._futures.append(self._threads.submit(self._write, first_row, point, values, len(of_points)))

    def start_over(self) -> None:
        """Wait for what was submitted, and forget the shards of partitions that it leaves unfinished."""
        for future in self._futures:
            future.result()
        self._written.clear()

    def _write(self, first_row: int, point: Point, values: AbstractContextManager[Any], n_points: int) -> None:
        files, plan = self._files, self._plan
        partition, n_kept = divmod(first_row, plan.partition_rows)
        try:
            with values as rows:
                kept = read_record(files, plan, partition).get(point, NOTHING) if n_kept else NOTHING
                if kept.rows < n_kept:
                    raise files.damaged(record_path(plan, partition), "has lost rows that were written")
                shard = Shard(files, plan, *point, partition).write(
                    rows, kept._replace(rows=n_kept), bypass_cache=self._bypass_cache
                )
            with self._lock:
                written = self._written.setdefault(partition, {})
                written[point] = shard
                is_last = len(written) == n_points
            if is_last:
                self._commit(partition, self._written.pop(partition))
        except BaseException as error:
            self._failure = self._failure or error
        finally:
            self._places.release()

    def _commit(self, partition: int, written: PartitionRecord) -> None:
        files, plan = self._files, self._plan
        files.settle(plan.shard_path(*point, partition) for point in written)
        write_record(files, plan, partition, read_record_or_nothing(files, plan, partition) | written)
