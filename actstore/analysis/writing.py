"""Writes the output of finished jobs to a results folder, and gathers that of quick jobs into batches."""

import math
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import pandas as pd

from actstore.analysis.base import Output
from actstore.results.folder import ResultsFolder
from actstore.results.saved import save_all

BATCH_SECONDS = 1.0


def write_outputs(folder: ResultsFolder, *outputs: Output) -> None:
    """Write outputs to the folder as one batch. Files go first, because a result counts as done once it has rows."""
    files = [file for output in outputs for file in output.files]
    if files:
        with folder.lock:
            save_all([file._replace(path=folder.path / file.path) for file in files])
    parts_by_table: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for output in outputs:
        for name, parts in output.tables.items():
            parts_by_table[name] += parts
    if parts_by_table:
        folder.add(**{name: pd.concat(parts, ignore_index=True) for name, parts in parts_by_table.items()})


class OutputWriter:
    """Writes each output at once, unless another was written within `BATCH_SECONDS`.

    It then waits that long for others to join it. A thread keeps the time, so a slow job that follows cannot hold it
    back. Whatever still waits is written when the block ends, even if it raises.
    """

    def __init__(self, folder: ResultsFolder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._waiting: list[Output] = []
        self._last_write = -math.inf
        self._is_closing = threading.Event()
        self._thread = ThreadPoolExecutor(1, "actstore-results")
        self._batch: Future[None] | None = None  # the latest write that the thread was given

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing.set()
        self._thread.shutdown()
        self._finish_batch()

    def add(self, output: Output) -> None:
        """Write an output, or put it in the next batch. Raise any error of the batch before."""
        with self._lock:
            if self._waiting:
                self._waiting.append(output)
                return
        self._finish_batch()
        self._waiting.append(output)
        if time.monotonic() - self._last_write > BATCH_SECONDS:
            self._write_waiting()
        else:
            self._batch = self._thread.submit(self._write_after_pause)

    def _finish_batch(self) -> None:
        if self._batch:
            self._batch.result()

    def _write_after_pause(self) -> None:
        self._is_closing.wait(BATCH_SECONDS)
        self._write_waiting()

    def _write_waiting(self) -> None:
        with self._lock:
            outputs = self._waiting
            self._waiting = []
        write_outputs(self._folder, *outputs)
        self._last_write = time.monotonic()
