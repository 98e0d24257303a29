"""The memory that each process which runs a model will have, known before any is started."""

import sys
from collections import Counter
from dataclasses import dataclass, field

from actstore.compute import gpus
from actstore.compute.cluster import Cluster, count_local_workers, joined_cluster, local_gpus
from actstore.compute.memory import free_memory
from actstore.compute.nvidia import Capability
from actstore.compute.placement import Placement

UNLIMITED = sys.maxsize
FAST_BFLOAT16 = (8, 0)  # the compute capability from which GPUs have instructions for it: the A100's


@dataclass(frozen=True)
class Hardware:
    """What each process that runs a model can use."""

    host_bytes: int
    gpu: int | None = None  # as that process numbers it
    gpu_bytes: int = 0
    n_workers: int = 0  # 0 where it is this process
    poolable_gpus: dict[int, int] = field(default_factory=dict)  # those that this process could share a model over
    capability: Capability = (9, 0)  # of the oldest GPU. Where none can be asked, an H100 is assumed
    workers_per_gpu: int = 1


def survey(placement: Placement, *, assume_gpus: bool = False) -> Hardware:
    """`assume_gpus` takes `--gpus` at its word on a machine that has none, to cost a run from a login node."""
    with joined_cluster(placement, "torch") as cluster:
        if cluster:
            return _of_workers(cluster)
    if assume_gpus and placement.gpus not in (None, "none") and not gpus.count_gpus("torch"):
        return Hardware(UNLIMITED, 0, UNLIMITED, count_local_workers(placement, gpus.wanted_gpus(placement.gpus, 1)))
    chosen = local_gpus(placement, "torch")
    n_workers = count_local_workers(placement, chosen)
    host_bytes = free_memory() // max(n_workers, 1)
    if not chosen:
        return Hardware(host_bytes, n_workers=n_workers)
    free = gpus.free_gpu_memory(chosen)
    poolable = {} if placement.workers or len(chosen) < 2 else free
    capability = gpus.oldest_capability(chosen)
    if not n_workers:
        return Hardware(host_bytes, chosen[0], free[chosen[0]], 0, poolable, capability)
    workers_per_gpu = -(-n_workers // len(chosen))
    gpu_bytes = min(free.values()) // workers_per_gpu
    return Hardware(host_bytes, 0, gpu_bytes, n_workers, poolable, capability, workers_per_gpu)


def _of_workers(cluster: Cluster) -> Hardware:
    workers = cluster.client.scheduler_info(n_workers=-1)["workers"]
    on_host = Counter(worker["host"] for worker in workers.values())
    free = cluster.client.run(free_memory)
    host_bytes = min(
        min(free[address] // on_host[worker["host"]], worker["memory_limit"] or UNLIMITED)
        for address, worker in workers.items()
        if address in free
    )
    if cluster.gpu is None:
        return Hardware(host_bytes, n_workers=cluster.n_workers)
    gpu_bytes = min(memory[0] for memory in cluster.client.run(gpus.free_gpu_memory, [0]).values())
    capability = min(cluster.client.run(gpus.oldest_capability, [0]).values())
    return Hardware(host_bytes, 0, gpu_bytes, cluster.n_workers, capability=capability)
