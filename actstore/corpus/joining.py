"""Joins what several files gave into one corpus, with each text's split and source, and each column's type."""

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

from actstore.corpus.formats.cells import specimens, typed_column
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
from actstore.corpus.targets import TARGET_TABLES, with_texts_once
from actstore.messages import ActstoreError, notify

_SHARD_NUMBER = re.compile(r"-[0-9]{5}-of-[0-9]{5}.*")


@dataclass(frozen=True)
class Portion:
    """What one file, sheet or table in memory gave, or a part of a large one."""

    corpus: Corpus
    given_split: str
    path: Path | None
    is_table: bool = False
    sheet: str = ""
    decimal_comma: bool = False
    rows_before: int = 0  # of all tables, for `source_row`
    verbatim: pd.DataFrame | None = None  # columns that were asked for as they are written

    @property
    def labels(self) -> pd.DataFrame:
        """The table that a user's columns went to."""
        return _labels_of(self.corpus)

    @property
    def names(self) -> tuple[str, ...]:
        """Of its file or sheet, and of its folder."""
        return ("", "") if self.path is None else (self.sheet or self.path.name, self.path.absolute().parent.name)

    @property
    def named_split(self) -> str:
        """The split that only a name gives it."""
        if self.given_split or "split" in self.labels:
            return ""
        return next((split for split in map(split_in, self.names) if split is not None), "")

    @property
    def split_above(self) -> str:
        """That of the folder above its own, as in train/pos/1.txt."""
        return SPLIT_NAMES.get(self.path.absolute().parent.parent.name.lower(), "") if self.path else ""


class Survey:
    """What joining some portions needs to know of all of them."""

    def __init__(self, portions: Iterable[Portion] = ()) -> None:
        self.span_names: set[str] = set()
        self.splits_above: set[str] = set()
        self.decimal_commas: set[bool] = set()
        self.sources: tuple[set[str], set[str]] = set(), set()
        self._files: dict[tuple[str, Path | None], None] = {}
        self._specimens: dict[str, dict[object, str]] = defaultdict(dict)
        self._in_every_portion: set[str] | None = None
        self._are_chats: set[bool] = set()
        for portion in portions:
            self.add(portion)

    def add(self, portion: Portion) -> None:
        self._are_chats.add(TURNS in portion.corpus.spans)
        if len(self._are_chats) > 1:
            raise ActstoreError(
                "Chats and plain texts cannot share a store, since a model reads them in different ways."
            )
        if self._files and (TOKEN_IDS in portion.corpus.spans) != (TOKEN_IDS in self.span_names):
            raise ActstoreError("Texts with token ids cannot share a store with texts that have none.")
        self.span_names |= set(portion.corpus.spans)
        self.splits_above.add(portion.split_above)
        self._files[portion.corpus.name, portion.path] = None
        for names, name in zip(self.sources, _source_names(portion), strict=True):
            names.add(name)
        columns = set(portion.labels)
        self._in_every_portion = columns if self._in_every_portion is None else self._in_every_portion & columns
        if portion.is_table:
            self.decimal_commas.add(portion.decimal_comma)
            for name, column in portion.labels.items():
                if name not in (*RANGE_COLUMNS, "split"):
                    self._specimens[name] |= specimens(column.array.categories.tolist())

    @property
    def specimens(self) -> dict[str, list[str]]:
        """For each of users' columns, a few values that decide its type."""
        everywhere = self._in_every_portion or ()
        return {name: [*some.values(), *([] if name in everywhere else [""])] for name, some in self._specimens.items()}

    @cached_property
    def corpus_name(self) -> str:
        """What the files' names share, such as `en_gum-ud`, or else their folder's name."""
        names, paths = zip(*self._files, strict=True)
        shared = os.path.commonprefix([Path(name).stem for name in names])  # noqa: RUF071
        if paths[0] and paths[0].suffix == ".arrow":
            shared = Path(os.path.commonpath([path.absolute().parent for path in paths if path])).name
        elif paths[0] and len(shared) < 3 and len(names) > 1:
            shared = paths[0].absolute().parent.name
        return re.sub(r"[^\w.-]+", "_", shared).strip("_.-") or "corpus"


def join(portions: Sequence[Portion], survey: Survey) -> Corpus:
    corpus = concatenate(survey.corpus_name, [_with_splits(portion, survey) for portion in portions])
    labels, decimal_commas = _labels_of(corpus), list(survey.decimal_commas)
    spelt = {name: column.array for name, column in labels.items()}
    columns = {
        name: typed_column(name, as_strings(spelt.get(name, repeated("", len(labels)))), decimal_commas, elsewhere)
        for name, elsewhere in survey.specimens.items()
        if name in spelt or len(labels) == len(corpus.texts)
    }
    if len(labels) == len(corpus.texts):
        columns |= _sources(portions, labels, survey)
    # A store works this column out for itself, so one in its exported texts says nothing of another store.
    labels = with_columns(labels, columns).drop(columns=SOURCE_ADDITION, errors="ignore")
    return with_texts_once(with_single_labels(_with_labels(corpus, labels)))


def _labels_of(corpus: Corpus) -> pd.DataFrame:
    return next((corpus.spans[name] for name in TARGET_TABLES if name in corpus.spans), corpus.texts)


def _with_labels(corpus: Corpus, labels: pd.DataFrame) -> Corpus:
    name = next((name for name in TARGET_TABLES if name in corpus.spans), None)
    return replace(corpus, spans={**corpus.spans, name: labels}) if name else replace(corpus, texts=labels)


def _with_splits(portion: Portion, survey: Survey) -> Corpus:
    """By `SPLIT=`, or else a `split` column, or else the name of the file or of its folder."""
    corpus = portion.corpus
    if "split" in portion.labels and not portion.given_split:
        splits = map_categories(as_strings(portion.labels["split"].array), split_name)
    else:
        above = portion.split_above if len(survey.splits_above - {""}) > 1 else ""  # alone, it may be any folder's name
        splits = repeated(portion.given_split or portion.named_split or above, len(corpus.texts))
    return replace(corpus, texts=with_columns(corpus.texts, {"split": splits}))


def _sources(portions: Sequence[Portion], labels: pd.DataFrame, survey: Survey) -> dict[str, Any]:
    """A file's or folder's name becomes a label where it says more than the split does."""
    portion_of_text = np.repeat(np.arange(len(portions)), [len(portion.corpus.texts) for portion in portions])
    of_portions = zip(*map(_source_names, portions), strict=True)
    columns: dict[str, Any] = {}
    for column, names, of_all in zip((SOURCE_FILE, SOURCE_FOLDER), of_portions, survey.sources, strict=True):
        if len(of_all) > 1 and column not in labels:
            columns[column] = pd.Categorical(names)[portion_of_text]
            if column == SOURCE_FILE and "" in of_all:
                notify(
                    f"A file that is named like a split, such as valid.txt, is taken for one, and has no {column}. "
                    "If its name is a class, rename it."
                )
    if SOURCE_ROW in labels and SOURCE_COLUMN in labels:  # each table has counted its own rows
        rows = pd.MultiIndex.from_arrays([portion_of_text, labels[SOURCE_ROW]]).factorize()[0]
        columns[SOURCE_ROW] = portions[0].rows_before + rows
    return columns


def _source_names(portion: Portion) -> tuple[str, str]:
    file, folder = portion.names
    return _without_split(_SHARD_NUMBER.sub("", Path(file.removesuffix(".gz")).stem)), _without_split(folder)


def _without_split(name: str) -> str:
    parts = re.split(r"([\W_]+)", name)
    return "".join(part for part in parts if part.lower() not in SPLIT_NAMES).strip("_-. ")
