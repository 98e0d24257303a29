"""Computes partitions: runs their texts, gathers rows on the device, and writes them in the background."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch

from actstore.extract.backends.runner import Emit, Runner
from actstore.extract.batching import Batch, Batching
from actstore.extract.trial import not_finite
from actstore.extract.windows import Window
from actstore.messages import ActstoreError, notify
from actstore.query.groups import Groups
from actstore.store.files import Files
from actstore.store.plan import ModelPlan
from actstore.store.records import Point
from actstore.store.writer import write_partition


@dataclass(frozen=True)
class PartitionTask:
    partition: int
    points: list[Point]
    rows: Groups  # the tokens that make each row
    windows: Sequence[Window]

    @property
    def n_tokens(self) -> int:
        return sum(map(len, self.windows))


class PartitionRows:
    """A partition's rows while they are gathered."""

    def __init__(self, plan: ModelPlan, task: PartitionTask) -> None:
        self._plan, self._task, self._sizes = plan, task, task.rows.sizes
        self._pool = plan.recipe.pool if self._sizes.max() > 1 else None
        order = np.argsort(task.rows.members, kind="stable")
        self._tokens, self._rows = task.rows.members[order], task.rows.owners[order]
        self._buffers: dict[Point, torch.Tensor] = {}

    def collector(self, batch: Batch) -> Emit:
        """Copies values at once, since the model may go on to change them in place."""
        tokens = batch.tokens.ravel()
        matches = Groups.of_ranges(*(np.searchsorted(self._tokens, tokens, side) for side in ("left", "right")))
        on_host = torch.as_tensor(np.stack([matches.owners, self._rows[matches.members]]))
        by_device: dict[torch.device, torch.Tensor] = {}

        def collect(point: Point, values: torch.Tensor) -> None:
            if values.device not in by_device:
                by_device[values.device] = on_host.to(values.device)
            places, rows = by_device[values.device]
            buffer = self._buffer(point, values.device)
            picked = values.reshape(len(tokens), -1).index_select(0, places).to(buffer.dtype)
            if self._pool == "mean":
                buffer.index_add_(0, rows, picked)
            elif self._pool == "max":
                buffer.scatter_reduce_(0, rows[:, None].expand_as(picked), picked, "amax")
            else:
                buffer.index_copy_(0, rows, picked)

        return collect

    def write(self, files: Files) -> None:
        plan, task = self._plan, self._task
        write_partition(files, plan, task.partition, self._finish() if task.windows else _no_tokens(plan, task))

    def _finish(self) -> dict[Point, np.ndarray]:
        """Host arrays in the stored dtype, with NaN for rows that have no token. Refuses any other NaN or infinity."""
        finished = {}
        for component, layer in sorted(self._buffers, key=lambda point: point[1]):
            values = self._buffers.pop((component, layer)).cpu().numpy()
            if self._pool == "mean":
                values /= np.maximum(self._sizes, 1).astype(np.float32)[:, None]
            values[self._sizes == 0] = 0
            with np.errstate(over="ignore"):
                values = values.astype(self._plan.components[component].dtype, copy=False)
            if not all_finite(values):
                raise not_finite(component, layer, bool(np.isnan(values).any()))
            values[self._sizes == 0] = np.nan
            finished[component, layer] = values
        return finished

    def _buffer(self, point: Point, device: torch.device) -> torch.Tensor:
        if point not in self._buffers:
            component = self._plan.components[point[0]]
            shape, dtype = (len(self._sizes), component.width), "float32" if self._pool else component.dtype
            if device.type == "cpu":
                buffer = torch.from_numpy(np.empty(shape, dtype))  # NumPy asks for huge pages, so fewer page faults
            else:
                buffer = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            self._buffers[point] = buffer.fill_(0 if self._pool == "mean" else -torch.inf) if self._pool else buffer
        return self._buffers[point]


def all_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:  # NumPy's own test converts every value first
        return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(values).all())


def compute_partitions(
    files: Files,
    plan: ModelPlan,
    runner: Runner,
    batching: Batching,
    tasks: Iterable[PartitionTask],
    advance: Callable[[int], object],
) -> None:
    """One partition is written while the next is computed, and no more than those two are in memory."""

    writing: Future[None] | None = None
    with ThreadPoolExecutor(1, "actstore-writer") as writer:
        for task in tasks:
            rows, batching = gather_partition(plan, runner, batching, task, advance)
            if writing:
                writing.result()
            writing = writer.submit(rows.write, files)
        if writing:
            writing.result()


def gather_partition(
    plan: ModelPlan, runner: Runner, batching: Batching, task: PartitionTask, advance: Callable[[int], object]
) -> tuple[PartitionRows, Batching]:
    """The rows, and the batching that turned out to fit."""
    while (rows := _gather(plan, runner, batching, task, advance)) is None:
        batching = replace(batching, batch_tokens=batching.batch_tokens // 2)
        notify(f"Out of GPU memory: going on with --batch-tokens {batching.batch_tokens}.")
        torch.cuda.empty_cache()
    return rows, batching


def _gather(
    plan: ModelPlan, runner: Runner, batching: Batching, task: PartitionTask, advance: Callable[[int], object]
) -> PartitionRows | None:
    """None if a smaller batch is needed."""
    rows, done = PartitionRows(plan, task), 0
    for batch in batching.batches(task.windows):
        try:
            runner.run(batch, task.points, rows.collector(batch))
        except torch.OutOfMemoryError as error:
            if len(batch.ids) == 1 and not batch.is_packed:
                raise ActstoreError(
                    f"A single text of {batch.n_tokens:,} tokens does not fit in GPU memory. Offload weights with "
                    "--max-memory, or extract under another --name with a smaller --max-length or --partition-rows."
                ) from error
            advance(-done)
            return None
        advance(batch.n_tokens)
        done += batch.n_tokens
    return rows


def _no_tokens(plan: ModelPlan, task: PartitionTask) -> dict[Point, np.ndarray]:
    return {point: np.full((len(task.rows), plan.components[point[0]].width), np.nan) for point in task.points}
