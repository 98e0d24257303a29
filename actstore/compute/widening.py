"""Copies rows on a CPU, widening float16 on the way. NumPy does that one value at a time, ten times more slowly."""

import numpy as np


def copy_rows(values: np.ndarray, out: np.ndarray) -> None:
    is_widening = (values.dtype, out.dtype) == (np.float16, np.float32)
    if is_widening and values.size and out.flags.c_contiguous:
        import numkong

        numkong.astype(values, "float32", out=out)
    else:
        out[:] = values


def converted(values: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    if values.dtype == dtype:
        return values
    out = np.empty(values.shape, dtype)
    copy_rows(values, out)
    return out
