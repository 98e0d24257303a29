"""Reads a store's tables a group of segments at a time, with only the columns that are needed.

A group is a range of segment numbers that are read together: one large segment, or a run of small ones. An item is the
number that a subword, word or text has in the whole store.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import (
    CHAT_COLUMNS,
    EDGES,
    GENERATED,
    LAST,
    MESSAGE_PART,
    SOURCE_ADDITION,
    TEXT_COLUMNS,
    TOKEN_COLUMNS,
    TOKEN_IDS,
    TURNS,
    WORD_COLUMNS,
    Corpus,
    column_name,
    stack_tables,
)
from actstore.groups import grouped_by_range
from actstore.query.selecting.units import STRING, Columns, token_strings
from actstore.query.selecting.where import Where
from actstore.query.sources.base import StoreSource, require_segment
from actstore.store.activations.plan import ModelPlan
from actstore.store.corpus.manifest import SPANS, Manifest, Needed

_POSSIBLE_TOKEN_COLUMNS = {
    *TOKEN_COLUMNS,
    *CHAT_COLUMNS,
    MESSAGE_PART,
    "token_type_id",
    "edited",
    GENERATED,
    LAST,
    STRING,
}
_POOLING_COLUMNS = ("text", "special", "turn")  # the columns of tokens that say which of them are pooled
_RANGE_COLUMNS = ("text", "start", "end")
_NO_COLUMNS = Needed()


class Tables(ABC):
    """Some texts, and how models tokenised them: all that it takes to say which rows an example is made of.

    The tables number their texts, words, tokens and rows from 0, even if they are a later part of a store.
    """

    location: str

    @abstractmethod
    def corpus(self) -> Corpus: ...

    @abstractmethod
    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame:
        """Return a model's `tokens`, its `words` (each word's tokens), or its `rows` (what each stored row is of)."""

    def alignment(self, plan: ModelPlan) -> Alignment:
        """Return a model's tokens, and which of them make up each word."""
        return Alignment(self.table(plan, "tokens"), self.table(plan, "words"))

    def first_item(self, plan: ModelPlan, unit: str) -> int:
        """Return the number that the first subword, word or text of these tables has in the store."""
        return 0

    def first_row(self, plan: ModelPlan) -> int:
        """Return the number that the model's first row in these tables has in the store."""
        return 0


class SegmentTables(Tables):
    """The tables of a run of a store's segments. Nothing is read until it is asked for.

    `names` are the columns to read, as a filter may spell them, or None for all. If one is unknown, all are read, so
    that the error can list them. `further` are more columns of the corpus, in their own spelling, which may be absent.
    """

    def __init__(
        self, source: StoreSource, segments: range, names: Collection[str] | None = None, further: Needed = _NO_COLUMNS
    ) -> None:
        self.location = source.location
        self.segments = segments
        self._source = source
        self._manifest = source.manifest()
        self._names = names
        self._further = further

    @classmethod
    def for_model(cls, source: StoreSource, plan: ModelPlan, where: Where | None) -> "SegmentTables":
        """Open every column of the segments that a model has.

        If the filter may pass texts of later segments, include those too, so that using them raises an error.
        """
        lacking = range(len(plan.segments), len(source.manifest().segments))
        if lacking and may_pass(source, lacking, where):
            return cls(source, range(lacking.stop))
        return cls(source, range(lacking.start))

    def corpus(self) -> Corpus:
        return self._corpus

    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame:
        """Read a model's `tokens`, `words` or `rows`. `words` is left empty if no column of words is needed."""
        require_segment(plan, self._manifest, self.segments[-1])
        if name == "words" and not self._corpus_columns.words:
            return pd.DataFrame()
        columns_by_table = {"tokens": self._token_columns, "words": None, "rows": ("item", "token")}
        return self._source.read_segments(plan.table(self._manifest, name), self.segments, columns_by_table[name])

    def first_item(self, plan: ModelPlan, unit: str) -> int:
        return plan.first_items(self._manifest, unit)[self.segments.start]

    def first_row(self, plan: ModelPlan) -> int:
        return plan.first_rows[self.segments.start]

    @cached_property
    def _corpus(self) -> Corpus:
        return self._manifest.corpus(self.segments, self._source.read_segments, self._corpus_columns)

    @cached_property
    def _known_names(self) -> Collection[str] | None:
        """Return `names` if each of them is a known column. Otherwise return None, which means every column."""
        if self._names is None:
            return None
        manifest = self._manifest
        known = {*_known_text_columns(manifest), *_known_word_columns(manifest), *_known_token_columns(manifest)}
        if all(_matching_columns([name], known) for name in self._names):
            return self._names
        return None

    @cached_property
    def _corpus_columns(self) -> Needed:
        """Return the columns of the corpus to read: the named ones, those they are computed from, and `further`."""
        names = self._known_names
        if names is None:
            stored = self._manifest.everything
            if self._names is not None:
                # A filter can name the columns of spans only if those are its examples, and then they are in `further`.
                stored = stored._replace(spans=())
            return stored | Needed([SOURCE_ADDITION]) | self._further
        text_columns = _matching_columns(names, _known_text_columns(self._manifest))
        if _matching_columns(names, [STRING]):
            text_columns.add("text")
        word_columns = _matching_columns(names, _known_word_columns(self._manifest))
        if "lower" in word_columns:
            word_columns.add("form")
        if word_columns:
            word_columns.add("text")
        return Needed(text_columns, word_columns) | self._further

    @cached_property
    def _token_columns(self) -> set[str] | None:
        """Return the columns of the table of tokens to read, or None for all."""
        names = self._known_names
        if names is None:
            return None
        columns = {*_POOLING_COLUMNS, *_matching_columns(names, _POSSIBLE_TOKEN_COLUMNS)}
        if STRING in columns:
            columns |= {"start", "end"}
        if LAST in columns:
            columns.add(GENERATED)
        return columns


def names_to_read(where: Where | None) -> set[str]:
    """Return the `names` that `SegmentTables` needs for a filter. `STRING` brings the texts' characters."""
    if where is None:
        return set()
    return where.names | {STRING} if where.searches_text else set(where.names)


def groups_for(source: StoreSource, plan: ModelPlan) -> list[range]:
    """List the store's groups of segments, split so that the model has either all of a group's texts or none."""
    manifest = source.manifest()
    extracted = range(len(plan.segments))
    lacking = range(extracted.stop, len(manifest.segments))
    return manifest.groups(extracted) + manifest.groups(lacking)


def outline_of(source: StoreSource) -> Corpus:
    """Make a corpus that has the store's columns and tables of spans but no texts, to tell what tasks the store has."""
    manifest = source.manifest()

    def empty_table(table: str, own_columns: Sequence[str] = ()) -> pd.DataFrame:
        return pd.DataFrame(columns=[*own_columns, *manifest.kinds[table]])

    spans = {name: empty_table(SPANS + name) for name in manifest.span_names}
    if EDGES in spans:  # their distinct labels are kept, since those say which task the edges are
        edges = manifest.tables[SPANS + EDGES]
        labels = [source.read_segments(edges, group, ["label"]).drop_duplicates() for group in manifest.groups()]
        spans[EDGES] = stack_tables(labels).reindex(columns=spans[EDGES].columns)
    texts = empty_table("text_labels", TEXT_COLUMNS)
    words = empty_table("word_labels", WORD_COLUMNS)
    return Corpus(manifest.name, texts, words, spans)


def first_words(source: StoreSource, count: int) -> Corpus:
    """Read the words of as many groups of segments as it takes to have `count`, without their annotations."""
    manifest = source.manifest()
    stop = max(group.stop for group in manifest.groups() if manifest.first_words[group.start] < count)
    return manifest.corpus(range(stop), source.read_segments, Needed(words=WORD_COLUMNS))


def is_about_texts(condition: Where, manifest: Manifest) -> bool:
    """Tell whether a condition names only the texts' numbers, and columns that texts have but words and tokens lack."""
    names = condition.names - {"text"}
    if _matching_columns(names, {*_known_word_columns(manifest), *_POSSIBLE_TOKEN_COLUMNS}):
        return False
    return all(_matching_columns([name], _known_text_columns(manifest)) for name in names)


def passing_texts(source: StoreSource, segments: range, conditions: Collection[Where]) -> np.ndarray:
    """Return a mask of the texts of these segments that pass all the conditions, which must be about texts."""
    names = {name for condition in conditions for name in names_to_read(condition)}
    corpus = SegmentTables(source, segments, names).corpus()
    columns = Columns(corpus, None, "text")
    texts = np.arange(len(corpus.texts))
    passing = np.ones(len(texts), bool)
    for condition in conditions:
        passing &= columns.passing(condition, text=texts)
    return passing


def may_pass(source: StoreSource, segments: range, where: Where | None) -> bool:
    """Tell from the columns of their texts alone whether anything in these segments can pass a filter."""
    if where is None:
        return True
    about_texts = [condition for condition in where.conditions if is_about_texts(condition, source.manifest())]
    if not about_texts:
        return True
    return bool(passing_texts(source, segments, about_texts).any())


def column_by_group(source: StoreSource, unit: str, name: str, stop: int | None = None) -> Iterator[pd.Series]:
    """Yield a column of words or texts for each group of segments, or each that starts before the text `stop`."""
    manifest = source.manifest()
    for group in manifest.groups():
        if stop is None or manifest.first_texts[group.start] < stop:
            yield manifest.units(unit, group, source.read_segments, [name])[name]


def look_up(
    source: StoreSource, plan: ModelPlan, unit: str, name: str, dtype: np.dtype, items: np.ndarray
) -> np.ndarray:
    """Return the values of the column `name` for some subwords or words. Only the groups that hold them are read.

    The column `text` gives each item's text number in the store. It is the only column allowed for the unit `text`.
    """
    manifest = source.manifest()
    values = np.empty(len(items), dtype)
    for group, positions, rows in _locate_items(groups_for(source, plan), plan.first_items(manifest, unit), items):
        if unit == "subword" and name == STRING:
            tables = SegmentTables(source, group, [STRING])
            values[positions] = token_strings(tables.corpus(), tables.table(plan, "tokens"), rows)
        elif unit == "word" and name == "lower":
            values[positions] = _values_at(SegmentTables(source, group, [name]).corpus().lower, rows)
        elif unit == "text" and name == "text":
            values[positions] = items[positions]
        else:
            values[positions] = _values_at(_read_column(source, plan, unit, group, name), rows)
            if name == "text":
                values[positions] += manifest.first_texts[group.start]
    return values


def look_up_texts(source: StoreSource, name: str, dtype: np.dtype, texts: np.ndarray) -> np.ndarray:
    """Return the values of the column `name` for the texts with these numbers. The column `text` is their string."""
    manifest = source.manifest()
    values = np.empty(len(texts), dtype)
    for group, positions, rows in _locate_items(manifest.groups(), manifest.first_texts.tolist(), texts):
        table = manifest.tables["texts" if name in TEXT_COLUMNS else "text_labels"]
        values[positions] = _values_at(source.read_column(table, group, name), rows)
    return values


def _values_at(column: Any, rows: np.ndarray) -> np.ndarray:
    """Return some rows of a pandas array as a NumPy array."""
    if not isinstance(column, pd.Categorical):
        return np.asarray(column[rows])
    # Making Python strings is slow, so convert whichever are fewer: the chosen rows, or the categories.
    codes = column.codes[rows]
    categories = column.categories
    if len(codes) < len(categories):
        return np.asarray(categories[codes], object)
    return np.asarray(categories, object)[codes]


def _read_column(source: StoreSource, plan: ModelPlan, unit: str, group: range, name: str) -> Any:
    """Read a column of the subwords or words of one group of segments."""
    manifest = source.manifest()
    if unit == "subword":
        return source.read_column(plan.table(manifest, "tokens"), group, name, _POOLING_COLUMNS)
    if name in WORD_COLUMNS:
        along_with = _RANGE_COLUMNS if name in _RANGE_COLUMNS else ()
        return source.read_column(manifest.tables["words"], group, name, along_with)
    return source.read_column(manifest.tables["word_labels"], group, name)


def _locate_items(
    groups: Sequence[range], first_items: Sequence[int], items: np.ndarray
) -> Iterator[tuple[range, np.ndarray | slice, np.ndarray]]:
    """Yield each group that holds some of the items, their positions in `items`, and their rows in its tables.

    `first_items` has each segment's first item, and then the total. It stops short at the segments that a model lacks.
    """
    present = [group for group in groups if group.stop < len(first_items)]
    starts = [first_items[group.start] for group in present]
    by_group: Iterable[tuple[int, np.ndarray | slice]]
    by_group = grouped_by_range(items, starts) if len(present) > 1 else [(0, slice(None))]
    for index, positions in by_group:
        yield present[index], positions, items[positions] - starts[index]


def _known_text_columns(manifest: Manifest) -> Collection[str]:
    """List the columns of texts that a filter can name, apart from `text` itself."""
    return {*manifest.kinds["text_labels"], SOURCE_ADDITION}


def _known_word_columns(manifest: Manifest) -> Collection[str]:
    """List the columns of words that a filter can name, apart from `text`."""
    return {*manifest.everything.words, "lower"} - {"text"}


def _known_token_columns(manifest: Manifest) -> Collection[str]:
    """List the columns that every model's tokens have in this corpus."""
    columns = {*TOKEN_COLUMNS, LAST, STRING}
    if TURNS in manifest.span_names:  # the texts are chats
        columns |= {*CHAT_COLUMNS, MESSAGE_PART}
    if TOKEN_IDS in manifest.span_names:  # a model generated them
        columns.add(GENERATED)
    return columns


def _matching_columns(names: Collection[str], known: Collection[str]) -> set[str]:
    """Return the known columns that a filter could mean by any of these names, whatever their letter case."""
    spellings = set()
    for name in names:
        spellings.add(name.lower())
        spellings.add(column_name(name.lower()))
    return {column for column in known if column.lower() in spellings}
