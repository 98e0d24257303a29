"""A user's file, read line by line with errors that say where."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from actstore.corpus.settings import FileSettings
from actstore.messages import ActstoreError

MAX_LINE_CHARACTERS = 10_000_000
PORTION_CHARACTERS = 3_000_000
T = TypeVar("T")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or what `surrogateescape` makes of a byte it cannot decode
_WITH_NUL = "--encoding utf-16 for Excel's Unicode text or PowerShell's output"
_WITHOUT_NUL = "--encoding cp1252 for a Western European Windows, cp1251 for Cyrillic, or gb18030 for Chinese"


@dataclass(frozen=True)
class DataFile:
    path: Path
    settings: FileSettings = field(default_factory=FileSettings)

    @property
    def plain_name(self) -> str:
        """The name in lower case, without `.gz`."""
        return self.path.name.lower().removesuffix(".gz")

    @property
    def stem(self) -> str:
        """The name without its endings."""
        return Path(self.path.name[: len(self.plain_name)]).stem

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number from 1, without its line ending or a byte order mark."""
        return ((number, line.rstrip("\r\n")) for number, line in self.lines_with_endings())

    def lines_with_endings(self) -> Iterator[tuple[int, str]]:
        opener, encoding = gzip.open if self.path.suffix.lower() == ".gz" else open, self.settings.encoding
        try:
            with opener(self.path, "rt", encoding=encoding, errors="surrogateescape", newline="") as stream:
                for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 3), ""), start=1):
                    line = line.removeprefix("\ufeff")
                    if len(line) > MAX_LINE_CHARACTERS and len(line.rstrip("\r\n")) > MAX_LINE_CHARACTERS:
                        raise self.error(number, f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
                    if _NOT_TEXT.search(line):
                        likely = _WITH_NUL if "\0" in line else _WITHOUT_NUL
                        raise self.error(number, f"this is not {encoding} text. Name its encoding, as in {likely}.")
                    yield number, line
        except (LookupError, UnicodeError) as error:
            raise ActstoreError(f"Cannot read {self.path} with --encoding {encoding}: {error}.") from error
        except (OSError, EOFError, zlib.error) as error:
            raise ActstoreError(f"Cannot read {self.path}: {error}.") from error

    def lots_of_lines(self) -> Iterator[list[tuple[int, str]]]:
        """The lines that are not blank, a portion at a time."""
        return in_portions(((number, line) for number, line in self.lines() if line.strip()), lambda pair: len(pair[1]))

    def error(self, line: int, cause: str) -> ActstoreError:
        return ActstoreError(f"{self.path}, line {line}: {cause}")


def in_portions(items: Iterable[T], characters_of: Callable[[T], int]) -> Iterator[list[T]]:
    portion, characters = [], 0
    for item in items:
        portion.append(item)
        characters += characters_of(item)
        if characters >= PORTION_CHARACTERS:
            yield portion
            portion, characters = [], 0
    if portion:
        yield portion
