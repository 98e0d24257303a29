"""Routes that give the results of probes and analyses."""

from typing import Annotated, Any

import pandas as pd
from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from actstore.registry import ANALYSES, analysis_named
from actstore.report.naming import distinct_titles, run_title
from actstore.results.errors import Errors, mistakes_without_contexts, with_contexts
from actstore.results.tables import PARQUET
from actstore.results.view import current_results, without_superseded
from actstore.service.guard import Refusal
from actstore.service.served import Page, Paging, TheStore, records

router = APIRouter(prefix="/results")
_MOST_CONFUSIONS, _MOST_EXAMPLES = 30, 200


class Filters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run: str | None = None
    model: str | None = None
    component: str | None = None
    head: str | None = None
    task: str | None = None
    probe: str | None = None
    seed: int | None = Field(None, ge=0, lt=2**48)
    test: str | None = None
    layer: int | None = Field(None, ge=0, lt=2**48)

    @property
    def equal(self) -> dict[str, Any]:
        return {name: value for name in Filters.model_fields if (value := getattr(self, name)) is not None}


class RowsAsked(Filters, Paging):
    current: bool = Field(False, description="Leave out superseded rows even of a run that is named.")


class MistakesAsked(Filters):
    label: str | None = Field(None, description="Only examples of this class.")
    predicted: str | None = Field(None, description="Only examples taken for this class.")
    offset: int = Field(0, ge=0, le=2**48, description="The first example.")
    limit: int = Field(_MOST_EXAMPLES, ge=0, le=_MOST_EXAMPLES, description="The most examples.")
    confusions_offset: int = Field(0, ge=0, le=2**48, description=f"The first of {_MOST_CONFUSIONS} confusions.")


@router.get("")
async def runs(served: TheStore) -> dict[str, Any]:
    """What each run stands for."""
    return await served.compute(lambda: served.results.runs)


@router.get("/overview")
async def overview(served: TheStore) -> dict[str, Any]:
    """The results folder's path, and each current run's table and its name in words."""

    def find() -> dict[str, Any]:
        results, runs, tables = served.results, {}, dict[str, pd.DataFrame]()
        for run, entry in results.runs.items():
            if entry["analysis"] in ANALYSES:
                name = analysis_named(entry["analysis"]).table
                tables[name] = tables[name] if name in tables else without_superseded(results.table(name))
                if len(rows := tables[name][tables[name]["run"] == run]):
                    runs[run] = {"table": name, "title": run_title(entry, rows)}
        titles = distinct_titles({run: shown["title"] for run, shown in runs.items()}, results.runs)
        runs = {run: shown | {"title": titles[run]} for run, shown in runs.items()}
        return {"folder": str(results.path.resolve()), "runs": runs}

    return await served.compute(find)


@router.get("/mistakes")
async def mistakes(served: TheStore, asked: Annotated[MistakesAsked, Query()]) -> dict[str, Any]:
    """A page of the confusions of one probe at one layer, most frequent first, and one of wrong examples in context."""

    def analyse() -> tuple[Errors, pd.DataFrame]:
        errors = served.results.errors(**asked.equal)
        return errors, mistakes_without_contexts(errors)

    def find() -> dict[str, Any]:
        errors, wrong = served.remembered(["mistakes", asked.equal], analyse)
        confusions, total = wrong.value_counts(["label", "predicted"]).reset_index(), len(wrong)
        for name in ("label", "predicted"):
            wrong = wrong if getattr(asked, name) is None else wrong[wrong[name] == getattr(asked, name)]
        shown = wrong.iloc[asked.offset :].head(asked.limit)
        return {
            "total": total,
            "confusions_total": len(confusions),
            "examples_total": len(wrong),
            "confusions": records(confusions.iloc[asked.confusions_offset :].head(_MOST_CONFUSIONS)),
            "examples": records(with_contexts(errors, shown)),
        }

    return await served.compute(find)


@router.get("/{table}")
async def rows(served: TheStore, table: str, asked: Annotated[RowsAsked, Query()]) -> Page:
    """The rows of a table that have the given values. Superseded ones are left out, unless their run is named."""

    def find() -> pd.DataFrame:
        if table in PARQUET:
            raise Refusal(422, "request", f"{table} is too large to be served. Read it from the results folder.")
        results = served.results if asked.run and not asked.current else current_results(served.results)
        return results.table(table, **asked.equal)

    found = await served.compute(find)
    return await served.compute(Page.of, found.iloc[asked.rows], len(found), asked.offset)
