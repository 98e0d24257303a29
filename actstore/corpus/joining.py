"""Joins portions of data, which may come from several files, into one corpus.

Joining gives each text its split and its source, and each column of users' tables its type. Those depend on all the
data, so a `DataSummary` is first made of every portion. The portions can then be joined a few at a time.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.formats.cells import infer_column_type, representative_values
from actstore.corpus.formats.edges import with_single_labels
from actstore.corpus.tables import (
    RANGE_COLUMNS,
    SOURCE_ADDITION,
    SOURCE_COLUMN,
    SOURCE_FILE,
    SOURCE_FOLDER,
    SOURCE_ROW,
    SPLIT_NAMES,
    TOKEN_IDS,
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
from actstore.corpus.targets import TARGET_TABLES, merge_repeated_texts
from actstore.messages import ActstoreError, notify

_SHARD_NUMBER = re.compile(r"-[0-9]{5}-of-[0-9]{5}.*")  # as in Hugging Face's train-00001-of-00004


@dataclass(frozen=True)
class Portion:
    """The texts of one file, sheet or table in memory, or of a part of a large one."""

    corpus: Corpus
    given_split: str  # from `SPLIT=FILE`, or else ""
    path: Path | None  # None for data in memory
    is_table: bool = False  # it is from a user's table, whose labels are still strings
    sheet: str = ""
    decimal_comma: bool = False  # its numbers may have a decimal comma
    rows_before: int = 0  # how many rows all earlier tables had, from which `source_row` counts on
    verbatim: pd.DataFrame | None = None  # columns that the caller asked to have exactly as they are written

    @property
    def labels(self) -> pd.DataFrame:
        """Return the table of the corpus that holds the user's columns."""
        return _label_table(self.corpus)

    @property
    def file_and_folder(self) -> tuple[str, str]:
        """Return the name of its sheet or file, and the name of its folder. Both are "" for data in memory."""
        if self.path is None:
            return "", ""
        return self.sheet or self.path.name, self.path.absolute().parent.name

    @property
    def split_from_name(self) -> str:
        """Return the split that its file or folder is named after, or "" if there is none or the data has splits."""
        if self.given_split or "split" in self.labels:
            return ""
        for name in self.file_and_folder:
            split = split_in(name)
            if split is not None:
                return split
        return ""

    @property
    def split_from_outer_folder(self) -> str:
        """Return the split that the folder above its own is named after, as in train/pos/1.txt, or else ""."""
        if self.path is None:
            return ""
        return SPLIT_NAMES.get(self.path.absolute().parent.parent.name.lower(), "")


class DataSummary:
    """What `join` needs to know about all the portions, even when it joins only some of them."""

    def __init__(self, portions: Iterable[Portion] = ()) -> None:
        self.span_names: set[str] = set()
        self.outer_folder_splits: set[str] = set()
        self.decimal_commas: set[bool] = set()
        # The distinct values that the columns `source_file` and `source_folder` would have.
        self.source_labels: dict[str, set[str]] = {SOURCE_FILE: set(), SOURCE_FOLDER: set()}
        self._files: dict[tuple[str, Path | None], None] = {}  # an ordered set of each file's name and path
        self._representatives: dict[str, dict[object, str]] = defaultdict(dict)  # by column
        self._columns_in_all: set[str] | None = None
        self._are_chats: set[bool] = set()
        for portion in portions:
            self.add(portion)

    def add(self, portion: Portion) -> None:
        """Take a portion into account. Refuse it if a model would read it in another way than the earlier ones."""
        self._are_chats.add(TURNS in portion.corpus.spans)
        if len(self._are_chats) > 1:
            raise ActstoreError(
                "Chats and plain texts cannot share a store, since a model reads them in different ways."
            )
        if self._files and (TOKEN_IDS in portion.corpus.spans) != (TOKEN_IDS in self.span_names):
            raise ActstoreError("Texts with token ids cannot share a store with texts that have none.")

        self.span_names |= set(portion.corpus.spans)
        self.outer_folder_splits.add(portion.split_from_outer_folder)
        self._files[portion.corpus.name, portion.path] = None
        for name, label in _source_labels(portion).items():
            self.source_labels[name].add(label)
        columns = set(portion.labels)
        self._columns_in_all = columns if self._columns_in_all is None else self._columns_in_all & columns
        if portion.is_table:
            self.decimal_commas.add(portion.decimal_comma)
            for name, column in portion.labels.items():
                if name not in (*RANGE_COLUMNS, "split"):
                    self._representatives[name] |= representative_values(column.array.categories.tolist())

    @property
    def representatives(self) -> dict[str, list[str]]:
        """Return, for each column of users' tables, a few values that are enough to decide its type."""
        by_column = {}
        for name, values in self._representatives.items():
            by_column[name] = list(values.values())
            if name not in (self._columns_in_all or ()):
                by_column[name].append("")  # it has no value in the portions that lack it
        return by_column

    @cached_property
    def corpus_name(self) -> str:
        """Name the corpus after the prefix that its files' names share, such as `en_gum-ud`, or else their folder."""
        names, paths = zip(*self._files, strict=True)
        shared = os.path.commonprefix([Path(name).stem for name in names])  # noqa: RUF071
        if paths[0] and paths[0].suffix == ".arrow":
            folders = [path.absolute().parent for path in paths if path]
            shared = Path(os.path.commonpath(folders)).name
        elif paths[0] and len(shared) < 3 and len(names) > 1:
            shared = paths[0].absolute().parent.name
        return re.sub(r"[^\w.-]+", "_", shared).strip("_.-") or "corpus"


def join(portions: Sequence[Portion], summary: DataSummary) -> Corpus:
    """Join portions into one corpus, with splits, sources and typed columns. `summary` may cover further portions."""
    corpus = concatenate(summary.corpus_name, [_with_splits(portion, summary) for portion in portions])
    labels = _label_table(corpus)
    has_row_per_text = len(labels) == len(corpus.texts)
    decimal_commas = list(summary.decimal_commas)

    untyped = {name: column.array for name, column in labels.items()}
    columns = {}
    for name, representatives in summary.representatives.items():
        if name in untyped or has_row_per_text:
            strings = as_strings(untyped.get(name, repeated("", len(labels))))
            columns[name] = infer_column_type(name, strings, decimal_commas, representatives)
    if has_row_per_text:
        columns |= _source_columns(portions, labels, summary)

    # A store works this column out for itself, so one in its exported texts says nothing of another store.
    labels = with_columns(labels, columns).drop(columns=SOURCE_ADDITION, errors="ignore")
    corpus = with_single_labels(_with_label_table(corpus, labels))
    return merge_repeated_texts(corpus)


def _label_table(corpus: Corpus) -> pd.DataFrame:
    """Return the table that holds a user's columns: that of target words or spans if there is one, else the texts."""
    for name in TARGET_TABLES:
        if name in corpus.spans:
            return corpus.spans[name]
    return corpus.texts


def _with_label_table(corpus: Corpus, labels: pd.DataFrame) -> Corpus:
    """Return the corpus with `labels` in place of the table that `_label_table` finds."""
    for name in TARGET_TABLES:
        if name in corpus.spans:
            return replace(corpus, spans={**corpus.spans, name: labels})
    return replace(corpus, texts=labels)


def _with_splits(portion: Portion, summary: DataSummary) -> Corpus:
    """Give a portion's texts their splits: from `SPLIT=FILE`, else a `split` column, else a file or folder name."""
    corpus = portion.corpus
    if "split" in portion.labels and not portion.given_split:
        splits = map_categories(as_strings(portion.labels["split"].array), split_name)
        if len(splits) != len(corpus.texts):
            splits = _split_of_each_text(splits, portion.labels["text"].to_numpy())
    else:
        split = portion.given_split or portion.split_from_name
        # A single outer folder with such a name may have it by chance.
        if not split and len(summary.outer_folder_splits - {""}) > 1:
            split = portion.split_from_outer_folder
        splits = repeated(split, len(corpus.texts))
    return replace(corpus, texts=with_columns(corpus.texts, {"split": splits}))


def _split_of_each_text(splits: pd.Categorical, texts: np.ndarray) -> pd.Categorical:
    """Given the split and the text of each row of a table of words, return each text's split."""
    _, first_rows = np.unique(texts, return_index=True)
    if (splits[first_rows][texts] != splits).any():
        raise ActstoreError("In a table with a word on each row, all the words of a text must have the same split.")
    return splits[first_rows]


def _source_columns(portions: Sequence[Portion], labels: pd.DataFrame, summary: DataSummary) -> dict[str, Any]:
    """Make the columns that say which file, folder and row each text came from.

    A file's or folder's name becomes a label only where it tells texts apart in some way that the split does not.
    """
    portion_of_text = np.repeat(np.arange(len(portions)), [len(portion.corpus.texts) for portion in portions])
    columns: dict[str, Any] = {}
    for name, distinct in summary.source_labels.items():
        if len(distinct) > 1 and name not in labels:
            portion_labels = [_source_labels(portion)[name] for portion in portions]
            columns[name] = pd.Categorical(portion_labels)[portion_of_text]
            if name == SOURCE_FILE and "" in distinct:
                notify(
                    f"A file that is named like a split, such as valid.txt, is taken for one, and has no {name}. "
                    "If its name is a class, rename it."
                )
    if SOURCE_ROW in labels and SOURCE_COLUMN in labels:
        # Each table has counted its own rows from 0, so number them again across the tables.
        rows, _ = pd.MultiIndex.from_arrays([portion_of_text, labels[SOURCE_ROW]]).factorize()
        columns[SOURCE_ROW] = portions[0].rows_before + rows
    return columns


def _source_labels(portion: Portion) -> dict[str, str]:
    """Return a portion's `source_file` and `source_folder`: their names without any suffix, shard number or split."""
    file, folder = portion.file_and_folder
    stem = _SHARD_NUMBER.sub("", Path(file.removesuffix(".gz")).stem)
    return {SOURCE_FILE: _without_split(stem), SOURCE_FOLDER: _without_split(folder)}


def _without_split(name: str) -> str:
    """Remove the parts of a name that are splits, so that `news-train` becomes `news`."""
    parts = re.split(r"([\W_]+)", name)
    return "".join(part for part in parts if part.lower() not in SPLIT_NAMES).strip("_-. ")
