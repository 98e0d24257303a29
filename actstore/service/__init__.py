"""Serves a store over HTTP, read-only, together with the explorer page. `docs/service.md` describes both."""

from actstore.service.app import create_app, serve
from actstore.service.guard import Limits

__all__ = ["Limits", "create_app", "serve"]
