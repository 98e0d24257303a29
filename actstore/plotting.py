"""Lets `Results.plot` draw with the analyses, which lie above it and which it therefore cannot import.

`actstore/__init__.py` lies above every package and always runs first. It registers the function that draws.
"""

from collections.abc import Callable
from typing import Any

_draw: Callable[[Any], list[Any]]


def register(draw: Callable[[Any], list[Any]]) -> None:
    """Set the function that turns results into figures."""
    global _draw
    _draw = draw


def draw(results: Any) -> list[Any]:
    """Draw results with the registered function."""
    return _draw(results)
