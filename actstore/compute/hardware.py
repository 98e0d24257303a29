"""Measures the memory that each process which runs a model will have, before any such process is started."""

import math
import sys
from collections import Counter
from dataclasses import dataclass, field

from actstore.compute import gpus
from actstore.compute.cluster import Cluster, count_local_workers, joined_cluster, local_gpus
from actstore.compute.memory import free_memory
from actstore.compute.nvidia import Capability
from actstore.compute.placement import Placement

UNLIMITED = sys.maxsize
FAST_BFLOAT16 = (8, 0)  # the first compute capability with bfloat16 instructions, which is the A100's


@dataclass(frozen=True)
class Hardware:
    """What each process that runs a model can use."""

    host_bytes: int
    gpu: int | None = None  # as that process numbers it, or None for the CPU
    gpu_bytes: int = 0
    n_workers: int = 0  # 0 if the model runs in this process
    # The free bytes of each GPU, if there are several that one model could be split over.
    poolable_gpus: dict[int, int] = field(default_factory=dict)
    capability: Capability = (9, 0)  # of the oldest GPU. Where none can be asked, an H100 is assumed
    workers_per_gpu: int = 1


def survey(placement: Placement, *, assume_gpus: bool = False) -> Hardware:
    """Measure what each process will have under this placement. Workers on one machine or GPU divide its memory.

    With `assume_gpus`, a machine without GPUs takes `--gpus` at its word and sets no limit on memory. That lets a run
    be estimated from a cluster's login node.
    """
    with joined_cluster(placement, "torch") as cluster:
        if cluster:
            return _survey_workers(cluster)
    if assume_gpus and placement.gpus not in (None, "none") and not gpus.count_gpus("torch"):
        n_workers = count_local_workers(placement, gpus.parse_gpus(placement.gpus, available=1))
        return Hardware(UNLIMITED, gpu=0, gpu_bytes=UNLIMITED, n_workers=n_workers)
    chosen = local_gpus(placement, "torch")
    n_workers = count_local_workers(placement, chosen)
    host_bytes = free_memory() // max(n_workers, 1)
    if not chosen:
        return Hardware(host_bytes, n_workers=n_workers)
    free = gpus.free_gpu_memory(chosen)
    poolable = free if len(chosen) > 1 and not placement.workers else {}
    capability = gpus.oldest_capability(chosen)
    if not n_workers:
        gpu = chosen[0]
        return Hardware(host_bytes, gpu=gpu, gpu_bytes=free[gpu], poolable_gpus=poolable, capability=capability)
    workers_per_gpu = math.ceil(n_workers / len(chosen))
    return Hardware(
        host_bytes,
        gpu=0,  # each worker sees only its own
        gpu_bytes=min(free.values()) // workers_per_gpu,
        n_workers=n_workers,
        poolable_gpus=poolable,
        capability=capability,
        workers_per_gpu=workers_per_gpu,
    )


def _survey_workers(cluster: Cluster) -> Hardware:
    """Ask the workers of a running Dask cluster, and return the least that any of them has."""
    client = cluster.client
    workers = client.scheduler_info(n_workers=-1)["workers"]
    workers_per_host = Counter(worker["host"] for worker in workers.values())
    free = client.run(free_memory)
    worker_bytes = []
    for address, worker in workers.items():
        if address in free:
            share_of_host = free[address] // workers_per_host[worker["host"]]
            worker_bytes.append(min(share_of_host, worker["memory_limit"] or UNLIMITED))
    host_bytes = min(worker_bytes)
    if cluster.gpu is None:
        return Hardware(host_bytes, n_workers=cluster.n_workers)
    gpu_bytes = min(free_by_gpu[0] for free_by_gpu in client.run(gpus.free_gpu_memory, [0]).values())
    capability = min(client.run(gpus.oldest_capability, [0]).values())
    return Hardware(host_bytes, gpu=0, gpu_bytes=gpu_bytes, n_workers=cluster.n_workers, capability=capability)
