"""Routes that say what a store holds."""

from typing import Annotated, Any

import numpy as np
import pandas as pd
from fastapi import APIRouter, Query

from actstore.corpus.kinds import TEXT, dtype_of
from actstore.query.selecting.segments import look_up_texts
from actstore.service.served import Page, Paging, ServedDependency

router = APIRouter()


@router.get("/catalogue")
async def catalogue(served: ServedDependency) -> dict[str, Any]:
    """Describe the corpus, its tasks and each model, as `actstore info --json` does."""
    return await served.in_thread(served.cached, "catalogue", served.store.info)


@router.get("/texts")
async def texts(served: ServedDependency, page: Annotated[Paging, Query()]) -> Page:
    """Return a page of the texts with their columns. A row's number in the whole table is its `text` coordinate."""

    def read_page() -> Page:
        source = served.source.now()
        manifest = source.manifest()
        total = int(manifest.first_texts[-1])
        numbers = np.arange(*page.rows.indices(total))
        kinds = {"text": TEXT, **manifest.kinds["text_labels"]}
        columns = {name: look_up_texts(source, name, dtype_of(kind), numbers) for name, kind in kinds.items()}
        return Page.of(pd.DataFrame(columns), total, page.offset)

    return await served.in_thread(read_page)


@router.get("/state")
async def state(served: ServedDependency) -> dict[str, Any]:
    """Return the corpus's manifest, each model's plan and progress, and what this server can do, for `open_store`."""
    store_state = await served.in_thread(served.state)
    return store_state | {"can": ["search", "dtype"]}
