"""Caches the most recently used results of something costly."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class RecentCache:
    """A least-recently-used cache of `most` values. Any thread may use it."""

    def __init__(self, most: int) -> None:
        self._max_size = most
        self._lock = threading.Lock()
        self._values: dict[Hashable, Any] = {}  # the least recently used comes first

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the cached value, or else call `compute` for it. Two threads that miss the same key both call it."""
        value = self._values.get(key)
        if value is None:
            value = compute()
        with self._lock:
            self._values.pop(key, None)
            items = [*self._values.items(), (key, value)]
            self._values = dict(items[-self._max_size :])
        return value
