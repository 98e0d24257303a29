"""Takes finished rows from the device to the store, through host buffers that are used again and again."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from actstore.extract.stretches import Stretch
from actstore.models.classes import dtype_name
from actstore.models.gathering import Parcel, RowFormat, gather_rows
from actstore.models.loaded import Advance, LoadedModel, require_finite
from actstore.models.text.batching import Batching
from actstore.points import Point
from actstore.store.files import Files
from actstore.store.partitions import PartitionWriter
from actstore.store.plan import ModelPlan


def write_stretches(
    files: Files,
    plan: ModelPlan,
    batching: Batching,
    model: LoadedModel,
    stretches: Iterable[Stretch],
    advance: Advance,
) -> None:
    with PartitionWriter(files, plan) as writer:
        receiver = _ToStore(writer, min(plan.partition_rows, plan.n_rows))
        for stretch in stretches:
            of_stretch = replace(batching, lookahead=stretch.lookahead)
            gather_rows(model, stretch.lots, stretch.parcels, row_format(plan), of_stretch, receiver, advance)


def row_format(plan: ModelPlan) -> RowFormat:
    widths = {name: component.width for name, component in plan.components.items()}
    return RowFormat(plan.recipe.pool, widths, {name: stored.value_dtype for name, stored in plan.components.items()})


class _HostBuffers:
    """Each has room for a shard. Fresh memory costs several times what copying into it does."""

    def __init__(self, rows: int) -> None:
        self._rows, self._lock = rows, threading.Lock()
        self._free: dict[tuple[int, torch.dtype], list[torch.Tensor]] = defaultdict(list)
        self._lent: dict[int, torch.Tensor] = {}

    def take(self, shape: tuple[int, ...], dtype: torch.dtype, pinned: bool) -> torch.Tensor:
        with self._lock:
            free = self._free[shape[1], dtype]
            whole = free.pop() if free else None
        if whole is None and pinned:
            whole = torch.empty((self._rows, shape[1]), dtype=dtype, pin_memory=True)
        elif whole is None:
            whole = torch.from_numpy(np.empty((self._rows, shape[1]), dtype_name(dtype)))  # NumPy asks for huge pages
        self._lent[whole.data_ptr()] = whole
        return whole[: shape[0]]

    def give_back(self, buffer: torch.Tensor) -> None:
        with self._lock:
            self._free[buffer.shape[1], buffer.dtype].append(self._lent.pop(buffer.data_ptr()))

    def forget_lent(self) -> None:
        self._lent.clear()


class _ToStore:
    def __init__(self, writer: PartitionWriter, partition_rows: int) -> None:
        self._writer = writer
        self._buffers, self._pinned = _HostBuffers(partition_rows), _HostBuffers(partition_rows)
        self._copy_streams: dict[torch.device, Any] = {}

    def buffer(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.type == "cpu":
            return self._buffers.take(shape, dtype, pinned=False)
        return torch.empty(shape, dtype=dtype, device=device)

    def receive(self, parcel: Parcel, point: Point, rows: torch.Tensor, extremes: torch.Tensor) -> None:
        if rows.is_cpu:
            arrival = _once_arrived(point, rows, extremes, None, self._buffers)
        elif rows.is_cuda:
            arrival = _once_arrived(point, *self._start_copy(rows, extremes), self._pinned)
        else:
            on_host = self._buffers.take(rows.shape, rows.dtype, pinned=False).copy_(rows)
            arrival = _once_arrived(point, on_host, extremes.cpu(), None, self._buffers)
        self._writer.submit(parcel.number, point, arrival, parcel.points)

    def start_over(self) -> None:
        self._writer.start_over()
        self._buffers.forget_lent()

    def _start_copy(self, rows: torch.Tensor, extremes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """On a stream of its own, so that the forward pass goes on meanwhile."""
        if rows.device not in self._copy_streams:
            self._copy_streams[rows.device] = torch.cuda.Stream(rows.device)
        stream = self._copy_streams[rows.device]
        host_rows = self._pinned.take(rows.shape, rows.dtype, pinned=True)
        host_extremes = torch.empty(extremes.shape, dtype=extremes.dtype, pin_memory=True)
        stream.wait_stream(torch.cuda.current_stream(rows.device))
        with torch.cuda.stream(stream):
            for on_host, on_device in ((host_rows, rows), (host_extremes, extremes)):
                on_host.copy_(on_device, non_blocking=True)
                on_device.record_stream(stream)  # or the forward pass could be given its memory too soon
            copied = torch.cuda.Event(blocking=True)  # so that a writer sleeps on it, and does not spin
            copied.record(stream)
        return host_rows, host_extremes, copied


@contextmanager
def _once_arrived(
    point: Point, rows: torch.Tensor, extremes: torch.Tensor, copied: Any, lender: _HostBuffers
) -> Iterator[np.ndarray]:
    if copied:
        copied.synchronize()
    try:
        require_finite(point, extremes.numpy())
        yield rows.numpy()
    finally:
        lender.give_back(rows)
