"""Runs independent jobs as one Dask graph."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import dask
import psutil
from dask.callbacks import Callback
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

from actstore.compute.progress import progress_bar

T = TypeVar("T")
_MOST_JOBS_AT_ONCE = 8


def run_jobs(description: str, jobs: Sequence[Callable[[], T]], *, bytes_per_job: int, on_gpu: bool) -> list[T]:
    """Each job's result, in order. Jobs share this process's cores, unless the caller has a Dask client open."""
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded before threads can be limited)

    # Several jobs with few BLAS threads each beat one with many: reading and bookkeeping overlap with arithmetic.
    fit_in_memory = psutil.virtual_memory().available // 2 // bytes_per_job
    at_once = max(1, min(len(jobs), 2 if on_gpu else CPU_COUNT, _MOST_JOBS_AT_ONCE, fit_in_memory))
    tasks = [dask.delayed(_call, pure=False)(dask.delayed(job, traverse=False, pure=False)) for job in jobs]
    with progress_bar(description, len(jobs), "layers") as bar:

        def advance(*_: Any) -> None:
            bar.update()

        with threadpool_limits(max(1, CPU_COUNT // at_once), user_api="blas"), Callback(posttask=advance):
            return list(dask.compute(*tasks, num_workers=at_once))


def _call(job: Callable[[], T]) -> T:
    return job()
