"""Reads a user's file line by line, for the file formats. Every error names the file, and if possible the line."""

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
PORTION_CHARACTERS = 3_000_000  # a large file is parsed in portions of about this size
T = TypeVar("T")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or what `surrogateescape` makes of a byte it cannot decode
_ADVICE_WITH_NUL = "--encoding utf-16 for Excel's Unicode text or PowerShell's output"
_ADVICE_WITHOUT_NUL = "--encoding cp1252 for a Western European Windows, cp1251 for Cyrillic, or gb18030 for Chinese"


@dataclass(frozen=True)
class DataFile:
    """A file of data, which may be gzipped, with the settings that say how to read it."""

    path: Path
    settings: FileSettings = field(default_factory=FileSettings)

    @property
    def plain_name(self) -> str:
        """Return the file's name in lower case, without `.gz`."""
        return self.path.name.lower().removesuffix(".gz")

    @property
    def stem(self) -> str:
        """Return the file's name in its own letter case, without `.gz` and without its format's suffix."""
        return Path(self.path.name[: len(self.plain_name)]).stem

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line's number, from 1, and the line without its line ending."""
        return ((number, line.rstrip("\r\n")) for number, line in self.lines_with_endings())

    def lines_with_endings(self) -> Iterator[tuple[int, str]]:
        """Yield each line's number, from 1, and the line without any byte order mark.

        A line is refused if it is too long, or is not text in the chosen encoding.
        """
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        encoding = self.settings.encoding
        read_limit = MAX_LINE_CHARACTERS + 3  # leaves room for a byte order mark and CRLF
        try:
            with opener(self.path, "rt", encoding=encoding, errors="surrogateescape", newline="") as stream:
                for number, line in enumerate(iter(lambda: stream.readline(read_limit), ""), start=1):
                    line = line.removeprefix("\ufeff")
                    if len(line) > MAX_LINE_CHARACTERS and len(line.rstrip("\r\n")) > MAX_LINE_CHARACTERS:
                        raise self.error(number, f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
                    if _NOT_TEXT.search(line):
                        advice = _ADVICE_WITH_NUL if "\0" in line else _ADVICE_WITHOUT_NUL
                        raise self.error(number, f"this is not {encoding} text. Name its encoding, as in {advice}.")
                    yield number, line
        except (LookupError, UnicodeError) as error:
            raise ActstoreError(f"Cannot read {self.path} with --encoding {encoding}: {error}.") from error
        except (OSError, EOFError, zlib.error) as error:
            raise ActstoreError(f"Cannot read {self.path}: {error}.") from error

    def lines_in_portions(self) -> Iterator[list[tuple[int, str]]]:
        """Yield the numbered lines that are not blank, in lists of about `PORTION_CHARACTERS` characters."""
        filled = ((number, line) for number, line in self.lines() if line.strip())
        return in_portions(filled, lambda numbered_line: len(numbered_line[1]))

    def error(self, line: int, cause: str) -> ActstoreError:
        """Return an error that names this file and the line, for the caller to raise."""
        return ActstoreError(f"{self.path}, line {line}: {cause}")


def in_portions(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield the items in lists, ending each list as soon as its items' sizes add up to `PORTION_CHARACTERS`."""
    portion = []
    size = 0
    for item in items:
        portion.append(item)
        size += size_of(item)
        if size >= PORTION_CHARACTERS:
            yield portion
            portion = []
            size = 0
    if portion:
        yield portion
