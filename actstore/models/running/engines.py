"""Hides where a model is loaded and run: in this process, or once in each Dask worker."""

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
_ITEMS_PER_WORKER_AND_GRAPH = 32  # a Dask graph carries its items' tokens, so a large corpus goes in several


class Engine(Protocol):
    """Runs functions on a loaded model, wherever that is."""

    def call(self, function: Callable[[LoadedModel], T]) -> T:
        """Call `function` once with the model, and return its result."""

    def work_through(
        self, function: Callable[[LoadedModel, Iterable[T], OnResult], None], items: Iterable[T], on_result: OnResult
    ) -> None:
        """Have `function(model, items, on_result)` process all the items of some work.

        In this process it is called once with all of them, and on workers once for each. Whatever it passes to its
        `on_result` reaches the caller's in this thread, in any order.
        """


def cluster_for(source: ModelSource, memory: MemoryPlan) -> AbstractContextManager[Cluster]:
    """Return the context of the cluster that a model runs on.

    That is a worker for each group of GPUs, or else what the settings ask for. A model that the caller loaded, or a
    single copy that spans several GPUs, runs in this process.
    """
    if len(memory.gpu_groups) > 1:
        return local_cluster(source.settings, "torch", memory.gpu_groups)
    if isinstance(source, SavedModel) and not memory.gpu_groups:
        # While one of a worker's threads waits for the disk, the other runs the model.
        return open_cluster(source.settings, "torch", threads_per_worker=2)
    devices = memory.weight_limits or [memory.gpu]
    return this_process([gpu for gpu in devices if isinstance(gpu, int)])


@contextmanager
def open_engine(source: ModelSource, memory: MemoryPlan, cluster: Cluster) -> Iterator[Engine]:
    """Load a model in this process or on each of the cluster's workers, and unload it afterwards."""
    advice = "Offload weights with --max-memory, or use fewer workers. What was finished is kept."
    with explaining_lack_of_memory(f"running {source.label}", advice):
        if cluster.client is None:
            with limited_torch_threads(), ExitStack() as loading:
                engine = _ThisProcess(loading.enter_context(source.loaded(memory)))
                loading.callback(delattr, engine, "model")  # the next checkpoint need not fit beside it
                yield engine
            return
        worker_model = _WorkerModel(source, memory, uuid.uuid4().hex, cluster.cores_per_worker)
        try:
            yield _Workers(cluster, worker_model)
        finally:
            with suppress(OSError):
                cluster.client.run(_unload, worker_model.token, on_error="ignore")


@dataclass
class _ThisProcess:
    """The engine of a model that is loaded in this process."""

    model: LoadedModel

    def call(self, function: Callable[[LoadedModel], T]) -> T:
        return function(self.model)

    def work_through(
        self, function: Callable[[LoadedModel, Iterable[T], OnResult], None], items: Iterable[T], on_result: OnResult
    ) -> None:
        function(self.model, items, on_result)


# A worker process keeps its model here between jobs, under its `token`, with the stack that unloads it.
_loaded_models: dict[str, tuple[LoadedModel, ExitStack]] = {}
_loading_lock = threading.Lock()


@dataclass(frozen=True)
class _WorkerModel:
    """A handle that is sent with each job. Its methods run on a worker, which loads the model only once."""

    source: ModelSource
    memory: MemoryPlan
    token: str  # a random key for this opening of the model
    cores: int | None  # for each worker
    fingerprint: str | None = None  # that every worker's weights must have, once it is known

    def load(self) -> str:
        """Load the model on this worker, and return its fingerprint."""
        return self._model().fingerprints[0]

    def call(self, function: Callable[[LoadedModel], T]) -> T:
        return function(self._model())

    def work(self, function: Callable[[LoadedModel, Iterable[T], OnResult], None], item: T) -> list[Any]:
        """Run `function` on one item, and return all that it passed to its `on_result`."""
        results: list[Any] = []
        function(self._model(), [item], results.append)
        return results

    def _model(self) -> LoadedModel:
        """Return this worker's copy of the model, loading it on first use, and refuse other weights."""
        from distributed import get_worker

        # Dask sets OMP_NUM_THREADS=1 on its workers. Their number of threads is the limit that their owner gave.
        torch.set_num_threads(self.cores or min(get_worker().state.nthreads, allowed_cores()))
        with _loading_lock:
            if self.token not in _loaded_models:
                _loaded_models.clear()  # a client that was killed left its model behind, and two need not fit
                stack = ExitStack()
                _loaded_models[self.token] = (stack.enter_context(self.source.loaded(self.memory)), stack)
            model, _ = _loaded_models[self.token]
        if self.fingerprint not in (None, model.fingerprints[0]):
            raise _different_weights_error(self.source)
        return model


def _unload(token: str) -> None:
    """Free the model that this worker keeps under a token, if it has one."""
    if token in _loaded_models:
        _loaded_models.pop(token)[1].close()
        gc.collect()
        torch.cuda.empty_cache()


def _different_weights_error(source: ModelSource) -> ActstoreError:
    return ActstoreError(f"The workers find different weights for {source.label}. Give all the same files.")


class _Workers:
    """The engine of a model that is loaded on each of a cluster's workers."""

    def __init__(self, cluster: Cluster, worker_model: _WorkerModel) -> None:
        """Load the model on every worker, and refuse if they do not all find the same weights."""
        self._cluster = cluster
        fingerprints: set[str] = set()
        loads = [Job(worker_model.load, worker=worker) for worker in cluster.client.nthreads()]
        run_jobs(cluster, loads, lambda _, fingerprint: fingerprints.add(fingerprint))
        if len(fingerprints) > 1:
            raise _different_weights_error(worker_model.source)
        self._model = replace(worker_model, fingerprint=next(iter(fingerprints), None))

    def call(self, function: Callable[[LoadedModel], T]) -> T:
        """Call `function` with the model on any one worker, and return its result."""
        results: list[T] = []
        job = Job(partial(self._model.call, function))
        run_jobs(self._cluster, [job], lambda _, result: results.append(result))
        return results[0]

    def work_through(
        self, function: Callable[[LoadedModel, Iterable[T], OnResult], None], items: Iterable[T], on_result: OnResult
    ) -> None:
        """Run a job for each item, submitting a limited number at a time, and pass on each job's results."""

        def pass_on(_: object, results: list[Any]) -> None:
            for result in results:
                on_result(result)

        jobs = (Job(partial(self._model.work, function, item)) for item in items)
        while True:
            n_workers = max(len(self._cluster.client.nthreads()), 1)
            next_jobs = list(islice(jobs, _ITEMS_PER_WORKER_AND_GRAPH * n_workers))
            if not next_jobs:
                return
            run_jobs(self._cluster, next_jobs, pass_on)
