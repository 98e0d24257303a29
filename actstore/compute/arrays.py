"""Puts NumPy and CuPy behind one interface, so that numerical code is written once for the CPU and the GPU."""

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

Array = Any  # a NumPy or CuPy array, which lives where its backend computes
# Wider products and factorisations go in panels: at 16,384 columns OpenBLAS's threaded AVX-512 code crashes.
WIDEST_SYMMETRIC = 4096
JOBS_PER_GPU = 2  # in one process, so that one job's copies overlap the other's arithmetic
_SHARE_FOR_ROWS = 0.7  # of a GPU's free memory, for the rows of all the jobs on it together
# Float32 is used on a GPU whose float64 is more than this many times slower than its float32.
# The ratio is 2 on an H100, and 32 or 64 on a T4, an L40S or an RTX 4090.
_MAX_FLOAT64_SLOWDOWN = 4
# The error of a block's float32 product, as a share of the product of its two columns' lengths.
# BLAS on a CPU sums a few hundred terms at a time. cuBLAS may sum a block's 4,096 in a row.
_CPU_ROUNDING = 1e-7
_GPU_ROUNDING = 1e-6


@dataclass(frozen=True)
class ArrayBackend:
    """An array namespace, and the few operations that NumPy and CuPy spell differently."""

    xp: Any
    """`numpy` or `cupy`."""
    sparse: Any
    """`scipy.sparse` or `cupyx.scipy.sparse`."""
    to_host: Callable[[Array], np.ndarray]
    solve_triangular: Callable[..., Array]
    eigen: Callable[[Array, int], tuple[np.ndarray, np.ndarray]]
    """Returns a symmetric matrix's eigenvalues and its `n` leading eigenvectors as rows, largest first, on the host."""
    cholesky: Callable[[Array], Array]
    """Returns the lower Cholesky factor. The entries above its diagonal may hold anything."""
    times_upper: Callable[[Array, Array], Array]
    """Multiplies float32 rows by an upper triangular matrix. It may write over the rows."""
    on_gpu: bool
    host_buffer: Callable[[tuple[int, int], np.dtype], np.ndarray] = np.empty
    """Allocates host memory for rows on their way to the device. Any thread may call it."""
    bytes_for_rows: Callable[[], float] | None = None
    """Returns how much GPU memory this job may fill with rows. It is None on the CPU."""
    prefers_float32: bool = True
    """Whether float32 products are enough faster than float64 ones to be worth their rounding."""
    float32_rounding: float = _CPU_ROUNDING
    """The likely relative error of a block's float32 product."""

    def can_keep(self, size: int, most_on_host: int) -> bool:
        """Tell whether `size` bytes of rows may stay in memory, instead of being read again.

        On the CPU the limit is `most_on_host`. On a GPU it is this job's share of the free memory.
        """
        if self.bytes_for_rows:
            return size <= self.bytes_for_rows()
        return size <= most_on_host


class _GpuJob(NamedTuple):
    """The job that is running in this thread: how many jobs share its GPU, and what to do when it ends."""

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
    return _SHARE_FOR_ROWS / (job.n_jobs_on_gpu if job else JOBS_PER_GPU)


def on_host(values: Any) -> np.ndarray:
    """Convert a user's array to NumPy. A PyTorch tensor, on any device, becomes float32."""
    return np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values)


@contextmanager
def array_backend(gpu: int | None) -> Iterator[ArrayBackend]:
    """Yield CuPy on the GPU with this number, or NumPy for None. Arrays on a GPU must not outlive the block."""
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
    """Tell whether a CuPy device's float64 is so slow that products should be made in float32."""
    if os.environ.get("CUPY_TF32", "0") != "0":  # float32 products then keep only ten bits
        return False
    return bool(device.attributes["SingleToDoublePrecisionPerfRatio"] > _MAX_FLOAT64_SLOWDOWN)


def _solve_triangular(matrix: np.ndarray, right: np.ndarray, **options: Any) -> np.ndarray:
    import scipy.linalg

    return scipy.linalg.solve_triangular(matrix, right, check_finite=False, **options)


def _eigen(
    xp: Any, to_host: Callable[[Array], np.ndarray], matrix: Array, n_vectors: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a symmetric matrix's `(n,)` eigenvalues and `(n_vectors, n)` eigenvectors, largest first, on the host."""
    if not n_vectors:
        return to_host(xp.linalg.eigvalsh(matrix))[::-1], np.zeros((0, len(matrix)))
    values, columns = xp.linalg.eigh(matrix)  # smallest first
    leading = to_host(columns[:, -n_vectors:]).T
    return to_host(values)[::-1], leading[::-1].copy()
