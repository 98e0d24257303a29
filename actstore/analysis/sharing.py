"""Joins the jobs that read the same layer into one, so that the layer is read once for all of them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.query.reading.kept import LayerReads, bytes_kept, keeping

T = TypeVar("T")


def join_by_layer(jobs: Iterable[tuple[Job[Any], T]], cluster: Cluster) -> list[tuple[Job[list[Any]], list[T]]]:
    """Join jobs, each given with a tag. A joined job returns a list of its members' results, in the order of its tags.

    A job stays alone if it does not say what it `reads`, or if workers share its pass. If the layers are fewer than the
    workers, each layer's jobs are dealt among several joined ones, so that no worker is idle.
    """
    members_by_layer: dict[Hashable, list[tuple[Job[Any], T]]] = {}
    for index, (job, tag) in enumerate(jobs):
        layer = job.reads.reader.name if job.reads and not job.shares else index
        members_by_layer.setdefault(layer, []).append((job, tag))
    workers_per_layer = max(1, cluster.n_workers // max(1, len(members_by_layer)))
    joined = []
    for members in members_by_layer.values():
        for first in range(min(workers_per_layer, len(members))):
            member_jobs, tags = zip(*members[first::workers_per_layer], strict=True)
            joined.append((_join(member_jobs, on_gpu=cluster.gpu is not None), list(tags)))
    return joined


def _join(jobs: Sequence[Job[Any]], on_gpu: bool) -> Job[list[Any]]:
    """Make one job that runs these in turn."""
    first = jobs[0]
    functions = [job.finish for job in jobs]
    if not first.reads or first.shares:
        return Job(partial(_call_each, functions), first.shares, first.memory, first.uses_every_core, first.worker)
    reads = [job.reads for job in jobs]
    memory = max(job.memory for job in jobs) + bytes_kept(reads, on_gpu)
    uses_every_core = any(job.uses_every_core for job in jobs)
    return Job(partial(_call_keeping, reads, on_gpu, functions), (), memory, uses_every_core)


def _call_each(functions: Sequence[Callable[..., Any]], *shares: Any) -> list[Any]:
    return [function(*shares) for function in functions]


def _call_keeping(reads: Sequence[LayerReads], on_gpu: bool, functions: Sequence[Callable[[], Any]]) -> list[Any]:
    with keeping(reads, on_gpu):
        return _call_each(functions)
