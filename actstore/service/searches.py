"""Routes that search a layer on the server's side."""

from typing import Any, Literal

import pandas as pd
from fastapi import APIRouter, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from actstore.compute.cluster import Cluster
from actstore.messages import format_bytes
from actstore.query.remote import MAX_HITS, MAX_QUERIES, MAX_SEARCH_BYTES
from actstore.query.search import Question, Search
from actstore.service.guard import Refusal
from actstore.service.served import MAX_WHERE_CHARACTERS, Served, TheStore, body_of

router = APIRouter()


class SearchAsked(BaseModel):
    model_config = ConfigDict(extra="forbid")

    directions: list[list[float]] = Field(min_length=1, max_length=MAX_QUERIES)
    model: str | None = None
    component: str = "resid"
    layer: int | None = Field(None, ge=0, lt=2**48)
    heads: str | None = Field(None, max_length=1000)
    unit: Literal["subword", "word", "text"] | None = None
    pool: Literal["last", "first", "mean", "max", "sum"] | None = None
    where: str | None = Field(None, max_length=MAX_WHERE_CHARACTERS)
    k: int = Field(20, ge=1)
    by: Literal["dot", "cosine"] = "dot"
    side: Literal["top", "bottom", "both"] = "top"


_BODY = {"content": {"application/json": {"schema": SearchAsked.model_json_schema()}}}


@router.post("/search", openapi_extra={"requestBody": _BODY})
async def search(served: TheStore, request: Request) -> dict[str, list[Any]]:
    """The rows that score highest on each direction, as `store.top` gives them: a list for each column."""
    body = await body_of(request, MAX_SEARCH_BYTES, format_bytes(MAX_SEARCH_BYTES))

    def find() -> dict[str, list[Any]]:
        try:
            asked = SearchAsked.model_validate_json(body)
        except ValidationError as error:
            raise RequestValidationError([{**e, "loc": ("body", *e["loc"][:1])} for e in error.errors()[:5]]) from error
        prepared = Search(served.source.now(), Question(**asked.model_dump(exclude={"directions"})))
        return {
            str(name): column.tolist() for name, column in run_within_limits(served, prepared, asked.directions).items()
        }

    return await served.compute(find)


def run_within_limits(served: Served, prepared: Search, directions: Any) -> pd.DataFrame:
    if prepared.question.k * len(directions) > MAX_HITS:
        raise Refusal(413, "limit", f"k times the directions is over the limit of {MAX_HITS:,}.")
    if (size := 4 * prepared.plan.n_rows * prepared.features.readers[0].width) > served.limits.search_bytes:
        limit = format_bytes(served.limits.search_bytes)
        raise Refusal(
            413, "limit", f"This layer is {format_bytes(size)}, and the limit for a search is {limit} (--max-search)."
        )
    return prepared.run(prepared.checked(directions), Cluster(None, None))
