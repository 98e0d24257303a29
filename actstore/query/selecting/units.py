"""Finds the subwords, words or texts that pass a filter, and the tokens that make up each of them.

A unit is a subword, a word or a text, and an item is a unit's row number in its table. Everything here works on a
corpus in memory, so extraction uses it as well as queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import GENERATED, LAST, Corpus, column_name, overlapping_rows
from actstore.groups import Groups
from actstore.messages import ActstoreError, unknown_choice
from actstore.models.edits import EDITED
from actstore.query.selecting.where import CHARACTERS, FROM_END, Column, Where, parse_where

UNITS = ("subword", "word", "text")
STRING = "string"  # the column of a token's own characters, unless users have a column of that name


@dataclass(frozen=True)
class Units:
    """Some subwords, words or texts, with their tokens."""

    items: np.ndarray  # row numbers in the table of tokens, words or texts
    groups: Groups  # each item's tokens


class Columns:
    """The columns that a filter can name.

    Each has a level, which is the table that it belongs to: `text`, `word`, `subword` or `span`. Four are computed:
    `text` is a text's number, `lower` a word's form in lower case, `string` a token's characters, and `last` whether
    a token is the last before any reply.
    """

    def __init__(
        self, corpus: Corpus, tokens: pd.DataFrame | None, unit: str, spans: pd.DataFrame | None = None
    ) -> None:
        """Gather the tables' columns. A name that several have, such as `start`, means that of the level `unit`."""
        self._corpus = corpus
        self._tables: dict[str, Any] = {"text": corpus.texts, "word": corpus.words, "subword": tokens, "span": spans}
        names_by_level = {
            "span": [] if spans is None else list(spans),
            "subword": [] if tokens is None else [name for name in tokens if name != FROM_END],
            "word": [*corpus.words, "lower"],
            "text": list(corpus.texts),
        }
        self._level_of: dict[str, str] = {}
        for level in sorted(names_by_level, key=lambda level: level == unit):  # the unit's own comes last, and wins
            self._level_of.update(dict.fromkeys(names_by_level[level], level))
        self._level_of["text"] = "text"
        taken = set(map(str.lower, self._level_of))
        self._computed_for_tokens = [] if tokens is None else [name for name in (STRING, LAST) if name not in taken]
        self._level_of.update(dict.fromkeys(self._computed_for_tokens, "subword"))

    def resolve(self, name: str) -> tuple[str, str]:
        """Return a column's own spelling and its level. Letter case matters only where it tells columns apart."""
        if name in self._level_of:
            return name, self._level_of[name]
        spellings = (name.lower(), column_name(name.lower()))
        matches = [known for known in self._level_of if known.lower() in spellings]
        if len(matches) != 1:
            raise unknown_choice("column", name, self._level_of, "Text values need quotes, as in upos == 'VERB'.")
        return matches[0], self._level_of[matches[0]]

    def levels(self, where: Where | None) -> set[str]:
        """Return the levels of the columns that a filter names."""
        if where is None:
            return set()
        return {self.resolve(name)[1] for name in sorted(where.names)}

    def passing(self, where: Where | None, **rows_by_level: np.ndarray) -> np.ndarray:
        """Return a mask of the cases that pass a filter.

        Each keyword is a level, and gives every case's row number in that level's table. `text` is always needed.
        """
        if where is None:
            return np.ones(len(rows_by_level["text"]), bool)
        columns = {name: self.values(name, **rows_by_level) for name in sorted(where.names)}
        if where.counts_from_end and self.resolve("position")[1] == "subword":
            columns[FROM_END] = positions_from_end(self._tables["subword"])[rows_by_level["subword"]]
        if where.searches_text:
            columns[CHARACTERS] = pd.Categorical(self._corpus.texts["text"])[rows_by_level["text"]]
        return where.evaluate(columns, self._values_in_store)

    def _values_in_store(self, name: str) -> pd.Index | None:
        """Return the values that a column of text has in the whole store, or None if they cannot be looked up."""
        name, level = self.resolve(name)
        look_up = self._corpus.values_in_store
        if look_up is None or level not in ("word", "text"):
            return None
        if name == "lower":
            return pd.Index([form.lower() for form in look_up("word", "form").tolist()], "str").unique()
        return look_up(level, name)

    def values(self, name: str, **rows_by_level: np.ndarray) -> Column:
        """Return a column's values at the row numbers that are given for its level.

        Row -1, such as the word of a token that lies in no word, gives NaN or empty text.
        """
        name, level = self.resolve(name)
        rows = rows_by_level[level]
        if name == "text":
            return rows + self._corpus.first_text
        if name == LAST and name in self._computed_for_tokens:
            return last_given_tokens(self._tables[level])[rows]
        if name == STRING and name in self._computed_for_tokens:
            return pd.Categorical(token_strings(self._corpus, self._tables[level], rows))
        column = self._corpus.lower if name == "lower" else self._tables[level][name].array
        absent = rows < 0
        if not isinstance(column, pd.Categorical):
            values = np.asarray(column)[rows]
            return np.where(absent, np.nan, values) if absent.any() else values
        if not absent.any():
            return column[rows]
        if "" not in column.categories:
            column = column.add_categories([""])
        return column.take(rows, allow_fill=True, fill_value="")


def select_units(corpus: Corpus, alignment: Alignment, unit: str, where: Where | None, pool: str = "mean") -> Units:
    """Return the subwords, words or texts that pass `where`, each with those of its tokens that pass.

    Words and texts get only `poolable_tokens`. If `pool` is `first` or `last`, a word may get only that one token.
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
    tokens_per_text = np.bincount(alignment.tokens["text"].to_numpy()[tokens], minlength=len(corpus.texts))
    groups = Groups.of_sizes(tokens_per_text, tokens)
    if columns.levels(where) <= {"text"}:  # a text then passes or fails as a whole, even if it has no token
        items = np.flatnonzero(columns.passing(where, text=np.arange(len(groups))))
    else:
        items = np.flatnonzero(groups.sizes)
    return Units(items, groups.take(items))


def poolable_tokens(tokens: pd.DataFrame, where: Where | None) -> np.ndarray:
    """Return a mask of the tokens that pooling may use.

    Special tokens and those that a chat template adds are left out, unless `where` names the column `special`.
    """
    if where and "special" in where.names:
        return np.ones(len(tokens), bool)
    ordinary = ~tokens["special"].to_numpy()
    if "turn" not in tokens:
        return ordinary
    is_in_message = tokens["turn"].to_numpy() >= 0
    return ordinary & is_in_message


def token_strings(corpus: Corpus, tokens: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    """Return the characters of the text that each of some tokens covers. A special token covers none."""
    texts = tokens["text"].to_numpy()[rows].tolist()
    starts = tokens["start"].to_numpy()[rows].tolist()
    ends = tokens["end"].to_numpy()[rows].tolist()
    distinct = list(dict.fromkeys(texts))
    strings = dict(zip(distinct, corpus.texts["text"].iloc[distinct], strict=True))
    return np.array([strings[text][start:end] for text, start, end in zip(texts, starts, ends, strict=True)], object)


def last_given_tokens(tokens: pd.DataFrame) -> np.ndarray:
    """Return a mask of each text's last token that is not generated. Its prediction is a reply's first token."""
    given = np.flatnonzero(~tokens[GENERATED].to_numpy()) if GENERATED in tokens else np.arange(len(tokens))
    ends_text = np.diff(tokens["text"].to_numpy()[given], append=-1) != 0
    is_last = np.zeros(len(tokens), bool)
    is_last[given[ends_text]] = True
    return is_last


def positions_from_end(tokens: pd.DataFrame) -> np.ndarray:
    """Return each token's position counted from the end of its text, whose last token has -1.

    A table that has tokens beyond its texts' ends, such as those of answers, brings these positions as a column.
    """
    if FROM_END in tokens:
        return tokens[FROM_END].to_numpy()
    texts = tokens["text"].to_numpy()
    return np.arange(len(tokens)) - np.searchsorted(texts, texts, side="right")


def with_edited_tokens(corpus: Corpus, alignment: Alignment, filters: Sequence[str]) -> Alignment:
    """Add the token column `edited`, whose bit `i` is set if `filters[i]` selects the token. No filters add nothing."""
    if not filters:
        return alignment
    bits = np.zeros(len(alignment.tokens), np.int64)
    filtered = alignment
    if GENERATED not in alignment.tokens and GENERATED not in corpus.texts:  # so that one edit suits any texts
        filtered = Alignment(alignment.tokens.assign(**{GENERATED: False}), alignment.words)
    for bit, where in enumerate(filters):
        selected = select_units(corpus, filtered, "subword", parse_where(where)).items
        bits[selected] |= 1 << bit
    return Alignment(alignment.tokens.assign(**{EDITED: bits}), alignment.words)


def require_known_names(filters: Sequence[str], known: set[str], occasion: str) -> set[str]:
    """Return the names in some edits' filters, in lower case. Refuse any but these columns, in any letter case."""
    names = set()
    for where in map(parse_where, filters):
        names |= {name.lower() for name in where.names} if where else set()
    unknown = sorted(names - {name.lower() for name in known})
    if unknown:
        listed = ", ".join(sorted(known))
        raise ActstoreError(f"{occasion}, an edit's filter cannot name {unknown[0]}. It can name: {listed}.")
    return names


def tokens_of_ranges(
    corpus: Corpus, alignment: Alignment, where: Where | None, text: np.ndarray, start: np.ndarray, end: np.ndarray
) -> Groups:
    """Return, for each range of characters in a text, the tokens that overlap it and pass `where`."""
    tokens = alignment.tokens[["text", "start", "end"]]
    non_empty = np.flatnonzero(tokens["start"].to_numpy() < tokens["end"].to_numpy())
    firsts, stops = overlapping_rows(tokens.iloc[non_empty], text, start, end)
    overlapping = Groups.of_ranges(firsts, stops)  # as positions in `non_empty`
    groups = Groups(overlapping.offsets, non_empty[overlapping.members])
    passing = _passing_tokens(corpus, alignment, Columns(corpus, alignment.tokens, "subword"), where)
    return groups.keep_members(passing[groups.members])


def _select_words(
    corpus: Corpus, alignment: Alignment, columns: Columns, where: Where | None, poolable: np.ndarray, pool: str
) -> Units:
    """Return the words that pass, with their tokens. If the filter names a token's column, one token must pass."""
    words = np.arange(len(corpus.words))
    texts = corpus.words["text"].to_numpy()
    if "subword" in columns.levels(where):
        groups = alignment.tokens_of_words(words)
        word_of_token = groups.owners
        passing = columns.passing(where, text=texts[word_of_token], word=word_of_token, subword=groups.members)
        groups = groups.keep_members(passing & poolable[groups.members])
        items = np.flatnonzero(groups.sizes)
        return Units(items, groups.take(items))

    items = np.flatnonzero(columns.passing(where, text=texts, word=words)) if where else words
    if pool in ("first", "last"):
        # A word starts and ends with ordinary tokens, so `poolable` need not be consulted.
        rows = items if where else slice(None)
        first = alignment.words["first_token"].to_numpy()[rows]
        stop = alignment.words["stop_token"].to_numpy()[rows]
        picked = first if pool == "first" else stop - 1
        return Units(items, Groups.of_singles(np.where(first < stop, picked, -1)))
    groups = alignment.tokens_of_words(items)
    return Units(items, groups.keep_members(poolable[groups.members]))


def _passing_tokens(corpus: Corpus, alignment: Alignment, columns: Columns, where: Where | None) -> np.ndarray:
    """Return a mask of the tokens that pass a filter, which may also name columns of their words and texts."""
    texts = alignment.tokens["text"].to_numpy()
    tokens = np.arange(len(texts))
    if "word" not in columns.levels(where):
        return columns.passing(where, text=texts, subword=tokens)
    # A token can lie in several words or in none. So every (token, word) pair is tested, with -1 for no word, and a
    # token passes if any of its pairs does.
    in_words = alignment.tokens_of_words(np.arange(len(corpus.words)))
    wordless = np.flatnonzero(np.bincount(in_words.members, minlength=len(tokens)) == 0)
    pair_tokens = np.concatenate([in_words.members, wordless])
    pair_words = np.concatenate([in_words.owners, np.full(len(wordless), -1)])
    pair_passes = columns.passing(where, text=texts[pair_tokens], word=pair_words, subword=pair_tokens)
    passing = np.zeros(len(tokens), bool)
    passing[pair_tokens[pair_passes]] = True
    return passing
