"""From `--data` arguments to one corpus."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from actstore.corpus.datafile import DataFile
from actstore.corpus.documents import join_documents
from actstore.corpus.formats.detection import READERS, detect_format
from actstore.corpus.formats.edges import with_single_labels
from actstore.corpus.formats.layouts import corpus_of
from actstore.corpus.formats.records import rows_from_python
from actstore.corpus.formats.rows import UserTable
from actstore.corpus.formats.standoff import StandOff
from actstore.corpus.sources import find_sources
from actstore.corpus.tables import (
    TURNS,
    Corpus,
    as_strings,
    concatenate,
    map_categories,
    repeated,
    split_in,
    split_name,
)
from actstore.corpus.targets import TARGET_TABLES, with_texts_once
from actstore.messages import ActstoreError, notify, require_choice

Data = Any  # see `load_corpus`
SAMPLE = Path(__file__).with_name("sample.conllu")


@dataclass(frozen=True)
class Reading:
    """Files as read: the texts of those that have any, and the annotations of those that point into others."""

    corpus: Corpus | None
    stand_offs: list[StandOff]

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
    context: str = "text",
    limit: int | None = None,
) -> Corpus:
    """Read data into one corpus, in the order given. `docs/data.md` describes the formats.

    Args:
        data: Files and folders, each optionally written `SPLIT=FILE`; `ud:en_ewt@r2.16`; a DataFrame or Hugging Face
            dataset; a list of texts or chats; or a mapping from split to any of these.
        format: The files' format. By default their names and first lines decide.
        encoding: The files' text encoding.
        text_column: The column of a table that holds the text.
        context: `document` makes each text a whole document.
        limit: Keep this many texts: the first of each split, in proportion to the splits' sizes.
    """
    reading = read_data(data, format, encoding, text_column)
    return shaped(reading.annotating(reading.corpus), context, limit)


def shaped(corpus: Corpus, context: str, limit: int | None) -> Corpus:
    if limit is not None and limit < 1:
        raise ActstoreError(f"--limit must be at least 1, not {limit}.")
    if require_choice("context", context, ("text", "document")) == "document":
        corpus = join_documents(corpus)
    return corpus if limit is None or limit >= len(corpus.texts) else _first_texts(corpus, limit)


def read_data(data: Data, format: str | None, encoding: str, text_column: str | None) -> Reading:
    if isinstance(data, Corpus):
        return Reading(data, [])
    sources = find_sources(data, text_column)
    parts, stand_offs, empty = [], [], []
    for split, source in sources:
        if isinstance(source, Path):
            file = DataFile(source, encoding, text_column)
            part, name = (
                READERS[require_choice("format", format, READERS) if format else detect_format(file)](file),
                file.plain_name,
            )
        else:
            part, name = rows_from_python(source, f"the {split or 'given'} data"), "corpus"
        part = corpus_of(part, name, text_column) if isinstance(part, UserTable) else part
        if isinstance(part, StandOff):
            stand_offs.append(part)
        elif len(part.texts):
            parts.append(_with_splits(part, split, source))
        else:
            empty.append(str(source) if isinstance(source, Path) else "the data")
    if not parts and not stand_offs:
        raise ActstoreError(f"There is no text in {', '.join(empty) or 'the data'}.")
    if empty:
        notify(f"There is no text in {', '.join(empty)}.")
    if len({TURNS in part.spans for part in parts}) > 1:
        raise ActstoreError("Chats and plain texts cannot share a store, since a model reads them in different ways.")
    if not parts:
        return Reading(None, stand_offs)
    corpus = concatenate(_corpus_name([part.name for part in parts], sources[0][1]), parts)
    return Reading(with_texts_once(with_single_labels(corpus)), stand_offs)


def _with_splits(part: Corpus, given: str, source: Any) -> Corpus:
    """By `SPLIT=`, or else a `split` column, or else the name of the file or of its folder."""
    holder = next((part.spans[name] for name in TARGET_TABLES if name in part.spans), part.texts)
    if "split" in holder and not given:
        splits = map_categories(as_strings(holder["split"].array), split_name)
    else:
        names = (source.name, source.absolute().parent.name) if isinstance(source, Path) else ()
        splits = repeated(
            given or next((named for named in map(split_in, names) if named is not None), ""), len(part.texts)
        )
    return replace(part, texts=part.texts.assign(split=splits))


def _corpus_name(file_names: list[str], first_source: Any) -> str:
    """What the files' names share, such as `en_gum-ud`, or else their folder's name."""
    shared = os.path.commonprefix([Path(name).stem for name in file_names])  # noqa: RUF071
    if len(shared) < 3 and len(file_names) > 1 and isinstance(first_source, Path):
        shared = first_source.absolute().parent.name
    return re.sub(r"[^\w.-]+", "_", shared).strip("_.-") or "corpus"


def _first_texts(corpus: Corpus, limit: int) -> Corpus:
    splits = corpus.texts.groupby("split", observed=True)["text"]
    depth_in_split = (splits.cumcount() / splits.transform("size")).to_numpy()
    keep = np.zeros(len(corpus.texts), bool)
    keep[np.argsort(depth_in_split, kind="stable")[:limit]] = True
    return corpus.keep_texts(keep)
