"""A model that is ready to run texts, and hands what it computes to a sink."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Protocol

import numpy as np
import torch

from actstore.compute.memory import OutOfMemoryError, is_out_of_memory
from actstore.messages import ActstoreError, notify
from actstore.models.backends.runner import Emit, Runner
from actstore.models.classes import dtype_name
from actstore.models.kernels import without_cudnn_attention
from actstore.models.text.batching import Batch, Batching
from actstore.models.text.windows import Window
from actstore.points import Point


class Sink(Protocol):
    def open_batch(self, batch: Batch) -> tuple[Collection[Point], Emit]:
        """The points that it wants of this batch, and what to call with each one's `(rows, length, ...)` values."""

    def close_batch(self, batch: Batch) -> None: ...


class BatchTooLargeError(Exception):
    """The run was cut short in the middle of a batch. The next one has smaller batches."""


class LoadedModel:
    def __init__(self, runner: Runner, fingerprints: tuple[str, ...]) -> None:
        self.runner, self.fingerprints = runner, fingerprints
        self.compute_dtype = dtype_name(runner.dtype)
        self._most_batch_tokens: int | None = None
        self._one_run_at_a_time = threading.RLock()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around any use of its runner."""
        with self._one_run_at_a_time, without_cudnn_attention():
            yield

    def run(self, lots: Iterable[Sequence[Window]], batching: Batching, sink: Sink) -> None:
        """No batch mixes the windows of two lots."""
        with self.running():
            tokens = min(batching.batch_tokens, self._most_batch_tokens or batching.batch_tokens)
            for batch in chain.from_iterable(map(replace(batching, batch_tokens=tokens).batches, lots)):
                try:
                    points, emit = sink.open_batch(batch)
                    if points:
                        self.runner.run(batch, points, emit)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    raise self._smaller_batches(batch, tokens) from error
                sink.close_batch(batch)

    def capture(self, batch: Batch, points: Collection[Point]) -> dict[Point, np.ndarray]:
        """Each point's `(tokens, width)` float32 values for one small batch, without padding."""
        values: dict[Point, np.ndarray] = {}

        def keep(point: Point, tensor: torch.Tensor) -> None:
            if tensor.ndim < 3 or tensor.shape[:2] != batch.ids.shape:
                raise ActstoreError(
                    f"{point[0]} has shape {tuple(tensor.shape)} for {batch.ids.shape} tokens, "
                    "so it is not one vector per token and cannot be stored."
                )
            values[point] = tensor.flatten(2).float().cpu().numpy()[batch.segments >= 0]

        with self.running():
            self.runner.run(batch, sorted(points), keep)
        if unseen := sorted(set(points) - set(values)):
            raise ActstoreError(f"This model never computes {unseen[0][0]} at layer {unseen[0][1]}.")
        for point in sorted(values, key=lambda point: point[1]):
            require_finite(point, values[point])
        return values

    def _smaller_batches(self, batch: Batch, tokens: int) -> Exception:
        if len(batch.ids) == 1 and not batch.is_packed:
            return OutOfMemoryError(
                f"Out of memory with a single text of {batch.n_tokens:,} tokens. Offload weights with --max-memory, "
                "or extract under another --name with a smaller --max-length or --partition-rows."
            )
        self._most_batch_tokens = min(tokens, 1 << (batch.ids.size - 1).bit_length()) // 2
        notify(f"Out of memory: going on with --batch-tokens {self._most_batch_tokens}.")
        return BatchTooLargeError()


Advance = Callable[[int], object]  # is told of each further batch's tokens


def require_finite(point: Point, values: np.ndarray) -> None:
    component, layer = point
    if np.isnan(values).any():
        raise ActstoreError(
            f"{component} layer {layer} holds NaN. Check the model's weights, or try --compute-dtype float32."
        )
    if np.isinf(values).any():
        raise ActstoreError(
            f"{component} layer {layer} overflows: float16 ends at 65,504. "
            "Use --dtype float32, and a --compute-dtype other than float16."
        )
