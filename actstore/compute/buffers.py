"""Large arrays that are used again, since fresh memory costs more than filling it does."""

import math
import weakref
from collections import deque

import numpy as np

_MOST_KEPT = 4  # a block in use, two being read, and one in between


class BufferPool:
    """An array's memory comes back once nothing refers to it or to a view of it. Any thread may ask."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=_MOST_KEPT)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype | type) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            memory = self._free.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        if len(memory) < size:
            memory = np.empty(size, np.uint8)
        # Through a memoryview, or NumPy would make every view point past this array.
        lent = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(lent, self._free.append, memory).atexit = False
        return lent.reshape(shape)
