"""Routes that say what a store holds."""

from typing import Any

import numpy as np
import pandas as pd
from fastapi import APIRouter

from actstore.corpus.kinds import TEXT, dtype_of
from actstore.query.selecting.segments import look_up_texts
from actstore.service.served import Page, ThePage, TheStore

router = APIRouter()


@router.get("/catalogue")
async def catalogue(served: TheStore) -> dict[str, Any]:
    """The corpus, its tasks and each model, as `actstore info --json` prints them."""
    return await served.compute(served.remembered, "catalogue", served.store.info)


@router.get("/texts")
async def texts(served: TheStore, page: ThePage) -> Page:
    """The texts with their columns. A row's place is the `text` coordinate."""

    def read_page() -> Page:
        source = served.source.now()
        manifest = source.manifest()
        total = int(manifest.first_texts[-1])
        numbers = np.arange(*page.rows.indices(total))
        kinds = {"text": TEXT, **manifest.kinds["text_labels"]}
        columns = {name: look_up_texts(source, name, dtype_of(kind), numbers) for name, kind in kinds.items()}
        return Page.of(pd.DataFrame(columns), total, page.offset)

    return await served.compute(read_page)


@router.get("/state")
async def state(served: TheStore) -> dict[str, Any]:
    """For `open_store`: the corpus's manifest, and each model's plan and progress."""
    return await served.compute(served.state) | {"can": ["search"]}
