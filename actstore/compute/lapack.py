"""The routines of SciPy's LAPACK and BLAS that NumPy lacks.

They are called through SciPy's C interface, since its Python wrappers hold the interpreter's lock and would stop
the jobs in other threads. Fortran reads a C-ordered matrix as its transpose.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """The lower factor. Entries above the diagonal are left as they were."""
    factor, info = np.array(matrix, np.float64, order="C"), np.zeros(1, np.intc)
    _call("dpotrf", "U", len(factor), factor, len(factor), info)
    if info[0]:
        raise np.linalg.LinAlgError("The matrix is not positive definite.")
    return factor


def times_upper(rows: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """`rows @ upper` for a triangular matrix, in float32, and written over `rows` where they are that."""
    rows, upper = np.ascontiguousarray(rows, np.float32), np.ascontiguousarray(upper, np.float32)
    _call(
        "strmm", "L", "L", "N", "N", len(upper), len(rows), np.ones(1, np.float32), upper, len(upper), rows, len(upper)
    )
    return rows


def eigen(matrix: np.ndarray, vectors: int) -> tuple[np.ndarray, np.ndarray]:
    """All eigenvalues and, as rows, the leading eigenvectors, from one reduction to a tridiagonal matrix."""
    from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal

    size, reflectors, info = len(matrix), np.array(matrix, np.float64, order="C"), np.zeros(1, np.intc)
    diagonal, beside, scales, work = np.empty(size), np.empty(size), np.empty(size), np.empty(64 * size)
    _call("dsytrd", "L", size, reflectors, size, diagonal, beside, scales, work, len(work), info)
    values = eigvalsh_tridiagonal(diagonal, beside[:-1], lapack_driver="sterf")[::-1]
    if not vectors:
        return values, np.zeros((0, size))
    leading = eigh_tridiagonal(diagonal, beside[:-1], select="i", select_range=(size - vectors, size - 1))[1]
    leading = np.array(leading.T[::-1], order="C")
    _call("dormtr", "L", "L", "N", size, vectors, reflectors, size, scales, leading, size, work, len(work), info)
    return values, leading


def _call(name: str, *arguments: str | int | np.ndarray) -> None:
    def pointer(argument: str | int | np.ndarray) -> Any:
        if isinstance(argument, np.ndarray):
            return ctypes.c_void_p(argument.ctypes.data)
        return argument.encode() if isinstance(argument, str) else ctypes.byref(ctypes.c_int(argument))

    _routine(name)(*map(pointer, arguments))


@cache
def _routine(name: str) -> Any:
    from scipy.linalg import cython_blas, cython_lapack

    capsule = {**cython_blas.__pyx_capi__, **cython_lapack.__pyx_capi__}[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.CFUNCTYPE(None)(address_of(capsule, name_of(capsule)))
