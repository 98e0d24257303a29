"""What a store's corpus consists of. Writing a new manifest is the one step that changes it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from actstore.compute.checksums import checksum
from actstore.corpus.kinds import Kinds, common_kinds, conformed, kinds_of
from actstore.corpus.tables import SOURCE_COLUMN, SOURCE_ROW, TEXT_COLUMNS, WORD_COLUMNS, Corpus, concatenate
from actstore.store.files import encode_table

SPANS = "spans_"


class ReadTable(Protocol):
    def __call__(self, path: str, checksum: int, columns: Collection[str] | None = None, /) -> pd.DataFrame:
        """Those of `columns` that the table has."""


class Needed(NamedTuple):
    """Columns of a corpus, by table. Among those of texts, `text` is the string."""

    texts: Collection[str] = ()
    words: Collection[str] = ()
    spans: bool = False


@dataclass(frozen=True)
class Segment:
    """A run of whole texts with tables of its own, which count them from 0."""

    identity: str
    tables: dict[str, dict[str, Any]]  # each one's path and checksum
    texts: int = 0  # this and what follows are not known of a corpus that the first release wrote
    words: int = 0
    kinds: dict[str, Kinds] = field(default_factory=dict)  # of each table's columns
    counted: dict[str, int] = field(default_factory=dict)  # how far columns that count through the corpus have got
    opens_addition: bool = True  # whether it came with other data than the one before it

    @classmethod
    def of(cls, corpus: Corpus, write: Callable[[str, bytes], object], *, opens_addition: bool = True) -> Segment:
        tables = {
            "texts": corpus.texts[TEXT_COLUMNS],
            "words": corpus.words[WORD_COLUMNS],
            "text_labels": corpus.texts.drop(columns=TEXT_COLUMNS),
            "word_labels": corpus.words.drop(columns=WORD_COLUMNS),
            **{SPANS + name: table for name, table in corpus.spans.items()},
        }
        entries = {}
        for name, table in tables.items():
            if len(table.columns):
                # Named by content, so the tables of the previous manifest stay whole until the new one replaces it.
                data = encode_table(table)
                path = f"corpus/{name}-{checksum(data):08x}.parquet"
                entries[name] = {"path": path, "checksum": checksum(data)}
                write(path, data)
        return cls(corpus.identity, entries, opens_addition=opens_addition).describing(corpus)

    def describing(self, corpus: Corpus) -> Segment:
        labels = {
            "text_labels": corpus.texts.drop(columns=TEXT_COLUMNS),
            "word_labels": corpus.words.drop(columns=WORD_COLUMNS),
            **{SPANS + name: table for name, table in corpus.spans.items()},
        }
        counted = {name: int(column.max()) + 1 for name, column in counting_columns(corpus).items() if len(column)}
        kinds = {name: kinds_of(table) for name, table in labels.items()}
        return replace(self, texts=len(corpus.texts), words=len(corpus.words), kinds=kinds, counted=counted)

    def read(self, name: str, read_table: ReadTable, needed: Needed | None = None) -> Corpus:
        """As it was written."""

        def side_by_side(unit: str, length: int, columns: Collection[str] | None) -> pd.DataFrame:
            held = {f"{unit}s": WORD_COLUMNS if unit == "word" else TEXT_COLUMNS}
            held[f"{unit}_labels"] = list(self.kinds.get(f"{unit}_labels", ()))
            names = [table for table in held if columns is None or set(columns) & set(held[table])]
            pieces = [read(table, columns) for table in names if table in self.tables]
            return pd.concat(pieces, axis=1) if pieces else pd.DataFrame(index=pd.RangeIndex(length))

        def read(table: str, columns: Collection[str] | None = None) -> pd.DataFrame:
            return read_table(self.tables[table]["path"], self.tables[table]["checksum"], columns)

        texts = side_by_side("text", self.texts, needed and needed.texts)
        words = side_by_side("word", self.words, needed and needed.words)
        span_tables = [table for table in self.tables if table.startswith(SPANS) and (needed is None or needed.spans)]
        return Corpus(name, texts, words, {table.removeprefix(SPANS): read(table) for table in span_tables})


@dataclass(frozen=True)
class Manifest:
    name: str
    segments: tuple[Segment, ...]

    @classmethod
    def of(cls, content: dict[str, Any]) -> Manifest:
        listed = content.get("segments") or [{"identity": content["identity"], "tables": content["tables"]}]
        return cls(content["name"], tuple(Segment(**entry) for entry in listed))

    def as_json(self) -> dict[str, Any]:
        content = {"name": self.name, "identity": self.identity, "segments": list(map(asdict, self.segments))}
        return content if self.is_segmented else content | {"tables": self.segments[0].tables}  # as in format 1

    @property
    def is_segmented(self) -> bool:
        return len(self.segments) > 1

    @property
    def identity(self) -> str:
        """That of its first segment, so it stays as the corpus grows."""
        return self.segments[0].identity

    @cached_property
    def state(self) -> str:
        """An identity of all its texts."""
        joined = ",".join(segment.identity for segment in self.segments)
        return hashlib.sha256(joined.encode()).hexdigest()[:32] if self.is_segmented else joined

    @cached_property
    def first_texts(self) -> np.ndarray:
        """Of each segment, and last the number of all."""
        return np.cumsum([0, *(segment.texts for segment in self.segments)])

    @cached_property
    def first_words(self) -> np.ndarray:
        return np.cumsum([0, *(segment.words for segment in self.segments)])

    @property
    def additions(self) -> list[range]:
        """The segments that each extraction, append or joined store brought."""
        starts = [index for index, segment in enumerate(self.segments) if segment.opens_addition]
        return [range(*bounds) for bounds in zip(starts, [*starts[1:], len(self.segments)], strict=True)]

    def additions_of(self, texts: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.first_texts[[run.start for run in self.additions]], texts, side="right") - 1

    @cached_property
    def kinds(self) -> dict[str, Kinds]:
        """By table. A segment without some spans says nothing of their columns."""
        tables = dict.fromkeys(table for segment in self.segments for table in segment.kinds)
        return {name: common_kinds([s.kinds[name] for s in self.segments if name in s.kinds]) for name in tables}

    def described(self, read_table: ReadTable) -> Manifest:
        """With what the first release did not record."""
        first, *others = self.segments
        if first.texts:
            return self
        return replace(self, segments=(first.describing(first.read(self.name, read_table)), *others))

    def read_segment(self, index: int, read_table: ReadTable, needed: Needed | None = None) -> Corpus:
        """With the columns of the whole corpus, in the kinds that they have there."""
        if not self.is_segmented:
            return self.segments[0].read(self.name, read_table)
        corpus = self.segments[index].read(self.name, read_table, needed)

        def kinds(table: str, columns: Collection[str] | None) -> Kinds:
            return {name: kind for name, kind in self.kinds[table].items() if columns is None or name in columns}

        return Corpus(
            self.name,
            conformed(corpus.texts, kinds("text_labels", needed and needed.texts)),
            conformed(corpus.words, kinds("word_labels", needed and needed.words)),
            {name: conformed(t, self.kinds[SPANS + name]) for name, t in corpus.spans.items() if len(t)},
            int(self.first_texts[index]),
        )

    def read(self, read_table: ReadTable, needed: Needed | None = None) -> Corpus:
        """All segments as one."""
        parts = [self.read_segment(index, read_table, needed) for index in range(len(self.segments))]
        return concatenate(self.name, parts) if self.is_segmented else parts[0]


def counting_columns(corpus: Corpus) -> dict[str, pd.Series]:
    """Those whose numbers must go on rising when texts are added."""
    columns = {"sentence": corpus.words["sentence"]} if "sentence" in corpus.words else {}
    if SOURCE_COLUMN in corpus.texts and pd.api.types.is_integer_dtype(corpus.texts.get(SOURCE_ROW)):
        columns[SOURCE_ROW] = corpus.texts[SOURCE_ROW]
    return columns
