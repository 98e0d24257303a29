"""Opens the place where work runs: this process, local worker processes, or a Dask cluster that is already up.

Throughout, `library` is `torch` or `cupy`, whichever has to use the GPUs, or None for work that cannot use one.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from actstore.compute import gpus, nvidia
from actstore.compute.arrays import JOBS_PER_GPU
from actstore.compute.cores import usable_cores
from actstore.compute.placement import Placement
from actstore.compute.workers import local_workers
from actstore.messages import ActstoreError, notify

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Cluster:
    """The processes that do a command's work. Without a Dask client, that is this process alone."""

    client: Any  # None when work runs in this process
    gpu: int | None  # as the process that does the work numbers it, or None for the CPU
    n_workers: int = 1
    cores_per_worker: int | None = None  # None where workers were started by someone else
    workers_per_gpu: int = 1

    def require_on_workers(self, sees_store: Callable[[], bool], store: str) -> None:
        """Run `sees_store` on every worker, and refuse the store, which `store` names, unless it is true on all."""
        if not self.client:
            return
        answers = self.client.run(_Check(sees_store), on_error="return")
        failed = [worker for worker, answer in answers.items() if answer is not True]
        if failed:
            error = answers[failed[0]]  # an exception, or just False
            cause = f" ({error})" if error else ""
            raise ActstoreError(
                f"{len(failed)} of {len(answers)} workers, such as {failed[0]}, cannot see the store {store}{cause}. "
                "Put it on a shared file system or in object storage."
            )


@dataclass(frozen=True)
class _Check:
    """Wraps a function for `Client.run`, which inspects the signature of what it is given."""

    function: Callable[[], bool]

    def __call__(self) -> bool:
        return self.function()


@contextmanager
def open_cluster(
    placement: Placement, library: str | None, *, threads_per_worker: int = 1, announces: bool = True
) -> Iterator[Cluster]:
    """Open what the placement asks for, and say where work will run.

    An existing Dask cluster is joined if there is one. Otherwise local workers are started, and dealt the GPUs in
    turn, or work stays in this process. With `announces` false, nothing is said about local work on the CPU.
    """
    with joined_cluster(placement, library) as joined:
        if joined:
            notify(f"Computing on {'the CPUs' if joined.gpu is None else 'a GPU each'} of {joined.n_workers} workers.")
            yield joined
            return
    chosen = local_gpus(placement, library)
    n_workers = count_local_workers(placement, chosen)
    if announces or chosen:
        used = chosen if n_workers else chosen[:1]
        notify(f"Computing on {describe_devices(library, used, n_workers)}.")
    if not n_workers:
        yield Cluster(None, chosen[0] if chosen else None, 1, usable_cores())
        return
    gpus_of_workers = [[chosen[worker % len(chosen)]] if chosen else [] for worker in range(n_workers)]
    with local_cluster(placement, library, gpus_of_workers, threads_per_worker) as cluster:
        yield cluster


@contextmanager
def local_cluster(
    placement: Placement, library: str | None, gpus_of_workers: Sequence[Sequence[int]], threads_on_cpu: int = 1
) -> Iterator[Cluster]:
    """Start a worker on this machine for each of these lists of GPUs. An empty list is for a worker on the CPU."""
    n_workers = len(gpus_of_workers)
    cores = max(1, usable_cores() // n_workers)
    devices = [gpus.visible_devices(worker_gpus) for worker_gpus in gpus_of_workers]
    uses_gpus = any(devices)
    threads = JOBS_PER_GPU if uses_gpus else threads_on_cpu
    with local_workers(devices, cores, threads) as client:
        if library and uses_gpus:
            problem = _first_gpu_problem(client, library)
            if problem:
                raise gpus.unusable_gpus(placement.gpus, problem)
        yield Cluster(client, 0 if uses_gpus else None, n_workers, cores, workers_per_gpu=devices.count(devices[0]))


@contextmanager
def joined_cluster(placement: Placement, library: str | None) -> Iterator[Cluster | None]:
    """Yield the Dask cluster that someone else started, or None if work stays on this machine.

    That is the placement's scheduler, or else the client that is open, unless local workers or GPUs were asked for.
    """
    scheduler = placement.scheduler
    if scheduler is None and placement.workers is None and placement.gpus in (None, "all", "none"):
        scheduler = _default_client()
    if scheduler is None:
        yield None
        return
    with _connected(scheduler) as client:
        if not client.nthreads():
            notify("The Dask scheduler has no workers yet: waiting for one.")
            client.wait_for_workers(1)
        try:
            uses_gpus = _all_have_gpus(client, placement, library)
        except ImportError as error:
            raise ActstoreError(f"The Dask workers need the same packages as this process: {error}.") from error
        yield Cluster(client, 0 if uses_gpus else None, len(client.nthreads()))


def this_process(chosen_gpus: Sequence[int] = ()) -> AbstractContextManager[Cluster]:
    """Announce and return a cluster of this process alone, for a model that cannot be sent to workers.

    `chosen_gpus` are the GPUs that the model is on, as PyTorch numbers them.
    """
    notify(f"Computing on {describe_devices('torch', list(chosen_gpus), 0)}.")
    return nullcontext(Cluster(None, min(chosen_gpus, default=None), 1, usable_cores()))


def local_gpus(placement: Placement, library: str | None) -> list[int]:
    """List the GPUs of this machine that may be used.

    GPUs that were asked for and do not work are an error. If none were asked for, a notice says why they are not used.
    """
    if library is None or placement.gpus == "none":
        return []
    chosen = gpus.choose_gpus(placement.gpus, library)
    if placement.gpus is not None and count_local_workers(placement, chosen):
        return chosen  # each worker tries its own, since a GPU may serve only one process
    if chosen and gpus.gpu_problem(library, chosen[0]) is None:
        return chosen
    if placement.gpus is not None:
        raise gpus.unusable_gpus(placement.gpus, gpus.why_unusable(library, chosen[0]))
    if nvidia.has_apple_gpu():
        notify(f"{nvidia.APPLE_GPU}.")
    elif chosen or nvidia.find_cards():
        notify(f"This machine has a GPU, but it is not used: {gpus.why_unusable(library)}.")
    return []


def count_local_workers(placement: Placement, chosen_gpus: list[int]) -> int:
    """Return the number of workers to start, or 0 to work in this process. Asking for several GPUs gives one each."""
    if placement.workers:
        return placement.workers
    return len(chosen_gpus) if placement.gpus is not None and len(chosen_gpus) > 1 else 0


def describe_devices(library: str | None, chosen_gpus: list[int], n_workers: int) -> str:
    """Name the devices for a notice, as in "GPU 0 (H100), GPU 1 (H100), in 2 workers"."""
    if library and chosen_gpus:
        devices = ", ".join(f"GPU {gpu} ({gpus.gpu_name(library, gpu)})" for gpu in chosen_gpus)
    else:
        devices = f"the CPU ({usable_cores()} cores)"
    return f"{devices}, in {n_workers} workers" if n_workers else devices


def _all_have_gpus(client: Any, placement: Placement, library: str | None) -> bool:
    """Tell whether GPUs may be used and every worker has one that works. With `--gpus all`, a lack is an error."""
    if library is None or placement.gpus == "none":
        return False
    problem = _first_gpu_problem(client, library)
    if problem and placement.gpus == "all":
        raise gpus.unusable_gpus("all", problem)
    if problem and any(client.run(nvidia.find_cards).values()):
        notify(f"The workers' GPUs are not used: {problem}.")
    return problem is None


def _first_gpu_problem(client: Any, library: str) -> str | None:
    """Try the GPU of every worker. Return the cause and remedy for the first that fails, or None if all work."""
    for worker, problem in client.run(gpus.gpu_problem, library).items():
        if problem:
            explanation = client.run(gpus.why_unusable, library, workers=[worker])[worker]
            return f"on the worker {worker}, {explanation}"
    return None


def _default_client() -> Any:
    """Return the Dask client that the user has open, or None. This never imports `distributed`."""
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].default_client()
    return None


@contextmanager
def _connected(scheduler: Any) -> Iterator[Any]:
    """Yield a client for a scheduler's address, and close it afterwards. A client that is given is left open."""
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
