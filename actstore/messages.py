"""Errors and notices meant for the user."""

import difflib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_MOST_CHOICES_SHOWN = 60


class ActstoreError(ValueError):
    """A mistake the user can fix. The message gives the cause and the fix."""


class UnfinishedStoreError(ActstoreError):
    """The extraction of the wanted activations has not finished."""


class DamagedStoreError(ActstoreError):
    """A file of the store is missing, or is not what was written."""


def notify(message: str) -> None:
    """Tell the user something: on stderr, unless the `actstore` logger is configured otherwise."""
    logging.getLogger("actstore").warning(message)


@contextmanager
def without_repeated_notices() -> Iterator[None]:
    """For work that says the same thing about every model, seed or fold."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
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
    names = {str(choice).lower(): str(choice) for choice in choices}
    close = difflib.get_close_matches(str(value).lower(), names, n=1)
    hint = f" Did you mean {names[close[0]]!r}?" if close else ""
    listed = ", ".join(list(names.values())[:_MOST_CHOICES_SHOWN]) + (", ..." * (len(names) > _MOST_CHOICES_SHOWN))
    return ActstoreError(f"Unknown {kind} {value!r}.{hint} Valid choices: {listed or 'none'}. {advice}".strip())


def format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"
