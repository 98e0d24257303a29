"""Puts the routes together as a FastAPI application, and runs it under uvicorn."""

import os
import socket
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles

from actstore.messages import ActstoreError, notify
from actstore.query.sources.connection import ERROR_KINDS
from actstore.query.sources.remote import TOKEN_VARIABLE
from actstore.report.html import template
from actstore.service import catalogue, findings, searches, slices, tree
from actstore.service.guard import HEALTH, Guard, Limits, Refusal, is_loopback
from actstore.service.served import Problem, Served
from actstore.store.io.files import Location
from actstore.version import VERSION

_STATIC = Path(__file__).with_name("static")
_STATUSES = {
    400: "A mistake in the request",
    401: "The token is missing or wrong",
    404: "Not there",
    409: "The store is unfinished, damaged or changed",
    413: "Over a limit",
    422: "A parameter is invalid",
    503: "Busy",
}


def create_app(
    store: Location, results: Location | None = None, *, token: str | None = None, limits: Limits | None = None
) -> FastAPI:
    """Create the service as an ASGI application. Without a `token`, it answers only requests addressed to localhost."""
    served = Served(store, results, limits or Limits())
    app = FastAPI(
        title="actstore",
        version=VERSION,
        summary="A store of activations, read-only. Where the server has a token, send it as `Authorization: Bearer`.",
        docs_url=None,  # FastAPI's own pages load their scripts from the internet
        redoc_url=None,
        responses={status: {"model": Problem, "description": meaning} for status, meaning in _STATUSES.items()},
    )
    app.state.served = served
    for module in (catalogue, slices, searches, findings, tree):
        app.include_router(module.router, prefix="/v1")

    @app.get(HEALTH)
    async def health() -> dict[str, str | int]:
        """Report that the service is up, and how many requests for data are under way. This needs no token."""
        return {"status": "ok", "requests": served.load.requests}

    app.add_api_route("/", lambda: FileResponse(_STATIC / "index.html"), include_in_schema=False)
    app.add_api_route("/docs", lambda: RedirectResponse("./#api"), include_in_schema=False)
    app.add_api_route("/static/scored_text.css", _scored_text_style, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_STATIC))
    for error_type in (Refusal, ActstoreError, RequestValidationError):
        app.add_exception_handler(error_type, _error_response)
    app.add_middleware(Guard, token=token, limits=served.limits, load=served.load)
    return app


def serve(
    store: Location,
    results: Location | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    limits: Limits | None = None,
) -> None:
    """Serve a store until interrupted. Any `host` but loopback needs a token in `ACTSTORE_TOKEN`."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not is_loopback(host):
        raise ActstoreError(
            f"Serving on {host} lets others read the store, so it needs a token. "
            f"Set {TOKEN_VARIABLE} to a long random string, such as `openssl rand -hex 24` prints."
        )
    if not token.isascii():
        raise ActstoreError(f"{TOKEN_VARIABLE} travels in an HTTP header, so it must be ASCII.")
    app = create_app(store, results, token=token, limits=limits)
    listener = _listen(host, port)
    notify(f"Serving {store} at http://{_host_in_url(host)}:{listener.getsockname()[1]} until Ctrl-C.")
    with listener:
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
        uvicorn.Server(config).run([listener])


def _scored_text_style() -> Response:
    """Serve the style sheet that the report and the scored page have inline."""
    return Response(template("scored_text.css").render(), media_type="text/css")


def _listen(host: str, port: int) -> socket.socket:
    """Open the server's listening socket."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise ActstoreError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from error
    if is_loopback(host):  # with no network to fill, a small buffer is faster: it stays in the processor's cache
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 256 << 10)
    return listener


def _host_in_url(host: str) -> str:
    """Return how clients write the host in a URL: this machine's name for a wildcard, and IPv6 in brackets."""
    if host in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host


async def _error_response(_: Request, error: Exception) -> Response:
    """Turn an exception into a JSON reply, with a status and a `kind` that tell the client what went wrong."""
    if isinstance(error, Refusal):
        return error.response
    if isinstance(error, RequestValidationError):
        detail = "; ".join(f"{mistake['loc'][-1]}: {mistake['msg']}" for mistake in error.errors())
        return Refusal(422, "request", detail).response
    for kind, error_type in ERROR_KINDS.items():
        if isinstance(error, error_type):
            return Refusal(409, kind, str(error)).response
    return Refusal(400, "request", str(error)).response
