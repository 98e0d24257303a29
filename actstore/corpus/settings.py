"""How data files are read."""

from dataclasses import dataclass

from actstore.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class FileSettings(Settings):
    format: str | None = setting(None, "The data files' format. Default: from their names and first lines.", "FORMAT")
    encoding: str = setting("utf-8", "The data files' text encoding.", "NAME")
    text_column: str | None = setting(
        None,
        "The column of a table that holds the text. Default: `messages`, `text`, `sentence`, `statement` or `prompt`.",
        "NAME",
    )


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(FileSettings):
    context: str = setting("text", "`document` makes each text a whole document.", "text|document")
    limit: int | None = setting(None, "Use only this many texts: the first of each split.", "TEXTS")
