"""The errors and notices that users read, and helpers for wording them. Every package uses this module."""

import difflib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")
# While this holds a list, notices are added to it and are not shown.
_collected_notices: ContextVar[list[str] | None] = ContextVar("held notices", default=None)
_MOST_CHOICES_SHOWN = 60


class ActstoreError(ValueError):
    """A mistake that the user can fix. The message gives the cause and the fix."""


class UnfinishedStoreError(ActstoreError):
    """The extraction of the wanted activations has not finished."""


class DamagedStoreError(ActstoreError):
    """A file of the store is missing, or is not what was written."""


def notify(message: str) -> None:
    """Tell the user something: on stderr, unless the `actstore` logger is configured otherwise."""
    collected = _collected_notices.get()
    if collected is None:
        logging.getLogger("actstore").warning(message)
    else:
        collected.append(message)


def with_common_notices(function: Callable[[S], T], parts: Iterable[S]) -> Iterator[T]:
    """Yield `function(part)` for each part, and at the end give only the notices that every call gave.

    A notice that one segment lacks a value would mislead, since the value may well be in another.
    """
    common: list[str] | None = None
    for part in parts:
        said: list[str] = []
        token = _collected_notices.set(said)
        try:
            result = function(part)
        finally:
            _collected_notices.reset(token)
        common = [message for message in dict.fromkeys(said) if common is None or message in common]
        yield result
    for message in common or ():
        notify(message)


@contextmanager
def without_notices() -> Iterator[list[str]]:
    """Hold back the notices within the block, and yield their list. Work that repeats some can discard it."""
    held: list[str] = []
    token = _collected_notices.set(held)
    try:
        yield held
    finally:
        _collected_notices.reset(token)


@contextmanager
def without_repeated_notices() -> Iterator[None]:
    """Give each notice only once within the block, for work that says the same about every model, seed or fold."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        """Tell whether a message has not been seen yet, and remember it."""
        known = record.msg in said
        said.add(record.msg)
        return not known

    logging.getLogger("actstore").addFilter(is_new)
    try:
        yield
    finally:
        logging.getLogger("actstore").removeFilter(is_new)


def require_choice(kind: str, value: T, choices: Iterable[T]) -> T:
    """Return `value`, or refuse it with the valid choices."""
    valid = list(choices)
    if value not in valid:
        raise unknown_choice(kind, value, valid)
    return value


def unknown_choice(kind: str, value: object, choices: Iterable[object], advice: str = "") -> ActstoreError:
    """Build the error for a value that is not among the choices. `kind` says what it is, such as `model`."""
    names = list(dict.fromkeys(map(str, choices)))
    listed = ", ".join(names[:_MOST_CHOICES_SHOWN]) or "none"
    if len(names) > _MOST_CHOICES_SHOWN:
        listed += ", ..."
    hint = nearest_hint(value, names)
    return ActstoreError(f"Unknown {kind} {value!r}.{hint} Valid choices: {listed}. {advice}".strip())


def nearest_hint(value: object, names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the name that is closest to `value`, or an empty string if none is close."""
    by_lower_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(str(value).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def format_bytes(size: float) -> str:
    """Spell a size in decimal units, as in `1.5 GB`."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"
