"""Requests to `actstore serve`, tried again after a passing failure."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import httpx

from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError

T = TypeVar("T")
ERROR_KINDS = {"unfinished": UnfinishedStoreError, "damaged": DamagedStoreError}
RETRY_PAUSES = (0.1, 0.3, 1, 2, 4, 8)
_PASSING_STATUSES = (408, 429, 502, 503, 504)
_TIMEOUT_SECONDS = 120
_LEAST_BYTES_FROM_SOCKET = 1 << 20  # below this, keeping the connection is worth more


@dataclass(frozen=True)
class Connection:
    url: str
    token: str | None = field(repr=False)

    def ask(self, route: str, receive: Callable[[httpx.Response], T], body: Callable[[], bytes] | None = None) -> T:
        """`receive` reads the reply. Both it and `body`, which makes this a POST, are called again for each try."""
        headers = {"Content-Type": "application/octet-stream", "Accept-Encoding": "identity"}
        headers |= {"Authorization": f"Bearer {self.token}"} if self.token else {}
        method, url = "POST" if body else "GET", f"{self.url}/v1/{route}"
        for pause in (0, *RETRY_PAUSES):
            time.sleep(pause)
            try:
                with _client(os.getpid()).stream(
                    method, url, content=body() if body else None, headers=headers
                ) as reply:
                    if reply.is_success:
                        return receive(reply)
                    failure = self._refusal(reply)
                if reply.status_code not in _PASSING_STATUSES:
                    break
            except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.LocalProtocolError, UnicodeError) as error:
                raise ActstoreError(f"Cannot use {self.url}, or its token: {type(error).__name__}.") from error
            except httpx.RemoteProtocolError:
                failure = ActstoreError(f"The reply of {self.url} was cut off, again and again.")
            except httpx.RequestError as error:
                failure = ActstoreError(f"Cannot reach {self.url}: {error}. Is `actstore serve` running?")
        raise failure

    def _refusal(self, reply: httpx.Response) -> ActstoreError:
        with suppress(ValueError, KeyError, TypeError, httpx.RequestError):
            reply.read()
            answer = reply.json()
            return ERROR_KINDS.get(answer["kind"], ActstoreError)(f"{self.url} says: {answer['detail']}")
        return ActstoreError(
            f"{self.url} answered {reply.status_code}. Give the address that `actstore serve` printed."
        )


def read_into(reply: httpx.Response, place: memoryview) -> Iterator[int]:
    """Fills `place` with the body, and tells the size of each piece as it arrives."""
    filled, length = 0, int(reply.headers.get("Content-Length", 0))
    # httpx copies each byte several times, which halves the rate. Its first piece is all that it has read ahead.
    is_bare = reply.url.scheme == "http" and "Transfer-Encoding" not in reply.headers
    socket = reply.extensions["network_stream"].get_extra_info("socket")
    for piece in (pieces := reply.iter_raw()):
        place[filled : filled + len(piece)] = piece
        filled += len(piece)
        yield len(piece)
        if is_bare and length >= _LEAST_BYTES_FROM_SOCKET:
            break
    try:
        while filled < length and (size := socket.recv_into(place[filled:length])):
            filled += size
            yield size
    except OSError as error:
        raise httpx.ReadError(str(error)) from error
    del pieces  # not before now, since that closes the socket


@cache
def _client(process: int) -> httpx.Client:
    """One for each process, since a forked one must not share its parent's connections."""
    return httpx.Client(timeout=_TIMEOUT_SECONDS, follow_redirects=True)
