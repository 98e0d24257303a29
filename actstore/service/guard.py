"""Checks each request's host and token, and limits how many requests are under way at once."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

import anyio
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from actstore.query.sources.remote import TOKEN_VARIABLE

HEALTH = "/v1/health"
STALL_SECONDS = 60
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


@dataclass(frozen=True)
class Limits:
    """The limits above which the service refuses a request."""

    reply_bytes: int = 16 * 10**9
    """The size of the largest slice that is sent."""
    requests: int = 128
    """How many requests for data may be under way at once."""
    search_bytes: int = 64 * 10**9
    """The size, as float32, of the largest layer that is searched."""


@dataclass
class Load:
    """How many requests for data are under way. `Guard` counts them, and the routes read the count."""

    requests: int = 0


class Refusal(Exception):
    """An error that carries its own HTTP reply, whose JSON body has a `kind` for programs and a `detail` for people."""

    def __init__(self, status: int, kind: str, detail: str, headers: dict[str, str] | None = None) -> None:
        self.response = JSONResponse({"kind": kind, "detail": detail}, status, headers)


def is_loopback(host: str) -> bool:
    """Tell whether a host is `localhost` or a loopback address. No name is looked up."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass
class Guard:
    """ASGI middleware around the whole application, so that it covers every route, and a request to its last byte."""

    app: ASGIApp
    token: str | None
    limits: Limits
    load: Load

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request or pass it on. A request for data counts toward the load until it is answered."""
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_safely(message: Message) -> None:
            """Send a part of the reply, with the security headers and a time limit."""
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            with anyio.fail_after(STALL_SECONDS):  # a client that stops reading gives up its place
                await send(message)

        asks_for_data = "/v1/" in scope["path"] and scope["path"] != HEALTH
        try:
            self._check(Headers(scope=scope), asks_for_data)
        except Refusal as refusal:
            return await refusal.response(scope, receive, send_safely)
        if not asks_for_data:
            return await self.app(scope, receive, send_safely)
        self.load.requests += 1
        try:
            await self.app(scope, receive, send_safely)
        finally:
            self.load.requests -= 1

    def _check(self, headers: Headers, asks_for_data: bool) -> None:
        """Raise a `Refusal` for a foreign host name, a missing or wrong token, or one request too many."""
        # Without a token, a page on another site could point its own name at this machine and read the answers.
        if not self.token and not is_loopback(_host_name(headers.get("host", ""))):
            detail = f"This service answers only as localhost. Other names need {TOKEN_VARIABLE} set on the server."
            raise Refusal(400, "host", detail)
        if not asks_for_data:
            return
        if self.token and not _has_token(headers, self.token):
            detail = f"This service needs its token: set {TOKEN_VARIABLE}."
            raise Refusal(401, "token", detail, {"WWW-Authenticate": "Bearer"})
        if self.load.requests >= self.limits.requests:
            detail = f"The limit of {self.limits.requests} requests at once (--max-requests) is reached. Try again."
            raise Refusal(503, "limit", detail, {"Retry-After": "1"})


def _has_token(headers: Headers, token: str) -> bool:
    """Tell whether a request has this bearer token. The comparison takes the same time wherever the two differ."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())


def _host_name(header: str) -> str:
    """Return the name in a `Host` header without its port, or an empty string if the header is malformed."""
    if "@" in header:  # `urlsplit` would take all before it for a user's name
        return ""
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
