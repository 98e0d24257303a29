"""Accepts the singular of a keyword or flag for its plural, and the other way round, such as `layer` for `layers`."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from actstore.messages import ActstoreError

P = ParamSpec("P")
T = TypeVar("T")

# For other words the two can mean different things: `control` is a kind of task, and `controls` a count.
_NOUNS = (
    "baseline",
    "component",
    "covariate",
    "edit",
    "head",
    "layer",
    "model",
    "probe",
    "revision",
    "seed",
    "strength",
    "task",
)
_OTHER_SPELLING = {noun: f"{noun}s" for noun in _NOUNS} | {f"{noun}s": noun for noun in _NOUNS}


def own_spelling(name: str, known: Collection[str]) -> str:
    """Return the singular or plural of a name if only that is among the known names, and otherwise the name itself."""
    other = _OTHER_SPELLING.get(name, name)
    return other if other in known and name not in known else name


def respelt(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return keyword arguments under their known spellings. A list of one becomes its value if that is a singular."""
    arguments = {}
    for name, value in given.items():
        spelling = own_spelling(name, known)
        if spelling != name and spelling in given:
            raise ActstoreError(f"{name} and {spelling} mean the same. Give one of them.")
        becomes_singular = spelling != name and spelling in _NOUNS
        is_list_of_one = isinstance(value, list | tuple | range) and len(value) == 1
        arguments[spelling] = value[0] if becomes_singular and is_list_of_one else value
    return arguments


def singular_or_plural(function: Callable[P, T]) -> Callable[P, T]:
    """Let a function's own parameters be spelt in either way. Classes of settings do that for their fields."""
    known = set(inspect.signature(function).parameters)

    @wraps(function)
    def with_either_spelling(*arguments: P.args, **keywords: P.kwargs) -> T:
        return function(*arguments, **respelt(keywords, known))

    return with_either_spelling
