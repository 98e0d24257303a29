"""Turns `--data` arguments into one corpus in memory.

`sources.py` finds the files and tables, `formats/` parses each into portions, and `joining.py` joins those.
`segments.py` takes the same steps for data that may not fit in memory.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.datafile import DataFile
from actstore.corpus.documents import join_documents
from actstore.corpus.formats.detection import READERS, detect_format
from actstore.corpus.formats.layouts import corpus_from_table
from actstore.corpus.formats.nested import with_named_columns
from actstore.corpus.formats.records import tables_from_python
from actstore.corpus.formats.rows import CHAT_CONTEXT, INPUT_IDS, WORD, UserTable, layout_heading
from actstore.corpus.formats.standoff import StandOff
from actstore.corpus.formats.token_ids import corpus_from_token_ids, holds_token_ids, with_input_ids_as_token_ids
from actstore.corpus.joining import DataSummary, Portion, join
from actstore.corpus.replies import GetVocabulary
from actstore.corpus.settings import FileSettings
from actstore.corpus.sources import find_sources
from actstore.corpus.tables import SOURCE_FILE, SOURCE_FOLDER, SOURCE_ROW, Corpus
from actstore.corpus.transfer import transfer_annotations
from actstore.messages import ActstoreError, notify, require_choice
from actstore.options import Names

Data = Any  # see `load_corpus`
SAMPLE = Path(__file__).with_name("sample.conllu")


@dataclass(frozen=True)
class ParsedData:
    """The contents of some files: their texts, and their stand-off annotations, which point into other files' texts."""

    corpus: Corpus | None  # None if no file has any text
    stand_offs: list[StandOff]
    has_splits_from_names: bool = False  # some splits come only from the name of a file or folder
    has_stated_splits: bool = False  # some come from `SPLIT=FILE` or a `split` column

    def merge_into(self, base: Corpus, overwrite: bool) -> Corpus:
        """Return `base` with this data's annotations on the sentences that both have, which are matched by content.

        A label that differs from that of `base` is taken only with `overwrite`. Spans, other than targets, always
        replace those of the same task and sentence.
        """
        if self.corpus is not None:
            base = transfer_annotations(base, self.corpus, overwrite, with_splits=self.check_splits())
        return self.attach_stand_offs(base)

    def check_splits(self) -> bool:
        """Tell whether this data's splits may be given to another corpus, and warn if stated ones are thereby lost.

        They may not if any come from names, since what a file happens to be called must change no text's split.
        """
        if self.has_splits_from_names and self.has_stated_splits:
            notify(
                "Warning: no splits are taken from these files, since some have theirs only from their names. "
                "Write SPLIT=FILE for those too, or give them in a command of their own."
            )
        return not self.has_splits_from_names

    def attach_stand_offs(self, corpus: Corpus | None) -> Corpus:
        """Return `corpus` with the stand-off annotations as spans. If it is None, raise that they lack their text."""
        if corpus is None:
            raise self.stand_offs[0].missing_text_error()
        for stand_off in self.stand_offs:
            corpus = stand_off.attach(corpus)
        return corpus


def load_corpus(
    data: Data,
    *,
    format: str | None = None,
    encoding: str = "utf-8",
    text_column: str | None = None,
    columns: Names | Mapping[str, str] | None = None,
    separator: str | None = None,
    header_line: int | None = None,
    context: str = "text",
    limit: int | None = None,
) -> Corpus:
    """Read data into one corpus, in the order given. `docs/data.md` describes the formats.

    Args:
        data: Files and folders, each optionally written `SPLIT=FILE`; a treebank such as `ud:en_ewt@r2.16`; a
            DataFrame or a Hugging Face dataset, which may be streaming; a list or any iterable of texts, chats or
            records; or a mapping from split to any of these.
        format: The files' format. By default, it is detected from their names and first lines.
        encoding: The files' text encoding.
        text_column: The column of a table that holds the text, or a nested field such as `body.messages`. `a,b` makes
            a text of each column, and `a+b` makes one pair of sentences.
        columns: Columns to take from other columns or nested fields, such as `{"answer": "doc.choices.0"}`.
        separator: The character between a table's cells. By default, it is detected from the header.
        header_line: The line number of a table's header, or 0 if it has none.
        context: `document` joins the sentences of each document into one text.
        limit: Keep only this many texts: the first of each split, in proportion to the splits' sizes. From a stream,
            only this many rows are read.
    """
    settings = FileSettings(
        format=format,
        encoding=encoding,
        text_column=text_column,
        columns=columns,
        separator=separator,
        header_line=header_line,
    )
    return apply_context_and_limit(read_corpus(data, settings, limit), context, limit)


def apply_context_and_limit(corpus: Corpus, context: str, limit: int | None) -> Corpus:
    """Join sentences into documents if `context` is `document`, and then keep at most `limit` texts."""
    require_choice("context", context, ("text", "document"))
    if context == "document":
        corpus = join_documents(corpus)
    if limit is None or limit >= len(corpus.texts):
        return corpus
    kept = corpus.keep_texts(first_of_each_split(corpus.texts["split"], limit))
    for name in (SOURCE_FILE, SOURCE_FOLDER):
        if name in corpus.texts and kept.texts[name].nunique() == 1:
            notify(f"--limit takes the first texts, and all of those have one {name}: {kept.texts[name][0]}.")
    return kept


def read_corpus(
    data: Data, settings: FileSettings, limit: int | None = None, vocabulary: GetVocabulary | None = None
) -> Corpus:
    """Read data into one corpus, with its stand-off annotations attached. See `read_portions` for the arguments."""
    parsed = read_data(data, settings, limit, vocabulary)
    return parsed.attach_stand_offs(parsed.corpus)


def read_data(
    data: Data, settings: FileSettings, limit: int | None = None, vocabulary: GetVocabulary | None = None
) -> ParsedData:
    """Read data, keeping its stand-off annotations apart from its texts. See `read_portions` for the arguments."""
    if isinstance(data, Corpus):
        return ParsedData(data, [])
    return combine_portions(list(read_portions(data, settings, limit, vocabulary=vocabulary)))


def combine_portions(contents: Sequence[Portion | StandOff]) -> ParsedData:
    """Join the portions that `read_portions` gave into one corpus, and list the stand-off annotations beside it."""
    portions = [content for content in contents if isinstance(content, Portion)]
    stand_offs = [content for content in contents if isinstance(content, StandOff)]
    if not portions:
        return ParsedData(None, stand_offs)
    corpus = join(portions, DataSummary(portions))
    has_splits_from_names = any(portion.split_from_name for portion in portions)
    has_stated_splits = any(portion.given_split or "split" in portion.labels for portion in portions)
    return ParsedData(corpus, stand_offs, has_splits_from_names, has_stated_splits)


def read_portions(
    data: Data,
    settings: FileSettings,
    limit: int | None = None,
    verbatim: Sequence[str] = (),
    vocabulary: GetVocabulary | None = None,
) -> Iterator[Portion | StandOff]:
    """Parse the data a portion at a time, so that it need not fit in memory. Refuse it if all of it is empty.

    Args:
        data: Anything that `load_corpus` takes.
        settings: How to read files.
        limit: How many rows to take from a stream, which may be endless. Other data is read whole.
        verbatim: Columns to put in `Portion.verbatim` as they are written. They do not become labels, unless they
            belong to a chat.
        vocabulary: Gives the model's vocabulary, which only data with token ids needs.
    """
    sources = find_sources(data, settings.text_column, settings.column_paths.values())
    empty_sources = []
    rows_before = 0
    for split, source in sources:
        file = DataFile(source, settings) if isinstance(source, Path) else None
        contents = _parse_file(file) if file else tables_from_python(source, f"the {split or 'given'} data", limit)
        is_empty = True
        for content in _prepared(contents, settings):
            if isinstance(content, StandOff):
                is_empty = False
                yield content
                continue
            portion = _make_portion(content, split, file, settings, rows_before, verbatim, vocabulary)
            if len(portion.corpus.texts):
                is_empty = False
                yield portion
            if SOURCE_ROW in portion.labels:
                rows_before += portion.labels[SOURCE_ROW].nunique()
        if is_empty:
            empty_sources.append(str(source) if file else "the data")
    if len(empty_sources) == len(sources):
        raise ActstoreError(f"There is no text in {', '.join(empty_sources) or 'the data'}.")
    if empty_sources:
        notify(f"There is no text in {', '.join(empty_sources)}.")


def first_of_each_split(splits: pd.Series, limit: int) -> np.ndarray:
    """Given each text's split, return a mask of `limit` texts: the first of each split, in proportion to its size."""
    if limit < 1:
        raise ActstoreError(f"--limit must be at least 1, not {limit}.")
    by_split = splits.groupby(splits, observed=True)
    relative_position = (by_split.cumcount() / by_split.transform("size")).to_numpy()
    keep = np.zeros(len(splits), bool)
    keep[np.argsort(relative_position, kind="stable")[:limit]] = True
    return keep


def _parse_file(file: DataFile) -> Iterable[Corpus | UserTable | StandOff]:
    """Parse a file in the format that its settings name, or else in the one that is detected."""
    if file.settings.format:
        format_name = require_choice("format", file.settings.format, READERS)
    else:
        format_name = detect_format(file)
    content = READERS[format_name](file)
    return [content] if isinstance(content, Corpus | UserTable | StandOff) else content


def _prepared(
    contents: Iterable[Corpus | UserTable | StandOff], settings: FileSettings
) -> Iterator[Corpus | UserTable | StandOff]:
    """Give each table the columns that the settings name. Join the parts of a table of words, lest they cut a text."""

    def source_of_words(content: Any) -> str | None:
        has_word_rows = isinstance(content, UserTable) and layout_heading(content.table, settings.text_column) == WORD
        return content.source if has_word_rows else None

    named = (with_named_columns(each, settings) if isinstance(each, UserTable) else each for each in contents)
    for source, group in groupby(named, source_of_words):
        if source is None:
            yield from group
        else:
            parts: list[Any] = list(group)
            yield replace(parts[0], table=pd.concat([part.table for part in parts]))


def _make_portion(
    content: Corpus | UserTable,
    split: str,
    file: DataFile | None,
    settings: FileSettings,
    rows_before: int,
    verbatim: Sequence[str],
    vocabulary: GetVocabulary | None,
) -> Portion:
    """Wrap what a format's reader gave as a portion. A user's table is first turned into a corpus."""
    path = file.path if file else None
    if isinstance(content, Corpus):
        return Portion(content, split, path, rows_before=rows_before)
    verbatim_columns = content.table.filter(verbatim)
    taken_out = [heading for heading in verbatim_columns if heading not in CHAT_CONTEXT]
    rows = replace(content, table=content.table.drop(columns=taken_out))
    name = file.plain_name if file else "corpus"
    if holds_token_ids(rows.table):
        corpus = corpus_from_token_ids(rows, name, settings.text_column, vocabulary)
    elif len(rows.table) and layout_heading(rows.table, settings.text_column) == INPUT_IDS:
        corpus = corpus_from_token_ids(with_input_ids_as_token_ids(rows), name, None, vocabulary)
    else:
        corpus = corpus_from_table(rows, name, settings.text_column, reads_completions=settings.reads_completions)
    return Portion(
        corpus,
        split,
        path,
        is_table=True,
        sheet=rows.sheet,
        decimal_comma=rows.decimal_comma,
        rows_before=rows_before,
        verbatim=verbatim_columns,
    )
