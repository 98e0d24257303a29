"""Routes that search a layer, or score a stored text with a saved probe, on the server's side."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from fastapi import APIRouter, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from actstore.compute.cluster import Cluster
from actstore.messages import ActstoreError, format_bytes
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.records import ProbeRecord
from actstore.probes.saved import SavedProbe, probe_in, stored_model
from actstore.probes.searching import SearchQuery, directions_of
from actstore.query.searching.contexts import context_pieces, in_context, text_strings
from actstore.query.searching.search import Search, SearchOptions
from actstore.query.sources.base import StoreSource
from actstore.query.sources.remote import MAX_HITS, MAX_QUERIES, MAX_SEARCH_BYTES
from actstore.report.scored import caveats_of_scores, meaning_of_scores, scored_fragment
from actstore.service.findings import ResultFilters
from actstore.service.guard import Refusal
from actstore.service.served import (
    MAX_PAGE_ROWS,
    MAX_WHERE_CHARACTERS,
    Served,
    ServedDependency,
    json_records,
    read_body,
    with_notices,
)

router = APIRouter()
MAX_CONTEXTS = 500


class SearchBody(BaseModel):
    """The directions to search along, and the other arguments of `Store.top`."""

    model_config = ConfigDict(extra="forbid")

    directions: list[list[float]] = Field(min_length=1, max_length=MAX_QUERIES, description="A list of vectors.")
    model: str | None = Field(None, description="The model's label. Needed where there are several.")
    component: str = "resid"
    layer: int | None = Field(None, ge=0, lt=2**48, description="Needed where several are stored.")
    heads: str | None = Field(None, max_length=1000, description="The heads of attn to keep, by number, or mean.")
    unit: Literal["subword", "word", "text"] | None = None
    pool: Literal["last", "first", "mean", "max", "sum"] | None = None
    where: str | None = Field(None, max_length=MAX_WHERE_CHARACTERS, description="A filter such as upos == 'VERB'.")
    k: int = Field(20, ge=1, description="How many rows to return for each direction and side.")
    by: Literal["dot", "cosine"] = "dot"
    side: Literal["top", "bottom", "both"] = "top"


class ContextsParameters(ResultFilters):
    like: str | None = Field(None, max_length=1000, description="Find the neighbours of this token number, or word.")
    dim: int | None = Field(
        None, ge=0, lt=2**48, description="Search along this dimension. Without it or `like`, a saved probe is used."
    )
    label: str | None = Field(
        None, description="The probe's label to search for. Default: its positive class, or else its first."
    )
    unit: Literal["subword", "word", "text"] | None = None
    pool: Literal["last", "first", "mean", "max", "sum"] | None = None
    where: str | None = Field(None, max_length=MAX_WHERE_CHARACTERS)
    k: int = Field(20, ge=1, le=MAX_CONTEXTS, description="How many neighbours, or rows from each end.")


class ReadingParameters(ResultFilters):
    text: int = Field(ge=0, lt=2**48, description="A stored text's number.")
    label: str | None = Field(None, description="Give a linear probe's score for this label, as a search does.")
    start: int | None = Field(
        None, ge=0, lt=2**48, description="Mark the token at this character. Without `offset`, return its page."
    )
    offset: int | None = Field(None, ge=0, le=2**48, description="The number of the first row to return.")
    limit: int = Field(1000, ge=0, le=MAX_PAGE_ROWS, description="The most rows to return.")


# The route parses its own body, so that it can limit its size first. So the schema is declared by hand.
_SEARCH_BODY_SCHEMA = {"content": {"application/json": {"schema": SearchBody.model_json_schema()}}}


@router.post("/search", openapi_extra={"requestBody": _SEARCH_BODY_SCHEMA})
async def search(served: ServedDependency, request: Request) -> dict[str, list[Any]]:
    """Find the rows that score highest on each direction, as `store.top` does, and return a list for each column."""
    body = await read_body(request, MAX_SEARCH_BYTES, format_bytes(MAX_SEARCH_BYTES))

    def answer() -> dict[str, list[Any]]:
        try:
            asked = SearchBody.model_validate_json(body)
        except ValidationError as error:
            # Only the first few mistakes are reported, each under its field's name and not its index in a list.
            mistakes = [{**mistake, "loc": ("body", *mistake["loc"][:1])} for mistake in error.errors()[:5]]
            raise RequestValidationError(mistakes) from error
        options = SearchOptions(**asked.model_dump(exclude={"directions"}))
        hits = _run_within_limits(served, Search(served.source.now(), options), asked.directions)
        return {str(name): column.tolist() for name, column in hits.items()}

    return await served.in_thread(answer)


@router.get("/contexts")
async def contexts(served: ServedDependency, asked: Annotated[ContextsParameters, Query()]) -> dict[str, Any]:
    """Find a token's neighbours, or the top and bottom of a dimension or a saved probe, as `actstore search` does."""
    answer = partial(with_notices, partial(_contexts, served, asked))
    return await served.in_thread(served.cached, ["contexts", asked.model_dump()], answer)


def _contexts(served: Served, asked: ContextsParameters) -> dict[str, Any]:
    """Run the search of the route `contexts`, and return its hits with a description of what was searched for."""
    source = served.source.now()
    options = SearchOptions(
        model=asked.model,
        component=asked.component or "resid",
        layer=asked.layer,
        heads=asked.head or None,
        unit=asked.unit,
        pool=asked.pool,
        where=asked.where,
        k=asked.k,
        by="dot" if asked.like is None else "cosine",
        side="both" if asked.like is None else "top",
    )
    details: dict[str, Any] = {}
    if asked.like is not None:
        query = SearchQuery.neighbours(source, options, asked.like)
    elif asked.dim is not None:
        query = SearchQuery.dimension(source, options, asked.dim)
    else:
        probe = _saved_probe(served, asked)
        labels = probe.record.labels
        default_label = probe.record.positive or next(iter(labels), None)
        label = asked.label or default_label
        query = SearchQuery.probe(source, options, probe, label)
        index = labels.index(str(label)) if labels else 0
        details = {"kind": probe.record.kind, "labels": labels, "label": label, "index": index}

    layer_search = query.search
    unit = layer_search.unit
    hits = query.finished(_run_within_limits(served, layer_search, query.directions))
    if query.itself is not None:  # the token whose neighbours these are
        itself = in_context(source, layer_search.plan, unit, np.array([query.itself]))
        details = {"itself": json_records(_with_context_pieces(source, itself, unit))[0]}
    return {
        **details,
        "name": query.names[0],
        "searched": layer_search.as_json() | {"model": layer_search.plan.label, "unit": unit},
        "rows": json_records(_with_context_pieces(source, hits, unit)),
    }


@router.get("/reading")
async def reading(served: ServedDependency, asked: Annotated[ReadingParameters, Query()]) -> dict[str, Any]:
    """Return a stored text with a saved probe's score on each token, or on each word if the probe is about words."""
    return await served.in_thread(_scored_text, served, asked)


def _scored_text(served: Served, asked: ReadingParameters) -> dict[str, Any]:
    """Score one page of a text's tokens or words, and return the scores with the part of the text that they cover."""
    probe = _saved_probe(served, asked)
    record = probe.record
    source = served.source.now()
    n_texts = int(source.manifest().first_texts[-1])
    if asked.text >= n_texts:
        raise ActstoreError(f"The store has the texts 0 to {n_texts - 1:,}.")
    selection = _selection_of_text(source, probe, asked.text)
    tokens = served.store.select(**selection)[0, 0]
    text = text_strings(source, np.array([asked.text]))[0]
    # A row that stands for the whole text has no `start` and `end`.
    starts = tokens["start"].values if "start" in tokens.coords else np.zeros(len(tokens), int)
    ends = tokens["end"].values if "end" in tokens.coords else np.full(len(tokens), len(text))
    is_hit = np.zeros(len(tokens), bool) if asked.start is None else (starts <= asked.start) & (asked.start < ends)
    offset = asked.offset
    if offset is None:
        first_hit = int(is_hit.argmax()) if is_hit.any() else 0
        offset = first_hit - first_hit % max(asked.limit, 1)
    page = slice(offset, offset + asked.limit)
    rows = pd.DataFrame({"start": starts[page], "end": ends[page]})

    first = 0
    stop = len(text)
    if len(rows) and offset > 0:
        first = rows["start"].iloc[0]
    if len(rows) and page.stop < len(tokens):
        stop = rows["end"].iloc[-1]
    rows -= first
    rows = rows.assign(**_predictions(probe, tokens[page].values, asked.label))
    meaning = meaning_of_scores(record)
    drawn_as = record
    if asked.label is not None:
        meaning = f"Each number is the score for the label “{asked.label}”."
        drawn_as = replace(record, kind="number")
    elif record.positive is not None:
        drawn_as = replace(record, labels=[_negative_label(record), record.positive])
    drawn = rows.assign(is_hit=is_hit[page])
    rows = rows.drop(columns="predicted")
    if asked.label is None and not record.has_one_score:
        rows["label"] = drawn["predicted"]
    return {
        "kind": record.kind,
        "positive": record.positive,
        "shape": record.shape,
        "labels": record.labels,
        "is_linear": PROBES[record.probe].is_linear,
        "selection": selection,
        "text": text[first:stop],
        "total": len(tokens),
        "offset": offset,
        "rows": json_records(rows),
        "html": scored_fragment(drawn, text[first:stop], drawn_as),
        "meaning": meaning,
        "caveats": caveats_of_scores(record, selection["unit"], has_labels=False),
    }


def _predictions(probe: SavedProbe, vectors: np.ndarray, label: str | None) -> dict[str, Any]:
    """Return the columns `score` and `predicted` for some vectors. With a `label`, the score is that label's."""
    record = probe.record
    record.require_one_vector()
    if not len(vectors):
        return {"score": 0.0, "predicted": ""}
    if label is not None:
        weight, bias, _ = directions_of(probe, label)
        return {"score": vectors @ weight[0] + bias[0], "predicted": ""}
    scores = probe.apply(vectors)
    if record.kind == "number":
        return {"score": scores, "predicted": ""}
    if record.positive is None:
        return {"score": scores.max(axis=1), "predicted": np.array(record.labels)[scores.argmax(axis=1)]}
    return {"score": scores, "predicted": np.where(scores > 0, record.positive, _negative_label(record))}


def _negative_label(record: ProbeRecord) -> str:
    """Name what a probe with a positive class predicts where its score is negative."""
    others = [label for label in record.labels if label != record.positive]
    return others[0] if len(others) == 1 else f"not {record.positive}"


def _selection_of_text(source: StoreSource, probe: SavedProbe, text: int) -> dict[str, Any]:
    """Return the arguments of `Store.select` that give one text's vectors at the probe's own model and layer."""
    record = probe.record
    plan = stored_model(source, record)
    unit = "word" if "word" in (record.shape, record.unit) else plan.recipe.unit
    where = f"text == {text}"
    if unit == "subword":
        where += " and not special"
    return {
        "model": plan.label,
        "component": record.component,
        "layers": record.layer,
        "unit": unit,
        "heads": record.head or None,
        "pool": None if unit == "subword" else record.pool[0],
        "where": where,
    }


def _saved_probe(served: Served, asked: ResultFilters) -> SavedProbe:
    """Load the saved probe that the filters name, at its best layer unless they give one."""
    filters = {name: value for name, value in asked.filters.items() if name not in ("layer", "test")}
    layer = "best" if asked.layer is None else asked.layer
    return probe_in(served.results, layer, filters)


def _with_context_pieces(source: StoreSource, hits: pd.DataFrame, unit: str) -> pd.DataFrame:
    """Add the column `pieces`: each hit's context, split at the hit so that the explorer can highlight it."""
    offset_columns = [] if unit == "text" else ["start", "end"]
    offsets = hits[offset_columns].to_numpy(float)
    strings = text_strings(source, hits["text"].to_numpy())
    return hits.assign(pieces=list(map(context_pieces, strings, offsets)))


def _run_within_limits(served: Served, layer_search: Search, directions: Any) -> pd.DataFrame:
    """Run a search in this process, or refuse it if it asks for too many hits or its layer is too large."""
    if layer_search.options.k * len(directions) > MAX_HITS:
        raise Refusal(413, "limit", f"k times the directions is over the limit of {MAX_HITS:,}.")
    layer_bytes = 4 * layer_search.plan.n_rows * layer_search.features.readers[0].width
    if layer_bytes > served.limits.search_bytes:
        limit = format_bytes(served.limits.search_bytes)
        detail = f"This layer is {format_bytes(layer_bytes)}, and the limit for a search is {limit} (--max-search)."
        raise Refusal(413, "limit", detail)
    return layer_search.run(layer_search.check_directions(directions), Cluster(client=None, gpu=None))
