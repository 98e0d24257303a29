"""A store's tables, a few segments at a time, with only the columns that a question needs."""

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

_OF_TOKENS = {*TOKEN_COLUMNS, *CHAT_COLUMNS, MESSAGE_PART, "token_type_id", "edited", GENERATED, STRING}
_OF_EVERY_SELECTION = ("text", "special", "turn")  # the columns of tokens that say which of them are pooled
_RANGE = ("text", "start", "end")
_NOTHING = Needed()


class Tables(ABC):
    """Some texts and how models read them: all that it takes to say which rows an example is made of.

    Its tables count texts, words, tokens and rows from 0.
    """

    location: str

    @abstractmethod
    def corpus(self) -> Corpus: ...

    @abstractmethod
    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame: ...

    def alignment(self, plan: ModelPlan) -> Alignment:
        return Alignment(self.table(plan, "tokens"), self.table(plan, "words"))

    def first_item(self, plan: ModelPlan, unit: str) -> int:
        """Return the number that its first subword, word or text has in the store."""
        return 0

    def first_row(self, plan: ModelPlan) -> int:
        return 0


class SegmentTables(Tables):
    """The tables of a run of a store's segments. Nothing is read until it is asked for.

    `names` are columns as a filter may spell them, or None for all. Where one is unknown, all are read, so that the
    error can list them. `further` are columns of the corpus in their own spelling, which the store need not have.
    """

    def __init__(
        self, source: StoreSource, segments: range, names: Collection[str] | None = None, further: Needed = _NOTHING
    ) -> None:
        self.location = source.location
        self.segments = segments
        self._source = source
        self._manifest = source.manifest()
        self._names = names
        self._further = further

    @classmethod
    def for_model(cls, source: StoreSource, plan: ModelPlan, where: Where | None) -> "SegmentTables":
        """Take every column, and every segment but those that the model lacks and the filter leaves out."""
        lacking = range(len(plan.segments), len(source.manifest().segments))
        is_needed = bool(lacking) and may_pass(source, lacking, where)
        return cls(source, range(lacking.stop if is_needed else lacking.start))

    def corpus(self) -> Corpus:
        return self._corpus

    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame:
        require_segment(plan, self._manifest, self.segments[-1])
        if name == "words" and not self._needed.words:
            return pd.DataFrame()
        columns = {"tokens": self._token_columns, "words": None, "rows": ("item", "token")}[name]
        return self._source.read_segments(plan.table(self._manifest, name), self.segments, columns)

    def first_item(self, plan: ModelPlan, unit: str) -> int:
        return plan.first_items(self._manifest, unit)[self.segments.start]

    def first_row(self, plan: ModelPlan) -> int:
        return plan.first_rows[self.segments.start]

    @cached_property
    def _corpus(self) -> Corpus:
        return self._manifest.corpus(self.segments, self._source.read_segments, self._needed)

    @cached_property
    def _known_names(self) -> Collection[str] | None:
        """The names, or None if every column is to be read."""
        known = {*_text_columns(self._manifest), *_word_columns(self._manifest), *_token_columns(self._manifest)}
        if self._names is None or not all(_spelt_as([name], known) for name in self._names):
            return None
        return self._names

    @cached_property
    def _needed(self) -> Needed:
        everything = self._manifest.everything
        names = self._known_names
        if names is None:
            # Of the spans, a filter can name only those of its examples, which are among the further ones.
            stored = everything if self._names is None else everything._replace(spans=())
            return stored | Needed([SOURCE_ADDITION]) | self._further
        of_texts = _spelt_as(names, _text_columns(self._manifest))
        if _spelt_as(names, [STRING]):
            of_texts.add("text")
        of_words = _spelt_as(names, _word_columns(self._manifest))
        if "lower" in of_words:
            of_words.add("form")
        if of_words:
            of_words.add("text")
        return Needed(of_texts, of_words) | self._further

    @cached_property
    def _token_columns(self) -> set[str] | None:
        names = self._known_names
        if names is None:
            return None
        columns = {*_OF_EVERY_SELECTION, *_spelt_as(names, _OF_TOKENS)}
        return columns | {"start", "end"} if STRING in columns else columns


def groups_for(source: StoreSource, plan: ModelPlan) -> list[range]:
    """List the groups of segments to read one at a time. None has both texts that the model has and that it lacks."""
    manifest = source.manifest()
    held = range(len(plan.segments))
    return manifest.groups(held) + manifest.groups(range(held.stop, len(manifest.segments)))


def outline_of(source: StoreSource) -> Corpus:
    """Make a corpus without any text that has the store's columns and tables of spans, to tell what tasks it has."""
    manifest = source.manifest()

    def without_rows(table: str, own: Sequence[str] = ()) -> pd.DataFrame:
        return pd.DataFrame(columns=[*own, *manifest.kinds[table]])

    spans = {name: without_rows(SPANS + name) for name in manifest.span_names}
    if EDGES in spans:  # their labels say which task they are
        edges = manifest.tables[SPANS + EDGES]
        labels = [source.read_segments(edges, group, ["label"]).drop_duplicates() for group in manifest.groups()]
        spans[EDGES] = stack_tables(labels).reindex(columns=spans[EDGES].columns)
    texts = without_rows("text_labels", TEXT_COLUMNS)
    return Corpus(manifest.name, texts, without_rows("word_labels", WORD_COLUMNS), spans)


def first_words(source: StoreSource, count: int) -> Corpus:
    """Read the words of as many groups of segments as it takes to have `count`, without their annotations."""
    manifest = source.manifest()
    stop = max(group.stop for group in manifest.groups() if manifest.first_words[group.start] < count)
    return manifest.corpus(range(stop), source.read_segments, Needed(words=WORD_COLUMNS))


def is_about_texts(condition: Where, manifest: Manifest) -> bool:
    """Tell whether a condition names nothing but the numbers of texts and their own columns."""
    names = condition.names - {"text"}
    is_shared = _spelt_as(names, {*_word_columns(manifest), *_OF_TOKENS})
    return not is_shared and all(_spelt_as([name], _text_columns(manifest)) for name in names)


def passing_texts(source: StoreSource, segments: range, conditions: Collection[Where]) -> np.ndarray:
    """Tell which texts of these segments pass all of some conditions that are about texts."""
    names = {name for condition in conditions for name in condition.names}
    corpus = SegmentTables(source, segments, names).corpus()
    columns = Columns(corpus, None, "text")
    texts = np.arange(len(corpus.texts))
    return np.all([columns.passing(condition, text=texts) for condition in (None, *conditions)], axis=0)


def may_pass(source: StoreSource, segments: range, where: Where | None) -> bool:
    """Tell from the columns of their texts alone whether anything in these segments can pass a filter."""
    about_texts = [part for part in (where.conditions if where else ()) if is_about_texts(part, source.manifest())]
    return not about_texts or bool(passing_texts(source, segments, about_texts).any())


def in_pieces(source: StoreSource, unit: str, name: str, stop: int | None = None) -> Iterator[pd.Series]:
    """Read a column of words or texts a group of segments at a time, as far as the text number `stop`."""
    manifest = source.manifest()
    for group in manifest.groups():
        if stop is None or manifest.first_texts[group.start] < stop:
            yield manifest.units(unit, group, source.read_segments, [name])[name]


def look_up(
    source: StoreSource, plan: ModelPlan, unit: str, name: str, dtype: np.dtype, items: np.ndarray
) -> np.ndarray:
    """Read a column of some subwords or words. Texts have only `text` here, which is their number."""
    manifest = source.manifest()
    values = np.empty(len(items), dtype)
    for group, places, rows in _in_groups(groups_for(source, plan), plan.first_items(manifest, unit), items):
        if unit == "subword" and name == STRING:
            tables = SegmentTables(source, group, [STRING])
            values[places] = token_strings(tables.corpus(), tables.table(plan, "tokens"), rows)
        elif (unit, name) == ("word", "lower"):
            values[places] = values_at(SegmentTables(source, group, [name]).corpus().lower, rows)
        elif (unit, name) == ("text", "text"):
            values[places] = items[places]
        else:
            values[places] = values_at(_column(source, plan, unit, group, name), rows)
            if name == "text":
                values[places] += manifest.first_texts[group.start]
    return values


def look_up_texts(source: StoreSource, name: str, dtype: np.dtype, texts: np.ndarray) -> np.ndarray:
    """Read a column of some texts. Here `text` is their string."""
    manifest = source.manifest()
    values = np.empty(len(texts), dtype)
    for group, places, rows in _in_groups(manifest.groups(), manifest.first_texts.tolist(), texts):
        table = manifest.tables["texts" if name in TEXT_COLUMNS else "text_labels"]
        values[places] = values_at(source.read_column(table, group, name), rows)
    return values


def values_at(column: Any, rows: np.ndarray) -> np.ndarray:
    if not isinstance(column, pd.Categorical):
        return np.asarray(column[rows])
    codes, categories = column.codes[rows], column.categories
    return (
        np.asarray(categories[codes], object) if len(codes) < len(categories) else np.asarray(categories, object)[codes]
    )


def _column(source: StoreSource, plan: ModelPlan, unit: str, group: range, name: str) -> Any:
    """Read a column of subwords or of words."""
    manifest = source.manifest()
    if unit == "subword":
        return source.read_column(plan.table(manifest, "tokens"), group, name, _OF_EVERY_SELECTION)
    if name in WORD_COLUMNS:
        return source.read_column(manifest.tables["words"], group, name, _RANGE if name in _RANGE else ())
    return source.read_column(manifest.tables["word_labels"], group, name)


def _in_groups(
    groups: Sequence[range], firsts: Sequence[int], items: np.ndarray
) -> Iterator[tuple[range, np.ndarray | slice, np.ndarray]]:
    """Yield each group that holds some of the items, their places among the items, and their rows in its tables.

    `firsts` are the numbers of each segment's first item. A model has none for the segments that it lacks.
    """
    held = [group for group in groups if group.stop < len(firsts)]
    starts = [firsts[group.start] for group in held]
    by_group: Iterable[tuple[int, np.ndarray | slice]]
    by_group = grouped_by_range(items, starts) if len(held) > 1 else [(0, slice(None))]
    for index, places in by_group:
        yield held[index], places, items[places] - starts[index]


def _text_columns(manifest: Manifest) -> Collection[str]:
    return {*manifest.kinds["text_labels"], SOURCE_ADDITION}


def _token_columns(manifest: Manifest) -> Collection[str]:
    """List the columns that every model's tokens have in this corpus."""
    of_chats = [*CHAT_COLUMNS, MESSAGE_PART] if TURNS in manifest.span_names else []
    return {*TOKEN_COLUMNS, STRING, *of_chats, *([GENERATED] if TOKEN_IDS in manifest.span_names else [])}


def _word_columns(manifest: Manifest) -> Collection[str]:
    return {*manifest.everything.words, "lower"} - {"text"}


def _spelt_as(names: Collection[str], known: Collection[str]) -> set[str]:
    spellings = {spelling for name in names for spelling in (name.lower(), column_name(name.lower()))}
    return {name for name in known if name.lower() in spellings}
