"""Routes that search a layer, or score a text, on the server's side."""

from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from fastapi import APIRouter, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from actstore.compute.cluster import Cluster
from actstore.messages import ActstoreError, format_bytes
from actstore.probes.saved import SavedProbe, probe_in, stored_model
from actstore.probes.searching import SearchQuery
from actstore.query.searching.contexts import context_pieces, in_context, text_strings
from actstore.query.searching.search import Search, SearchOptions
from actstore.query.sources.base import StoreSource
from actstore.query.sources.remote import MAX_HITS, MAX_QUERIES, MAX_SEARCH_BYTES
from actstore.service.findings import Filters
from actstore.service.guard import Refusal
from actstore.service.served import MAX_WHERE_CHARACTERS, Paging, Served, TheStore, body_of, records

router = APIRouter()
MAX_CONTEXTS = 500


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
        prepared = Search(served.source.now(), SearchOptions(**asked.model_dump(exclude={"directions"})))
        return {
            str(name): column.tolist() for name, column in run_within_limits(served, prepared, asked.directions).items()
        }

    return await served.compute(find)


class ContextsAsked(Filters):
    like: str | None = Field(None, max_length=1000, description="The neighbours of this token number, or word.")
    dim: int | None = Field(
        None, ge=0, lt=2**48, description="Along this dimension. With neither, along a saved probe."
    )
    label: str | None = Field(None, description="Of the probe. Default: its positive class, or else its first.")
    unit: Literal["subword", "word", "text"] | None = None
    pool: Literal["last", "first", "mean", "max", "sum"] | None = None
    where: str | None = Field(None, max_length=MAX_WHERE_CHARACTERS)
    k: int = Field(20, ge=1, le=MAX_CONTEXTS, description="How many at each end.")


class ReadingAsked(Filters, Paging):
    text: int = Field(ge=0, lt=2**48, description="A stored text's number.")


@router.get("/contexts")
async def contexts(served: TheStore, asked: Annotated[ContextsAsked, Query()]) -> dict[str, Any]:
    """What `actstore search` prints: a token's neighbours, or the top and bottom of a dimension or a saved probe."""

    def find() -> dict[str, Any]:
        source, by = served.source.now(), "dot" if asked.like is None else "cosine"
        site = asked.model, asked.component or "resid", asked.layer, asked.head or None
        question = SearchOptions(*site, asked.unit, asked.pool, asked.where, asked.k, by, "both")
        about: dict[str, Any] = {}
        if asked.like is not None:
            sought = SearchQuery.neighbours(source, question, asked.like)
        elif asked.dim is not None:
            sought = SearchQuery.dimension(source, question, asked.dim)
        else:
            probe = _saved_probe(served, asked)
            labels = probe.record.labels
            label = asked.label or probe.record.positive or next(iter(labels), None)
            sought = SearchQuery.probe(source, question, probe, label)
            about = {"kind": probe.record.kind, "labels": labels, "label": label}
            about["index"] = labels.index(str(label)) if labels else 0
        prepared = sought.search
        found = sought.finished(run_within_limits(served, prepared, sought.directions))
        if sought.itself is not None:
            itself = in_context(source, prepared.plan, prepared.unit, np.array([sought.itself]))
            about = {"itself": records(_with_pieces(source, itself, prepared.unit))[0]}
        searched = prepared.as_json() | {"model": prepared.plan.label, "unit": prepared.unit}
        rows = records(_with_pieces(source, found, prepared.unit))
        return {**about, "name": sought.names[0], "searched": searched, "rows": rows}

    return await served.compute(served.remembered, ["contexts", asked.model_dump()], find)


@router.get("/reading")
async def reading(served: TheStore, asked: Annotated[ReadingAsked, Query()]) -> dict[str, Any]:
    """A stored text with a saved probe's score on each token, or on each word if the probe is about words."""

    def read() -> dict[str, Any]:
        probe, source = _saved_probe(served, asked), served.source.now()
        about, count = probe.record, int(source.manifest().first_texts[-1])
        if asked.text >= count:
            raise ActstoreError(f"The store has the texts 0 to {count - 1:,}.")
        plan = stored_model(source, probe.record)
        unit = "word" if "word" in (about.shape, about.unit) else plan.recipe.unit
        chosen: dict[str, Any] = {
            "model": plan.label,
            "component": about.component,
            "layers": about.layer,
            "unit": unit,
        }
        chosen |= {"heads": about.head or None, "pool": None if unit == "subword" else about.pool[0]}
        chosen["where"] = f"text == {asked.text}" + " and not special" * (unit == "subword")
        tokens = served.store.select(**chosen)[0, 0]
        shown, (text,) = tokens[asked.rows], text_strings(source, np.array([asked.text]))
        scores = probe.apply(shown.values).reshape(len(shown), -1) if len(shown) else np.zeros((0, 1))
        start, end = (
            shown[name].values if name in shown.coords else [n] * len(shown)
            for name, n in (("start", 0), ("end", len(text)))
        )
        first = start[0] if asked.offset and len(shown) else 0
        stop = end[-1] if len(shown) and asked.offset + len(shown) < len(tokens) else len(text)
        rows = pd.DataFrame(
            {"start": np.subtract(start, first), "end": np.subtract(end, first), "score": scores.max(axis=1)}
        )
        if not probe.record.has_one_score:
            rows["label"] = np.array(about.labels)[scores.argmax(axis=1)]
        described = {"kind": about.kind, "positive": about.positive, "shape": about.shape}
        return {**described, "selection": chosen, "text": text[first:stop], "total": len(tokens), "rows": records(rows)}

    return await served.compute(read)


def _saved_probe(served: Served, asked: Filters) -> SavedProbe:
    equal = {name: value for name, value in asked.equal.items() if name not in ("layer", "test")}
    return probe_in(served.results, "best" if asked.layer is None else asked.layer, equal)


def _with_pieces(source: StoreSource, found: pd.DataFrame, unit: str) -> pd.DataFrame:
    offsets = found[[] if unit == "text" else ["start", "end"]].to_numpy(float)
    return found.assign(pieces=list(map(context_pieces, text_strings(source, found["text"].to_numpy()), offsets)))


def run_within_limits(served: Served, prepared: Search, directions: Any) -> pd.DataFrame:
    if prepared.question.k * len(directions) > MAX_HITS:
        raise Refusal(413, "limit", f"k times the directions is over the limit of {MAX_HITS:,}.")
    if (size := 4 * prepared.plan.n_rows * prepared.features.readers[0].width) > served.limits.search_bytes:
        limit = format_bytes(served.limits.search_bytes)
        raise Refusal(
            413, "limit", f"This layer is {format_bytes(size)}, and the limit for a search is {limit} (--max-search)."
        )
    return prepared.run(prepared.checked(directions), Cluster(None, None))
