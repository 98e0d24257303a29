"""Which of a model's tokens make up each subword, word or text that passes a filter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import Corpus, column_name, overlapping_rows
from actstore.groups import Groups
from actstore.messages import unknown_choice
from actstore.models.edits import EDITED
from actstore.query.selecting.where import Column, Where, parse_where

UNITS = ("subword", "word", "text")
STRING = "string"  # a token's own characters, unless users have a column of that name


@dataclass(frozen=True)
class Units:
    items: np.ndarray  # row numbers in the table of tokens, words or texts
    groups: Groups  # each item's tokens


class Columns:
    """The columns that `where` can name, each belonging to texts, words, subwords or a table of spans."""

    def __init__(
        self, corpus: Corpus, tokens: pd.DataFrame | None, unit: str, spans: pd.DataFrame | None = None
    ) -> None:
        self._corpus = corpus
        self._tables: dict[str, Any] = {"text": corpus.texts, "word": corpus.words, "subword": tokens, "span": spans}
        levels = {
            "span": [] if spans is None else list(spans),
            "subword": [] if tokens is None else list(tokens),
            "word": [*corpus.words, "lower"],
            "text": list(corpus.texts),
        }
        # Where tables share a name, such as `start`, the unit's own wins.
        order = sorted(levels, key=lambda level: level == unit)
        self._level_of = {name: level for level in order for name in levels[level]} | {"text": "text"}
        self._spells_tokens = tokens is not None and STRING not in map(str.lower, self._level_of)
        self._level_of |= {STRING: "subword"} if self._spells_tokens else {}

    def resolve(self, name: str) -> tuple[str, str]:
        """A column's own spelling and its level. Letter case matters only where it tells columns apart."""
        matches = [known for known in self._level_of if known.lower() in (name.lower(), column_name(name.lower()))]
        if name not in self._level_of and len(matches) != 1:
            raise unknown_choice("column", name, self._level_of, "Text values need quotes, as in upos == 'VERB'.")
        name = name if name in self._level_of else matches[0]
        return name, self._level_of[name]

    def levels(self, where: Where | None) -> set[str]:
        return {self.resolve(name)[1] for name in sorted(where.names)} if where else set()

    def passing(self, where: Where | None, **rows: np.ndarray) -> np.ndarray:
        """Evaluate a filter on rows given by their `text`, `word` and `subword` numbers. Word -1 has no values."""
        if where is None:
            return np.ones(len(rows["text"]), bool)
        return where.evaluate({name: self.values(name, **rows) for name in sorted(where.names)}, self._in_store)

    def _in_store(self, name: str) -> pd.Index | None:
        """Return the values that a column of text has in the whole store, if the corpus is a part of one."""
        name, level = self.resolve(name)
        look_up = self._corpus.values_in_store
        if look_up is None or level not in ("word", "text"):
            return None
        if name == "lower":
            return pd.Index([form.lower() for form in look_up("word", "form").tolist()], "str").unique()
        return look_up(level, name)

    def values(self, name: str, **rows_by_level: np.ndarray) -> Column:
        name, level = self.resolve(name)
        rows = rows_by_level[level]
        if name == "text":
            return rows + self._corpus.first_text
        if name == STRING and self._spells_tokens:
            return pd.Categorical(token_strings(self._corpus, self._tables[level], rows))
        column = self._corpus.lower if name == "lower" else self._tables[level][name].array
        absent = rows < 0
        if not isinstance(column, pd.Categorical):
            values = np.asarray(column)[rows]
            return np.where(absent, np.nan, values) if absent.any() else values
        if absent.any():
            column = column if "" in column.categories else column.add_categories([""])
            return column.take(rows, allow_fill=True, fill_value="")
        return column[rows]


def select_units(corpus: Corpus, alignment: Alignment, unit: str, where: Where | None, pool: str = "mean") -> Units:
    """The units that pass `where`, with their passing tokens.

    Pooled units have only `poolable_tokens`, and of those may lack any that `pool` does not look at.
    """
    columns = Columns(corpus, alignment.tokens, unit)
    poolable = poolable_tokens(alignment.tokens, where)
    if unit == "word":
        return _select_words(corpus, alignment, columns, where, poolable, pool)
    passing = _passing_tokens(corpus, alignment, columns, where)
    if unit == "subword":
        items = np.flatnonzero(passing)
        return Units(items, Groups.of_singles(items))
    tokens = np.flatnonzero(passing & poolable)
    groups = Groups.of_sizes(np.bincount(alignment.tokens["text"].to_numpy()[tokens], None, len(corpus.texts)), tokens)
    whole_texts = columns.levels(where) <= {"text"}
    items = np.flatnonzero(columns.passing(where, text=np.arange(len(groups))) if whole_texts else groups.sizes)
    return Units(items, groups.take(items))


def poolable_tokens(tokens: pd.DataFrame, where: Where | None) -> np.ndarray:
    """No special token and none of a chat template's own, unless `where` names `special`."""
    if where and "special" in where.names:
        return np.ones(len(tokens), bool)
    ordinary = ~tokens["special"].to_numpy()
    return ordinary & (tokens["turn"].to_numpy() >= 0) if "turn" in tokens else ordinary


def token_strings(corpus: Corpus, tokens: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    """Empty for a token that covers none of the text, as a special one."""
    text, start, end = (tokens[name].to_numpy()[rows].tolist() for name in ("text", "start", "end"))
    distinct = list(dict.fromkeys(text))
    strings = dict(zip(distinct, corpus.texts["text"].iloc[distinct], strict=True))
    return np.array([strings[n][first:stop] for n, first, stop in zip(text, start, end, strict=True)], object)


def with_edited_tokens(corpus: Corpus, alignment: Alignment, filters: Sequence[str]) -> Alignment:
    """With a bit of the column `edited` for each filter, set where it selects the token."""
    bits = np.zeros(len(alignment.tokens), np.int64)
    for bit, where in enumerate(filters):
        bits[select_units(corpus, alignment, "subword", parse_where(where)).items] |= 1 << bit
    return Alignment(alignment.tokens.assign(**{EDITED: bits}), alignment.words) if filters else alignment


def tokens_of_ranges(
    corpus: Corpus, alignment: Alignment, where: Where | None, text: np.ndarray, start: np.ndarray, end: np.ndarray
) -> Groups:
    """For each range of characters, the tokens that overlap it and pass `where`."""
    tokens = alignment.tokens[["text", "start", "end"]]
    covering = np.flatnonzero(tokens["start"].to_numpy() < tokens["end"].to_numpy())
    runs = Groups.of_ranges(*overlapping_rows(tokens.iloc[covering], text, start, end))
    groups = Groups(runs.offsets, covering[runs.members])
    passing = _passing_tokens(corpus, alignment, Columns(corpus, alignment.tokens, "subword"), where)
    return groups.keep_members(passing[groups.members])


def _select_words(
    corpus: Corpus, alignment: Alignment, columns: Columns, where: Where | None, poolable: np.ndarray, pool: str
) -> Units:
    words, texts = np.arange(len(corpus.words)), corpus.words["text"].to_numpy()
    if "subword" not in columns.levels(where):
        items = np.flatnonzero(columns.passing(where, text=texts, word=words)) if where else words
        if pool in ("first", "last"):  # a word starts and ends with ordinary tokens
            first, stop = (
                alignment.words[name].to_numpy()[items if where else slice(None)] for name in alignment.words
            )
            return Units(items, Groups.of_singles(np.where(first < stop, first if pool == "first" else stop - 1, -1)))
        groups = alignment.tokens_of_words(items)
        return Units(items, groups.keep_members(poolable[groups.members]))
    groups = alignment.tokens_of_words(words)
    owners = groups.owners
    passing = columns.passing(where, text=texts[owners], word=owners, subword=groups.members)
    groups = groups.keep_members(passing & poolable[groups.members])
    items = np.flatnonzero(groups.sizes)
    return Units(items, groups.take(items))


def _passing_tokens(corpus: Corpus, alignment: Alignment, columns: Columns, where: Where | None) -> np.ndarray:
    texts = alignment.tokens["text"].to_numpy()
    tokens = np.arange(len(texts))
    if "word" not in columns.levels(where):
        return columns.passing(where, text=texts, subword=tokens)
    # A token can lie in several words or in none. It passes if it does with any of them.
    in_words = alignment.tokens_of_words(np.arange(len(corpus.words)))
    wordless = np.flatnonzero(np.bincount(in_words.members, None, len(tokens)) == 0)
    pair_tokens = np.concatenate([in_words.members, wordless])
    pair_words = np.concatenate([in_words.owners, np.full(len(wordless), -1)])
    passing = np.zeros(len(tokens), bool)
    passing[pair_tokens[columns.passing(where, text=texts[pair_tokens], word=pair_words, subword=pair_tokens)]] = True
    return passing
