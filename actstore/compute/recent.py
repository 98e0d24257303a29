"""The latest few results of something costly."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class RecentCache:
    """Any thread may ask. Two that ask for the same new key both compute it."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._kept: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        found = self._kept.get(key)
        found = compute() if found is None else found
        with self._lock:
            self._kept.pop(key, None)
            self._kept = dict([*self._kept.items(), (key, found)][-self._most :])
        return found
