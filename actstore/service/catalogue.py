"""Routes that say what a store holds."""

from typing import Any

from fastapi import APIRouter

from actstore.messages import DamagedStoreError
from actstore.service.served import Page, Served, ThePage, TheStore

router = APIRouter()


@router.get("/catalogue")
async def catalogue(served: TheStore) -> dict[str, Any]:
    """The corpus, its tasks and each model, as `actstore info --json` prints them."""

    def describe() -> dict[str, Any]:
        state = _state(served)
        if served.info is None or served.info[0] != state:
            served.info = state, served.store.info()
        return served.info[1]

    return await served.compute(describe)


@router.get("/texts")
async def texts(served: TheStore, page: ThePage) -> Page:
    """The texts with their columns. A row's place is the `text` coordinate."""
    table = (await served.compute(served.source.corpus)).texts
    return await served.compute(Page.of, table.iloc[page.rows], len(table), page.offset)


@router.get("/state")
async def state(served: TheStore) -> dict[str, Any]:
    """For `open_store`: the corpus's manifest, and each model's plan and progress."""
    return await served.compute(_state, served)


def _state(served: Served) -> dict[str, Any]:
    source = served.source.now()
    models: dict[str, Any] = {}
    for label in source.labels():
        try:
            plan = source.plan(label)
            models[label] = {
                "plan": plan.as_json(),
                "progress": source.progress(plan).as_json(),
                "value_digests": source.value_digests(plan),
            }
        except DamagedStoreError as error:
            models[label] = {"damage": str(error)}
    manifest = source.manifest().as_json()
    return {"format_version": source.format_version(), "manifest": manifest, "models": models, "can": ["search"]}
