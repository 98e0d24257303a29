"""Copies rows on a CPU, with a fast path from float16 to float32. NumPy does that ten times more slowly."""

import numpy as np

from actstore.groups import runs_worth_copying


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


def copy_between(values: np.ndarray, rows: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
    """Do `out[targets] = values[rows]`, with slices where possible, since that statement copies each row twice."""
    if not len(rows):
        return
    if is_consecutive(targets):
        destination = out[targets[0] : targets[-1] + 1]
        if is_consecutive(rows):
            copy_rows(values[rows[0] : rows[-1] + 1], destination)
        elif values.dtype == out.dtype:
            values.take(rows, axis=0, out=destination, mode="clip")  # any other mode makes a buffer
        else:
            copy_rows(values[rows], destination)
        return
    runs = runs_worth_copying(rows, targets, values.shape[1])
    if runs is None:
        out[targets] = converted(values[rows], out.dtype)
    else:
        for source, target in runs:
            copy_rows(values[source], out[target])


def is_consecutive(numbers: np.ndarray) -> bool:
    """Tell whether each number is one more than the one before it."""
    return bool(numbers[-1] - numbers[0] == len(numbers) - 1 and (numbers[1:] > numbers[:-1]).all())
