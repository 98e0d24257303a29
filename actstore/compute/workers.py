"""Starts Dask worker processes on this machine, each with its own GPUs and its share of the cores."""

import logging
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask

from actstore.compute.cores import limit_in
from actstore.messages import ActstoreError

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


@contextmanager
def local_workers(devices: list[str], cores: int, threads: int) -> Iterator[Any]:
    """Start a worker for each entry of `devices`, which becomes its CUDA_VISIBLE_DEVICES, and yield their client.

    `cores` limits each worker's numerical libraries, and `threads` is the number of tasks that it runs at once.
    """
    from distributed import Client, Nanny, Scheduler, SpecCluster

    if multiprocessing.current_process().daemon:
        raise ActstoreError("A worker of a multiprocessing pool cannot start workers. Leave out `workers` and `gpus`.")
    options = {"nthreads": threads, "memory_limit": 0, "host": "127.0.0.1", "silence_logs": logging.CRITICAL}
    workers = {
        index: {"cls": Nanny, "options": {**options, "env": {"CUDA_VISIBLE_DEVICES": device}}}
        for index, device in enumerate(devices)
    }
    scheduler = {"cls": Scheduler, "options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}}
    # BLAS reads its thread count when it loads, which is before a worker's own `env` applies.
    thread_counts = {name: min(cores, limit_in(name) or cores) for name in _THREAD_VARIABLES}
    spawn_environment = {**dask.config.get("distributed.nanny.pre-spawn-environ"), **thread_counts}
    with (
        _restoring_environment([*spawn_environment, "PYTHONHASHSEED", "__DASK_PARENT_PID"]),
        dask.config.set({"distributed.nanny.pre-spawn-environ": spawn_environment}),
        SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.wait_for_workers(len(devices))
        yield client


@contextmanager
def _restoring_environment(names: list[str]) -> Iterator[None]:
    """Unset these environment variables within the block, and afterwards put back the values that they had.

    Dask's nannies set them in their parent process too, and leave them there.
    """
    before = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
