"""Defines `Corpus`: texts, the words and spans in them, and annotations of all three.

This module also has the names of the columns and tables that mean something to actstore, and the functions that all
packages use on a corpus's tables. In those, a column of strings is categorical, and `""` means no value.
"""

from __future__ import annotations

import ast
import hashlib
import json
import keyword
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

TEXT_COLUMNS = ["text"]
WORD_COLUMNS = ["text", "start", "end", "form"]
TOKEN_COLUMNS = ["text", "position", "token_id", "special", "start", "end"]
CHAT_COLUMNS = ["role", "turn", "last_turn"]
MESSAGE_PART = "message_part"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # chat templates differ in what they call it
RANGE_COLUMNS = ["text", "start", "end", "start2", "end2"]

# These span tables are not named after a task.
TARGET_WORDS = "target_words"  # the rows of a user's table, where each labels one word
TARGET_SPANS = "target_spans"  # the rows of a user's table, where each labels a range of characters or two
TURNS = "turns"  # the messages of chats
TEMPLATE_OPTIONS = "template_options"  # the column of `TURNS` that holds a chat's own options, on its first message
PAIRS = "sentence_pairs"  # the two sentences of each text that is a pair
# For each text, the ids of its `prompt` and `reply` as numbers with spaces between, and the reply's range.
TOKEN_IDS = "token_ids"
MODEL_INPUT_TABLES = (TURNS, PAIRS, TOKEN_IDS)  # the span tables that say how a model reads a text, and label nothing
EDGES = "edges"  # from edge-probing files, which do not name their task

REPLY_ID = "reply_id"
PROMPT_ID = "prompt_id"
GENERATED = "generated"
LAST = "last"  # marks the last token that a model is given: that of a text, or of a prompt before its reply
# Which file, row and column of users' tables a text came from, where that tells texts apart.
SOURCE_FILE = "source_file"
SOURCE_FOLDER = "source_folder"
SOURCE_ROW = "source_row"
SOURCE_COLUMN = "source_column"
SOURCE_STORE = "source_store"  # which store a text came from, where several were joined
SOURCE_ADDITION = "source_addition"  # the number of the extraction or append that brought a text. It is never stored

# A cell with leading zeros, or with more digits than a float holds, is taken for a code and not a number.
NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")
_AXES = ["model", "layer", "token", "dim", "head", "step", "revision"]
_BOOKKEEPING = ["lower", "sentence"]
_RESERVED = {*_AXES, *_BOOKKEEPING, *WORD_COLUMNS, *TOKEN_COLUMNS, *RANGE_COLUMNS}
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "dev": "dev",
    "val": "dev",
    "valid": "dev",
    "validation": "dev",
    "development": "dev",
    "testa": "dev",
    "test": "test",
    "testb": "test",
}


@dataclass(frozen=True, eq=False)
class Corpus:
    """Texts, words and named tables of spans, each with its annotations as further columns.

    `texts.text` is the string. Elsewhere `text` is a row number of `texts`, and `start` and `end` count its characters.
    String annotations are categorical, with `""` where there is no value.
    """

    name: str
    texts: pd.DataFrame
    words: pd.DataFrame
    spans: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    first_text: int = 0  # for a segment of a store's corpus, the number of its first text in the whole store
    # For a part of a store's corpus: given `word` or `text` and a column of strings, its values in the whole store.
    values_in_store: Callable[[str, str], pd.Index] | None = None

    @cached_property
    def identity(self) -> str:
        """Return a hash of what a model reads. Annotations can change without changing it."""
        string_columns = [self.texts["text"], self.words["form"]]
        range_tables = [self.words]
        if TURNS in self.spans:
            string_columns.append(self.spans[TURNS]["role"])
            range_tables.append(self.spans[TURNS])
            options = self.spans[TURNS].get(TEMPLATE_OPTIONS)
            if options is not None and options.ne("").any():
                string_columns.append(options)

        digest = hashlib.sha256(f"{len(self.texts)},{len(self.words)}".encode())
        for strings in string_columns:
            for first in range(0, len(strings), 100_000):
                block = strings.iloc[first : first + 100_000].tolist()
                digest.update(("\0".join(block) + "\0").encode())
        for table in range_tables:
            for column in ("text", "start", "end"):
                digest.update(table[column].to_numpy("<i4").tobytes())
        if PAIRS in self.spans:
            digest.update(self.spans[PAIRS][RANGE_COLUMNS].to_numpy("<i4").tobytes())
        if TOKEN_IDS in self.spans:
            for column in ("prompt", "reply"):
                digest.update("\0".join(self.spans[TOKEN_IDS][column].tolist()).encode())
        return digest.hexdigest()[:32]

    @cached_property
    def lower(self) -> pd.Categorical:
        """Return each word's form in lower case, which is its word type."""
        return map_categories(self.words["form"].array, str.lower)

    @property
    def sentence_of_word(self) -> np.ndarray:
        """Return the number of each word's sentence. That is its text's number, unless texts are whole documents."""
        return self.words["sentence" if "sentence" in self.words else "text"].to_numpy()

    def sentences(self) -> pd.DataFrame:
        """Return a row for each sentence.

        It has the sentence's `text`, `split`, `sent_id` and `document`. Its words are those from `first` up to `stop`.
        """
        first = np.flatnonzero(np.diff(self.sentence_of_word, prepend=-1))
        stop = np.append(first, len(self.words))[1:]
        text = self.words["text"].to_numpy()[first]
        table = pd.DataFrame({"text": text, "first": first, "stop": stop})
        for name in ("split", "sent_id", "document"):
            if name in self.words:
                table[name] = np.asarray(as_strings(self.words[name].array[first]), object)
            elif name in self.texts:
                table[name] = np.asarray(as_strings(self.texts[name].array[text]), object)
            else:
                table[name] = ""
        return table

    def with_spans(self, name: str, table: pd.DataFrame) -> Corpus:
        """Return the corpus with these spans in the named table. They replace those it has in the same sentences."""

        def sentence_of_span(spans: pd.DataFrame) -> np.ndarray:
            first_word, _ = self.words_in(spans["text"], spans["start"], spans["end"])
            return self.sentence_of_word[first_word.clip(max=len(self.words) - 1)]

        if name in self.spans:
            old = self.spans[name]
            is_replaced = np.isin(sentence_of_span(old), sentence_of_span(table))
            table = stack_tables([old[~is_replaced], table])
        table = table.sort_values("text", kind="stable", ignore_index=True)
        return replace(self, spans={**self.spans, name: table})

    def words_in(self, text: Any, start: Any, end: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each range of characters, the first word that overlaps it and the word after the last."""
        return overlapping_rows(self.words, text, start, end)

    def span_of_words(self, first: Any, last: Any) -> pd.DataFrame:
        """Return the `text`, `start` and `end` of the ranges from each first word to each last word, inclusive."""
        text, start, end = (self.words[name].to_numpy() for name in ("text", "start", "end"))
        return pd.DataFrame({"text": text[first], "start": start[first], "end": end[last]})

    def keep_texts(self, keep: np.ndarray) -> Corpus:
        """Return the corpus of the texts where the mask `keep` is true, numbered from 0 again."""
        new_numbers = (np.cumsum(keep) - 1).astype(np.int32)

        def rows_of_kept_texts(table: pd.DataFrame) -> pd.DataFrame:
            table = table[keep[table["text"].to_numpy()]].reset_index(drop=True)
            return table.assign(text=new_numbers[table["text"].to_numpy()])

        texts = self.texts[keep].reset_index(drop=True)
        spans = {name: rows_of_kept_texts(table) for name, table in self.spans.items()}
        return replace(self, texts=texts, words=rows_of_kept_texts(self.words), spans=spans)

    def texts_between(self, first: int, stop: int) -> Corpus:
        """Return the corpus of the texts from `first` up to `stop`. This is quicker than `keep_texts`."""

        def rows_of_kept_texts(table: pd.DataFrame) -> pd.DataFrame:
            table = table[table["text"].between(first, stop - 1)].reset_index(drop=True)
            return shifted(table, text=-first)

        if (first, stop) == (0, len(self.texts)):
            return self
        texts = self.texts.iloc[first:stop].reset_index(drop=True)
        spans = {name: rows_of_kept_texts(table) for name, table in self.spans.items()}
        return Corpus(self.name, texts, rows_of_kept_texts(self.words), spans).without_unused_values()

    def without_unused_values(self) -> Corpus:
        """Return the corpus without the categories that no row of their column has."""

        def trimmed(table: pd.DataFrame) -> pd.DataFrame:
            categorical = table.select_dtypes("category").items()
            return with_columns(table, {name: column.array.remove_unused_categories() for name, column in categorical})

        spans = {name: trimmed(table) for name, table in self.spans.items()}
        return replace(self, texts=trimmed(self.texts), words=trimmed(self.words), spans=spans)


def concatenate(name: str, parts: Sequence[Corpus]) -> Corpus:
    """Put corpora end to end as one, whose texts are numbered straight through."""
    first_texts = np.cumsum([0, *(len(part.texts) for part in parts[:-1])]).tolist()

    def stack_renumbered(tables: list[pd.DataFrame | None]) -> pd.DataFrame:
        """Stack a table of each part, which is None if the part lacks it, and renumber the texts that rows point at."""
        tables_and_firsts = zip(tables, first_texts, strict=True)
        return stack_tables([shifted(table, text=first) for table, first in tables_and_firsts if table is not None])

    spans = {}
    for span_name in dict.fromkeys(span_name for part in parts for span_name in part.spans):
        spans[span_name] = stack_renumbered([part.spans.get(span_name) for part in parts])
    texts = stack_tables([part.texts for part in parts])
    words = stack_renumbered([part.words for part in parts])
    return Corpus(name, texts, words, spans)


def shifted(table: pd.DataFrame, **by: int) -> pd.DataFrame:
    """Add a number to each named column, as in `shifted(words, text=10)`. Columns that the table lacks are ignored."""
    return table.assign(**{name: table[name] + shift for name, shift in by.items() if shift and name in table})


def overlapping_rows(table: pd.DataFrame, text: Any, start: Any, end: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each range of characters, the first row of `table` that overlaps it and the row after the last.

    The table has `text`, `start` and `end`, and its rows are in the corpus's order. The two numbers are equal where
    no row overlaps.
    """

    def position(text: Any, offset: Any) -> np.ndarray:
        """Pack a text's number and an offset in it into one integer that sorts in the corpus's order."""
        return (np.asarray(text, np.int64) << 32) + np.asarray(offset, np.int64)

    # The words of a multiword token can share one range, so offsets need not rise. A binary search needs them to.
    ends = np.maximum.accumulate(position(table["text"], table["end"]))
    starts = np.minimum.accumulate(position(table["text"], table["start"])[::-1])[::-1]
    first = np.searchsorted(ends, position(text, start), side="right")
    stop = np.searchsorted(starts, position(text, end), side="left")
    return first, np.maximum(first, stop)


def map_categories(values: pd.Categorical, convert: Callable[[Any], str]) -> pd.Categorical:
    """Convert each value to a string, with one call for each distinct value. A missing value becomes `""`."""
    converted = [convert(value) for value in values.categories.tolist()]
    if (values.codes < 0).any():
        converted.append("")  # a missing value has the code -1, which picks this last entry
    new_codes, categories = pd.factorize(pd.Index(converted, dtype="str"))
    return pd.Categorical.from_codes(new_codes.astype(np.int32)[values.codes], categories, validate=False)


def repeated(value: str, count: int) -> pd.Categorical:
    """Return a categorical column that has one value `count` times."""
    return pd.Categorical.from_codes(np.zeros(count, np.int8), [value])


def spell_number(number: Any) -> str:
    """Write a number or a boolean as a string. A whole number gets no decimal point, so 2.0 becomes `2`."""
    if isinstance(number, bool | np.bool_):
        return str(number)
    return str(int(number)) if float(number).is_integer() else repr(float(number))


def strays_among_numbers(values: Sequence[str]) -> list[str]:
    """Given a column's distinct values, return those that are not numbers, such as `NA`, if most of them are.

    The list is empty if the column is not mostly numbers, or if it holds codes such as `007`.
    """
    filled = [value for value in values if value]
    strays = [value for value in filled if not NUMBER.fullmatch(value)]
    are_mostly_numbers = 2 * len(strays) < len(filled)
    are_codes = any(value.isdecimal() for value in strays)
    return strays if are_mostly_numbers and not are_codes else []


def with_columns(table: pd.DataFrame, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return the table with these columns added or replaced. Unlike `assign`, this adds any number in one step."""
    if not columns:
        return table
    existing = {name: column.array if column.dtype == "category" else column for name, column in table.items()}
    return pd.DataFrame({**existing, **columns}, table.index)


def spell_set(members: Iterable[str]) -> str:
    """Write a set of labels as one string: a sorted JSON list."""
    return json.dumps(sorted(set(members)), ensure_ascii=False)


def parse_set(label: str) -> list[str] | None:
    """Return the members of a label that is a list of strings in JSON or Python syntax, or None for any other label."""
    if not (label.startswith("[") and label.endswith("]")) or label.count("[") > 100:
        return None
    try:
        members = ast.literal_eval(label) if label.startswith("['") else json.loads(label)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    is_list_of_strings = isinstance(members, list) and all(isinstance(member, str) for member in members)
    return members if is_list_of_strings else None


def as_strings(column: Any) -> pd.Categorical:
    """Convert an array of numbers or booleans to categorical strings. A categorical is returned as it is."""
    if isinstance(column, pd.Categorical):
        return column
    return map_categories(pd.Categorical(np.asarray(column)), spell_number)


def column_name(name: str) -> str:
    """Turn a name into an identifier that a `where` filter can use. One that is reserved gets `col_` in front."""
    cleaned = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name)).strip("_")
    if cleaned in _RESERVED or keyword.iskeyword(cleaned) or not cleaned.isidentifier():
        return f"col_{cleaned}"
    return cleaned


def split_name(name: str) -> str:
    """Return the standard name of a split, such as `dev` for `Validation`. An unknown name is only stripped."""
    return SPLIT_NAMES.get(name.strip().lower(), name.strip())


def split_in(name: str) -> str | None:
    """Return the split that a file's name has as one of its words, None if it has none, and "" if it has several."""
    splits = {SPLIT_NAMES[part] for part in re.split(r"[\W_]+", name.lower()) if part in SPLIT_NAMES}
    if not splits:
        return None
    return splits.pop() if len(splits) == 1 else ""


def stack_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Put tables one below the other. Where a table lacks a column, its rows get `""` or NaN.

    A column that is categorical in any of the tables is categorical in the result.
    """
    columns: dict[str, Any] = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        if any(name in table and isinstance(table[name].dtype, pd.CategoricalDtype) for table in tables):
            pieces = [as_strings(table[name].array) if name in table else repeated("", len(table)) for table in tables]
            pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
            columns[name] = union_categoricals(pieces) if len(pieces) > 1 else pieces[0]
        else:
            pieces = [table[name] if name in table else np.full(len(table), np.nan) for table in tables]
            columns[name] = np.concatenate(pieces)
    return pd.DataFrame(columns, copy=False)


def same_values(one: pd.DataFrame, other: pd.DataFrame) -> bool:
    """Tell whether two tables have the same columns and values, even if their types or unused categories differ."""
    if list(one) != list(other):
        return False
    return all(np.array_equal(one[name].to_numpy(), other[name].to_numpy()) for name in one)


def digest_of(*columns: Any) -> str:
    """Hash the values of some columns. A column that is too long to hold can be an iterator of its pieces."""
    digest = hashlib.sha256()
    for column in columns:
        pieces = column if isinstance(column, Iterator) else [column]
        for piece in map(pd.Series, pieces):
            if pd.api.types.is_integer_dtype(piece):
                piece = piece.astype(np.int64)  # so that the hash does not depend on the integers' width
            digest.update(pd.util.hash_pandas_object(piece, index=False).to_numpy("<u8").tobytes())
    return digest.hexdigest()[:32]


def hashes_of(strings: pd.Series) -> np.ndarray:
    """Return a 64-bit hash of each string, to find identical ones without holding them all."""
    return pd.util.hash_pandas_object(strings, index=False, categorize=False).to_numpy()
