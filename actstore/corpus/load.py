"""From `--data` arguments to one corpus."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from actstore.corpus.datafile import DataFile
from actstore.corpus.documents import join_documents
from actstore.corpus.formats.detection import READERS, detect_format
from actstore.corpus.formats.layouts import corpus_of
from actstore.corpus.formats.records import rows_from_python
from actstore.corpus.formats.rows import UserTable
from actstore.corpus.formats.standoff import StandOff
from actstore.corpus.joining import Portion, join
from actstore.corpus.settings import FileSettings
from actstore.corpus.sources import find_sources
from actstore.corpus.tables import (
    Corpus,
)
from actstore.corpus.transfer import transfer_annotations
from actstore.messages import ActstoreError, notify, require_choice

Data = Any  # see `load_corpus`
SAMPLE = Path(__file__).with_name("sample.conllu")


@dataclass(frozen=True)
class Reading:
    """Files as read: the texts of those that have any, and the annotations of those that point into others."""

    corpus: Corpus | None
    stand_offs: list[StandOff]
    has_named_splits: bool = False  # some are only from the name of a file or folder

    def added_to(self, base: Corpus, overwrite: bool) -> Corpus:
        """`base` with these annotations. What a file happens to be called moves no text to another split."""
        if self.corpus is not None:
            base = transfer_annotations(base, self.corpus, overwrite, with_splits=not self.has_named_splits)
        return self.annotating(base)

    def annotating(self, corpus: Corpus | None) -> Corpus:
        if corpus is None:
            raise self.stand_offs[0].lacks_text()
        for stand_off in self.stand_offs:
            corpus = stand_off.attach(corpus)
        return corpus


def load_corpus(
    data: Data,
    *,
    format: str | None = None,
    encoding: str = "utf-8",
    text_column: str | None = None,
    separator: str | None = None,
    header_line: int | None = None,
    context: str = "text",
    limit: int | None = None,
) -> Corpus:
    """Read data into one corpus, in the order given. `docs/data.md` describes the formats.

    Args:
        data: Files and folders, each optionally written `SPLIT=FILE`; `ud:en_ewt@r2.16`; a DataFrame or Hugging Face
            dataset; a list of texts or chats; or a mapping from split to any of these.
        format: The files' format. By default their names and first lines decide.
        encoding: The files' text encoding.
        text_column: The column of a table that holds the text: `a,b` for a text each, or `a+b` for a pair.
        separator: What stands between a table's cells. By default its header decides.
        header_line: The line of a table's header, or 0 where it has none.
        context: `document` makes each text a whole document.
        limit: Keep this many texts: the first of each split, in proportion to the splits' sizes.
    """
    settings = FileSettings(
        format=format, encoding=encoding, text_column=text_column, separator=separator, header_line=header_line
    )
    return shaped(read_corpus_as(data, settings), context, limit)


def shaped(corpus: Corpus, context: str, limit: int | None) -> Corpus:
    if limit is not None and limit < 1:
        raise ActstoreError(f"--limit must be at least 1, not {limit}.")
    if require_choice("context", context, ("text", "document")) == "document":
        corpus = join_documents(corpus)
    return corpus if limit is None or limit >= len(corpus.texts) else _first_texts(corpus, limit)


def read_corpus_as(data: Data, settings: FileSettings) -> Corpus:
    reading = read_data(data, settings)
    return reading.annotating(reading.corpus)


def read_data(data: Data, settings: FileSettings) -> Reading:
    if isinstance(data, Corpus):
        return Reading(data, [])
    portions, stand_offs, empty = [], [], []
    for split, source in find_sources(data, settings.text_column):
        path = source if isinstance(source, Path) else None
        file = DataFile(path, settings) if path else None
        content = _read(file) if file else rows_from_python(source, f"the {split or 'given'} data")
        if isinstance(content, StandOff):
            stand_offs.append(content)
            continue
        filled = []
        for part in content if isinstance(content, list) else [content]:
            table = part if isinstance(part, UserTable) else None
            corpus = (
                corpus_of(part, file.plain_name if file else "corpus", settings.text_column)
                if isinstance(part, UserTable)
                else part
            )
            if len(corpus.texts):
                filled.append(Portion(corpus, split, path, table))
        portions += filled
        if not filled:
            empty.append(str(path or "the data"))
    if not portions and not stand_offs:
        raise ActstoreError(f"There is no text in {', '.join(empty) or 'the data'}.")
    if empty:
        notify(f"There is no text in {', '.join(empty)}.")
    if not portions:
        return Reading(None, stand_offs)
    return Reading(join(portions), stand_offs, any(portion.named_split for portion in portions))


def _read(file: DataFile) -> Corpus | UserTable | list[UserTable] | StandOff:
    named = file.settings.format
    return READERS[require_choice("format", named, READERS) if named else detect_format(file)](file)


def _first_texts(corpus: Corpus, limit: int) -> Corpus:
    splits = corpus.texts.groupby("split", observed=True)["text"]
    depth_in_split = (splits.cumcount() / splits.transform("size")).to_numpy()
    keep = np.zeros(len(corpus.texts), bool)
    keep[np.argsort(depth_in_split, kind="stable")[:limit]] = True
    return corpus.keep_texts(keep)
