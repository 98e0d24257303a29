"""Calls the routines of SciPy's LAPACK and BLAS that NumPy lacks, for the CPU's array backend.

They are called through SciPy's C interface, since its Python wrappers hold the interpreter's lock and would stop
the jobs in other threads. Fortran reads a C-ordered matrix as its transpose.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of a matrix, in float64. Entries above the diagonal are left as they were."""
    factor = np.array(matrix, np.float64, order="C")
    info = np.zeros(1, np.intc)
    _call("dpotrf", "U", len(factor), factor, len(factor), info)  # Fortran's upper triangle is our lower one
    if info[0]:
        raise np.linalg.LinAlgError("The matrix is not positive definite.")
    return factor


def times_upper(rows: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return `rows @ upper` in float32, for `(n, d)` rows and a `(d, d)` upper triangular matrix.

    If `rows` is already contiguous float32, the result is written over it.
    """
    rows = np.ascontiguousarray(rows, np.float32)
    upper = np.ascontiguousarray(upper, np.float32)
    width = len(upper)
    alpha = np.ones(1, np.float32)
    # Fortran sees both transposed, so it multiplies from the left by a lower triangular matrix.
    _call("strmm", "L", "L", "N", "N", width, len(rows), alpha, upper, width, rows, width)
    return rows


def eigen(matrix: np.ndarray, n_vectors: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a symmetric matrix's `(n,)` eigenvalues and its `(n_vectors, n)` leading eigenvectors, largest first.

    The matrix is reduced to tridiagonal form once, by Householder reflections. That form gives all the eigenvalues
    cheaply, and only the eigenvectors that are asked for are computed and reflected back.
    """
    from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal

    size = len(matrix)
    reflectors = np.array(matrix, np.float64, order="C")  # which `dsytrd` writes over the matrix
    diagonal = np.empty(size)
    off_diagonal = np.empty(size)
    tau = np.empty(size)  # the reflectors' scale factors
    work = np.empty(64 * size)
    info = np.zeros(1, np.intc)
    _call("dsytrd", "L", size, reflectors, size, diagonal, off_diagonal, tau, work, len(work), info)
    values = eigvalsh_tridiagonal(diagonal, off_diagonal[:-1], lapack_driver="sterf")[::-1]
    if not n_vectors:
        return values, np.zeros((0, size))
    _, columns = eigh_tridiagonal(diagonal, off_diagonal[:-1], select="i", select_range=(size - n_vectors, size - 1))
    leading = np.array(columns.T[::-1], order="C")
    _call("dormtr", "L", "L", "N", size, n_vectors, reflectors, size, tau, leading, size, work, len(work), info)
    return values, leading


def _call(name: str, *arguments: str | int | np.ndarray) -> None:
    """Call a Fortran routine, which takes every argument by pointer and writes its results into the arrays."""

    def pointer(argument: str | int | np.ndarray) -> Any:
        if isinstance(argument, np.ndarray):
            return ctypes.c_void_p(argument.ctypes.data)
        if isinstance(argument, str):
            return argument.encode()
        return ctypes.byref(ctypes.c_int(argument))

    _routine(name)(*map(pointer, arguments))


@cache
def _routine(name: str) -> Any:
    """Return a routine as a ctypes function, from the pointer that SciPy exports for Cython in a capsule."""
    from scipy.linalg import cython_blas, cython_lapack

    capsule = {**cython_blas.__pyx_capi__, **cython_lapack.__pyx_capi__}[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.CFUNCTYPE(None)(address_of(capsule, name_of(capsule)))
