"""What every route shares: the store, the results, a bounded number of threads to read them with, and paging."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

import anyio
import pandas as pd
from fastapi import Depends, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send

from actstore.compute.cores import usable_cores
from actstore.compute.recent import RecentCache
from actstore.messages import ActstoreError, DamagedStoreError, without_notices
from actstore.query.sources.base import FileSource
from actstore.query.store import Store
from actstore.results.folder import ResultsFolder
from actstore.results.ledger import digest
from actstore.results.view import Results
from actstore.service.guard import Limits, Load, Refusal
from actstore.store.io.files import Location

T = TypeVar("T")
MAX_PAGE_ROWS = 10_000
MAX_WHERE_CHARACTERS = 10_000
_MAX_CACHED_ANSWERS = 8
_MIN_BLOCK_BYTES = 2 << 20
_MAX_BLOCK_BYTES = 12 << 20
_TOTAL_BLOCK_BYTES = 64 << 20  # shared among the replies that are under way


class Problem(BaseModel):
    """The body of an error reply."""

    kind: str
    detail: str


class Page(BaseModel):
    """Some rows of a table that has `total` rows, starting at the row `offset`."""

    total: int
    offset: int
    rows: list[dict[str, Any]]

    @classmethod
    def of(cls, rows: pd.DataFrame, total: int, offset: int) -> "Page":
        return cls(total=total, offset=offset, rows=json_records(rows))


class Paging(BaseModel):
    """The query parameters that choose a page."""

    offset: int = Field(0, ge=0, le=2**48, description="The number of the first row to return.")
    limit: int = Field(1000, ge=0, le=MAX_PAGE_ROWS, description="The most rows to return.")

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.limit)


class Served:
    """The store and the results that one application serves, and the means to read them without blocking it."""

    def __init__(self, store: Location, results: Location | None, limits: Limits) -> None:
        self.source = FileSource(store)
        self.store = Store(self.source)
        self.limits = limits
        self.load = Load()
        self._answers = RecentCache(_MAX_CACHED_ANSWERS)
        self._folder = None if results is None else ResultsFolder(results)
        self._thread_limiter: anyio.CapacityLimiter | None = None  # made on first use, inside the event loop
        if self._folder and not self._folder.exists:
            raise ActstoreError(
                f"There are no results in {results}. Leave out --results, or run `actstore probe` first."
            )

    @property
    def results(self) -> Results:
        """Return the results as they are now, or refuse the request if the service was given none."""
        if self._folder is None:
            raise Refusal(404, "request", "This service has no results. Start it with --results.")
        return Results(self._folder)

    @property
    def block_bytes(self) -> int:
        """Return the block size for a reply that starts now. Large blocks are faster, but every reply holds one."""
        share = _TOTAL_BLOCK_BYTES // max(1, self.load.requests)
        return max(_MIN_BLOCK_BYTES, min(_MAX_BLOCK_BYTES, share))

    def state(self) -> dict[str, Any]:
        """Return the manifest, and each model's plan, progress and digests. A damaged model gives its error instead."""
        source = self.source.now()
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
        return {"format_version": source.format_version(), "manifest": source.manifest().as_json(), "models": models}

    def cached(self, key: Any, make_answer: Callable[[], T]) -> T:
        """Return a recent answer for `key` if the store and the results are unchanged since, or else make a new one."""
        files = [*self._folder.path.glob("*.csv"), *self._folder.path.glob("*.parquet")] if self._folder else []
        state = self.state()
        modification_times = sorted((file.name, file.stat().st_mtime_ns) for file in files)
        return self._answers.get(digest([key, state, modification_times]), make_answer)

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in one of about as many threads as there are cores. More would only take more memory."""
        if self._thread_limiter is None:
            self._thread_limiter = anyio.CapacityLimiter(usable_cores() + 1)
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._thread_limiter)

    async def stream(
        self, pieces: Iterator[Any], size: int | None, media_type: str = "application/octet-stream", **options: Any
    ) -> StreamingResponse:
        """Make a reply that sends these pieces of bytes, which total `size` if that is known.

        The first piece is made now, so that most errors can still set the status. Each later one is made only when the
        one before has been sent.
        """
        first = await self.in_thread(next, pieces, None)
        response = _StreamedReply(self, pieces, first, media_type=media_type, **options)
        if size is not None:
            response.headers["Content-Length"] = str(size)
        return response


class _StreamedReply(StreamingResponse):
    """A streamed reply that ends without an exception when its client leaves.

    A traceback would keep the piece that was being sent in memory.
    """

    def __init__(self, served: Served, pieces: Iterator[Any], first: Any, **options: Any) -> None:
        super().__init__((), **options)
        self._served = served
        self._pieces = pieces
        self._piece = first  # the next to send, or None at the end
        self._client_has_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the pieces until they end or the client leaves. If one cannot be read, abort the connection."""
        watcher = asyncio.create_task(self._wait_for_disconnect(receive))
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while self._piece is not None and not self._client_has_left:
                await send({"type": "http.response.body", "body": self._piece, "more_body": True})
                self._piece = None  # frees it before the next is made
                self._piece = await self._served.in_thread(next, self._pieces, None)
            await send({"type": "http.response.body"})
        except ActstoreError as error:
            logging.getLogger("actstore").error(error)
            raise ConnectionAbortedError("The reply is cut off, so that nobody takes it for whole.") from None
        finally:
            watcher.cancel()
            self._pieces = iter(())
            self._piece = None

    async def _wait_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_has_left = True


async def read_body(request: Request, max_bytes: int, limit_in_words: str) -> bytearray:
    """Read a request's body, and refuse the request as soon as it exceeds `max_bytes`."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > max_bytes:
            raise Refusal(413, "limit", f"The request is over the limit of {limit_in_words}.")
    return body


def with_notices(make_answer: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return an answer with the `notices` that a terminal would have shown. An error gets them in its message."""
    with without_notices() as notices:
        try:
            answer = make_answer()
        except ActstoreError as error:
            raise type(error)(" ".join([*dict.fromkeys(notices), str(error)])) from error
    return answer | {"notices": list(dict.fromkeys(notices))}


def json_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Convert a table to a dictionary for each row. NaN and infinity, which JSON lacks, become None."""
    return list(json.loads(table.to_json(orient="records", double_precision=15)))


async def _get_served(request: Request) -> Served:
    return request.app.state.served


ServedDependency = Annotated[Served, Depends(_get_served)]  # FastAPI fills in a route's parameter of this type
