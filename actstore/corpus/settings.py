"""Declares the settings that say how data files are read. Each is a flag, a keyword and a key of a study."""

from dataclasses import dataclass

from actstore.messages import ActstoreError
from actstore.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class FileSettings(Settings):
    """How to parse each data file."""

    format: str | None = setting(
        None, "The data files' format. Default: detected from their names and first lines.", "FORMAT"
    )
    encoding: str = setting("utf-8", "The data files' text encoding.", "NAME")
    text_column: str | None = setting(
        None,
        "The column of a table that holds the text. `a,b` makes a text of each column, and `a+b` makes one pair "
        "of sentences. Default: `messages`, `text`, `sentence`, `statement` or `prompt`.",
        "NAME",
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
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise ActstoreError(f"--separator must be one character, or tab, not {self.separator!r}.")
        if (self.header_line or 0) < 0:
            raise ActstoreError(f"--header-line counts from 1, and 0 is for no header, not {self.header_line}.")


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(FileSettings):
    """How to parse each data file, and which texts to make of them all."""

    context: str = setting("text", "`document` joins the sentences of each document into one text.", "text|document")
    limit: int | None = setting(None, "Use only this many texts: the first of each split.", "TEXTS")
