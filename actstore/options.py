"""Options as users give them: a comma-separated string or a Python sequence."""

import operator
import re
from collections.abc import Iterable

from actstore.messages import ActstoreError

Names = str | Iterable[str]
Numbers = int | str | Iterable[int]

_LONGEST_RANGE = 10_000


def parse_names(names: Names) -> list[str]:
    """`"a,b"` or `["a", "b"]` as a list, in order and without repeats."""
    given = [names] if isinstance(names, str) else names
    parts = (part.strip() for name in given for part in name.split(","))
    return list(dict.fromkeys(part for part in parts if part))


def parse_numbers(kind: str, numbers: Numbers) -> list[int]:
    """`"0,4-8"` (ranges are inclusive), `6` or `[0, 6]` as a list, in order and without repeats."""
    if isinstance(numbers, str):
        parsed = [number for part in parse_names(numbers) for number in _parse_range(kind, part)]
    else:
        parsed = [operator.index(number) for number in (numbers if isinstance(numbers, Iterable) else [numbers])]
    if not parsed:
        raise ActstoreError(f"No {kind} were given. Write numbers or ranges, such as 0,4-8.")
    return list(dict.fromkeys(parsed))


def parse_size(flag: str, size: str | int) -> int:
    from dask.utils import parse_bytes

    try:
        return int(parse_bytes(size))
    except (ValueError, OverflowError) as error:
        raise ActstoreError(f"Cannot read {flag} {size}. Write a size such as 20GB.") from error


def format_numbers(numbers: Iterable[int]) -> str:
    """`[0, 4, 5, 6]` as `"0,4-6"`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _parse_range(kind: str, part: str) -> range:
    if match := re.fullmatch(r"([0-9]{1,10})(?:\s*-\s*([0-9]{1,10}))?", part):
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1)
        if 0 < len(numbers) <= _LONGEST_RANGE:
            return numbers
    raise ActstoreError(f"Cannot read {part!r} as {kind}. Write numbers from 0 or rising ranges, such as 0,4-8.")
