"""Parses names, numbers and sizes as users give them: as a comma-separated string, or as a Python sequence.

An argument called `kind` says in error messages what the values are, such as `layers`.
"""

import operator
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from actstore.messages import ActstoreError

Names = str | Iterable[str]
Numbers = int | str | Iterable[int]

_LONGEST_RANGE = 10_000


class WrongTypeError(ActstoreError, TypeError):
    """A value of the wrong type. It is also a `TypeError`, as Python's own error for that would be."""


def listed(kind: str, given: Any) -> list[Any]:
    """Take one value, or a flat collection of them, as a list. Anything of another shape is refused."""
    # Looping over a dictionary or a table would give its keys, and over bytes their numbers.
    if isinstance(given, Mapping | bytes) or hasattr(given, "columns"):
        raise WrongTypeError(f"Give {kind} as one value or a list, not as a {type(given).__name__}.")
    is_single = isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", None) == 0
    return [given] if is_single else list(given)


def parse_names(names: Names) -> list[str]:
    """Turn `"a,b"` or `["a", "b"]` into a list, in order and without repeats."""
    given = listed("names", names)
    for name in given:
        if not isinstance(name, str):
            raise WrongTypeError(f"A name must be text, and {name!r} has the wrong type.")
    parts = (part.strip() for name in given for part in name.split(","))
    return list(dict.fromkeys(part for part in parts if part))


def parse_numbers(kind: str, numbers: Numbers) -> list[int]:
    """Turn `"0,4-8"` (ranges are inclusive), `6` or `[0, 6]` into a list, in order and without repeats."""
    if isinstance(numbers, str):
        parsed = [number for part in parse_names(numbers) for number in _parse_range(kind, part)]
    else:
        parsed = [_whole_number(kind, number) for number in listed(kind, numbers)]
    if not parsed:
        raise ActstoreError(f"No {kind} were given. Write numbers or ranges, such as 0,4-8.")
    return list(dict.fromkeys(parsed))


def counted_from_start(layers: Iterable[int], last_layer: int) -> list[int]:
    """Replace each negative layer by the one that it stands for, where -1 is a model's `last_layer`.

    One that lies before layer 0 is kept, so that the error about it shows what the user wrote.
    """
    numbers = [last_layer + 1 + layer if -last_layer - 1 <= layer < 0 else layer for layer in layers]
    return list(dict.fromkeys(numbers))


def parse_size(flag: str, size: str | int) -> int:
    """Turn a size such as `20GB` into bytes. `flag` names the option in the error."""
    from dask.utils import parse_bytes

    try:
        return int(parse_bytes(size))
    except (ValueError, OverflowError) as error:
        raise ActstoreError(f"Cannot read {flag} {size}. Write a size such as 20GB.") from error


def format_numbers(numbers: Iterable[int]) -> str:
    """Spell numbers with ranges, so that `[0, 4, 5, 6]` becomes `"0,4-6"`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _whole_number(kind: str, value: Any) -> int:
    """Return an integer of any library as an `int`. Refuse everything else, including booleans."""
    # Python takes True for 1, so a mask would be read as the numbers 0 and 1.
    is_truth_value = isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))
    if not is_truth_value:
        with suppress(TypeError):
            return operator.index(value)
    raise WrongTypeError(f"Cannot read {value!r} among {kind}. Give whole numbers, such as [0, 4] or '0,4-8'.")


def _parse_range(kind: str, part: str) -> range:
    """Parse one number such as `4`, or one inclusive range such as `4-8`. A layer may be negative, such as `-1`."""
    if kind == "layers" and re.fullmatch(r"-[1-9][0-9]{0,9}", part):
        return range(int(part), int(part) + 1)
    match = re.fullmatch(r"([0-9]{1,10})(?:\s*-\s*([0-9]{1,10}))?", part)
    if match:
        first = int(match[1])
        last = int(match[2]) if match[2] else first
        numbers = range(first, last + 1)
        if 0 < len(numbers) <= _LONGEST_RANGE:
            return numbers
    raise ActstoreError(f"Cannot read {part!r} as {kind}. Write numbers from 0 or rising ranges, such as 0,4-8.")
