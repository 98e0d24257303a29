"""Where a model is loaded and run: in this process, or once in each Dask worker."""

import gc
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeVar

import torch

from actstore.compute.cluster import Cluster, local_cluster, open_cluster, this_process
from actstore.compute.cores import allowed_cores, limited_torch_threads
from actstore.compute.jobs import Job, run_jobs
from actstore.compute.memory import explaining_lack_of_memory
from actstore.messages import ActstoreError
from actstore.models.loaded import LoadedModel
from actstore.models.memory.capacity import MemoryPlan
from actstore.models.sources import ModelSource, SavedModel

T = TypeVar("T")
OnResult = Callable[[Any], object]
_TASKS_PER_WORKER_AND_GRAPH = 32  # a graph carries its tasks' tokens, so a large corpus goes in several


class Engine(Protocol):
    def call(self, function: Callable[[LoadedModel], T]) -> T: ...

    def work_through(
        self, function: Callable[[LoadedModel, Iterable[T], OnResult], None], tasks: Iterable[T], report: OnResult
    ) -> None:
        """`function` gets all the tasks, or on a worker one. What it reports arrives in this thread, in any order."""


def cluster_for(source: ModelSource, memory: MemoryPlan) -> AbstractContextManager[Cluster]:
    if len(memory.gpu_groups) > 1:
        return local_cluster(source.settings, "torch", memory.gpu_groups)
    if isinstance(source, SavedModel) and not memory.gpu_groups:
        # While one of a worker's threads waits for the disk, the other runs the model.
        return open_cluster(source.settings, "torch", threads_per_worker=2)
    return this_process([gpu for gpu in memory.weight_limits or [memory.gpu] if isinstance(gpu, int)])


@contextmanager
def open_engine(source: ModelSource, memory: MemoryPlan, cluster: Cluster) -> Iterator[Engine]:
    advice = "Offload weights with --max-memory, or use fewer workers. What was finished is kept."
    with explaining_lack_of_memory(f"running {source.label}", advice):
        if cluster.client is None:
            with limited_torch_threads(), ExitStack() as loading:
                here = _ThisProcess(loading.enter_context(source.loaded(memory)))
                loading.callback(delattr, here, "model")  # the next checkpoint need not fit beside it
                yield here
            return
        resident = _Resident(source, memory, uuid.uuid4().hex, cluster.cores_per_worker)
        try:
            yield _Workers(cluster, resident)
        finally:
            with suppress(OSError):
                cluster.client.run(_unload, resident.token, on_error="ignore")


@dataclass
class _ThisProcess:
    model: LoadedModel

    def call(self, function: Callable[[LoadedModel], T]) -> T:
        return function(self.model)

    def work_through(
        self, function: Callable[[LoadedModel, Iterable[T], OnResult], None], tasks: Iterable[T], report: OnResult
    ) -> None:
        function(self.model, tasks, report)


_kept: dict[str, tuple[LoadedModel, ExitStack]] = {}  # by a worker process, between tasks
_loading = threading.Lock()


@dataclass(frozen=True)
class _Resident:
    source: ModelSource
    memory: MemoryPlan
    token: str
    cores: int | None
    fingerprint: str | None = None  # once one worker has told it

    def load(self) -> str:
        return self._model().fingerprints[0]

    def call(self, function: Callable[[LoadedModel], T]) -> T:
        return function(self._model())

    def work(self, function: Callable[[LoadedModel, Iterable[T], OnResult], None], task: T) -> list[Any]:
        reports: list[Any] = []
        function(self._model(), [task], reports.append)
        return reports

    def _model(self) -> LoadedModel:
        from distributed import get_worker

        # Dask sets OMP_NUM_THREADS=1 on its workers. Their number of threads is the limit that their owner gave.
        torch.set_num_threads(self.cores or min(get_worker().state.nthreads, allowed_cores()))
        with _loading:
            if self.token not in _kept:
                _kept.clear()  # a client that was killed left its model behind, and two need not fit
                stack = ExitStack()
                _kept[self.token] = stack.enter_context(self.source.loaded(self.memory)), stack
            model = _kept[self.token][0]
        if self.fingerprint not in (None, model.fingerprints[0]):
            raise _different_weights(self.source)
        return model


def _unload(token: str) -> None:
    if token in _kept:
        _kept.pop(token)[1].close()
        gc.collect()
        torch.cuda.empty_cache()


def _different_weights(source: ModelSource) -> ActstoreError:
    return ActstoreError(f"The workers find different weights for {source.label}. Give all the same files.")


class _Workers:
    def __init__(self, cluster: Cluster, resident: _Resident) -> None:
        self._cluster = cluster
        found: set[str] = set()
        loads = [Job(resident.load, worker=worker) for worker in cluster.client.nthreads()]
        run_jobs(cluster, loads, lambda _, fingerprint: found.add(fingerprint))
        if len(found) > 1:
            raise _different_weights(resident.source)
        self._resident = replace(resident, fingerprint=next(iter(found), None))

    def call(self, function: Callable[[LoadedModel], T]) -> T:
        results: list[T] = []
        run_jobs(self._cluster, [Job(partial(self._resident.call, function))], lambda _, result: results.append(result))
        return results[0]

    def work_through(
        self, function: Callable[[LoadedModel, Iterable[T], OnResult], None], tasks: Iterable[T], report: OnResult
    ) -> None:
        jobs = (Job(partial(self._resident.work, function, task)) for task in tasks)
        while some := list(islice(jobs, _TASKS_PER_WORKER_AND_GRAPH * max(len(self._cluster.client.nthreads()), 1))):
            run_jobs(self._cluster, some, lambda _, reports: [report(content) for content in reports])
