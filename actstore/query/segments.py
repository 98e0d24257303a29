"""One segment of a store's tables, with only the columns that a question needs."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import CHAT_COLUMNS, TOKEN_COLUMNS, WORD_COLUMNS, Corpus, column_name
from actstore.groups import grouped_by_range
from actstore.query.source import Source, Tables, first_items, require_segment
from actstore.query.units import STRING, Columns, token_strings
from actstore.query.where import Where
from actstore.store.manifest import Manifest, Needed
from actstore.store.plan import ModelPlan

_OF_TOKENS = {*TOKEN_COLUMNS, *CHAT_COLUMNS, "message_part", "token_type_id", "edited", "generated", STRING}


class SegmentTables(Tables):
    """`names` are columns as a filter may spell them. Where one is unknown, all are read, for the error to list."""

    def __init__(self, source: Source, index: int, names: Collection[str], *, with_words: bool) -> None:
        self.location, self._source, self._index, self._manifest = source.location, source, index, source.manifest()
        of_texts, of_words = _text_columns(self._manifest), _word_columns(self._manifest)
        self._is_whole = not all(_spelt_as([name], {*of_texts, *of_words, *_OF_TOKENS}) for name in names)
        word_names = _spelt_as(names, of_words)
        word_names |= {"form"} if "lower" in word_names else set()
        spells_tokens = bool(_spelt_as(names, [STRING]))
        self._needed = Needed(
            _spelt_as(names, of_texts) | ({"text"} if spells_tokens else set()),
            {"text", *word_names} if word_names or with_words else (),
        )
        self._of_tokens = {
            "text",
            "special",
            "turn",
            *_spelt_as(names, _OF_TOKENS),
            *(("start", "end") if spells_tokens else ()),
        }

    def corpus(self) -> Corpus:
        return self._corpus

    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame:
        require_segment(plan, self._manifest, self._index)
        if name == "words" and not (self._needed.words or self._is_whole):
            return pd.DataFrame()
        columns = {"tokens": None if self._is_whole else self._of_tokens, "rows": ("item", "token")}.get(name)
        path, checksum = plan.table_path(name, self._index), plan.segments[self._index].tables[name]
        return self._source.read_table(path, checksum, columns)

    @cached_property
    def _corpus(self) -> Corpus:
        return self._manifest.read_segment(
            self._index, self._source.read_table, None if self._is_whole else self._needed
        )


def is_about_texts(condition: Where, manifest: Manifest) -> bool:
    """Whether it names nothing but their numbers and their own columns."""
    names = condition.names - {"text"}
    is_shared = _spelt_as(names, {*_word_columns(manifest), *_OF_TOKENS})
    return not is_shared and all(_spelt_as([name], _text_columns(manifest)) for name in names)


def passing_texts(source: Source, index: int, conditions: Collection[Where]) -> np.ndarray:
    """Of one segment, for conditions that are about texts."""
    names = {name for condition in conditions for name in condition.names}
    corpus = SegmentTables(source, index, names, with_words=False).corpus()
    columns, texts = Columns(corpus, None, "text"), np.arange(len(corpus.texts))
    return np.all([columns.passing(condition, text=texts) for condition in (None, *conditions)], axis=0)


def look_up(
    source: Source, plan: ModelPlan, unit: str, name: str, is_own: bool, dtype: np.dtype, items: np.ndarray
) -> np.ndarray:
    """A column of the unit itself, or else of its text, from the segments that hold these items."""
    firsts = first_items(plan, source.manifest(), unit)
    values = np.empty(len(items), dtype)
    for index, places in grouped_by_range(items, firsts):
        tables, rows = SegmentTables(source, index, [name], with_words=unit == "word"), items[places] - firsts[index]
        corpus, table = tables.corpus(), table_of(tables, plan, unit)
        if name == "text":
            values[places] = table["text"].to_numpy()[rows] + corpus.first_text
        elif is_own and (unit, name) == ("subword", STRING):
            values[places] = token_strings(corpus, table, rows)
        elif is_own:
            values[places] = values_at(corpus.lower if name == "lower" else table[name].array, rows)
        else:
            values[places] = values_at(corpus.texts[name].array, table["text"].to_numpy()[rows])
    return values


def table_of(tables: Tables, plan: ModelPlan, unit: str) -> pd.DataFrame:
    if unit == "text":
        return pd.DataFrame({"text": np.arange(len(tables.corpus().texts))})
    return tables.corpus().words if unit == "word" else tables.table(plan, "tokens")


def values_at(column: Any, rows: np.ndarray) -> np.ndarray:
    if not isinstance(column, pd.Categorical):
        return np.asarray(column)[rows]
    codes, categories = column.codes[rows], column.categories
    return (
        np.asarray(categories[codes], object) if len(codes) < len(categories) else np.asarray(categories, object)[codes]
    )


def _text_columns(manifest: Manifest) -> Collection[str]:
    return manifest.kinds.get("text_labels", ())


def _word_columns(manifest: Manifest) -> Collection[str]:
    return {*WORD_COLUMNS, "lower", *manifest.kinds.get("word_labels", ())} - {"text"}


def _spelt_as(names: Collection[str], known: Collection[str]) -> set[str]:
    spellings = {spelling for name in names for spelling in (name.lower(), column_name(name.lower()))}
    return {name for name in known if name.lower() in spellings}
