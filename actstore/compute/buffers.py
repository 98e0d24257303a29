"""Reuses the memory of large arrays that rows are read into, since fresh memory costs more than filling it does."""

import math
import weakref
from collections import deque

import numpy as np

_MAX_FREE_BUFFERS = 4  # a block in use, two being read, and one in between


class BufferPool:
    """Lends arrays to any thread. Their memory returns by itself, once nothing refers to them or to a view of them."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=_MAX_FREE_BUFFERS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype | type) -> np.ndarray:
        """Return an uninitialised array, as `np.empty` does, in memory that has been used before if possible."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            memory = self._free.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        if len(memory) < size:
            memory = np.empty(size, np.uint8)
        # Going through a memoryview makes `lent` the base of all its views, so it lives as long as any of them.
        # Otherwise NumPy would base them on `memory`, and the finalizer would run while they are still in use.
        lent = np.frombuffer(memory.data[:size], dtype)
        finalizer = weakref.finalize(lent, self._free.append, memory)
        finalizer.atexit = False
        return lent.reshape(shape)
