"""Sends HTTP requests to `actstore serve` for `RemoteSource`, and retries after transient failures."""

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
ERROR_KINDS = {"unfinished": UnfinishedStoreError, "damaged": DamagedStoreError}  # by the `kind` of an error reply
RETRY_PAUSES = (0.1, 0.3, 1, 2, 4, 8)  # seconds
_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)
_TIMEOUT_SECONDS = 120
_MIN_BYTES_FROM_SOCKET = 1 << 20  # for a smaller reply, keeping the connection open is worth more


@dataclass(frozen=True)
class Connection:
    """A service's address, and the bearer token to send to it."""

    url: str
    token: str | None = field(repr=False)

    def request(self, route: str, receive: Callable[[httpx.Response], T], body: Callable[[], bytes] | None = None) -> T:
        """Request a route, and return what `receive` reads from the reply.

        If `body` is given, it makes the content of a POST. Both functions are called again for each retry.
        """
        headers = {"Content-Type": "application/octet-stream", "Accept-Encoding": "identity"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        method = "POST" if body else "GET"
        url = f"{self.url}/v1/{route}"
        for pause in (0, *RETRY_PAUSES):
            time.sleep(pause)
            try:
                content = body() if body else None
                with _client(os.getpid()).stream(method, url, content=content, headers=headers) as reply:
                    if reply.is_success:
                        return receive(reply)
                    failure = self._error_from(reply)
                if reply.status_code not in _TRANSIENT_STATUSES:
                    break
            except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.LocalProtocolError, UnicodeError) as error:
                raise ActstoreError(f"Cannot use {self.url}, or its token: {type(error).__name__}.") from error
            except httpx.RemoteProtocolError:
                failure = ActstoreError(f"The reply of {self.url} was cut off, again and again.")
            except httpx.RequestError as error:
                failure = ActstoreError(f"Cannot reach {self.url}: {error}. Is `actstore serve` running?")
        raise failure

    def _error_from(self, reply: httpx.Response) -> ActstoreError:
        """Turn an error reply into an exception, with the server's own message if the reply is actstore's."""
        with suppress(ValueError, KeyError, TypeError, httpx.RequestError):
            reply.read()
            problem = reply.json()
            error_type = ERROR_KINDS.get(problem["kind"], ActstoreError)
            return error_type(f"{self.url} says: {problem['detail']}")
        return ActstoreError(
            f"{self.url} answered {reply.status_code}. Give the address that `actstore serve` printed."
        )


def read_into(reply: httpx.Response, buffer: memoryview) -> Iterator[int]:
    """Copy a reply's body into `buffer`, and yield the size of each piece as it arrives.

    httpx copies each byte several times, which halves the rate. So a large body that is neither encrypted nor chunked
    is read straight from the socket, after a first piece that holds all that httpx has read ahead.
    """
    length = int(reply.headers.get("Content-Length", 0))
    is_plain = reply.url.scheme == "http" and "Transfer-Encoding" not in reply.headers
    socket = reply.extensions["network_stream"].get_extra_info("socket")
    filled = 0
    pieces = reply.iter_raw()
    for piece in pieces:
        buffer[filled : filled + len(piece)] = piece
        filled += len(piece)
        yield len(piece)
        if is_plain and length >= _MIN_BYTES_FROM_SOCKET:
            break
    try:
        while filled < length:
            size = socket.recv_into(buffer[filled:length])
            if not size:
                break
            filled += size
            yield size
    except OSError as error:
        raise httpx.ReadError(str(error)) from error
    del pieces  # not before now, since that closes the socket


@cache
def _client(process_id: int) -> httpx.Client:
    """Return this process's HTTP client. A forked process must not share its parent's connections."""
    return httpx.Client(timeout=_TIMEOUT_SECONDS, follow_redirects=True)
