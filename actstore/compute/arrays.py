"""NumPy or CuPy behind one interface, so that numerical code is written once."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from actstore.compute import lapack

Array = Any  # lives where its backend computes
# Wider products and factorisations go in panels: at 16,384 columns OpenBLAS's threaded AVX-512 code crashes.
WIDEST_SYMMETRIC = 4096
KEPT_SHARE = 0.35  # of a GPU's free memory, since two jobs share one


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
    free_bytes: Callable[[], int] | None = None

    def can_keep(self, size: int, most_on_host: int) -> bool:
        """Whether rows of so many bytes may stay where they are computed on, instead of being read again."""
        return size <= (KEPT_SHARE * self.free_bytes() if self.free_bytes else most_on_host)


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

    # A stream per job lets one job's copies overlap another's arithmetic.
    # CuPy ignores a failed factorisation unless asked to raise.
    with cupy.cuda.Device(gpu), cupy.cuda.Stream() as stream, cupyx.errstate(linalg="raise"), ExitStack() as leaving:
        leaving.callback(cupy.get_default_memory_pool().free_all_blocks, stream)  # the pool keeps memory per stream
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
            free_bytes=lambda: cupy.cuda.Device(gpu).mem_info[0],
        )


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
