"""Turns tokens' values into rows. Picking, pooling, casting and checking happen on the device."""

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

_CACHED_BYTES = 1 << 19


@dataclass(frozen=True)
class RowRequest:
    """Rows that are handed on together, a point at a time, as soon as their last token has been run."""

    number: int
    points: Sequence[Point]
    rows: Groups  # the tokens that make each row


@dataclass(frozen=True)
class RowFormat:
    pool: str | None
    widths: Mapping[str, int]  # by component
    dtypes: Mapping[str, str]
    keeps_bfloat16: Collection[str] = ()  # the components whose rows stay in bfloat16, if they are computed in it
    on_host: bool = False  # for a GPU that has no room for the rows


class Sink(Protocol):
    def buffer(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor: ...

    def receive(self, parcel: RowRequest, point: Point, rows: torch.Tensor, extremes: torch.Tensor) -> None:
        """`rows` came from `buffer`, and are NaN where there is no token. `extremes` of the others must be finite."""

    def start_over(self) -> None:
        """Parcels that lack some point will be received anew."""


def gather_rows(
    model: LoadedModel,
    lots: Sequence[Sequence[Window]],
    parcels: Sequence[RowRequest],
    row_format: RowFormat,
    batching: Batching,
    receiver: Sink,
    advance: OnProgress = lambda _: None,
) -> None:
    """Each window is run once, however many parcels it supplies, unless memory runs out."""
    gatherer: _Gatherer | None = None

    def steps_left(batch_tokens: int) -> Iterator[PendingBatch]:
        nonlocal gatherer
        parcels_left, lots_left = parcels, lots
        if gatherer is not None:
            # Some rows of the batch that failed may have been added up already, so their parcels start again.
            parcels_left = gatherer.unfinished
            gatherer = None  # which frees its buffers
            receiver.start_over()
            wanted = np.sort(np.concatenate([parcel.rows.members for parcel in parcels_left]))
            lots_left = [[window for window in lot if len(_matches(wanted, window.tokens).members)] for lot in lots]
        gatherer = _Gatherer(parcels_left, row_format, receiver, advance)
        for lot in lots_left:
            for batch in replace(batching, batch_tokens=batch_tokens).batches(lot):
                yield PendingBatch.of(batch, partial(gatherer.run, model.runner, batch))

    model.run_batches(steps_left, batching.batch_tokens)


def gather_in_memory(
    model: LoadedModel, windows: Sequence[Window], parcel: RowRequest, row_format: RowFormat, batching: Batching
) -> dict[Point, np.ndarray]:
    receiver = _InMemory()
    gather_rows(model, [windows], [parcel], row_format, batching, receiver)
    return receiver.values


class _InMemory:
    def __init__(self) -> None:
        self.values: dict[Point, np.ndarray] = {}

    def buffer(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def receive(self, parcel: RowRequest, point: Point, rows: torch.Tensor, extremes: torch.Tensor) -> None:
        require_finite(point, extremes.cpu().numpy())
        self.values[point] = rows.cpu().numpy()

    def start_over(self) -> None:
        self.values.clear()


class _Share(NamedTuple):
    """A parcel's part of a batch."""

    parcel: int
    picks: slice
    completes: bool


class _Gatherer:
    def __init__(
        self, parcels: Sequence[RowRequest], row_format: RowFormat, receiver: Sink, advance: OnProgress
    ) -> None:
        self._parcels, self._advance = parcels, advance
        self._on_host = row_format.on_host
        self._open = {index: _OpenParcel(parcel, row_format, receiver) for index, parcel in enumerate(parcels)}
        self._waiting = np.array([len(parcel.rows.members) for parcel in parcels])
        tokens = np.concatenate([parcel.rows.members for parcel in parcels])
        order = np.argsort(tokens, kind="stable")
        self._tokens, self._rows = tokens[order], np.concatenate([parcel.rows.owners for parcel in parcels])[order]
        self._owners = np.repeat(np.arange(len(parcels)), self._waiting)[order]
        for index in np.flatnonzero(self._waiting == 0).tolist():
            tokenless = self._open.pop(index)
            with torch.inference_mode():  # in which the receiver may have made the buffers that it lends
                for point in parcels[index].points:
                    tokenless.finish(point, torch.device("cpu"))

    @property
    def unfinished(self) -> list[RowRequest]:
        return [self._parcels[index] for index in self._open]

    def run(self, runner: Runner, batch: Batch) -> None:
        points, emit = self._open_batch(batch)
        if points:
            runner.run(batch, points, emit)
        self._close_batch(batch)

    def _open_batch(self, batch: Batch) -> tuple[set[Point], Emit]:
        """Return the points that are wanted of this batch, and what to call with each one's values."""
        matches = _matches(self._tokens, batch.tokens.ravel())
        owners, rows = self._owners[matches.members], self._rows[matches.members]
        order = np.lexsort([rows, owners])
        on_host = torch.as_tensor(np.stack([matches.owners[order], rows[order]]))
        present, counts = np.unique(owners, return_counts=True)
        self._waiting[present] -= counts
        bounds = pairwise([0, *np.cumsum(counts).tolist()])
        shares = [
            _Share(parcel, slice(*bound), self._waiting[parcel] == 0)
            for parcel, bound in zip(present.tolist(), bounds, strict=True)
        ]
        by_device: dict[torch.device, torch.Tensor] = {}

        def emit(point: Point, values: torch.Tensor) -> None:
            if self._on_host:
                values = values.cpu()
            if values.device not in by_device:
                by_device[values.device] = on_host.to(values.device)
            for share in shares:
                parcel = self._open[share.parcel]
                if point in parcel.points:
                    parcel.add(point, values.reshape(batch.ids.size, -1), *by_device[values.device][:, share.picks])
                    if share.completes:
                        parcel.finish(point, values.device)

        return {point for share in shares for point in self._open[share.parcel].points}, emit

    def _close_batch(self, batch: Batch) -> None:
        for index in [index for index in self._open if self._waiting[index] == 0]:
            del self._open[index]
        self._advance(batch.n_tokens)


class _OpenParcel:
    def __init__(self, parcel: RowRequest, row_format: RowFormat, receiver: Sink) -> None:
        self.points = set(parcel.points)
        self._parcel, self._format, self._receiver = parcel, row_format, receiver
        self._sizes = parcel.rows.sizes
        self._pool = row_format.pool if self._sizes.max() > 1 else None
        self._buffers: dict[Point, torch.Tensor] = {}
        self._sizes_on: dict[torch.device, torch.Tensor] = {}

    def add(self, point: Point, values: torch.Tensor, places: torch.Tensor, rows: torch.Tensor) -> None:
        """Copies at once, since the model may go on to change `values` in place."""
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
        """Pool, check and hand on a point's rows. Only a parcel's first point waits for the device."""
        rows = self._buffers.pop(point) if point in self._buffers else self._new_buffer(point, device)
        if device not in self._sizes_on:
            self._sizes_on[device] = torch.as_tensor(self._sizes[:, None]).to(device)
        sizes, has_empty_rows = self._sizes_on[device], not self._sizes.all()
        if self._pool:
            pooled = rows.div_(sizes.clamp(min=1)) if self._pool == "mean" else rows
            rows = self._stored_buffer(point, device).copy_(pooled)
        if has_empty_rows:
            rows.masked_fill_(sizes == 0, 0)
        extremes = _extremes(rows)
        if has_empty_rows:
            rows.masked_fill_(sizes == 0, torch.nan)
        self._receiver.receive(self._parcel, point, rows, extremes)

    def _new_buffer(self, point: Point, device: torch.device, computed_in: torch.dtype | None = None) -> torch.Tensor:
        if not self._pool:
            keeps_type = computed_in == torch.bfloat16 and point[0] in self._format.keeps_bfloat16
            return self._stored_buffer(point, device, computed_in if keeps_type else None)
        start = -torch.inf if self._pool == "max" else 0
        return torch.full((len(self._sizes), self._format.widths[point[0]]), start, dtype=torch.float32, device=device)

    def _stored_buffer(self, point: Point, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        shape = len(self._sizes), self._format.widths[point[0]]
        return self._receiver.buffer(shape, dtype or getattr(torch, self._format.dtypes[point[0]]), device)


def _copy_on_cpu(values: torch.Tensor, places: np.ndarray, buffer: np.ndarray, rows: np.ndarray) -> None:
    runs, dtype = runs_worth_copying(places, rows, values.shape[1]), getattr(torch, buffer.dtype.name)
    if runs is None:
        buffer[rows] = values[places].to(dtype).numpy()
    elif (values.dtype, dtype) == (torch.bfloat16, torch.float16):
        # PyTorch casts between these one value at a time, with threads that then spin.
        source: Any = numkong.from_dlpack(values.contiguous())
        for from_places, to_rows in runs:
            numkong.astype(source[from_places], "float16", out=buffer[to_rows])
    else:
        source = values.to(dtype).numpy()
        for from_places, to_rows in runs:
            buffer[to_rows] = source[from_places]


def _extremes(rows: torch.Tensor) -> torch.Tensor:
    """Two values that are finite only if all are."""
    if rows.dtype == torch.bfloat16:
        return torch.stack(torch.aminmax(rows)).float()
    if not rows.is_cpu:
        return torch.stack(torch.aminmax(rows))
    # As integers, infinity and NaN are the largest of their sign. That needs no conversion and no further thread.
    values, size = rows.numpy(), rows.element_size()
    pieces = [values[block] for block in blocks(len(values), _CACHED_BYTES // (size * values.shape[1]))]
    largest = np.max([(piece.view(f"u{size}").max(), piece.view(f"i{size}").max()) for piece in pieces], axis=0)
    return torch.from_numpy(largest.astype(f"u{size}").view(values.dtype))


def _matches(ascending: np.ndarray, tokens: np.ndarray) -> Groups:
    """For each of `tokens`, the places in `ascending` that hold it."""
    return Groups.of_ranges(np.searchsorted(ascending, tokens, "left"), np.searchsorted(ascending, tokens, "right"))
