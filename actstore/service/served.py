"""What every route shares: the store, the results, and a bounded number of threads to read them with."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

import anyio
import pandas as pd
from fastapi import Depends, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send

from actstore.compute.cores import usable_cores
from actstore.compute.recent import RecentCache
from actstore.messages import ActstoreError, DamagedStoreError
from actstore.query.sources.base import FileSource
from actstore.query.store import Store
from actstore.results.folder import ResultsFolder
from actstore.results.ledger import digest
from actstore.results.view import Results
from actstore.service.guard import Limits, Load, Refusal
from actstore.store.io.files import Location

T = TypeVar("T")
MAX_PAGE_ROWS, MAX_WHERE_CHARACTERS = 10_000, 10_000
_MOST_REMEMBERED = 8
_SMALLEST_BLOCK, _LARGEST_BLOCK, _BLOCKS_TOGETHER = 2 << 20, 12 << 20, 64 << 20


class Problem(BaseModel):
    kind: str
    detail: str


class Page(BaseModel):
    total: int
    offset: int
    rows: list[dict[str, Any]]

    @classmethod
    def of(cls, rows: pd.DataFrame, total: int, offset: int) -> "Page":
        return cls(total=total, offset=offset, rows=records(rows))


class Paging(BaseModel):
    offset: int = Field(0, ge=0, le=2**48, description="The first row.")
    limit: int = Field(1000, ge=0, le=MAX_PAGE_ROWS, description="The most rows.")

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.limit)


class Served:
    def __init__(self, store: Location, results: Location | None, limits: Limits) -> None:
        self.source, self.limits = FileSource(store), limits
        self.store, self.load = Store(self.source), Load()
        self._answers = RecentCache(_MOST_REMEMBERED)
        self._folder = None if results is None else ResultsFolder(results)
        self._threads: anyio.CapacityLimiter | None = None
        if self._folder and not self._folder.exists:
            raise ActstoreError(
                f"There are no results in {results}. Leave out --results, or run `actstore probe` first."
            )

    @property
    def results(self) -> Results:
        if self._folder is None:
            raise Refusal(404, "request", "This service has no results. Start it with --results.")
        return Results(self._folder)

    @property
    def block_bytes(self) -> int:
        """For a reply that starts now. Large blocks are faster, but every reply under way holds one."""
        return max(_SMALLEST_BLOCK, min(_LARGEST_BLOCK, _BLOCKS_TOGETHER // max(1, self.load.requests)))

    def state(self) -> dict[str, Any]:
        source, models = self.source.now(), dict[str, Any]()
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
        return {"format_version": source.format_version(), "manifest": source.manifest().as_json(), "models": models}

    def remembered(self, question: Any, answer: Callable[[], T]) -> T:
        """One of the latest answers, if neither the store nor the results have changed since."""
        files = [*self._folder.path.glob("*.csv"), *self._folder.path.glob("*.parquet")] if self._folder else []
        key = digest([question, self.state(), sorted((file.name, file.stat().st_mtime_ns) for file in files)])
        return self._answers.get(key, answer)

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """More threads than cores would only take more memory."""
        self._threads = self._threads or anyio.CapacityLimiter(usable_cores() + 1)
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._threads)

    async def stream(
        self, pieces: Iterator[Any], size: int | None, media_type: str = "application/octet-stream", **options: Any
    ) -> StreamingResponse:
        """A piece is made only when the last has been sent. The first is made now, so that most errors get a status."""

        response = _Streamed(self, pieces, await self.compute(next, pieces, None), media_type=media_type, **options)
        response.headers.update({} if size is None else {"Content-Length": str(size)})
        return response


class _Streamed(StreamingResponse):
    """Ends without an exception when its client leaves: a traceback would keep the piece that was being sent."""

    def __init__(self, served: Served, pieces: Iterator[Any], first: Any, **options: Any) -> None:
        super().__init__((), **options)
        self._served, self._pieces, self._piece, self._has_left = served, pieces, first, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watching = asyncio.create_task(self._watch(receive))
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while self._piece is not None and not self._has_left:
                await send({"type": "http.response.body", "body": self._piece, "more_body": True})
                self._piece = None
                self._piece = await self._served.compute(next, self._pieces, None)
            await send({"type": "http.response.body"})
        except ActstoreError as error:
            logging.getLogger("actstore").error(error)
            raise ConnectionAbortedError("The reply is cut off, so that nobody takes it for whole.") from None
        finally:
            watching.cancel()
            self._pieces, self._piece = iter(()), None

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._has_left = True


async def _served(request: Request) -> Served:
    return request.app.state.served


async def body_of(request: Request, most: int, limit: str) -> bytearray:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most:
            raise Refusal(413, "limit", f"The request is over the limit of {limit}.")
    return body


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """With null for NaN and infinity, which JSON lacks."""
    return list(json.loads(table.to_json(orient="records", double_precision=15)))


TheStore = Annotated[Served, Depends(_served)]
ThePage = Annotated[Paging, Query()]
