"""Copies rows on a CPU, with a fast path from float16 to float32. NumPy does that ten times more slowly."""

import numpy as np


def copy_rows(values: np.ndarray, out: np.ndarray) -> None:
    """Do `out[:] = values`, converting to the dtype of `out`."""
    is_widening = (values.dtype, out.dtype) == (np.float16, np.float32)
    if is_widening and values.size and out.flags.c_contiguous:
        import numkong

        numkong.astype(values, "float32", out=out)
    else:
        out[:] = values


def converted(values: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """Return the values in this dtype. They are not copied if they already have it."""
    if values.dtype == dtype:
        return values
    out = np.empty(values.shape, dtype)
    copy_rows(values, out)
    return out
