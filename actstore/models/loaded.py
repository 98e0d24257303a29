"""A model that is ready to run texts, and the one loop that runs its batches."""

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
    """One batch of some work, ready to be run."""

    run: Callable[[], object]
    n_tokens: int  # with padding, and with any copies of the batch that run together
    can_shrink: bool  # False for a single text

    @classmethod
    def of(cls, batch: Batch, run: Callable[[], object]) -> "PendingBatch":
        return cls(run, batch.ids.size, can_shrink=len(batch.ids) > 1 or batch.is_packed)


class LoadedModel:
    def __init__(self, runner: Runner, fingerprints: tuple[str, ...]) -> None:
        self.runner, self.fingerprints = runner, fingerprints
        self.compute_dtype = dtype_name(runner.dtype)
        self._most_batch_tokens = sys.maxsize
        self._one_run_at_a_time = threading.RLock()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around any use of its runner."""
        with self._one_run_at_a_time, without_cudnn_attention():
            yield

    def run_batches(self, steps_left: Callable[[int], Iterable[PendingBatch]], batch_tokens: int) -> None:
        """Run all the batches of some work. Every command does so here, so that all survive a lack of memory.

        `steps_left` cuts the work that is not yet done into batches of a given number of tokens. If one runs out of
        memory, it is called again with half as many.
        """
        with self.running():
            while not self._run_until_out_of_memory(steps_left, min(batch_tokens, self._most_batch_tokens)):
                torch.cuda.empty_cache()  # only now, since the error held on to the batch's tensors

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

    def _run_until_out_of_memory(self, steps_left: Callable[[int], Iterable[PendingBatch]], batch_tokens: int) -> bool:
        """Tell whether every step ran. If not, later batches will be smaller."""
        for step in steps_left(batch_tokens):
            try:
                step.run()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not step.can_shrink or batch_tokens == 1:
                    raise OutOfMemoryError(
                        f"Out of memory with a single text of {step.n_tokens:,} tokens. Offload weights with "
                        "--max-memory, or use shorter texts. An extraction can instead go under another --name, with "
                        "a smaller --max-length or --partition-rows."
                    ) from error
                self._most_batch_tokens = max(1, min(batch_tokens, 1 << (step.n_tokens - 1).bit_length()) // 2)
                notify(f"Out of memory: going on with --batch-tokens {self._most_batch_tokens}.")
                return False
        return True


OnProgress = Callable[[int], object]  # is told of each further batch's tokens


def require_finite(point: Point, values: np.ndarray) -> None:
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
