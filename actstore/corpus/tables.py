"""The corpus: texts, the words and spans in them, and annotations of all three."""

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
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # as templates name it
RANGE_COLUMNS = ["text", "start", "end", "start2", "end2"]
# Span tables that are not named after a task: the rows of a user's table, and the messages of chats.
TARGET_WORDS, TARGET_SPANS, TURNS = "target_words", "target_spans", "turns"
PAIRS = "sentence_pairs"  # the two sentences of each text that is a pair
# For each text, the ids of its `prompt` and `reply` as numbers with spaces between, and the reply's range.
TOKEN_IDS = "token_ids"
MODEL_INPUT_TABLES = (TURNS, PAIRS, TOKEN_IDS)  # the span tables that say how a model reads a text, and label nothing
REPLY_ID, PROMPT_ID, GENERATED = "reply_id", "prompt_id", "generated"
# Which file, row and column of users' tables a text came from, where that tells texts apart.
SOURCE_FILE, SOURCE_FOLDER, SOURCE_ROW, SOURCE_COLUMN = "source_file", "source_folder", "source_row", "source_column"
SOURCE_STORE = "source_store"  # of stores that were joined
SOURCE_ADDITION = "source_addition"  # the number of the extraction or append that brought a text. It is never stored
# No leading zeros, and no more digits than a float holds: such cells are codes.
NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")
EDGES = "edges"  # from edge-probing files, which do not name their task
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
    first_text: int = 0  # the number that users know its first text by, where it is a segment of a store's corpus
    # For a part of a store's corpus: given `word` or `text` and a column of text, its values in the whole store.
    values_in_store: Callable[[str, str], pd.Index] | None = None

    @cached_property
    def identity(self) -> str:
        """A hash of what a model reads: annotations can change without changing it."""
        digest = hashlib.sha256(f"{len(self.texts)},{len(self.words)}".encode())
        turns = [self.spans[TURNS]] if TURNS in self.spans else []
        for strings in (self.texts["text"], self.words["form"], *(table["role"] for table in turns)):
            for first in range(0, len(strings), 100_000):
                digest.update(("\0".join(strings.iloc[first : first + 100_000].tolist()) + "\0").encode())
        for table in (self.words, *turns):
            for column in ("text", "start", "end"):
                digest.update(table[column].to_numpy("<i4").tobytes())
        if PAIRS in self.spans:
            digest.update(self.spans[PAIRS][RANGE_COLUMNS].to_numpy("<i4").tobytes())
        for name in ("prompt", "reply") if TOKEN_IDS in self.spans else ():
            digest.update("\0".join(self.spans[TOKEN_IDS][name].tolist()).encode())
        return digest.hexdigest()[:32]

    @cached_property
    def lower(self) -> pd.Categorical:
        """Each word's form in lower case: its word type."""
        return map_categories(self.words["form"].array, str.lower)

    @property
    def sentence_of_word(self) -> np.ndarray:
        """A rising number per sentence: the text's own, unless texts are whole documents."""
        return self.words["sentence" if "sentence" in self.words else "text"].to_numpy()

    def sentences(self) -> pd.DataFrame:
        """A row per sentence: its words from `first` to `stop`, and its `split`, `sent_id` and `document`."""
        first = np.flatnonzero(np.diff(self.sentence_of_word, prepend=-1))
        text = self.words["text"].to_numpy()[first]
        table = pd.DataFrame({"text": text, "first": first, "stop": np.append(first, len(self.words))[1:]})
        for name in ("split", "sent_id", "document"):
            if name in self.words:
                table[name] = np.asarray(as_strings(self.words[name].array[first]), object)
            elif name in self.texts:
                table[name] = np.asarray(as_strings(self.texts[name].array[text]), object)
            else:
                table[name] = ""
        return table

    def with_spans(self, name: str, table: pd.DataFrame) -> Corpus:
        """With these spans in place of those that the table of that name has in the same sentences."""

        def sentence(spans: pd.DataFrame) -> np.ndarray:
            first, _ = self.words_in(spans["text"], spans["start"], spans["end"])
            return self.sentence_of_word[first.clip(max=len(self.words) - 1)]

        if name in self.spans:
            table = stack_tables([self.spans[name][~np.isin(sentence(self.spans[name]), sentence(table))], table])
        return replace(self, spans={**self.spans, name: table.sort_values("text", kind="stable", ignore_index=True)})

    def words_in(self, text: Any, start: Any, end: Any) -> tuple[np.ndarray, np.ndarray]:
        """For each range, the first word that overlaps it and the one after the last."""
        return overlapping_rows(self.words, text, start, end)

    def span_of_words(self, first: Any, last: Any) -> pd.DataFrame:
        """`text`, `start` and `end` of the ranges from each first word to each last."""
        text, start, end = (self.words[name].to_numpy() for name in ("text", "start", "end"))
        return pd.DataFrame({"text": text[first], "start": start[first], "end": end[last]})

    def keep_texts(self, keep: np.ndarray) -> Corpus:
        """The corpus of the texts where `keep` is true, numbered anew."""
        renumbered = (np.cumsum(keep) - 1).astype(np.int32)

        def kept(table: pd.DataFrame) -> pd.DataFrame:
            table = table[keep[table["text"].to_numpy()]].reset_index(drop=True)
            return table.assign(text=renumbered[table["text"].to_numpy()])

        spans = {name: kept(table) for name, table in self.spans.items()}
        return replace(self, texts=self.texts[keep].reset_index(drop=True), words=kept(self.words), spans=spans)

    def texts_between(self, first: int, stop: int) -> Corpus:
        """Like `keep_texts`, but at the cost of those texts alone."""

        def kept(table: pd.DataFrame) -> pd.DataFrame:
            return shifted(table[table["text"].between(first, stop - 1)].reset_index(drop=True), text=-first)

        if (first, stop) == (0, len(self.texts)):
            return self
        texts, spans = self.texts.iloc[first:stop], {name: kept(table) for name, table in self.spans.items()}
        return Corpus(self.name, texts.reset_index(drop=True), kept(self.words), spans).without_unused_values()

    def without_unused_values(self) -> Corpus:
        def trimmed(table: pd.DataFrame) -> pd.DataFrame:
            categorical = table.select_dtypes("category").items()
            return with_columns(table, {name: column.array.remove_unused_categories() for name, column in categorical})

        spans = {name: trimmed(table) for name, table in self.spans.items()}
        return replace(self, texts=trimmed(self.texts), words=trimmed(self.words), spans=spans)


def concatenate(name: str, parts: Sequence[Corpus]) -> Corpus:
    first_texts = np.cumsum([0, *(len(part.texts) for part in parts[:-1])]).tolist()

    def joined(tables: list[pd.DataFrame | None]) -> pd.DataFrame:
        pairs = zip(tables, first_texts, strict=True)
        return stack_tables([shifted(table, text=first) for table, first in pairs if table is not None])

    span_names = dict.fromkeys(name for part in parts for name in part.spans)
    spans = {name: joined([part.spans.get(name) for part in parts]) for name in span_names}
    return Corpus(name, stack_tables([part.texts for part in parts]), joined([part.words for part in parts]), spans)


def shifted(table: pd.DataFrame, **by: int) -> pd.DataFrame:
    """With these numbers added to those of its columns that it has."""
    return table.assign(**{name: table[name] + shift for name, shift in by.items() if shift and name in table})


def overlapping_rows(table: pd.DataFrame, text: Any, start: Any, end: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each range, the run of a table's rows, which are in corpus order, that overlap it."""

    def place(text: Any, offset: Any) -> np.ndarray:
        return (np.asarray(text, np.int64) << 32) + np.asarray(offset, np.int64)

    # The words of a multiword token can share one range, so their pieces need not rise.
    ends = np.maximum.accumulate(place(table["text"], table["end"]))
    starts = np.minimum.accumulate(place(table["text"], table["start"])[::-1])[::-1]
    first = np.searchsorted(ends, place(text, start), side="right")
    return first, np.maximum(first, np.searchsorted(starts, place(text, end), side="left"))


def map_categories(values: pd.Categorical, convert: Callable[[Any], str]) -> pd.Categorical:
    """Apply `convert` once per distinct value. A missing value becomes the empty string."""
    spelt = [convert(value) for value in values.categories.tolist()]
    if (values.codes < 0).any():
        spelt.append("")
    codes, categories = pd.factorize(pd.Index(spelt, dtype="str"))
    return pd.Categorical.from_codes(codes.astype(np.int32)[values.codes], categories, validate=False)


def repeated(value: str, count: int) -> pd.Categorical:
    return pd.Categorical.from_codes(np.zeros(count, np.int8), [value])


def spell_number(number: Any) -> str:
    if isinstance(number, bool | np.bool_):
        return str(number)
    return str(int(number)) if float(number).is_integer() else repr(float(number))


def strays_among_numbers(values: Sequence[str]) -> list[str]:
    """Of a column's distinct values, the few that are no numbers, such as `NA`, where most are."""
    strays = [value for value in values if value and not NUMBER.fullmatch(value)]
    are_codes = any(value.isdecimal() for value in strays)
    return strays if 2 * len(strays) < len(list(filter(None, values))) and not are_codes else []


def with_columns(table: pd.DataFrame, columns: Mapping[str, Any]) -> pd.DataFrame:
    """`assign`, in one step however many there are."""
    kept = {name: column.array if column.dtype == "category" else column for name, column in table.items()}
    return pd.DataFrame({**kept, **columns}, table.index) if columns else table


def spell_set(members: Iterable[str]) -> str:
    return json.dumps(sorted(set(members)), ensure_ascii=False)


def parse_set(label: str) -> list[str] | None:
    """The members of a label that is spelt as a list of strings, as JSON or Python would."""
    if not (label.startswith("[") and label.endswith("]")) or label.count("[") > 100:
        return None
    try:
        members = ast.literal_eval(label) if label.startswith("['") else json.loads(label)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return members if isinstance(members, list) and all(isinstance(member, str) for member in members) else None


def as_strings(column: Any) -> pd.Categorical:
    """A column of either kind as categorical strings."""
    if isinstance(column, pd.Categorical):
        return column
    return map_categories(pd.Categorical(np.asarray(column)), spell_number)


def column_name(name: str) -> str:
    """A name that `where` can spell and that no built-in coordinate has."""
    cleaned = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name)).strip("_")
    if cleaned in _RESERVED or keyword.iskeyword(cleaned) or not cleaned.isidentifier():
        return f"col_{cleaned}"
    return cleaned


def split_name(name: str) -> str:
    return SPLIT_NAMES.get(name.strip().lower(), name.strip())


def split_in(name: str) -> str | None:
    """The split that a whole part of a file's name spells: None if none does, and "" if several do."""
    splits = {SPLIT_NAMES[part] for part in re.split(r"[\W_]+", name.lower()) if part in SPLIT_NAMES}
    return None if not splits else splits.pop() if len(splits) == 1 else ""


def stack_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Tables one below the other. A column that a table lacks has no value there."""
    columns: dict[str, Any] = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        if any(name in table and isinstance(table[name].dtype, pd.CategoricalDtype) for table in tables):
            pieces = [as_strings(t[name].array) if name in t else repeated("", len(t)) for t in tables]
            pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
            columns[name] = union_categoricals(pieces) if len(pieces) > 1 else pieces[0]
        else:
            columns[name] = np.concatenate([t[name] if name in t else np.full(len(t), np.nan) for t in tables])
    return pd.DataFrame(columns, copy=False)


def same_values(one: pd.DataFrame, other: pd.DataFrame) -> bool:
    """Whatever further values their types allow."""
    return list(one) == list(other) and all(
        np.array_equal(one[name].to_numpy(), other[name].to_numpy()) for name in one
    )


def digest_of(*columns: Any) -> str:
    """Hash the values of some columns. One that is too long to hold can be an iterator of its pieces."""
    digest = hashlib.sha256()
    for column in columns:
        for piece in map(pd.Series, column if isinstance(column, Iterator) else [column]):
            same_width = piece.astype(np.int64) if pd.api.types.is_integer_dtype(piece) else piece
            digest.update(pd.util.hash_pandas_object(same_width, index=False).to_numpy("<u8").tobytes())
    return digest.hexdigest()[:32]


def hashes_of(strings: pd.Series) -> np.ndarray:
    """Give 64 bits for each string, to find identical ones without holding them all."""
    return pd.util.hash_pandas_object(strings, index=False, categorize=False).to_numpy()
