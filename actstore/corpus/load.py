"""From `--data` arguments to one corpus."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.datafile import DataFile
from actstore.corpus.documents import join_documents
from actstore.corpus.formats.detection import READERS, detect_format
from actstore.corpus.formats.layouts import corpus_of
from actstore.corpus.formats.records import tables_from_python
from actstore.corpus.formats.rows import UserTable
from actstore.corpus.formats.standoff import StandOff
from actstore.corpus.formats.token_ids import corpus_of_ids, holds_token_ids
from actstore.corpus.joining import Portion, Survey, join
from actstore.corpus.replies import GetVocabulary
from actstore.corpus.settings import FileSettings
from actstore.corpus.sources import find_sources
from actstore.corpus.tables import SOURCE_FILE, SOURCE_FOLDER, SOURCE_ROW, Corpus
from actstore.corpus.transfer import transfer_annotations
from actstore.messages import ActstoreError, notify, require_choice

Data = Any  # see `load_corpus`
SAMPLE = Path(__file__).with_name("sample.conllu")


@dataclass(frozen=True)
class ParsedData:
    """Files as read: the texts of those that have any, and the annotations of those that point into others."""

    corpus: Corpus | None
    stand_offs: list[StandOff]
    has_named_splits: bool = False  # some are only from the name of a file or folder

    def merge_into(self, base: Corpus, overwrite: bool) -> Corpus:
        """`base` with these annotations. What a file happens to be called moves no text to another split."""
        if self.corpus is not None:
            base = transfer_annotations(base, self.corpus, overwrite, with_splits=not self.has_named_splits)
        return self.attach_stand_offs(base)

    def attach_stand_offs(self, corpus: Corpus | None) -> Corpus:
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
            dataset, also a streaming one; a list or any iterable of texts, chats or records; or a
            mapping from split to any of these.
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
    return shaped(read_corpus_as(data, settings, limit), context, limit)


def shaped(corpus: Corpus, context: str, limit: int | None) -> Corpus:
    if require_choice("context", context, ("text", "document")) == "document":
        corpus = join_documents(corpus)
    if limit is None or limit >= len(corpus.texts):
        return corpus
    kept = corpus.keep_texts(first_of_each_split(corpus.texts["split"], limit))
    for name in (name for name in (SOURCE_FILE, SOURCE_FOLDER) if name in corpus.texts):
        if kept.texts[name].nunique() == 1:
            notify(f"--limit takes the first texts, and all of those have one {name}: {kept.texts[name][0]}.")
    return kept


def read_corpus_as(
    data: Data, settings: FileSettings, limit: int | None = None, vocabulary: GetVocabulary | None = None
) -> Corpus:
    reading = read_data(data, settings, limit, vocabulary)
    return reading.attach_stand_offs(reading.corpus)


def read_data(
    data: Data, settings: FileSettings, limit: int | None = None, vocabulary: GetVocabulary | None = None
) -> ParsedData:
    if isinstance(data, Corpus):
        return ParsedData(data, [])
    return combine_portions(list(read_portions(data, settings, limit, vocabulary=vocabulary)))


def combine_portions(contents: Sequence[Portion | StandOff]) -> ParsedData:
    portions = [content for content in contents if isinstance(content, Portion)]
    stand_offs = [content for content in contents if isinstance(content, StandOff)]
    if not portions:
        return ParsedData(None, stand_offs)
    return ParsedData(join(portions, Survey(portions)), stand_offs, any(portion.named_split for portion in portions))


def read_portions(
    data: Data,
    settings: FileSettings,
    limit: int | None = None,
    verbatim: Sequence[str] = (),
    vocabulary: GetVocabulary | None = None,
) -> Iterator[Portion | StandOff]:
    """One after another, so that the data need not fit in memory. `limit` ends a stream, which may be endless."""
    sources, empty, rows_before = find_sources(data, settings.text_column), [], 0
    for split, source in sources:
        file = DataFile(source, settings) if isinstance(source, Path) else None
        empty.append(str(source if file else "the data"))
        n_empty = len(empty) - 1
        for content in _read(file) if file else tables_from_python(source, f"the {split or 'given'} data", limit):
            found = (
                content
                if isinstance(content, StandOff)
                else _portion(content, split, file, settings, rows_before, verbatim, vocabulary)
            )
            if isinstance(found, StandOff) or len(found.corpus.texts):
                del empty[n_empty:]
                yield found
            if isinstance(found, Portion) and SOURCE_ROW in found.labels:
                rows_before += found.labels[SOURCE_ROW].nunique()
    if len(empty) == len(sources):
        raise ActstoreError(f"There is no text in {', '.join(empty) or 'the data'}.")
    if empty:
        notify(f"There is no text in {', '.join(empty)}.")


def first_of_each_split(splits: pd.Series, limit: int) -> np.ndarray:
    """Which texts to keep, in proportion to the splits' sizes."""
    if limit < 1:
        raise ActstoreError(f"--limit must be at least 1, not {limit}.")
    by_split = splits.groupby(splits, observed=True)
    depth_in_split = (by_split.cumcount() / by_split.transform("size")).to_numpy()
    keep = np.zeros(len(splits), bool)
    keep[np.argsort(depth_in_split, kind="stable")[:limit]] = True
    return keep


def _read(file: DataFile) -> Iterable[Corpus | UserTable | StandOff]:
    named = file.settings.format
    content = READERS[require_choice("format", named, READERS) if named else detect_format(file)](file)
    return [content] if isinstance(content, Corpus | UserTable | StandOff) else content


def _portion(
    content: Corpus | UserTable,
    split: str,
    file: DataFile | None,
    settings: FileSettings,
    rows_before: int,
    verbatim: Sequence[str],
    vocabulary: GetVocabulary | None,
) -> Portion:
    path = file.path if file else None
    if isinstance(content, Corpus):
        return Portion(content, split, path, rows_before=rows_before)
    kept = content.table.filter(verbatim)
    content = replace(content, table=content.table.drop(columns=list(kept)))
    read = partial(corpus_of_ids, get_vocabulary=vocabulary) if holds_token_ids(content.table) else corpus_of
    corpus = read(content, file.plain_name if file else "corpus", settings.text_column)
    return Portion(corpus, split, path, True, content.sheet, content.decimal_comma, rows_before, kept)
