"""Declares the settings that say how data files are read. Each is a flag, a keyword and a key of a study."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from actstore.messages import ActstoreError
from actstore.options import Names, parse_names
from actstore.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class FileSettings(Settings):
    """How to parse each data file."""

    # Whether a column of replies is read after its prompt. It is not where the model itself continues the prompt.
    reads_completions: ClassVar[bool] = True

    format: str | None = setting(
        None, "The data files' format. Default: detected from their names and first lines.", "FORMAT"
    )
    encoding: str = setting("utf-8", "The data files' text encoding.", "NAME")
    text_column: str | None = setting(
        None,
        "The column of a table that holds the text, or a nested field such as `body.messages`. `a,b` makes a text of "
        "each column, and `a+b` makes one pair of sentences. Default: `messages`, `text`, `sentence`, `statement` or "
        "`prompt`.",
        "NAME",
    )
    columns: Names | Mapping[str, str] | None = setting(
        None,
        "Columns to take from other columns or nested fields, such as `answer=doc.choices.0`.",
        "NAME=FIELD",
        repeatable=True,
    )
    separator: str | None = setting(
        None, "The character between a table's cells, or `tab`. Default: detected from the header.", "CHARACTER"
    )
    header_line: int | None = setting(
        None,
        "The line number of a table's header. With 0 it has none, and its columns are `column_1`, `column_2` and "
        "so on.",
        "N",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_column is not None and not isinstance(self.text_column, str):
            object.__setattr__(self, "text_column", ",".join(self.text_column))
        if self.columns is not None:
            object.__setattr__(self, "columns", _parse_columns(self.columns))
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise ActstoreError(f"--separator must be one character, or tab, not {self.separator!r}.")
        if (self.header_line or 0) < 0:
            raise ActstoreError(f"--header-line counts from 1, and 0 is for no header, not {self.header_line}.")

    @property
    def column_paths(self) -> dict[str, str]:
        """Return the path of the field that each column of `columns` is taken from."""
        return _parse_columns(self.columns or {})


def _parse_columns(columns: Names | Mapping[str, str]) -> dict[str, str]:
    """Turn `"a=x,b=y.z"`, or a list of such, into a dictionary from each new column's name to its field's path."""
    if isinstance(columns, Mapping):
        pairs = list(columns.items())
    else:
        pairs = [assignment.partition("=")[::2] for assignment in parse_names(columns)]
    paths: dict[str, str] = {}
    for name, path in pairs:
        are_texts = isinstance(name, str) and isinstance(path, str)
        if not (are_texts and name.strip() and path.strip()) or name.strip() in paths:
            raise ActstoreError(f"Cannot read {name!r} in --columns. Write each name once, as in answer=doc.choices.0.")
        paths[name.strip()] = path.strip()
    return paths


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(FileSettings):
    """How to parse each data file, and which texts to make of them all."""

    context: str = setting("text", "`document` joins the sentences of each document into one text.", "text|document")
    limit: int | None = setting(None, "Use only this many texts: the first of each split.", "TEXTS")
