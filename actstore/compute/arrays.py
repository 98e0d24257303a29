"""NumPy or CuPy behind one interface, so that numerical code is written once."""

import operator
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from actstore.compute import lapack

Array = Any  # lives where its backend computes
# Wider products and factorisations go in panels: at 16,384 columns OpenBLAS's threaded AVX-512 code crashes.
WIDEST_SYMMETRIC = 4096
JOBS_PER_GPU = 2  # in one process, so that one job's copies overlap the other's arithmetic
_KEPT_SHARE = 0.7  # of a GPU's free memory, for the rows of all the jobs on it together
_SLOWEST_FAST_FLOAT64 = 4  # times the time of float32. It is 2 on an H100, and 32 or 64 on a T4, an L40S or an RTX 4090
# The error of a block's float32 product, as a share of the product of its two columns' lengths.
# BLAS on a CPU sums a few hundred terms at a time. cuBLAS may sum a block's 4,096 in a row.
_CPU_ROUNDING = 1e-7
_GPU_ROUNDING = 1e-6


@dataclass(frozen=True)
class ArrayBackend:
    """An array namespace, and the few operations that NumPy and CuPy spell differently."""

    xp: Any
    sparse: Any
    to_host: Callable[[Array], np.ndarray]
    solve_triangular: Callable[..., Array]
    eigen: Callable[[Array, int], tuple[np.ndarray, np.ndarray]]
    """A symmetric matrix's eigenvalues and, as rows, so many of its eigenvectors: on the host, largest first."""
    cholesky: Callable[[Array], Array]
    """The lower factor, with anything above its diagonal."""
    times_upper: Callable[[Array, Array], Array]
    """Float32 rows, which it may write over, times a triangular matrix."""
    on_gpu: bool
    host_buffer: Callable[[tuple[int, int], np.dtype], np.ndarray] = np.empty
    """For rows on their way to the device. Any thread may ask."""
    bytes_for_rows: Callable[[], float] | None = None
    """How much of a GPU's memory this job may fill with rows."""
    prefers_float32: bool = True
    """Whether float32 products are enough faster than float64 ones to be worth their rounding."""
    float32_rounding: float = _CPU_ROUNDING

    def can_keep(self, size: int, most_on_host: int) -> bool:
        """Whether rows of so many bytes may stay where they are computed on, instead of being read again."""
        return size <= (self.bytes_for_rows() if self.bytes_for_rows else most_on_host)


class _GpuJob(NamedTuple):
    n_jobs_on_gpu: int
    cleanup: ExitStack


_current_job: ContextVar[_GpuJob] = ContextVar("current_job")


@contextmanager
def gpu_job(n_jobs_on_gpu: int) -> Iterator[None]:
    """Wrap a whole job, so that its GPU memory is released once it has returned and its arrays are gone."""
    with ExitStack() as cleanup:
        token = _current_job.set(_GpuJob(n_jobs_on_gpu, cleanup))
        cleanup.callback(_current_job.reset, token)
        yield


def kept_share() -> float:
    """Return the share of its GPU's free memory that the running job may fill with rows."""
    job = _current_job.get(None)
    return _KEPT_SHARE / (job.n_jobs_on_gpu if job else JOBS_PER_GPU)


def on_host(values: Any) -> np.ndarray:
    """A user's array, which may be a PyTorch tensor on any device."""
    return np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values)


@contextmanager
def array_backend(gpu: int | None) -> Iterator[ArrayBackend]:
    """CuPy on a GPU, or NumPy for None. Device arrays must not outlive the block."""
    if gpu is None:
        import scipy.sparse

        yield ArrayBackend(
            np,
            scipy.sparse,
            np.asarray,
            _solve_triangular,
            lapack.eigen,
            lapack.cholesky,
            lapack.times_upper,
            on_gpu=False,
        )
        return
    import cupy
    import cupyx
    import cupyx.scipy.linalg
    import cupyx.scipy.sparse

    def pinned(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        # From a pool, and copied to the device without the staging that other memory needs.
        with cupy.cuda.Device(gpu):
            return cupyx.empty_pinned(shape, dtype)

    def release_memory(stream: Any) -> None:
        with cupy.cuda.Device(gpu):
            cupy.get_default_memory_pool().free_all_blocks(stream)  # the pool keeps memory per device and stream

    # A stream per job lets one job's copies overlap another's arithmetic.
    # CuPy ignores a failed factorisation unless asked to raise.
    with cupy.cuda.Device(gpu), cupy.cuda.Stream() as stream, cupyx.errstate(linalg="raise"), ExitStack() as leaving:
        job = _current_job.get(None)
        cleanup = job.cleanup if job else leaving
        cleanup.callback(release_memory, stream)
        yield ArrayBackend(
            cupy,
            cupyx.scipy.sparse,
            cupy.asnumpy,
            cupyx.scipy.linalg.solve_triangular,
            partial(_eigen, cupy, cupy.asnumpy),
            cupy.linalg.cholesky,
            operator.matmul,
            on_gpu=True,
            host_buffer=pinned,
            bytes_for_rows=lambda: kept_share() * cupy.cuda.Device(gpu).mem_info[0],
            prefers_float32=_prefers_float32(cupy.cuda.Device(gpu)),
            float32_rounding=_GPU_ROUNDING,
        )


def _prefers_float32(device: Any) -> bool:
    if os.environ.get("CUPY_TF32", "0") != "0":  # float32 products then keep only ten bits
        return False
    return bool(device.attributes["SingleToDoublePrecisionPerfRatio"] > _SLOWEST_FAST_FLOAT64)


def _solve_triangular(matrix: np.ndarray, right: np.ndarray, **options: Any) -> np.ndarray:
    import scipy.linalg

    return scipy.linalg.solve_triangular(matrix, right, check_finite=False, **options)


def _eigen(
    xp: Any, to_host: Callable[[Array], np.ndarray], matrix: Array, vectors: int
) -> tuple[np.ndarray, np.ndarray]:
    if not vectors:
        return to_host(xp.linalg.eigvalsh(matrix))[::-1], np.zeros((0, len(matrix)))
    values, columns = xp.linalg.eigh(matrix)
    return to_host(values)[::-1], to_host(columns[:, -vectors:]).T[::-1].copy()
