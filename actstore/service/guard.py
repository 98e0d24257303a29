"""Who may ask, and how much at once."""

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
_SAFETY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


@dataclass(frozen=True)
class Limits:
    """What the service refuses."""

    reply_bytes: int = 16 * 10**9
    """The largest slice."""
    requests: int = 128
    """How many requests for data may be under way at once."""
    search_bytes: int = 64 * 10**9
    """The largest layer that is searched, as float32."""


@dataclass
class Load:
    requests: int = 0


class Refusal(Exception):
    def __init__(self, status: int, kind: str, detail: str, headers: dict[str, str] | None = None) -> None:
        self.response = JSONResponse({"kind": kind, "detail": detail}, status, headers)


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass
class Guard:
    """Around the whole application, so that it covers every route, and a request counts until its last byte."""

    app: ASGIApp
    token: str | None
    limits: Limits
    load: Load

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SAFETY_HEADERS)
            with anyio.fail_after(STALL_SECONDS):  # a client that stops reading gives up its place
                await send(message)

        gives_data = "/v1/" in scope["path"] and scope["path"] != HEALTH
        try:
            self._admit(Headers(scope=scope), gives_data)
        except Refusal as refusal:
            return await refusal.response(scope, receive, send_safely)
        if not gives_data:
            return await self.app(scope, receive, send_safely)
        self.load.requests += 1
        try:
            await self.app(scope, receive, send_safely)
        finally:
            self.load.requests -= 1

    def _admit(self, headers: Headers, gives_data: bool) -> None:
        # Without a token, a page on another site could point its own name at this machine and read the answers.
        if not self.token and not is_loopback(_host_name(headers.get("host", ""))):
            raise Refusal(
                400,
                "host",
                f"This service answers only as localhost. Other names need {TOKEN_VARIABLE} set on the server.",
            )
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if (
            self.token
            and gives_data
            and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self.token.encode()))
        ):
            raise Refusal(
                401, "token", f"This service needs its token: set {TOKEN_VARIABLE}.", {"WWW-Authenticate": "Bearer"}
            )
        if gives_data and self.load.requests >= self.limits.requests:
            detail = f"The limit of {self.limits.requests} requests at once (--max-requests) is reached. Try again."
            raise Refusal(503, "limit", detail, {"Retry-After": "1"})


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or "" if "@" not in header else ""
    except ValueError:
        return ""
