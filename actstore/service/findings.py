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
from actstore.service.served import Page, Paging, ServedDependency, json_records

router = APIRouter(prefix="/results")
_MAX_CONFUSIONS = 30
_MAX_EXAMPLES = 200


class ResultFilters(BaseModel):
    """Query parameters that keep only the results with these values in their columns."""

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
    def filters(self) -> dict[str, Any]:
        """Return the filters that were given, by column, without the parameters that a subclass adds."""
        values = {name: getattr(self, name) for name in ResultFilters.model_fields}
        return {name: value for name, value in values.items() if value is not None}


class RowsParameters(ResultFilters, Paging):
    current: bool = Field(False, description="Leave out superseded rows even of a run that is named.")


class MistakesParameters(ResultFilters):
    label: str | None = Field(None, description="Keep only the examples of this class.")
    predicted: str | None = Field(None, description="Keep only the examples that were taken for this class.")
    offset: int = Field(0, ge=0, le=2**48, description="The number of the first example to return.")
    limit: int = Field(_MAX_EXAMPLES, ge=0, le=_MAX_EXAMPLES, description="The most examples to return.")
    confusions_offset: int = Field(
        0, ge=0, le=2**48, description=f"The number of the first of the {_MAX_CONFUSIONS} confusions to return."
    )


@router.get("")
async def runs(served: ServedDependency) -> dict[str, Any]:
    """Describe each run: its analysis and its settings."""
    return await served.in_thread(lambda: served.results.runs)


@router.get("/overview")
async def overview(served: ServedDependency) -> dict[str, Any]:
    """Return the results folder's path, and the table and title of each run that has current rows."""

    def answer() -> dict[str, Any]:
        results = served.results
        tables: dict[str, pd.DataFrame] = {}
        table_of_run = {}
        titles = {}
        for run, entry in results.runs.items():
            if entry["analysis"] not in ANALYSES:
                continue
            name = analysis_named(entry["analysis"]).table
            if name not in tables:
                tables[name] = without_superseded(results.table(name))
            run_rows = tables[name][tables[name]["run"] == run]
            if len(run_rows):
                table_of_run[run] = name
                titles[run] = run_title(entry, run_rows)
        titles = distinct_titles(titles, results.runs)
        current_runs = {run: {"table": name, "title": titles[run]} for run, name in table_of_run.items()}
        return {"folder": str(results.path.resolve()), "runs": current_runs}

    return await served.in_thread(answer)


@router.get("/mistakes")
async def mistakes(served: ServedDependency, asked: Annotated[MistakesParameters, Query()]) -> dict[str, Any]:
    """Return a page of one probe's confusions at one layer, most frequent first, and a page of its wrong examples."""

    def find_mistakes() -> tuple[Errors, pd.DataFrame]:
        errors = served.results.errors(**asked.filters)
        return errors, mistakes_without_contexts(errors)

    def answer() -> dict[str, Any]:
        errors, all_mistakes = served.cached(["mistakes", asked.filters], find_mistakes)
        confusions = all_mistakes.value_counts(["label", "predicted"]).reset_index()
        examples = all_mistakes
        if asked.label is not None:
            examples = examples[examples["label"] == asked.label]
        if asked.predicted is not None:
            examples = examples[examples["predicted"] == asked.predicted]
        page = examples.iloc[asked.offset :].head(asked.limit)
        return {
            "total": len(all_mistakes),
            "confusions_total": len(confusions),
            "examples_total": len(examples),
            "confusions": json_records(confusions.iloc[asked.confusions_offset :].head(_MAX_CONFUSIONS)),
            "examples": json_records(with_contexts(errors, page)),
        }

    return await served.in_thread(answer)


@router.get("/{table}")
async def rows(served: ServedDependency, table: str, asked: Annotated[RowsParameters, Query()]) -> Page:
    """Return the rows of a table that have the given values. Superseded ones are left out unless their run is named."""

    def read_table() -> pd.DataFrame:
        if table in PARQUET:
            raise Refusal(422, "request", f"{table} is too large to be served. Read it from the results folder.")
        results = served.results
        if asked.current or not asked.run:
            results = current_results(results)
        return results.table(table, **asked.filters)

    matching = await served.in_thread(read_table)
    return await served.in_thread(Page.of, matching.iloc[asked.rows], len(matching), asked.offset)
