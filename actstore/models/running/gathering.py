"""Runs windows through a model, and gathers their tokens' values into the rows that were requested.

Picking, pooling, casting and checking happen on the device. Finished rows go to a sink, such as the store's writer. A
token is named by its row in the table of tokens.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numkong
import numpy as np
import torch

from actstore.groups import Groups, blocks, runs_worth_copying
from actstore.models.backends.runner import Emit, Runner
from actstore.models.loaded import LoadedModel, OnProgress, PendingBatch, require_finite
from actstore.models.text.batching import Batch, Batching
from actstore.models.text.windows import Window
from actstore.points import Point

_CACHED_BYTES = 1 << 19  # a block of this size stays in the processor's cache between two passes over it


@dataclass(frozen=True)
class RowRequest:
    """Asks for rows that go to the sink together, a point at a time, once their last token has been run."""

    number: int  # the caller's own, by which its sink recognises the request
    points: Sequence[Point]
    rows: Groups  # the tokens that make each row


@dataclass(frozen=True)
class RowFormat:
    """How tokens' values become rows: their pooling, width and type."""

    pool: str | None  # how a row of several tokens combines them
    widths: Mapping[str, int]  # by component
    dtypes: Mapping[str, str]  # by component
    keeps_bfloat16: Collection[str] = ()  # the components whose rows stay in bfloat16, if they are computed in it
    on_host: bool = False  # for a GPU that has no room for the rows


class Sink(Protocol):
    """Receives finished rows, and provides the memory that they are gathered in."""

    def buffer(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return an uninitialised `(rows, width)` tensor to gather one request's rows at one point in."""

    def receive(self, request: RowRequest, point: Point, rows: torch.Tensor, extremes: torch.Tensor) -> None:
        """Take a request's finished rows at one point. They came from `buffer`, and are NaN where there is no token.

        `extremes` are two values that are finite only if all the other rows are. The sink must check them.
        """

    def start_over(self) -> None:
        """Forget each request that has not been received at all its points, since it will be sent again."""


def gather_rows(
    model: LoadedModel,
    buckets: Sequence[Sequence[Window]],
    requests: Sequence[RowRequest],
    row_format: RowFormat,
    batching: Batching,
    sink: Sink,
    on_progress: OnProgress = lambda _: None,
) -> None:
    """Run the windows, and send each request's rows to the sink. Only windows of one bucket share a batch.

    Each window is run once, however many requests it supplies, unless memory runs out.
    """
    gatherer: _Gatherer | None = None

    def batches_left(batch_tokens: int) -> Iterator[PendingBatch]:
        """Yield the batches of the unfinished requests. This is called again after each lack of memory."""
        nonlocal gatherer
        requests_left = requests
        buckets_left = buckets
        if gatherer is not None:
            # Some rows of the batch that failed may have been added up already, so their requests start again.
            requests_left = gatherer.unfinished
            gatherer = None  # which frees its buffers
            sink.start_over()
            tokens = np.sort(np.concatenate([request.rows.members for request in requests_left]))
            buckets_left = [_windows_with_any(tokens, bucket) for bucket in buckets]
        gatherer = _Gatherer(requests_left, row_format, sink, on_progress)
        for bucket in buckets_left:
            for batch in replace(batching, batch_tokens=batch_tokens).batches(bucket):
                yield PendingBatch.of(batch, partial(gatherer.run, model.runner, batch))

    model.run_batches(batches_left, batching.batch_tokens)


def _windows_with_any(sorted_tokens: np.ndarray, windows: Sequence[Window]) -> list[Window]:
    """Return the windows that supply at least one of these tokens."""
    return [window for window in windows if len(_find_all(sorted_tokens, window.tokens).members)]


def gather_in_memory(
    model: LoadedModel, windows: Sequence[Window], request: RowRequest, row_format: RowFormat, batching: Batching
) -> dict[Point, np.ndarray]:
    """Run the windows, and return one request's `(rows, width)` array for each of its points."""
    sink = _InMemorySink()
    gather_rows(model, [windows], [request], row_format, batching, sink)
    return sink.values


class _InMemorySink:
    """A sink that checks one request's rows, and keeps them as NumPy arrays."""

    def __init__(self) -> None:
        self.values: dict[Point, np.ndarray] = {}

    def buffer(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def receive(self, request: RowRequest, point: Point, rows: torch.Tensor, extremes: torch.Tensor) -> None:
        require_finite(point, extremes.cpu().numpy())
        self.values[point] = rows.cpu().numpy()

    def start_over(self) -> None:
        self.values.clear()


class _RequestPart(NamedTuple):
    """One request's part of a batch."""

    request: int  # its index among the gatherer's requests
    picks: slice  # its range among the tokens that are picked from the batch
    completes: bool  # whether this batch has the last of its tokens


class _Gatherer:
    """Runs batches, and routes each token's values to the rows of every request that needs them."""

    def __init__(
        self, requests: Sequence[RowRequest], row_format: RowFormat, sink: Sink, on_progress: OnProgress
    ) -> None:
        """Index the requests by token, and finish at once any request whose rows have no tokens."""
        self._requests = requests
        self._on_progress = on_progress
        self._on_host = row_format.on_host
        self._open = {index: _RequestBuffers(request, row_format, sink) for index, request in enumerate(requests)}
        self._n_waiting = np.array([len(request.rows.members) for request in requests])  # tokens not yet run

        # Three parallel arrays, sorted by token, with an entry for each use of a token in a row of a request.
        tokens = np.concatenate([request.rows.members for request in requests])
        order = np.argsort(tokens, kind="stable")
        self._tokens = tokens[order]
        self._rows = np.concatenate([request.rows.owners for request in requests])[order]
        self._request_indices = np.repeat(np.arange(len(requests)), self._n_waiting)[order]

        for index in np.flatnonzero(self._n_waiting == 0).tolist():
            tokenless = self._open.pop(index)
            with torch.inference_mode():  # in which the sink may have made the buffers that it lends
                for point in requests[index].points:
                    tokenless.finish(point, torch.device("cpu"))

    @property
    def unfinished(self) -> list[RowRequest]:
        return [self._requests[index] for index in self._open]

    def run(self, runner: Runner, batch: Batch) -> None:
        """Run a batch, if any request needs it, and send the requests that it completes to the sink."""
        points, emit = self._open_batch(batch)
        if points:
            runner.run(batch, points, emit)
        self._close_batch(batch)

    def _open_batch(self, batch: Batch) -> tuple[set[Point], Emit]:
        """Return the points that are needed of this batch, and the function to call with each one's values."""
        matches = _find_all(self._tokens, batch.tokens.ravel())
        request_indices = self._request_indices[matches.members]
        rows = self._rows[matches.members]
        order = np.lexsort([rows, request_indices])
        # `(2, picks)`: each picked token's place in the flattened batch, and the row of its request that it goes to.
        picks = torch.as_tensor(np.stack([matches.owners[order], rows[order]]))
        present, counts = np.unique(request_indices, return_counts=True)
        self._n_waiting[present] -= counts
        bounds = pairwise([0, *np.cumsum(counts).tolist()])
        parts = [
            _RequestPart(index, slice(start, stop), completes=self._n_waiting[index] == 0)
            for index, (start, stop) in zip(present.tolist(), bounds, strict=True)
        ]
        picks_by_device: dict[torch.device, torch.Tensor] = {}

        def emit(point: Point, values: torch.Tensor) -> None:
            if self._on_host:
                values = values.cpu()
            if values.device not in picks_by_device:
                picks_by_device[values.device] = picks.to(values.device)
            for part in parts:
                buffers = self._open[part.request]
                if point in buffers.points:
                    places, target_rows = picks_by_device[values.device][:, part.picks]
                    buffers.add(point, values.reshape(batch.ids.size, -1), places, target_rows)
                    if part.completes:
                        buffers.finish(point, values.device)

        points = {point for part in parts for point in self._open[part.request].points}
        return points, emit

    def _close_batch(self, batch: Batch) -> None:
        """Forget the requests that are now complete, and report the batch's tokens as progress."""
        completed = [index for index in self._open if self._n_waiting[index] == 0]
        for index in completed:
            del self._open[index]
        self._on_progress(batch.n_tokens)


class _RequestBuffers:
    """Accumulates one request's rows, in a buffer for each point, until its last token has been run."""

    def __init__(self, request: RowRequest, row_format: RowFormat, sink: Sink) -> None:
        self.points = set(request.points)
        self._request = request
        self._format = row_format
        self._sink = sink
        self._sizes = request.rows.sizes  # each row's number of tokens
        self._pool = row_format.pool if self._sizes.max() > 1 else None
        self._buffers: dict[Point, torch.Tensor] = {}
        self._sizes_on: dict[torch.device, torch.Tensor] = {}

    def add(self, point: Point, values: torch.Tensor, places: torch.Tensor, rows: torch.Tensor) -> None:
        """Copy or pool `values[places]` into these `rows` of the point's buffer. `values` are `(tokens, width)`.

        This happens at once, since the model may go on to change `values` in place.
        """
        if point not in self._buffers:
            self._buffers[point] = self._new_buffer(point, values.device, values.dtype)
        buffer = self._buffers[point]
        if self._pool in ("mean", "sum"):
            buffer.index_add_(0, rows, values.index_select(0, places).float())
        elif self._pool == "max":
            picked = values.index_select(0, places).float()
            buffer.scatter_reduce_(0, rows[:, None].expand_as(picked), picked, "amax")
        elif values.is_cpu and buffer.dtype != torch.bfloat16:
            _copy_on_cpu(values.detach(), places.numpy(), buffer.numpy(), rows.numpy())
        else:
            buffer.index_copy_(0, rows, values.index_select(0, places).to(buffer.dtype))

    def finish(self, point: Point, device: torch.device) -> None:
        """Finish pooling a point's rows, set those without tokens to NaN, and send them to the sink.

        Only a request's first point waits for the device.
        """
        rows = self._buffers.pop(point) if point in self._buffers else self._new_buffer(point, device)
        if device not in self._sizes_on:
            self._sizes_on[device] = torch.as_tensor(self._sizes[:, None]).to(device)
        sizes = self._sizes_on[device]
        has_empty_rows = not self._sizes.all()
        if self._pool:
            pooled = rows.div_(sizes.clamp(min=1)) if self._pool == "mean" else rows
            rows = self._sink_buffer(point, device).copy_(pooled)
        if has_empty_rows:
            rows.masked_fill_(sizes == 0, 0)  # so that they pass the check for finite values
        extremes = _extremes(rows)
        if has_empty_rows:
            rows.masked_fill_(sizes == 0, torch.nan)
        self._sink.receive(self._request, point, rows, extremes)

    def _new_buffer(self, point: Point, device: torch.device, computed_in: torch.dtype | None = None) -> torch.Tensor:
        """Return a buffer for a point: a float32 accumulator if tokens are pooled, or else one of the sink's."""
        if not self._pool:
            keeps_type = computed_in == torch.bfloat16 and point[0] in self._format.keeps_bfloat16
            return self._sink_buffer(point, device, computed_in if keeps_type else None)
        start = -torch.inf if self._pool == "max" else 0
        return torch.full((len(self._sizes), self._format.widths[point[0]]), start, dtype=torch.float32, device=device)

    def _sink_buffer(self, point: Point, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Get a buffer for a point's rows from the sink, in `dtype` or else in the type that they are stored in."""
        shape = len(self._sizes), self._format.widths[point[0]]
        return self._sink.buffer(shape, dtype or getattr(torch, self._format.dtypes[point[0]]), device)


def _copy_on_cpu(values: torch.Tensor, places: np.ndarray, buffer: np.ndarray, rows: np.ndarray) -> None:
    """Set `buffer[rows] = values[places]`, casting to the buffer's type, and copying long runs of rows as slices."""
    runs = runs_worth_copying(places, rows, values.shape[1])
    dtype = getattr(torch, buffer.dtype.name)
    if runs is None:
        buffer[rows] = values[places].to(dtype).numpy()
    elif values.dtype == torch.bfloat16 and dtype == torch.float16:
        # PyTorch casts between these one value at a time, with threads that then spin.
        source: Any = numkong.from_dlpack(values.contiguous())
        for from_places, to_rows in runs:
            numkong.astype(source[from_places], "float16", out=buffer[to_rows])
    else:
        source = values.to(dtype).numpy()
        for from_places, to_rows in runs:
            buffer[to_rows] = source[from_places]


def _extremes(rows: torch.Tensor) -> torch.Tensor:
    """Return two of the rows' values, chosen so that both are finite only if all the values are."""
    if rows.dtype == torch.bfloat16:
        return torch.stack(torch.aminmax(rows)).float()
    if not rows.is_cpu:
        return torch.stack(torch.aminmax(rows))
    # As integers, infinity and NaN are the largest of their sign. That needs no conversion and no further thread.
    values = rows.numpy()
    size = rows.element_size()
    pieces = [values[block] for block in blocks(len(values), _CACHED_BYTES // (size * values.shape[1]))]
    largest = np.max([(piece.view(f"u{size}").max(), piece.view(f"i{size}").max()) for piece in pieces], axis=0)
    return torch.from_numpy(largest.astype(f"u{size}").view(values.dtype))


def _find_all(ascending: np.ndarray, tokens: np.ndarray) -> Groups:
    """Return a group for each of `tokens`, whose members are the indices at which a sorted array holds it."""
    return Groups.of_ranges(np.searchsorted(ascending, tokens, "left"), np.searchsorted(ascending, tokens, "right"))
