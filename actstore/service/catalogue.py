"""Routes that say what a store holds."""

from typing import Any

from fastapi import APIRouter

from actstore.service.served import Page, ThePage, TheStore

router = APIRouter()


@router.get("/catalogue")
async def catalogue(served: TheStore) -> dict[str, Any]:
    """The corpus, its tasks and each model, as `actstore info --json` prints them."""
    return await served.compute(served.remembered, "catalogue", served.store.info)


@router.get("/texts")
async def texts(served: TheStore, page: ThePage) -> Page:
    """The texts with their columns. A row's place is the `text` coordinate."""
    table = (await served.compute(served.source.corpus)).texts
    return await served.compute(Page.of, table.iloc[page.rows], len(table), page.offset)


@router.get("/state")
async def state(served: TheStore) -> dict[str, Any]:
    """For `open_store`: the corpus's manifest, and each model's plan and progress."""
    return await served.compute(served.state) | {"can": ["search"]}
