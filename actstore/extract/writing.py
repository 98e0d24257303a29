"""Takes the rows that a running model produces to the store: encodes them, copies them to the host and writes them.

Host memory for rows comes from pools, because fresh memory costs several times what copying into it does. A buffer
from a pool has exactly one owner at a time. Only the owner may touch it, and the last owner gives it back:

1. `StoreSink.buffer` lends it to `gather_rows`, which fills it with one partition's rows at one point.
2. `StoreSink.receive` takes it over. If the rows are encoded into a second buffer, the first goes back at once.
3. `StoreSink.submit` passes the buffer with the encoded rows on to a thread of the `PartitionWriter`.
4. That thread gives it back, in `_rows_for_writer`, when the shard is written or writing it has failed.

Rows on a GPU are ordinary tensors, which PyTorch frees. For those, `submit` borrows a host buffer to copy them into,
and that buffer takes steps 3 and 4.

If a batch runs out of memory, `gather_rows` drops the buffers that it was filling, and they never reach step 2.
`StoreSink.start_over` then has the pool forget them, so that their memory is freed.
"""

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
    groups: Iterable[PartitionGroup],
    on_progress: OnProgress,
) -> None:
    """Run the model over some partition groups, and return when all their rows are in the store.

    This is the work of one worker. With `gathers_on_host`, values leave the GPU after each batch, and not once their
    partition is complete. `on_progress` is called with the number of tokens in each batch that has run.
    """
    encoded_components = [
        name for name, component in plan.components.items() if component.is_packed or takes_bfloat16_blocks(component)
    ]
    row_format = replace(stored_row_format(plan), keeps_bfloat16=encoded_components, on_host=gathers_on_host)
    with PartitionWriter(files, plan) as writer:
        sink = StoreSink(writer, plan)
        for group in groups:
            group_batching = replace(batching, lookahead=group.lookahead)
            gather_rows(model, group.buckets, group.requests, row_format, group_batching, sink, on_progress)


def stored_row_format(plan: ModelPlan) -> RowFormat:
    """Return the pooling, widths and dtypes that a stored model's rows are gathered in."""
    widths = {name: component.width for name, component in plan.components.items()}
    dtypes = {name: component.value_dtype for name, component in plan.components.items()}
    return RowFormat(plan.recipe.pool, widths, dtypes)


class _HostBufferPool:
    """Lends host buffers that each have room for `max_rows` rows, and keeps those that come back for the next loan.

    The thread that runs the model borrows. Any thread may give back.
    """

    def __init__(self, max_rows: int, *, pinned: bool) -> None:
        self._max_rows = max_rows
        self._pinned = pinned  # page-locked, which an asynchronous copy from a GPU needs
        self._lock = threading.Lock()
        self._free: dict[tuple[int, torch.dtype], list[torch.Tensor]] = defaultdict(list)  # by width and dtype
        # A borrower has only a view of a buffer's first rows. The whole buffer waits here, under its address.
        self._lent: dict[int, torch.Tensor] = {}

    def lend(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return an uninitialised `(rows, width)` tensor, which the caller owns until it is given back."""
        n_rows, width = shape
        with self._lock:
            free = self._free[width, dtype]
            whole = free.pop() if free else None
        if whole is None:
            whole = self._allocate(width, dtype)
        self._lent[whole.data_ptr()] = whole
        return whole[:n_rows]

    def give_back(self, buffer: torch.Tensor) -> None:
        """End the loan of a tensor from `lend`. Nobody may use it afterwards, since the next borrower overwrites it."""
        with self._lock:
            whole = self._lent.pop(buffer.data_ptr())
            self._free[buffer.shape[1], buffer.dtype].append(whole)

    def forget_lent(self) -> None:
        """Drop the pool's references to all buffers that are still lent, so that their memory can be freed.

        They are not lent again, and giving one back now is an error. So call this only when no writer thread owns a
        buffer, and the remaining borrowers have dropped theirs.
        """
        self._lent.clear()

    def _allocate(self, width: int, dtype: torch.dtype) -> torch.Tensor:
        if self._pinned:
            return torch.empty((self._max_rows, width), dtype=dtype, pin_memory=True)
        memory = np.empty((self._max_rows, width * dtype.itemsize), np.uint8)  # NumPy asks for huge pages
        return torch.from_numpy(memory).view(dtype)


class RowEncoder:
    """Makes the bytes that the store holds on the rows' own device, so that the host only checksums and writes them.

    `new_buffer(shape, dtype, device)` supplies the memory for encoded rows.
    """

    def __init__(self, plan: ModelPlan, new_buffer: Callable[..., torch.Tensor]) -> None:
        self._components = plan.components
        self._new_buffer = new_buffer
        # These constants are copied to a GPU only once each, since such a copy waits for the forward pass.
        self._scaling_on = cache(self._copy_scaling_to)
        self._empty_block_on = cache(lambda width, device: torch.tensor(bfloat16.empty_block(width), device=device))

    def encode(self, point: Point, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `(rows, width)` values as they are stored, and the mean error that encoding them causes.

        Rows that are packed to int8, or are in bfloat16, are encoded into a new buffer, which the caller then owns as
        well as `rows`. Other rows need no encoding, and the very same tensor is returned. Only int8 has any error.
        """
        component = self._components[point[0]]
        if component.is_packed:
            packed = self._new_buffer((len(rows), component.row_bytes), torch.int8, rows.device)
            error = self._scaling_on(point, rows.device).pack_into(rows, packed, torch)
            return packed, error
        no_error = torch.zeros((), device=rows.device)
        if rows.dtype != torch.bfloat16:
            return rows, no_error
        # Zarr has no bfloat16. Each row becomes a compressed block that decompresses to its float32 values.
        empty_block = self._empty_block_on(component.width, rows.device)
        blocks = self._new_buffer((len(rows), len(empty_block)), torch.uint8, rows.device)
        blocks[:] = empty_block
        value_bytes = rows.view(torch.uint8).view(*rows.shape, 2)
        bfloat16.fill_blocks(value_bytes, blocks)
        return blocks, no_error

    def _copy_scaling_to(self, point: Point, device: torch.device) -> Scaling:
        """Return a point's int8 scaling, with its centre and spread as tensors on `device`."""
        component, layer = point
        scaling = Scaling.parse(self._components[component].scalings[str(layer)])
        return Scaling(torch.tensor(scaling.centre, device=device), torch.tensor(scaling.spread, device=device))


class StoreSink:
    """The sink that hands gathered rows to a store's writer. The module's docstring follows a buffer through it."""

    def __init__(self, writer: PartitionWriter, plan: ModelPlan) -> None:
        max_rows = min(plan.partition_rows, plan.n_rows)
        self._writer = writer
        self._host_pool = _HostBufferPool(max_rows, pinned=False)
        self._pinned_pool = _HostBufferPool(max_rows, pinned=True)  # only for copies from a CUDA device
        # Not `self.buffer`, since a reference cycle would keep the pools' memory until the garbage collector runs.
        self._encoder = RowEncoder(plan, partial(_new_buffer, self._host_pool))
        self._copy_streams: dict[torch.device, Any] = {}

    def buffer(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Lend the caller a buffer to gather rows in. The caller owns it until it passes it to `receive`."""
        return _new_buffer(self._host_pool, shape, dtype, device)

    def receive(self, request: RowRequest, point: Point, rows: torch.Tensor, extremes: torch.Tensor) -> None:
        """Take over a filled buffer, encode its rows, and submit them for writing.

        `rows` must have come from `buffer`, and the caller must not use it again. `extremes` are two values that are
        finite only if all the rows' values are.
        """
        encoded, error = self._encoder.encode(point, rows)
        is_in_second_buffer = encoded is not rows
        if is_in_second_buffer and rows.is_cpu:  # rows on a GPU belong to no pool
            self._host_pool.give_back(rows)
        summary = torch.cat([extremes.float(), error[None]])
        self.submit(request, point, encoded, summary)

    def submit(self, request: RowRequest, point: Point, rows: torch.Tensor, summary: torch.Tensor) -> None:
        """Take over encoded rows, start bringing them to the host, and queue them for a writer thread.

        Rows on the CPU must be in a buffer of the host pool, which is queued itself. Other rows are copied into a
        buffer that is borrowed here. Either way the writer thread owns the queued buffer, and gives it back to its
        pool, usually after this has returned. `summary` holds the rows' two extremes and then their mean error.
        """
        if rows.is_cpu:
            queued = _rows_for_writer(point, rows, summary, self._host_pool)
        elif rows.is_cuda:
            host_rows, host_summary, copy_done = self._start_copy(rows, summary)
            queued = _rows_for_writer(point, host_rows, host_summary, self._pinned_pool, copy_done)
        else:
            host_rows = self._host_pool.lend(rows.shape, rows.dtype).copy_(rows)
            queued = _rows_for_writer(point, host_rows, summary.cpu(), self._host_pool)
        first_row = request.number
        self._writer.submit(first_row, point, queued, request.points)

    def start_over(self) -> None:
        """Abandon the unfinished partitions after a batch has run out of memory. They will be gathered again."""
        # The order matters. Once the writer threads are done, every submitted buffer is back in its pool. Those that
        # are still lent are then the ones that `gather_rows` was filling and has dropped, and will never come back.
        self._writer.start_over()
        self._host_pool.forget_lent()

    def _start_copy(self, rows: torch.Tensor, summary: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """Start copying from a GPU to the host, on a CUDA stream of its own so that the forward pass can go on.

        Returns the rows on the host, the summary on the host, and the CUDA event to wait for before reading either.
        The rows are in a buffer of the pinned pool, which the caller owns.
        """
        if rows.device not in self._copy_streams:
            self._copy_streams[rows.device] = torch.cuda.Stream(rows.device)
        stream = self._copy_streams[rows.device]
        host_rows = self._pinned_pool.lend(rows.shape, rows.dtype)
        host_summary = torch.empty(summary.shape, dtype=summary.dtype, pin_memory=True)
        stream.wait_stream(torch.cuda.current_stream(rows.device))
        with torch.cuda.stream(stream):
            for on_host, on_device in ((host_rows, rows), (host_summary, summary)):
                on_host.copy_(on_device, non_blocking=True)
                on_device.record_stream(stream)  # or the forward pass could be given its memory too soon
            copy_done = torch.cuda.Event(blocking=True)  # so that a writer sleeps on it, and does not spin
            copy_done.record(stream)
        return host_rows, host_summary, copy_done


def _new_buffer(
    host_pool: _HostBufferPool, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Borrow a buffer from the pool on the CPU. On any other device, allocate an ordinary tensor."""
    if device.type == "cpu":
        return host_pool.lend(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


@contextmanager
def _rows_for_writer(
    point: Point, rows: torch.Tensor, summary: torch.Tensor, pool: _HostBufferPool, copy_done: Any = None
) -> Iterator[np.ndarray | EncodedRows]:
    """Yield rows for writing once they are on the host and known to be finite. Then give their buffer back to `pool`.

    A writer thread enters this context manager, and writes the shard inside it. It is the buffer's last owner.
    `summary` holds the rows' two extremes and their mean error. `copy_done` is the CUDA event of their copy, if any.
    """
    if copy_done is not None:
        copy_done.synchronize()
    try:
        *extremes, error = summary.tolist()
        require_finite(point, np.array(extremes))
        if rows.is_floating_point():
            yield rows.numpy()
        else:
            yield EncodedRows(rows.numpy(), error)
    finally:
        pool.give_back(rows)
