"""A user's file, read line by line with errors that say where."""

import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from actstore.messages import ActstoreError

MAX_LINE_CHARACTERS = 10_000_000
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or what `surrogateescape` makes of a byte it cannot decode


@dataclass(frozen=True)
class DataFile:
    path: Path
    encoding: str = "utf-8"
    text_column: str | None = None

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
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with opener(self.path, "rt", encoding=self.encoding, errors="surrogateescape") as stream:
                for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
                    if len(line) > MAX_LINE_CHARACTERS:
                        raise self.error(number, f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
                    if _NOT_TEXT.search(line):
                        raise self.error(
                            number, f"this is not {self.encoding} text. Name its encoding, as in --encoding latin-1."
                        )
                    yield number, line.rstrip("\n").removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise ActstoreError(f"Cannot read {self.path} with --encoding {self.encoding}: {error}.") from error
        except (OSError, EOFError, zlib.error) as error:
            raise ActstoreError(f"Cannot read {self.path}: {error}.") from error

    def error(self, line: int, cause: str) -> ActstoreError:
        return ActstoreError(f"{self.path}, line {line}: {cause}")
