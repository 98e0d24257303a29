"""Runs independent jobs as one Dask graph, and hands over each result as it is ready."""

import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import dask
from dask.callbacks import Callback
from threadpoolctl import ThreadpoolController

from actstore.compute.arrays import JOBS_PER_GPU, gpu_job
from actstore.compute.cluster import Cluster
from actstore.compute.cores import limited_torch_threads, usable_cores
from actstore.compute.memory import explaining_lack_of_memory, free_memory
from actstore.messages import ActstoreError

T = TypeVar("T")
_MAX_JOBS_AT_ONCE = 8
_BYTES_PER_CORE = 1 << 30  # the memory that jobs which run side by side may take together, for each core
_slots_by_process: dict[int, threading.Semaphore] = {}


@dataclass(frozen=True)
class Job(Generic[T]):
    """A function to run on a worker, perhaps after some others that prepare its arguments.

    Each of `shares` is a part of the work, and they may run on different workers. `finish` is then called with their
    results, in order, and returns the job's result. Without shares, `finish` takes no arguments and is the whole job.
    """

    finish: Callable[..., T]
    shares: Sequence[Callable[[], Any]] = ()
    memory: int = 0  # about the most bytes it holds at once
    uses_every_core: bool = False  # by threads of its own, as PyTorch does
    worker: str | None = None  # the address of the worker to run on. If that has died, another is used
    reads: Any = None  # its `LayerReads`, by which an analysis's driver joins it with other jobs on that layer


def run_jobs(cluster: Cluster, jobs: Sequence[Job[T]], receive: Callable[[int, T], object]) -> None:
    """Run jobs, and call `receive` in this thread with each one's position and result, in the order they finish."""
    graph_id = uuid.uuid4().hex
    tasks = []
    for index, job in enumerate(jobs):
        shares = [
            _task(_sharing_gpu(cluster, share), ("share-" + graph_id, index, number))
            for number, share in enumerate(job.shares)
        ]
        on_worker = dask.annotate(workers=[job.worker], allow_other_workers=True) if job.worker else nullcontext()
        with on_worker:
            tasks.append(_task(_sharing_gpu(cluster, job.finish), ("job-" + graph_id, index), *shares))
    advice = "What finished is kept. Use fewer workers or, if it was a GPU that ran out, --gpus none."
    with explaining_lack_of_memory("computing", advice):
        if cluster.client:
            _run_on_workers(cluster.client, tasks, receive)
        elif jobs:
            _run_here(cluster, jobs, tasks, receive)


def cores_for_job() -> int:
    """Return the number of cores that a running job may use, which is as many as BLAS has in this process."""
    blas = ThreadpoolController().select(user_api="blas")
    return min((pool["num_threads"] for pool in blas.info()), default=1)


def prefetched(read: Callable[[Any], T], items: Iterable[Any], ahead: int = 1) -> Iterator[T]:
    """Yield `read(item)` for each item in order, while other threads read up to `ahead` further items."""
    with ThreadPoolExecutor(ahead, "actstore-reader") as readers:
        waiting: list[Future[T]] = []
        for item in items:
            waiting.append(readers.submit(read, item))
            if len(waiting) > ahead:
                yield waiting.pop(0).result()
        while waiting:
            yield waiting.pop(0).result()


class _Boxed:
    """Wraps a function so that Dask does not look inside it, or a result so that Dask cannot keep it alive."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __call__(self, *inputs: "_Boxed") -> "_Boxed":
        """Call the wrapped function with the contents of `inputs`, and wrap its result."""
        return _Boxed(self.content(*(boxed.content for boxed in inputs)))


def _task(function: Callable[..., Any], key: tuple[Any, ...], *inputs: Any) -> Any:
    """Make the Dask task, named `key`, that calls `function` with the results of the tasks `inputs`."""
    return dask.delayed(_Boxed(function), name=str(key), traverse=False)(*inputs, dask_key_name=key)


def _sharing_gpu(cluster: Cluster, function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a job's function so that it takes no more than its share of a GPU."""
    if cluster.gpu is not None:
        return partial(_run_on_gpu, JOBS_PER_GPU * cluster.workers_per_gpu, function)
    return function


def _run_on_gpu(n_jobs_on_gpu: int, function: Callable[..., T], *inputs: Any) -> T:
    """Call a function once fewer than `JOBS_PER_GPU` others run in this process, and then release its GPU memory.

    `n_jobs_on_gpu` is how many jobs of all processes share the GPU's memory.
    """
    # A cluster's worker often has a thread for each core, and would start that many jobs on its one GPU.
    with _gpu_slots(os.getpid()), gpu_job(n_jobs_on_gpu):
        return function(*inputs)


def _gpu_slots(process: int) -> threading.Semaphore:
    """Return this process's semaphore. A forked child must not inherit one that its parent's threads hold."""
    return _slots_by_process.setdefault(process, threading.Semaphore(JOBS_PER_GPU))


def _jobs_at_once(cluster: Cluster, jobs: Sequence[Job[T]], cores: int) -> int:
    """Decide how many jobs run at the same time in this process.

    Small jobs run side by side, so that reading overlaps arithmetic. Large ones keep every core busy alone.
    """
    if any(job.uses_every_core for job in jobs):
        return 1
    memory_budget = min(cores * _BYTES_PER_CORE, free_memory() // 2)
    largest_job = max(1, *(job.memory for job in jobs))
    device_limit = _MAX_JOBS_AT_ONCE if cluster.gpu is None else JOBS_PER_GPU
    return max(1, min(len(jobs), cores, device_limit, memory_budget // largest_job))


def _run_here(
    cluster: Cluster, jobs: Sequence[Job[T]], tasks: list[Any], receive: Callable[[int, Any], object]
) -> None:
    """Run the jobs' Dask tasks in threads of this process, which divide BLAS's cores among them."""
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded before its threads can be limited)

    unfinished = {task.key for task in tasks}
    blas = ThreadpoolController().select(user_api="blas")
    cores = min([usable_cores(), *(pool["num_threads"] for pool in blas.info())])
    at_once = _jobs_at_once(cluster, jobs, cores)

    def deliver(key: Any, result: _Boxed, *_dask_state: Any) -> None:
        """Pass a finished job's result to `receive`. Dask calls this after every task, shares included."""
        if key in unfinished:
            content = result.content
            result.content = None  # Dask keeps the box until all jobs are done
            unfinished.remove(key)
            if 0 < len(unfinished) < at_once:  # the last jobs get the cores that are now free
                blas.limit(limits=cores // len(unfinished))
            _, position = key
            receive(position, content)

    with ExitStack() as running:
        running.enter_context(limited_torch_threads())
        running.enter_context(blas.limit(limits=cores // at_once))
        # Dask keeps its own pools for later calls, and in a forked process their threads no longer exist.
        pool = ThreadPoolExecutor(at_once, "actstore-job")
        running.callback(pool.shutdown, wait=False)
        callbacks = [Callback(posttask=deliver)._callback]
        dask.compute(*tasks, scheduler="threads", pool=pool, optimize_graph=False, callbacks=callbacks)


def _run_on_workers(client: Any, tasks: list[Any], receive: Callable[[int, Any], object]) -> None:
    """Run the jobs' Dask tasks on a cluster, and release each result there as soon as it has been fetched."""
    from distributed import KilledWorker, as_completed

    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "100GB"}):
        futures = client.compute(tasks, optimize_graph=False)
    positions = {future.key: index for index, future in enumerate(futures)}
    try:
        for future in as_completed(futures, loop=client.loop):
            result = future.result()
            future.release()
            receive(positions[future.key], result.content)
    except KilledWorker as error:
        raise ActstoreError(
            "Workers kept dying on one task, most likely for lack of memory. What finished is kept: "
            "run the command again with fewer or larger workers."
        ) from error
    finally:
        client.cancel(futures)
