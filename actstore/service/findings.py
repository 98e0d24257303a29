"""Routes that give the results of probes and analyses."""

from typing import Annotated, Any

import pandas as pd
from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from actstore.results.tables import PARQUET
from actstore.results.view import current_results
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
    pass


class MistakesAsked(Filters):
    label: str | None = Field(None, description="Only examples of this class.")
    predicted: str | None = Field(None, description="Only examples taken for this class.")


@router.get("")
async def runs(served: TheStore) -> dict[str, Any]:
    """What each run stands for."""
    return await served.compute(lambda: served.results.runs)


@router.get("/mistakes")
async def mistakes(served: TheStore, asked: Annotated[MistakesAsked, Query()]) -> dict[str, Any]:
    """The most frequent confusions of one probe at one layer, and wrong examples in context."""

    def find() -> dict[str, Any]:
        wrong = served.results.errors(**asked.equal).mistakes()
        confusions = wrong.value_counts(["label", "predicted"]).head(_MOST_CONFUSIONS).reset_index()
        total = len(wrong)
        for name in ("label", "predicted"):
            wrong = wrong if getattr(asked, name) is None else wrong[wrong[name] == getattr(asked, name)]
        return {"total": total, "confusions": records(confusions), "examples": records(wrong.head(_MOST_EXAMPLES))}

    return await served.compute(find)


@router.get("/{table}")
async def rows(served: TheStore, table: str, asked: Annotated[RowsAsked, Query()]) -> Page:
    """The rows of a table that have the given values. Superseded ones are left out, unless their run is named."""

    def find() -> pd.DataFrame:
        if table in PARQUET:
            raise Refusal(422, "request", f"{table} is too large to be served. Read it from the results folder.")
        results = served.results if asked.run else current_results(served.results)
        return results.table(table, **asked.equal)

    found = await served.compute(find)
    return await served.compute(Page.of, found.iloc[asked.rows], len(found), asked.offset)
