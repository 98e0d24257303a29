"""Routes that give activations, and the coordinates that go with them."""

from collections.abc import Iterator
from functools import partial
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
from actstore.query.sources.pooling import only_picks
from actstore.query.sources.remote import MAX_ROWS_PER_REQUEST
from actstore.service.guard import Refusal
from actstore.service.served import (
    MAX_WHERE_CHARACTERS,
    Page,
    Paging,
    Served,
    ServedDependency,
    json_records,
    read_body,
    with_notices,
)

router = APIRouter()
_buffers = BufferPool()
MAX_POINTS = 5000
_MAX_COLOURS = 20
_CONTEXT_CHARACTERS = 100  # on each side of a projected token
_Pool = Literal["last", "first", "mean", "max", "sum"]
_ARROW = "application/vnd.apache.arrow.stream"
_BINARY_CONTENT: dict[str, Any] = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class SelectParameters(BaseModel):
    """The arguments of `Store.select`, as query parameters."""

    model_config = ConfigDict(extra="forbid")  # a misspelt filter must not give unfiltered numbers

    model: list[str] = Field([], description="The models' labels. Default: every model.")
    component: str = "resid"
    layers: str | None = Field(
        None, max_length=1000, description="Layer numbers, such as 0,4-8. Default: every stored layer."
    )
    heads: str | None = Field(None, max_length=1000, description="The heads of attn to keep, by number, or mean.")
    unit: Literal["subword", "word", "text"] | None = Field(None, description="Default: word.")
    pool: _Pool | None = Field(None, description="Default: last.")
    where: str | None = Field(None, max_length=MAX_WHERE_CHARACTERS, description="A filter such as upos == 'VERB'.")
    join: Literal["exact", "outer"] = Field("exact", description="outer pads models of unequal shape with NaN.")

    def select(self, served: Served) -> xr.DataArray:
        """Make the lazy selection, ignoring the parameters that a subclass adds."""
        return served.store.select(**{name: getattr(self, name) for name in SelectParameters.model_fields})


class TokensParameters(SelectParameters, Paging):
    pass


class SliceParameters(SelectParameters):
    offset: int = Field(0, ge=0, le=2**48, description="How many of the tokens that pass the filter to skip.")
    limit: int = Field(2**48, ge=0, le=2**48, description="The most tokens to return. Default: all.")
    format: Literal["npy", "arrow"] = "npy"


class ProjectionParameters(SelectParameters):
    colour: str | None = Field(None, description="The coordinate to give with each point.")
    points: int = Field(2000, ge=3, le=MAX_POINTS, description="How many tokens to draw at random.")
    outliers: bool = Field(False, description="Keep rows with over ten times the median norm.")


@router.get("/tokens")
async def tokens(served: ServedDependency, asked: Annotated[TokensParameters, Query()]) -> Page:
    """Return a page of the coordinates along a selection's token axis."""

    def read_page() -> Page:
        selection = asked.select(served)
        table = pa.table(streaming.token_columns(selection, asked.rows)).to_pandas()
        return Page.of(table, selection.sizes["token"], asked.offset)

    return await served.in_thread(read_page)


@router.get("/slice", response_class=StreamingResponse, responses={200: {"content": {**_BINARY_CONTENT, _ARROW: {}}}})
async def slice_(served: ServedDependency, asked: Annotated[SliceParameters, Query()]) -> StreamingResponse:
    """Stream a selection as a float32 `.npy` of (model, layer, token, dim), or as Arrow with a row for each vector."""
    page = slice(asked.offset, asked.offset + asked.limit)
    selection = await served.in_thread(lambda: asked.select(served).isel(token=page))
    _check_reply_size(served, selection.nbytes, "Use offset and limit.")
    if not selection.size:
        raise ActstoreError("The selection is empty. Check where, offset and limit.")
    if asked.format == "arrow":
        return await served.stream(streaming.arrow_stream(selection, served.block_bytes), None, _ARROW)
    header = streaming.npy_header(selection.shape)
    values = streaming.value_bytes(selection, served.block_bytes, ahead=0)
    # The first block is read before the header is sent, so that a failure to read it can still set the status.
    first_pieces = [header, await served.in_thread(next, values)]
    return await served.stream(chain(iter(first_pieces), values), len(header) + selection.nbytes)


@router.get("/projection")
async def projection(served: ServedDependency, asked: Annotated[ProjectionParameters, Query()]) -> dict[str, Any]:
    """Project random tokens of one model and layer on their first two principal components, and add their contexts."""

    def answer() -> dict[str, Any]:
        selection = asked.select(served)
        projected = project(selection, asked.points, asked.colour, asked.outliers)
        strings = text_strings(served.source.now(), projected.points["text"].to_numpy())
        contexts = [
            _split_around(text, getattr(point, "start", 0), getattr(point, "end", 0))
            for text, point in zip(strings, projected.points.itertuples(), strict=True)
        ]
        return {
            "total": selection.sizes["token"],
            "variance": projected.variance,
            "outliers": projected.outliers,
            "classes": _commonest_colours(served, asked),
            "points": json_records(projected.points.assign(context=contexts)),
        }

    return await served.in_thread(served.cached, ["projection", asked.model_dump()], partial(with_notices, answer))


def _commonest_colours(served: Served, asked: ProjectionParameters) -> list[Any]:
    """List the commonest values of the coordinate `colour`, from an evenly spaced sample of the tokens.

    The filter is ignored, so that a value keeps its hue in the explorer when the filter changes.
    """
    if not asked.colour:
        return []
    unfiltered = asked.model_copy(update={"where": None})
    column = unfiltered.select(served)[asked.colour]
    step = max(1, len(column) // MAX_POINTS)
    commonest = column[::step].to_series().value_counts().index[:_MAX_COLOURS]
    return [row["colour"] for row in json_records(commonest.to_frame(index=False, name="colour"))]


@router.post(
    "/rows",
    response_class=StreamingResponse,
    responses={200: {"content": _BINARY_CONTENT}},
    openapi_extra={"requestBody": {"content": _BINARY_CONTENT}},
)
async def rows(
    served: ServedDependency,
    request: Request,
    model: str,
    version: str,
    component: str,
    layer: int,
    pool: _Pool,
    dtype: Literal["float32", "float16"] = "float32",
) -> StreamingResponse:
    """Pool groups of stored rows and stream the vectors, for `open_store`.

    The body is int64 numbers: how many groups there are, then their sizes, then their rows. `dtype` may be `float16`
    where the rows are stored so, and each vector is just one of them.
    """
    body = await read_body(request, 8 * MAX_ROWS_PER_REQUEST, f"{MAX_ROWS_PER_REQUEST:,} numbers")

    def prepare() -> tuple[Iterator[memoryview], int]:
        """Check the request, and return the reply's pieces, which are not read yet, and its size."""
        plan = served.source.plan(model)
        if version not in plan.versions:
            raise Refusal(409, "changed", f"{model} has been extracted anew since it was selected. Select it again.")
        if choose_layers(plan, component, layer) != [layer]:
            raise ActstoreError(f"{component} has no layer {layer}.")
        reader = served.source.readers(plan, component, [layer])[layer]
        groups = _parse_groups(body, plan.n_rows)
        if dtype != "float32" and not (reader.dtype == dtype and only_picks(groups, pool)):
            raise ActstoreError(f"These vectors are not stored as {dtype}, and would be rounded. Ask for float32.")
        row_bytes = np.dtype(dtype).itemsize * reader.width
        size = row_bytes * len(groups)
        _check_reply_size(served, size, "Ask for fewer rows at a time.")

        def read_block(block: slice) -> memoryview:
            in_block = groups.take(np.arange(block.start, block.stop))
            out = _buffers.empty((len(in_block), reader.width), np.dtype(dtype))
            return reader.read(in_block, pool, out).data.cast("B")

        return map(read_block, blocks(len(groups), served.block_bytes // row_bytes)), size

    pieces, size = await served.in_thread(prepare)
    return await served.stream(pieces, size)


def _parse_groups(body: bytearray, n_rows: int) -> Groups:
    """Decode the body of `rows`. Raise an error if it is malformed, or names a row beyond the model's `n_rows`."""
    numbers = np.frombuffer(body, "<i8", len(body) // 8)
    n_groups = max(int(numbers[0]), 0) if len(numbers) else 0
    sizes = numbers[1 : 1 + n_groups]
    members = numbers[1 + n_groups :]
    is_valid = (
        len(body) % 8 == 0
        and 0 < n_groups == len(sizes)
        and np.all((sizes >= 0) & (sizes <= len(members)))  # so that their sum cannot overflow
        and sizes.sum() == len(members)
        and np.all((members >= 0) & (members < n_rows))
    )
    if not is_valid:
        raise ActstoreError(f"The body must be a number of groups, their sizes, and their rows from 0 to {n_rows - 1}.")
    return Groups.of_sizes(sizes, members)


def _check_reply_size(served: Served, size: int, remedy: str) -> None:
    """Refuse a request whose reply would have more bytes than the service's limit."""
    if size > served.limits.reply_bytes:
        limit = format_bytes(served.limits.reply_bytes)
        raise Refusal(
            413,
            "limit",
            f"The reply would be {format_bytes(size)}, over the limit of {limit} (--max-reply). {remedy}",
        )


def _split_around(text: str, start: int, end: int) -> list[str]:
    """Return the characters before a token, the token itself, and those after it, with an ellipsis at any cut.

    A point that stands for a whole text has `start` and `end` 0, and gets a longer excerpt of the text's beginning.
    """
    first = max(start - _CONTEXT_CHARACTERS, 0)
    stop = end + _CONTEXT_CHARACTERS if end else 3 * _CONTEXT_CHARACTERS
    before = text[first:start]
    if first > 0:
        before = "…" + before
    after = text[end:stop]
    if stop < len(text):
        after += "…"
    return [before, text[start:end], after]
