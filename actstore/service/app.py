"""Puts the routes together, and runs them."""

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
from actstore.service import catalogue, findings, searches, slices, tree
from actstore.service.guard import HEALTH, Guard, Limits, Refusal, is_loopback
from actstore.service.served import Problem, Served
from actstore.store.io.files import Location
from actstore.version import VERSION

_STATIC = Path(__file__).with_name("static")
_STATUSES = {400: "A mistake in the request", 401: "The token is missing or wrong", 404: "Not there"}
_STATUSES |= {
    409: "The store is unfinished, damaged or changed",
    413: "Over a limit",
    422: "A parameter is invalid",
    503: "Busy",
}


def create_app(
    store: Location, results: Location | None = None, *, token: str | None = None, limits: Limits | None = None
) -> FastAPI:
    """The service as an ASGI application. Without a `token` it answers only as localhost."""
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
        """Whether the service is up, and how many requests for data are under way. Needs no token."""
        return {"status": "ok", "requests": served.load.requests}

    app.add_api_route("/", lambda: FileResponse(_STATIC / "index.html"), include_in_schema=False)
    app.add_api_route("/docs", lambda: RedirectResponse("./#api"), include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_STATIC))
    for kind in (Refusal, ActstoreError, RequestValidationError):
        app.add_exception_handler(kind, _answer)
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
    """Serve until interrupted. Any `host` but loopback needs a token in `ACTSTORE_TOKEN`."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not is_loopback(host):
        raise ActstoreError(
            f"Serving on {host} lets others read the store, so it needs a token. "
            f"Set {TOKEN_VARIABLE} to a long random string, such as `openssl rand -hex 24` prints."
        )
    if not token.isascii():
        raise ActstoreError(f"{TOKEN_VARIABLE} travels in an HTTP header, so it must be ASCII.")
    app = create_app(store, results, token=token, limits=limits)
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, OverflowError) as error:
        raise ActstoreError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from error
    if is_loopback(host):  # with no network to fill, a small buffer is faster: it stays in the processor's cache
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 256 << 10)
    name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    notify(f"Serving {store} at http://{name}:{listener.getsockname()[1]} until Ctrl-C.")
    with listener:
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])


async def _answer(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = Refusal(
            422, "request", "; ".join(f"{mistake['loc'][-1]}: {mistake['msg']}" for mistake in error.errors())
        )
    elif not isinstance(error, Refusal):
        kind = next((name for name, error_type in ERROR_KINDS.items() if isinstance(error, error_type)), "request")
        error = Refusal(400 if kind == "request" else 409, kind, str(error))
    return error.response
