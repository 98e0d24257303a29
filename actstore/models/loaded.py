"""Holds a model that is ready to run texts, and the one loop that runs its batches and survives a lack of memory."""

import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from actstore.compute.memory import OutOfMemoryError, is_out_of_memory
from actstore.messages import ActstoreError, notify
from actstore.models.backends.runner import Runner
from actstore.models.kernels import without_cudnn_attention
from actstore.models.structure.classes import dtype_name
from actstore.models.text.batching import Batch
from actstore.points import Point


class PendingBatch(NamedTuple):
    """One batch of some work, as a function that runs it."""

    run: Callable[[], object]
    n_tokens: int  # with padding, and with any copies of the batch that run together
    can_shrink: bool  # False for a single text

    @classmethod
    def of(cls, batch: Batch, run: Callable[[], object]) -> "PendingBatch":
        """Pair a batch with the function that runs it. It can shrink if it holds more than one text."""
        return cls(run, batch.ids.size, can_shrink=len(batch.ids) > 1 or batch.is_packed)


class LoadedModel:
    """A backend's runner with the fingerprints of its weights. One thread at a time may run it."""

    def __init__(self, runner: Runner, fingerprints: tuple[str, ...]) -> None:
        self.runner = runner
        self.fingerprints = fingerprints
        self.compute_dtype = dtype_name(runner.dtype)
        self._most_batch_tokens = sys.maxsize  # lowered for good once a batch has run out of memory
        self._one_run_at_a_time = threading.RLock()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep other threads out, and cuDNN's attention off. Every use of the runner must be inside this."""
        with self._one_run_at_a_time, without_cudnn_attention():
            yield

    def run_batches(self, batches_left: Callable[[int], Iterable[PendingBatch]], batch_tokens: int) -> None:
        """Run all the batches of some work. Every command does so here, so that all survive a lack of memory.

        `batches_left` cuts the work that is not yet done into batches of a given number of tokens. If one runs out of
        memory, it is called again with half as many.
        """
        with self.running():
            while not self._run_until_out_of_memory(batches_left, min(batch_tokens, self._most_batch_tokens)):
                torch.cuda.empty_cache()  # only now, since the error held on to the batch's tensors

    def capture(self, batch: Batch, points: Collection[Point]) -> dict[Point, np.ndarray]:
        """Run one small batch, and return each point's `(tokens, width)` float32 values, without padding.

        Refuse a point that the model never computes, that is not one vector for each token, or that is not finite.
        """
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
        missing = set(points) - set(values)
        if missing:
            component, layer = min(missing)
            raise ActstoreError(f"This model never computes {component} at layer {layer}.")
        for point in sorted(values, key=lambda point: point[1]):
            require_finite(point, values[point])
        return values

    def _run_until_out_of_memory(
        self, batches_left: Callable[[int], Iterable[PendingBatch]], batch_tokens: int
    ) -> bool:
        """Run the remaining batches, and return True if all of them ran.

        If one runs out of memory, halve the size of later batches and return False, or raise if it cannot shrink.
        """
        for pending in batches_left(batch_tokens):
            try:
                pending.run()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not pending.can_shrink or batch_tokens == 1:
                    raise OutOfMemoryError(
                        f"Out of memory with a single text of {pending.n_tokens:,} tokens. Offload weights with "
                        "--max-memory, or use shorter texts. An extraction can instead go under another --name, with "
                        "a smaller --max-length or --partition-rows."
                    ) from error
                next_power_of_two = 1 << (pending.n_tokens - 1).bit_length()
                self._most_batch_tokens = max(1, min(batch_tokens, next_power_of_two) // 2)
                notify(f"Out of memory: going on with --batch-tokens {self._most_batch_tokens}.")
                return False
        return True


OnProgress = Callable[[int], object]  # is called after each batch, with its number of tokens


def require_finite(point: Point, values: np.ndarray) -> None:
    """Refuse a point's values if they hold NaN or infinity, with advice on the likely cause."""
    component, layer = point
    if np.isnan(values).any():
        raise ActstoreError(
            f"{component} layer {layer} holds NaN. Check the model's weights, or try --compute-dtype float32."
        )
    if np.isinf(values).any():
        raise ActstoreError(
            f"{component} layer {layer} overflows: float16 ends at 65,504. "
            "Use --dtype float32 and a --compute-dtype other than float16, under a new --name if any of it is stored."
        )
