"""Encodes finished rows on their device and takes them to the store, through host buffers that are reused."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from actstore.extract.partition_groups import PartitionGroup
from actstore.models.loaded import LoadedModel, OnProgress, require_finite
from actstore.models.running.gathering import RowFormat, RowRequest, gather_rows
from actstore.models.text.batching import Batching
from actstore.points import Point
from actstore.store.activations import bfloat16
from actstore.store.activations.chunks import EncodedRows, takes_bfloat16_blocks
from actstore.store.activations.packing import Scaling
from actstore.store.activations.partitions import PartitionWriter
from actstore.store.activations.plan import ModelPlan
from actstore.store.io.files import Files


def write_partition_groups(
    files: Files,
    plan: ModelPlan,
    batching: Batching,
    gathers_on_host: bool,
    model: LoadedModel,
    stretches: Iterable[PartitionGroup],
    advance: OnProgress,
) -> None:
    with PartitionWriter(files, plan) as writer:
        receiver = ToStore(writer, plan)
        encoded = [
            name for name, stored in plan.components.items() if stored.is_packed or takes_bfloat16_blocks(stored)
        ]
        gathered_as = replace(row_format(plan), keeps_bfloat16=encoded, on_host=gathers_on_host)
        for stretch in stretches:
            of_stretch = replace(batching, lookahead=stretch.lookahead)
            gather_rows(model, stretch.lots, stretch.parcels, gathered_as, of_stretch, receiver, advance)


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
            memory = np.empty((self._rows, shape[1] * dtype.itemsize), np.uint8)  # NumPy asks for huge pages
            whole = torch.from_numpy(memory).view(dtype)
        self._lent[whole.data_ptr()] = whole
        return whole[: shape[0]]

    def give_back(self, buffer: torch.Tensor) -> None:
        with self._lock:
            self._free[buffer.shape[1], buffer.dtype].append(self._lent.pop(buffer.data_ptr()))

    def forget_lent(self) -> None:
        self._lent.clear()


class RowEncoder:
    """Makes the bytes that the store holds on the rows' own device, so that the host only checksums and writes them."""

    def __init__(self, plan: ModelPlan, new_buffer: Callable[..., torch.Tensor]) -> None:
        self._components, self._new_buffer = plan.components, new_buffer
        # Copied to a GPU once each, since such a copy waits for the forward pass.
        self._scaling_on = cache(self._scaling_on_device)
        self._empty_block_on = cache(lambda width, device: torch.tensor(bfloat16.empty_block(width), device=device))

    def encode(self, point: Point, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rows as they are stored, and their mean error. Rows of a plain type are returned themselves."""
        component = self._components[point[0]]
        if component.is_packed:
            packed = self._new_buffer((len(rows), component.row_bytes), torch.int8, rows.device)
            return packed, self._scaling_on(point, rows.device).pack_into(rows, packed, torch)
        no_error = torch.zeros((), device=rows.device)
        if rows.dtype != torch.bfloat16:
            return rows, no_error
        empty_block = self._empty_block_on(component.width, rows.device)
        blocks = self._new_buffer((len(rows), len(empty_block)), torch.uint8, rows.device)
        blocks[:] = empty_block
        bfloat16.fill_blocks(rows.view(torch.uint8).view(*rows.shape, 2), blocks)
        return blocks, no_error

    def _scaling_on_device(self, point: Point, device: torch.device) -> Scaling:
        scaling = Scaling.parse(self._components[point[0]].scalings[str(point[1])])
        return Scaling(torch.tensor(scaling.centre, device=device), torch.tensor(scaling.spread, device=device))


class ToStore:
    """The receiver that hands gathered rows to a store's writer."""

    def __init__(self, writer: PartitionWriter, plan: ModelPlan) -> None:
        most_rows = min(plan.partition_rows, plan.n_rows)
        self._writer = writer
        self._buffers, self._pinned = _HostBuffers(most_rows), _HostBuffers(most_rows)
        self._encoder = RowEncoder(plan, partial(_new_buffer, self._buffers))
        self._copy_streams: dict[torch.device, Any] = {}

    def buffer(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return _new_buffer(self._buffers, shape, dtype, device)

    def receive(self, parcel: RowRequest, point: Point, rows: torch.Tensor, extremes: torch.Tensor) -> None:
        encoded, error = self._encoder.encode(point, rows)
        if encoded is not rows and rows.is_cpu:
            self._buffers.give_back(rows)
        self.submit(parcel, point, encoded, torch.cat([extremes.float(), error[None]]))

    def submit(self, parcel: RowRequest, point: Point, rows: torch.Tensor, summary: torch.Tensor) -> None:
        """Take encoded rows to the host and write them. `summary` is their two extremes and their mean error."""
        if rows.is_cpu:
            arrival = _once_arrived(point, rows, summary, None, self._buffers)
        elif rows.is_cuda:
            arrival = _once_arrived(point, *self._start_copy(rows, summary), self._pinned)
        else:
            on_host = self._buffers.take(rows.shape, rows.dtype, pinned=False).copy_(rows)
            arrival = _once_arrived(point, on_host, summary.cpu(), None, self._buffers)
        self._writer.submit(parcel.number, point, arrival, parcel.points)

    def start_over(self) -> None:
        self._writer.start_over()
        self._buffers.forget_lent()

    def _start_copy(self, rows: torch.Tensor, summary: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """On a stream of its own, so that the forward pass goes on meanwhile."""
        if rows.device not in self._copy_streams:
            self._copy_streams[rows.device] = torch.cuda.Stream(rows.device)
        stream = self._copy_streams[rows.device]
        host_rows = self._pinned.take(rows.shape, rows.dtype, pinned=True)
        host_summary = torch.empty(summary.shape, dtype=summary.dtype, pin_memory=True)
        stream.wait_stream(torch.cuda.current_stream(rows.device))
        with torch.cuda.stream(stream):
            for on_host, on_device in ((host_rows, rows), (host_summary, summary)):
                on_host.copy_(on_device, non_blocking=True)
                on_device.record_stream(stream)  # or the forward pass could be given its memory too soon
            copied = torch.cuda.Event(blocking=True)  # so that a writer sleeps on it, and does not spin
            copied.record(stream)
        return host_rows, host_summary, copied


def _new_buffer(
    on_host: _HostBuffers, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if device.type == "cpu":
        return on_host.take(shape, dtype, pinned=False)
    return torch.empty(shape, dtype=dtype, device=device)


@contextmanager
def _once_arrived(
    point: Point, rows: torch.Tensor, summary: torch.Tensor, copied: Any, lender: _HostBuffers
) -> Iterator[np.ndarray | EncodedRows]:
    if copied:
        copied.synchronize()
    try:
        *extremes, error = summary.tolist()
        require_finite(point, np.array(extremes))
        yield rows.numpy() if rows.is_floating_point() else EncodedRows(rows.numpy(), error)
    finally:
        lender.give_back(rows)
