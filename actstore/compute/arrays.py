"""NumPy or CuPy behind one interface, so that numerical code is written once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

Array = Any  # lives where its backend computes
# Wider products and factorisations go in panels: at 16,384 columns OpenBLAS's threaded AVX-512 code crashes.
WIDEST_SYMMETRIC = 4096


@dataclass(frozen=True)
class ArrayBackend:
    """An array namespace, and the few operations that NumPy and CuPy spell differently."""

    xp: Any
    sparse: Any
    to_host: Callable[[Array], np.ndarray]
    solve_triangular: Callable[..., Array]
    eigen: Callable[[Array, int], tuple[np.ndarray, np.ndarray]]
    """A symmetric matrix's eigenvalues and, as rows, so many of its eigenvectors: on the host, largest first."""
    on_gpu: bool


@contextmanager
def array_backend(gpu: int | None) -> Iterator[ArrayBackend]:
    """CuPy on a GPU, or NumPy for None. Device arrays must not outlive the block."""
    if gpu is None:
        import scipy.sparse

        yield ArrayBackend(
            np, scipy.sparse, np.asarray, _solve_triangular, partial(_eigen, np, np.asarray), on_gpu=False
        )
        return
    import cupy
    import cupyx
    import cupyx.scipy.linalg
    import cupyx.scipy.sparse

    # A stream per job lets one job's copies overlap another's arithmetic.
    # CuPy ignores a failed factorisation unless asked to raise.
    with cupy.cuda.Device(gpu), cupy.cuda.Stream() as stream, cupyx.errstate(linalg="raise"):
        yield ArrayBackend(
            cupy,
            cupyx.scipy.sparse,
            cupy.asnumpy,
            cupyx.scipy.linalg.solve_triangular,
            partial(_eigen, cupy, cupy.asnumpy),
            on_gpu=True,
        )
        cupy.get_default_memory_pool().free_all_blocks(stream)  # the pool keeps memory per stream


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
