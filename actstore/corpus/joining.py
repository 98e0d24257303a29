"""Joins what several files gave into one corpus, with each text's split and source, and each column's type."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.formats.cells import typed_column
from actstore.corpus.formats.edges import with_single_labels
from actstore.corpus.formats.rows import UserTable
from actstore.corpus.tables import (
    RANGE_COLUMNS,
    SOURCE_COLUMN,
    SOURCE_FILE,
    SOURCE_FOLDER,
    SOURCE_ROW,
    SPLIT_NAMES,
    TURNS,
    Corpus,
    as_strings,
    concatenate,
    map_categories,
    repeated,
    split_in,
    split_name,
    with_columns,
)
from actstore.corpus.targets import TARGET_TABLES, with_texts_once
from actstore.messages import ActstoreError

_SHARD_NUMBER = re.compile(r"-[0-9]{5}-of-[0-9]{5}.*")


@dataclass(frozen=True)
class Portion:
    """What one file, sheet or table in memory gave."""

    corpus: Corpus
    given_split: str
    path: Path | None
    table: UserTable | None

    @property
    def labels(self) -> pd.DataFrame:
        """The table that a user's columns went to."""
        return _labels_of(self.corpus)

    @property
    def names(self) -> tuple[str, ...]:
        """Of its file or sheet, and of its folder."""
        if self.path is None:
            return "", ""
        sheet = self.table.sheet if self.table else ""
        return sheet or self.path.name, self.path.absolute().parent.name

    @property
    def named_split(self) -> str:
        """The split that only a name gives it."""
        if self.given_split or "split" in self.labels:
            return ""
        return next((split for split in map(split_in, self.names) if split is not None), "")


def join(portions: Sequence[Portion]) -> Corpus:
    if len({TURNS in portion.corpus.spans for portion in portions}) > 1:
        raise ActstoreError("Chats and plain texts cannot share a store, since a model reads them in different ways.")
    corpus = concatenate(_corpus_name(portions), list(map(_with_splits, portions)))
    tables = [(portion.labels, portion.table) for portion in portions if portion.table]
    names = {name for labels, _ in tables for name in labels} - {*RANGE_COLUMNS, "split"}
    labels, decimal_commas = _labels_of(corpus), [table.decimal_comma for _, table in tables]
    columns = {
        name: typed_column(name, as_strings(column.array), decimal_commas)
        for name, column in labels.items()
        if name in names
    }
    if len(labels) == len(corpus.texts):
        columns |= _sources(portions, labels)
    return with_texts_once(with_single_labels(_with_labels(corpus, with_columns(labels, columns))))


def _labels_of(corpus: Corpus) -> pd.DataFrame:
    return next((corpus.spans[name] for name in TARGET_TABLES if name in corpus.spans), corpus.texts)


def _with_labels(corpus: Corpus, labels: pd.DataFrame) -> Corpus:
    name = next((name for name in TARGET_TABLES if name in corpus.spans), None)
    return replace(corpus, spans={**corpus.spans, name: labels}) if name else replace(corpus, texts=labels)


def _with_splits(portion: Portion) -> Corpus:
    """By `SPLIT=`, or else a `split` column, or else the name of the file or of its folder."""
    corpus = portion.corpus
    if "split" in portion.labels and not portion.given_split:
        splits = map_categories(as_strings(portion.labels["split"].array), split_name)
    else:
        splits = repeated(portion.given_split or portion.named_split, len(corpus.texts))
    return replace(corpus, texts=with_columns(corpus.texts, {"split": splits}))


def _sources(portions: Sequence[Portion], labels: pd.DataFrame) -> dict[str, Any]:
    """A file's or folder's name becomes a label where it says more than the split does."""
    portion_of_text = np.repeat(np.arange(len(portions)), [len(portion.corpus.texts) for portion in portions])
    file_names, folder_names = zip(*(portion.names for portion in portions), strict=True)
    stems = [_SHARD_NUMBER.sub("", Path(name.removesuffix(".gz")).stem) for name in file_names]
    columns: dict[str, Any] = {}
    for column, names in ((SOURCE_FILE, stems), (SOURCE_FOLDER, folder_names)):
        plain = list(map(_without_split, names))
        if len(set(plain)) > 1 and column not in labels:
            columns[column] = pd.Categorical(plain)[portion_of_text]
    if SOURCE_ROW in labels and SOURCE_COLUMN in labels:  # each table has counted its own rows
        columns[SOURCE_ROW] = pd.MultiIndex.from_arrays([portion_of_text, labels[SOURCE_ROW]]).factorize()[0]
    return columns


def _without_split(name: str) -> str:
    parts = re.split(r"([\W_]+)", name)
    return "".join(part for part in parts if part.lower() not in SPLIT_NAMES).strip("_-. ")


def _corpus_name(portions: Sequence[Portion]) -> str:
    """What the files' names share, such as `en_gum-ud`, or else their folder's name."""
    names, first = [portion.corpus.name for portion in portions], portions[0].path
    shared = os.path.commonprefix([Path(name).stem for name in names])  # noqa: RUF071
    if first and first.suffix == ".arrow":
        shared = Path(os.path.commonpath([portion.path.absolute().parent for portion in portions if portion.path])).name
    elif first and len(shared) < 3 and len(names) > 1:
        shared = first.absolute().parent.name
    return re.sub(r"[^\w.-]+", "_", shared).strip("_.-") or "corpus"
