"""Where a model is loaded and run: in this process, or once in each Dask worker."""

import gc
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Protocol, TypeVar

import torch

from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job, run_jobs
from actstore.extract.backends.runner import Runner
from actstore.extract.batching import Batching
from actstore.extract.models import Model
from actstore.extract.partitions import PartitionTask, compute_partitions, gather_partition
from actstore.messages import ActstoreError
from actstore.store.files import Files
from actstore.store.plan import ModelPlan

T = TypeVar("T")
Advance = Callable[[int], object]
_PARTITIONS_PER_WORKER_AND_GRAPH = 64  # a graph carries its partitions' tokens, so a large corpus goes in several


class Engine(Protocol):
    def call(self, function: Callable[[Runner, str], T]) -> T:
        """Call `function` with the loaded model and the fingerprint of its weights."""

    def compute(
        self, files: Files, plan: ModelPlan, batching: Batching, tasks: Iterable[PartitionTask], advance: Advance
    ) -> None: ...


@contextmanager
def open_engine(model: Model, cluster: Cluster) -> Iterator[Engine]:
    if cluster.client is None:
        with model.running() as loaded:
            engine = _ThisProcess(list(loaded))
            del loaded
            yield engine
            engine.loaded.clear()
        return
    resident = _Resident(model, uuid.uuid4().hex, cluster.cores_per_worker)
    try:
        yield _Workers(cluster, resident)
    finally:
        with suppress(OSError):
            cluster.client.run(_unload, resident.token, on_error="ignore")


@dataclass(frozen=True)
class _ThisProcess:
    loaded: list

    def call(self, function: Callable[[Runner, str], T]) -> T:
        return function(*self.loaded)

    def compute(
        self, files: Files, plan: ModelPlan, batching: Batching, tasks: Iterable[PartitionTask], advance: Advance
    ) -> None:
        compute_partitions(files, plan, self.loaded[0], batching, tasks, advance)


class _Loaded:
    """What a worker process keeps between tasks."""

    def __init__(self, model: Model) -> None:
        self.stack = ExitStack()
        self.runner, self.fingerprint = self.stack.enter_context(model.running())
        self.batching: Batching | None = None


_loaded: dict[str, _Loaded] = {}
_one_forward_pass_at_a_time = threading.Lock()


@dataclass(frozen=True)
class _Resident:
    model: Model
    token: str
    cores: int | None

    @contextmanager
    def loaded(self) -> Iterator[_Loaded]:
        from distributed import get_worker

        with _one_forward_pass_at_a_time:
            torch.set_num_threads(self.cores or get_worker().state.nthreads)
            if self.token not in _loaded:
                _loaded.clear()  # a client that was killed left its model behind, and two need not fit
                _loaded[self.token] = _Loaded(self.model)
            yield _loaded[self.token]

    def call(self, function: Callable[[Runner, str], T]) -> T:
        with self.loaded() as loaded:
            return function(loaded.runner, loaded.fingerprint)

    def compute(self, files: Files, plan: ModelPlan, batching: Batching, task: PartitionTask) -> int:
        with self.loaded() as loaded:
            if loaded.fingerprint != plan.provenance["fingerprint"]:
                raise ActstoreError(f"The workers find different weights for {plan.label}. Give all the same files.")
            rows, loaded.batching = gather_partition(
                plan, loaded.runner, loaded.batching or batching, task, lambda _: None
            )
        rows.write(files)  # while the worker's other thread runs the model
        return task.n_tokens


def _unload(token: str) -> None:
    if loaded := _loaded.pop(token, None):
        loaded.stack.close()
        del loaded
        gc.collect()
        torch.cuda.empty_cache()


@dataclass(frozen=True)
class _Workers:
    cluster: Cluster
    resident: _Resident

    def call(self, function: Callable[[Runner, str], T]) -> T:
        results: list[T] = []
        run_jobs(self.cluster, [Job(partial(self.resident.call, function))], lambda _, result: results.append(result))
        return results[0]

    def compute(
        self, files: Files, plan: ModelPlan, batching: Batching, tasks: Iterable[PartitionTask], advance: Advance
    ) -> None:
        jobs = (Job(partial(self.resident.compute, files, plan, batching, task)) for task in tasks)
        while some := list(islice(jobs, _PARTITIONS_PER_WORKER_AND_GRAPH * len(self.cluster.client.nthreads()) or 1)):
            run_jobs(self.cluster, some, lambda _, tokens: advance(tokens))
