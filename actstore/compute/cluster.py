"""Where work runs: in this process, in local worker processes, or on a Dask cluster that is already up."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import dask
from dask.system import CPU_COUNT

from actstore.compute.gpus import Gpus, choose_gpus, count_gpus, no_such_gpu, visible_devices
from actstore.messages import ActstoreError, notify

MAX_WORKERS = 256
_CONNECT_SECONDS = 10
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The settings that every computing function and command shares."""

    workers: int | None = None
    """Start this many worker processes. Default: work in this process."""
    gpus: Gpus = None
    """`"all"` or numbers such as `"0,1"`, for a worker each, or `"none"`. Default: a GPU where there is one."""
    scheduler: Any = None
    """A Dask scheduler's address, or a `Client`. Default: the client that is open in this process, if any."""

    def __post_init__(self) -> None:
        if self.workers is not None and not 1 <= self.workers <= MAX_WORKERS:
            raise ActstoreError(f"--workers must be from 1 to {MAX_WORKERS}, not {self.workers}.")
        if self.scheduler is not None and (self.workers or self.gpus not in (None, "all", "none")):
            raise ActstoreError("A --scheduler has its own workers: leave out --workers and GPU numbers.")


@dataclass(frozen=True)
class Cluster:
    client: Any  # None when work runs in this process
    gpu: int | None  # as the process that does the work numbers it
    n_workers: int = 1
    cores_per_worker: int | None = None  # None where workers were started by someone else

    def require_on_workers(self, holds: Callable[[], bool], store: str) -> None:
        """Refuse a store that a worker does not see as this process does."""
        answers = self.client.run(_Check(holds), on_error="return") if self.client else {}
        if blind := [worker for worker, answer in answers.items() if answer is not True]:
            cause = f" ({answers[blind[0]]})" if answers[blind[0]] else ""
            raise ActstoreError(
                f"{len(blind)} of {len(answers)} workers, such as {blind[0]}, cannot see the store {store}{cause}. "
                "Put it on a shared file system or in object storage."
            )


@dataclass(frozen=True)
class _Check:
    holds: Callable[[], bool]

    def __call__(self) -> bool:
        return self.holds()


@contextmanager
def open_cluster(
    placement: Placement, library: str, *, threads_per_worker: int = 1, start_workers: bool = True
) -> Iterator[Cluster]:
    """`library` is `torch` or `cupy`: the one that has to find the GPUs."""
    scheduler = placement.scheduler
    if scheduler is None and placement.workers is None and placement.gpus in (None, "all", "none"):
        scheduler = _open_client()
    if scheduler is not None:
        with _connected(scheduler) as client:
            yield _describe(client, placement.gpus, library)
        return
    gpus = choose_gpus(placement.gpus, library)
    n_workers = placement.workers or (0 if placement.gpus is None or len(gpus) < 2 else len(gpus))
    if not n_workers or not start_workers:
        yield Cluster(None, gpus[0] if gpus else None, 1, CPU_COUNT)
        return
    cores = max(1, CPU_COUNT // n_workers)
    with _local_workers(visible_devices(gpus, n_workers), cores, 2 if gpus else threads_per_worker) as client:
        yield Cluster(client, 0 if gpus else None, n_workers, cores)


def _open_client() -> Any:
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].default_client()
    return None


@contextmanager
def _connected(scheduler: Any) -> Iterator[Any]:
    from distributed import Client

    if isinstance(scheduler, Client):
        yield scheduler
        return
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ActstoreError(f"Cannot reach a Dask scheduler at {scheduler}: {error}.") from error
    with client:
        yield client


def _describe(client: Any, gpus: Gpus, library: str) -> Cluster:
    if not client.nthreads():
        notify("The Dask scheduler has no workers yet: waiting for one.")
        client.wait_for_workers(1)
    try:
        counts = client.run(count_gpus, library)
    except ImportError as error:
        raise ActstoreError(f"The Dask workers need the same packages as this process: {error}.") from error
    if gpus == "all" and not all(counts.values()):
        raise no_such_gpu(gpus, "not every worker has a GPU", library)
    return Cluster(client, 0 if gpus != "none" and all(counts.values()) else None, len(counts))


@contextmanager
def _local_workers(devices: list[str], cores: int, threads: int) -> Iterator[Any]:
    from distributed import Client, Nanny, Scheduler, SpecCluster

    options = {"nthreads": threads, "memory_limit": 0, "host": "127.0.0.1", "silence_logs": logging.CRITICAL}
    workers = {
        index: {"cls": Nanny, "options": {**options, "env": {"CUDA_VISIBLE_DEVICES": device}}}
        for index, device in enumerate(devices)
    }
    scheduler = {"cls": Scheduler, "options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}}
    # BLAS reads its thread count when it loads, which is before a worker's own `env` applies.
    early = {**dask.config.get("distributed.nanny.pre-spawn-environ"), **dict.fromkeys(_THREAD_VARIABLES, cores)}
    with (
        _restoring_environment([*early, "PYTHONHASHSEED", "__DASK_PARENT_PID"]),
        dask.config.set({"distributed.nanny.pre-spawn-environ": early}),
        SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.wait_for_workers(len(devices))
        yield client


@contextmanager
def _restoring_environment(names: list[str]) -> Iterator[None]:
    """Nannies set these in their parent too, and leave them there."""
    before = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
