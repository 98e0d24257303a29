"""Routes that give activations, and the coordinates that go with them."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import xarray as xr
from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from actstore.compute.buffers import BufferPool
from actstore.groups import Groups, blocks
from actstore.messages import ActstoreError, format_bytes
from actstore.query.arrays import streaming
from actstore.query.arrays.projection import project
from actstore.query.searching.contexts import text_strings
from actstore.query.selecting.selection import choose_layers
from actstore.query.sources.remote import MAX_ROWS_PER_REQUEST
from actstore.service.guard import Refusal
from actstore.service.served import MAX_WHERE_CHARACTERS, Page, Paging, Served, TheStore, body_of, records

router = APIRouter()
_buffers = BufferPool()
MAX_POINTS, _CLASSES = 5000, 13
_Pool = Literal["last", "first", "mean", "max", "sum"]
_ARROW = "application/vnd.apache.arrow.stream"
_BYTES: dict[str, Any] = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class Selecting(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt filter must not give unfiltered numbers

    model: list[str] = Field([], description="Labels. Default: every model.")
    component: str = "resid"
    layers: str | None = Field(None, max_length=1000, description="Such as 0,4-8. Default: every stored layer.")
    heads: str | None = Field(None, max_length=1000, description="For attn: numbers, or mean.")
    unit: Literal["subword", "word", "text"] | None = Field(None, description="Default: word.")
    pool: _Pool | None = Field(None, description="Default: last.")
    where: str | None = Field(None, max_length=MAX_WHERE_CHARACTERS, description="A filter such as upos == 'VERB'.")
    join: Literal["exact", "outer"] = Field("exact", description="outer pads models of unequal shape with NaN.")

    def select(self, served: Served) -> xr.DataArray:
        return served.store.select(**{name: getattr(self, name) for name in Selecting.model_fields})


class TokensAsked(Selecting, Paging):
    pass


class SliceAsked(Selecting):
    offset: int = Field(0, ge=0, le=2**48, description="The first of the tokens that pass the filter.")
    limit: int = Field(2**48, ge=0, le=2**48, description="The most tokens. Default: all.")
    format: Literal["npy", "arrow"] = "npy"


class ProjectionAsked(Selecting):
    colour: str | None = Field(None, description="The coordinate to give with each point.")
    points: int = Field(2000, ge=3, le=MAX_POINTS, description="How many tokens to draw at random.")
    outliers: bool = Field(False, description="Keep rows with over ten times the median norm.")


@router.get("/tokens")
async def tokens(served: TheStore, asked: Annotated[TokensAsked, Query()]) -> Page:
    """The coordinates along a selection's token axis."""

    def page() -> Page:
        selection = asked.select(served)
        return Page.of(
            pa.table(streaming.token_columns(selection, asked.rows)).to_pandas(), selection.sizes["token"], asked.offset
        )

    return await served.compute(page)


@router.get("/slice", response_class=StreamingResponse, responses={200: {"content": {**_BYTES, _ARROW: {}}}})
async def slice_(served: TheStore, asked: Annotated[SliceAsked, Query()]) -> StreamingResponse:
    """A selection, as a float32 `.npy` of (model, layer, token, dim) or as an Arrow stream with a row per vector."""
    selection = await served.compute(
        lambda: asked.select(served).isel(token=slice(asked.offset, asked.offset + asked.limit))
    )
    _check_size(served, selection.nbytes)
    if not selection.size:
        raise ActstoreError("The selection is empty. Check where, offset and limit.")
    if asked.format == "arrow":
        return await served.stream(streaming.arrow_stream(selection, served.block_bytes), None, _ARROW)
    header, values = (
        streaming.npy_header(selection.shape),
        streaming.value_bytes(selection, served.block_bytes, ahead=0),
    )
    first = [header, await served.compute(next, values)]
    return await served.stream(chain(iter(first), values), len(header) + selection.nbytes)


@router.get("/projection")
async def projection(served: TheStore, asked: Annotated[ProjectionAsked, Query()]) -> dict[str, Any]:
    """Random tokens of one model and layer on their first two principal components, with their texts."""

    def points() -> dict[str, Any]:
        selection = asked.select(served)
        found = project(selection, asked.points, asked.colour, asked.outliers)
        strings = text_strings(served.source.now(), found.points["text"].to_numpy())
        around = [
            _around(text, getattr(row, "start", 0), getattr(row, "end", 0))
            for text, row in zip(strings, found.points.itertuples(), strict=True)
        ]
        shown = {"total": selection.sizes["token"], "variance": found.variance, "outliers": found.outliers}
        return {**shown, "classes": classes(), "points": records(found.points.assign(context=around))}

    def classes() -> list[Any]:
        """The commonest colours without the filter, so that each can keep its hue."""
        if not asked.colour:
            return []
        column = asked.model_copy(update={"where": None}).select(served)[asked.colour]
        sample = column[:: max(1, len(column) // MAX_POINTS)].to_series()
        return [row["colour"] for row in records(sample.value_counts().index[:_CLASSES].to_frame(False, "colour"))]

    return await served.compute(served.remembered, ["projection", asked.model_dump()], points)


@router.post(
    "/rows",
    response_class=StreamingResponse,
    responses={200: {"content": _BYTES}},
    openapi_extra={"requestBody": {"content": _BYTES}},
)
async def rows(
    served: TheStore, request: Request, model: str, version: str, component: str, layer: int, pool: _Pool
) -> StreamingResponse:
    """For `open_store`: pooled float32 rows. The body is int64: a count of groups, their sizes, then their rows."""
    body = await body_of(request, 8 * MAX_ROWS_PER_REQUEST, f"{MAX_ROWS_PER_REQUEST:,} numbers")

    def prepare() -> tuple[Iterator[memoryview], int]:
        plan = served.source.plan(model)
        if version not in plan.versions:
            raise Refusal(409, "changed", f"{model} has been extracted anew since it was selected. Select it again.")
        if choose_layers(plan, component, layer) != [layer]:
            raise ActstoreError(f"{component} has no layer {layer}.")
        reader, groups = served.source.readers(plan, component, [layer])[layer], _groups_in(body, plan.n_rows)
        parts = blocks(len(groups), served.block_bytes // (4 * reader.width))
        some = (groups.take(np.arange(part.start, part.stop)) for part in parts)
        pieces = (
            reader.read(own, pool, _buffers.empty((len(own), reader.width), np.float32)).data.cast("B") for own in some
        )
        return pieces, _check_size(served, 4 * reader.width * len(groups))

    return await served.stream(*await served.compute(prepare))


def _groups_in(body: bytearray, n_rows: int) -> Groups:
    numbers = np.frombuffer(body, "<i8", len(body) // 8)
    count = int(numbers[0]) if len(numbers) else 0
    sizes, members = numbers[1 : 1 + max(count, 0)], numbers[1 + max(count, 0) :]
    is_whole = len(body) % 8 == 0 and 0 < count == len(sizes) and np.all((sizes >= 0) & (sizes <= len(members)))
    if not (is_whole and sizes.sum() == len(members) and np.all((members >= 0) & (members < n_rows))):
        raise ActstoreError(f"The body must be a number of groups, their sizes, and their rows from 0 to {n_rows - 1}.")
    return Groups.of_sizes(sizes, members)


def _check_size(served: Served, size: int) -> int:
    if size > served.limits.reply_bytes:
        limit = format_bytes(served.limits.reply_bytes)
        raise Refusal(
            413,
            "limit",
            f"The reply would be {format_bytes(size)}, over the limit of {limit} (--max-reply). Use offset and limit.",
        )
    return size


def _around(text: str, start: int, end: int) -> list[str]:
    """What comes before, the token itself, and what follows, with an ellipsis at any cut."""
    first, stop = max(start - 100, 0), end + (100 if end else 300)
    return ["…" * (first > 0) + text[first:start], text[start:end], text[end:stop] + "…" * (stop < len(text))]
