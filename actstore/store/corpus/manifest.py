"""What a store's corpus consists of. Writing a new manifest is the one step that changes it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from actstore.compute.checksums import checksum
from actstore.corpus import segments as cutting
from actstore.corpus.kinds import EMPTY, Kinds, common_kinds, kinds_of
from actstore.corpus.tables import (
    RANGE_COLUMNS,
    SOURCE_ADDITION,
    SOURCE_COLUMN,
    SOURCE_ROW,
    TEXT_COLUMNS,
    WORD_COLUMNS,
    Corpus,
)
from actstore.store.corpus.tables import ReadTable, SegmentedTable
from actstore.store.io.files import encode_table

SPANS = "spans_"
# A group of small segments holds at most about half as much as a full segment.
_CHARACTERS_PER_GROUPED_WORD = 12
_CHARACTERS_PER_GROUPED_TEXT = 300
ReadSegments = Callable[[SegmentedTable, range, Collection[str] | None], pd.DataFrame]


class Needed(NamedTuple):
    """Columns of a corpus, by table, and the names of its tables of spans. Among texts, `text` is the string."""

    texts: Collection[str] = ()
    words: Collection[str] = ()
    spans: Collection[str] = ()

    def __or__(self, other: Needed) -> Needed:
        return Needed({*self.texts, *other.texts}, {*self.words, *other.words}, {*self.spans, *other.spans})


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
                # Earlier releases take the end of a name for its checksum.
                path = f"corpus/{name}-{hashlib.sha256(data).hexdigest()[:24]}{checksum(data):08x}.parquet"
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

    def read(self, name: str, read_table: ReadTable, *, labels_only: bool = False) -> Corpus:
        """Read it as it was written, without regard to the columns of other segments."""

        def read(table: str) -> pd.DataFrame:
            return read_table(self.tables[table]["path"], self.tables[table]["checksum"])

        def of_unit(unit: str, length: int) -> pd.DataFrame:
            names = [f"{unit}_labels"] if labels_only else [f"{unit}s", f"{unit}_labels"]
            return _side_by_side([read(table) for table in names if table in self.tables], length)

        spans = {table.removeprefix(SPANS): read(table) for table in self.tables if table.startswith(SPANS)}
        return Corpus(name, of_unit("text", self.texts), of_unit("word", self.words), spans)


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
        """Whether it has several segments, which format 1 cannot say. Reading does not depend on this."""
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

    @cached_property
    def additions(self) -> list[range]:
        """The segments that each extraction, append or joined store brought."""
        starts = [index for index, segment in enumerate(self.segments) if segment.opens_addition]
        return [range(*bounds) for bounds in zip(starts, [*starts[1:], len(self.segments)], strict=True)]

    def additions_of(self, texts: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.first_texts[[run.start for run in self.additions]], texts, side="right") - 1

    def groups(self, segments: range | None = None) -> list[range]:
        """Divide segments, by default all, into those that are read together: a large one, or a run of small ones."""
        segments = range(len(self.segments)) if segments is None else segments
        starts = [start for start in self._group_starts if segments.start < start < segments.stop]
        return [range(*bounds) for bounds in pairwise([segments.start, *starts, segments.stop]) if segments]

    @cached_property
    def _group_starts(self) -> list[int]:
        """A later append never moves these, so only the last group's merged files are written again."""
        most_words = cutting.SEGMENT_CHARACTERS // _CHARACTERS_PER_GROUPED_WORD
        most_texts = cutting.SEGMENT_CHARACTERS // _CHARACTERS_PER_GROUPED_TEXT
        starts = [0]
        words = texts = 0
        for index, segment in enumerate(self.segments):
            words += segment.words
            texts += segment.texts
            if index and (words > most_words or texts > most_texts or not segment.opens_addition):
                starts.append(index)
                words = segment.words
                texts = segment.texts
        return starts

    @cached_property
    def kinds(self) -> dict[str, Kinds]:
        """The kind that each column has throughout the corpus, by table."""
        kinds = {}
        for table in dict.fromkeys(table for segment in self.segments for table in segment.kinds):
            of_segments = [segment.kinds[table] for segment in self.segments if table in segment.kinds]
            kinds[table] = _kinds_of_spans(of_segments) if table.startswith(SPANS) else common_kinds(of_segments)
        return kinds

    @property
    def span_names(self) -> list[str]:
        return [table.removeprefix(SPANS) for table in self.kinds if table.startswith(SPANS)]

    @property
    def everything(self) -> Needed:
        """All that was stored."""
        texts = [*TEXT_COLUMNS, *self.kinds["text_labels"]]
        return Needed(texts, [*WORD_COLUMNS, *self.kinds["word_labels"]], self.span_names)

    @cached_property
    def tables(self) -> dict[str, SegmentedTable]:
        """Each table that has any column, by name."""
        first_texts = self.first_texts.tolist()
        first_rows = {"text_labels": first_texts, "word_labels": self.first_words.tolist()}
        tables = {}
        for name in ("texts", "words", *(name for name, kinds in self.kinds.items() if kinds)):
            entries = [segment.tables.get(name) for segment in self.segments]
            files = [(entry["path"], entry["checksum"]) if entry else None for entry in entries]
            numbering = {"text": first_texts} if name == "words" or name.startswith(SPANS) else {}
            tables[name] = SegmentedTable(name, files, first_rows.get(name), numbering, self.kinds.get(name, {}))
        return tables

    def described(self, read_table: ReadTable) -> Manifest:
        """With what the first release did not record."""
        first, *others = self.segments
        if first.texts:
            return self
        return replace(self, segments=(first.describing(first.read(self.name, read_table)), *others))

    def read_segment(self, index: int, read_table: ReadTable, needed: Needed | None = None) -> Corpus:
        return self.corpus(range(index, index + 1), partial(_from_own_files, read_table), needed)

    def read(self, read_table: ReadTable, needed: Needed | None = None) -> Corpus:
        """Read all segments as one corpus."""
        return self.corpus(range(len(self.segments)), partial(_from_own_files, read_table), needed)

    def corpus(self, segments: range, read: ReadSegments, needed: Needed | None = None) -> Corpus:
        """Read a run of segments, with the columns of the whole corpus in the kinds that they have there."""
        needed = self.everything if needed is None else needed
        return Corpus(
            self.name,
            self.units("text", segments, read, needed.texts),
            self.units("word", segments, read, needed.words),
            {name: read(self.tables[SPANS + name], segments, None) for name in self.span_names if name in needed.spans},
            int(self.first_texts[segments.start]),
            partial(self._distinct_values, read),
        )

    def units(self, unit: str, segments: range, read: ReadSegments, columns: Collection[str]) -> pd.DataFrame:
        """Read the table of words or of texts, with those of `columns` that it has."""
        pieces = []
        for table, known in self._columns_by_table(unit).items():
            wanted = [name for name in known if name in columns]
            if wanted:
                pieces.append(read(self.tables[table], segments, wanted))
        firsts = self.first_texts if unit == "text" else self.first_words
        if unit == "text" and SOURCE_ADDITION in columns and SOURCE_ADDITION not in self.kinds["text_labels"]:
            additions = self.additions_of(np.arange(firsts[segments.start], firsts[segments.stop]))
            pieces.append(pd.DataFrame({SOURCE_ADDITION: additions}))
        return _side_by_side(pieces, firsts[segments.stop] - firsts[segments.start])

    def _columns_by_table(self, unit: str) -> dict[str, Collection[str]]:
        own = TEXT_COLUMNS if unit == "text" else WORD_COLUMNS
        return {f"{unit}s": own, f"{unit}_labels": self.kinds[f"{unit}_labels"]}

    def _distinct_values(self, read: ReadSegments, unit: str, name: str) -> pd.Index:
        """Find the values that a column of text has in the whole corpus, in the order of its segments."""
        if (unit, name) not in self._known_values:
            of_groups = (self.units(unit, group, read, [name])[name].array.categories for group in self.groups())
            self._known_values[unit, name] = reduce(lambda known, more: known.append(more).unique(), of_groups)
        return self._known_values[unit, name]

    @cached_property
    def _known_values(self) -> dict[tuple[str, str], pd.Index]:
        return {}


def _from_own_files(
    read_table: ReadTable, table: SegmentedTable, segments: range, columns: Collection[str] | None
) -> pd.DataFrame:
    return table.read(segments, columns, read_table)


def _side_by_side(pieces: list[pd.DataFrame], length: int) -> pd.DataFrame:
    if len(pieces) > 1:
        return pd.concat(pieces, axis=1)
    return pieces[0] if pieces else pd.DataFrame(index=pd.RangeIndex(length))


def _kinds_of_spans(of_segments: list[Kinds]) -> Kinds:
    """A segment that has none of these spans says nothing of their columns."""
    with_rows = [kinds for kinds in of_segments if kinds["text"] != EMPTY]
    if with_rows:
        return common_kinds(with_rows)
    return {name: "int32" if name in RANGE_COLUMNS else EMPTY for name in of_segments[0]}


def counting_columns(corpus: Corpus) -> dict[str, pd.Series]:
    """Those whose numbers must go on rising when texts are added."""
    columns = {"sentence": corpus.words["sentence"]} if "sentence" in corpus.words else {}
    if SOURCE_COLUMN in corpus.texts and pd.api.types.is_integer_dtype(corpus.texts.get(SOURCE_ROW)):
        columns[SOURCE_ROW] = corpus.texts[SOURCE_ROW]
    return columns
