"""The manifest, which lists the segments of a store's corpus and the Parquet files of their tables.

Tables are never changed in place, so writing a new manifest is the one step that changes a corpus. This module also
reads any run of segments back as a `Corpus`.
"""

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

SPANS = "spans_"  # the prefix of the names of tables of spans
LINEAGE = "lineage"  # a table that the first segment of a copy has, if the copy left texts out
# A group of small segments holds at most about half as much as a full segment.
_CHARACTERS_PER_GROUPED_WORD = 12
_CHARACTERS_PER_GROUPED_TEXT = 300
# Reads some columns (None for all) of a run of segments of a table.
ReadSegments = Callable[[SegmentedTable, range, Collection[str] | None], pd.DataFrame]


class Needed(NamedTuple):
    """The columns of texts, the columns of words and the tables of spans that a reader needs.

    Among the columns of texts, `text` is the string itself.
    """

    texts: Collection[str] = ()
    words: Collection[str] = ()
    spans: Collection[str] = ()

    def __or__(self, other: Needed) -> Needed:
        return Needed({*self.texts, *other.texts}, {*self.words, *other.words}, {*self.spans, *other.spans})


@dataclass(frozen=True)
class Segment:
    """A run of whole texts with tables of its own, which count them from 0."""

    identity: str
    tables: dict[str, dict[str, Any]]  # by name, each table's path and checksum
    texts: int = 0  # how many it has. The first release recorded neither this field nor those below
    words: int = 0
    kinds: dict[str, Kinds] = field(default_factory=dict)  # by table, the type of each column
    counted: dict[str, int] = field(default_factory=dict)  # the next free number in each of `counting_columns`
    opens_addition: bool = True  # whether it is the first segment of an extraction or append

    @classmethod
    def of(cls, corpus: Corpus, write: Callable[[str, bytes], object], *, opens_addition: bool = True) -> Segment:
        """Encode a corpus's tables, pass each one's path and bytes to `write`, and return their segment."""
        tables = {"texts": corpus.texts[TEXT_COLUMNS], "words": corpus.words[WORD_COLUMNS], **_label_tables(corpus)}
        entries = {name: write_table(name, table, write) for name, table in tables.items() if len(table.columns)}
        return cls(corpus.identity, entries, opens_addition=opens_addition).with_summary_of(corpus)

    def with_summary_of(self, corpus: Corpus) -> Segment:
        """Return a copy that records the sizes, column types and next free numbers of its content, `corpus`."""
        counted = {name: int(column.max()) + 1 for name, column in counting_columns(corpus).items() if len(column)}
        kinds = {name: kinds_of(table) for name, table in _label_tables(corpus).items()}
        return replace(self, texts=len(corpus.texts), words=len(corpus.words), kinds=kinds, counted=counted)

    def read(self, name: str, read_table: ReadTable, *, labels_only: bool = False) -> Corpus:
        """Read the segment as a corpus called `name`, as it was written and without the columns of other segments.

        With `labels_only`, leave out the strings and ranges of its texts and words.
        """

        def read(table: str) -> pd.DataFrame:
            return read_table(self.tables[table]["path"], self.tables[table]["checksum"])

        def read_units(unit: str, length: int) -> pd.DataFrame:
            names = [f"{unit}_labels"] if labels_only else [f"{unit}s", f"{unit}_labels"]
            return _concat_columns([read(table) for table in names if table in self.tables], length)

        spans = {table.removeprefix(SPANS): read(table) for table in self.tables if table.startswith(SPANS)}
        return Corpus(name, read_units("text", self.texts), read_units("word", self.words), spans)


@dataclass(frozen=True)
class Manifest:
    """The name of a store's corpus, and its segments in order."""

    name: str
    segments: tuple[Segment, ...]

    @classmethod
    def of(cls, content: dict[str, Any]) -> Manifest:
        """Parse the content of `manifest.json`. Format 1 lists no segments, and describes its only one at the top."""
        listed = content.get("segments") or [{"identity": content["identity"], "tables": content["tables"]}]
        return cls(content["name"], tuple(Segment(**entry) for entry in listed))

    def as_json(self) -> dict[str, Any]:
        """Return the content of `manifest.json`, which earlier releases can read if there is only one segment."""
        content = {"name": self.name, "identity": self.identity, "segments": list(map(asdict, self.segments))}
        if self.is_segmented:
            return content
        return content | {"tables": self.segments[0].tables}

    @property
    def is_segmented(self) -> bool:
        """Tell whether there are several segments, which format 1 cannot express. Reading does not depend on this."""
        return len(self.segments) > 1

    @property
    def identity(self) -> str:
        """Return the identity of the first segment, which stays the same as the corpus grows."""
        return self.segments[0].identity

    @cached_property
    def state(self) -> str:
        """Return an identity of all the texts, which changes with every append."""
        joined = ",".join(segment.identity for segment in self.segments)
        return hashlib.sha256(joined.encode()).hexdigest()[:32] if self.is_segmented else joined

    @cached_property
    def first_texts(self) -> np.ndarray:
        """Return the number of each segment's first text, followed by the total number of texts."""
        return np.cumsum([0, *(segment.texts for segment in self.segments)])

    @cached_property
    def first_words(self) -> np.ndarray:
        """Return the number of each segment's first word, followed by the total number of words."""
        return np.cumsum([0, *(segment.words for segment in self.segments)])

    @cached_property
    def additions(self) -> list[range]:
        """List the segments that each extraction, append or joined store brought."""
        starts = [index for index, segment in enumerate(self.segments) if segment.opens_addition]
        stops = [*starts[1:], len(self.segments)]
        return [range(start, stop) for start, stop in zip(starts, stops, strict=True)]

    def additions_of(self, texts: np.ndarray) -> np.ndarray:
        """Return the number of the addition that brought each of these texts."""
        first_segments = [addition.start for addition in self.additions]
        return np.searchsorted(self.first_texts[first_segments], texts, side="right") - 1

    def groups(self, segments: range | None = None) -> list[range]:
        """Divide segments, by default all, into those that are read together: a large one, or a run of small ones."""
        if segments is None:
            segments = range(len(self.segments))
        if not segments:
            return []
        starts = [start for start in self._group_starts if segments.start < start < segments.stop]
        return [range(start, stop) for start, stop in pairwise([segments.start, *starts, segments.stop])]

    @cached_property
    def _group_starts(self) -> list[int]:
        """List the first segment of each group. A group takes further additions until it would grow too large.

        A later append never moves these starts, so only the last group's merged files are written again.
        """
        most_words = cutting.SEGMENT_CHARACTERS // _CHARACTERS_PER_GROUPED_WORD
        most_texts = cutting.SEGMENT_CHARACTERS // _CHARACTERS_PER_GROUPED_TEXT
        starts = [0]
        words = 0
        texts = 0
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
        """Return the type that each column has throughout the corpus, by table."""
        kinds = {}
        table_names = dict.fromkeys(table for segment in self.segments for table in segment.kinds)
        for table in table_names:
            of_segments = [segment.kinds[table] for segment in self.segments if table in segment.kinds]
            kinds[table] = _kinds_of_spans(of_segments) if table.startswith(SPANS) else common_kinds(of_segments)
        return kinds

    @property
    def span_names(self) -> list[str]:
        return [table.removeprefix(SPANS) for table in self.kinds if table.startswith(SPANS)]

    @property
    def everything(self) -> Needed:
        """Name every stored column and table of spans."""
        texts = [*TEXT_COLUMNS, *self.kinds["text_labels"]]
        return Needed(texts, [*WORD_COLUMNS, *self.kinds["word_labels"]], self.span_names)

    @cached_property
    def tables(self) -> dict[str, SegmentedTable]:
        """Return a reader for each table that has any column, by the table's name."""
        first_texts = self.first_texts.tolist()
        first_rows = {"text_labels": first_texts, "word_labels": self.first_words.tolist()}
        label_tables = [name for name, kinds in self.kinds.items() if kinds]
        tables = {}
        for name in ("texts", "words", *label_tables):
            entries = [segment.tables.get(name) for segment in self.segments]
            files = [(entry["path"], entry["checksum"]) if entry else None for entry in entries]
            refers_to_texts = name == "words" or name.startswith(SPANS)
            numbering = {"text": first_texts} if refers_to_texts else {}
            tables[name] = SegmentedTable(name, files, first_rows.get(name), numbering, self.kinds.get(name, {}))
        return tables

    def described(self, read_table: ReadTable) -> Manifest:
        """Fill in the sizes and column types that the first release did not record, by reading its one segment."""
        first, *others = self.segments
        if first.texts:
            return self
        corpus = first.read(self.name, read_table)
        return replace(self, segments=(first.with_summary_of(corpus), *others))

    def read_segment(self, index: int, read_table: ReadTable, needed: Needed | None = None) -> Corpus:
        """Read one segment, with the `needed` columns of the whole corpus, or by default all of them."""
        return self.corpus(range(index, index + 1), partial(_read_unmerged, read_table), needed)

    def read(self, read_table: ReadTable, needed: Needed | None = None) -> Corpus:
        """Read all segments as one corpus."""
        return self.corpus(range(len(self.segments)), partial(_read_unmerged, read_table), needed)

    def corpus(self, segments: range, read: ReadSegments, needed: Needed | None = None) -> Corpus:
        """Read a run of segments as one corpus, whose columns have the types that they have in the whole store."""
        if needed is None:
            needed = self.everything
        return Corpus(
            self.name,
            self.units("text", segments, read, needed.texts),
            self.units("word", segments, read, needed.words),
            {name: read(self.tables[SPANS + name], segments, None) for name in self.span_names if name in needed.spans},
            int(self.first_texts[segments.start]),
            partial(self._distinct_values, read),
        )

    def units(self, unit: str, segments: range, read: ReadSegments, columns: Collection[str]) -> pd.DataFrame:
        """Read the table of words or of texts (`unit` is `word` or `text`), with those of `columns` that it has.

        The column that says which addition brought a text is computed, unless the data had its own.
        """
        pieces = []
        for table, known in self._columns_by_table(unit).items():
            wanted = [name for name in known if name in columns]
            if wanted:
                pieces.append(read(self.tables[table], segments, wanted))
        firsts = self.first_texts if unit == "text" else self.first_words
        if unit == "text" and SOURCE_ADDITION in columns and SOURCE_ADDITION not in self.kinds["text_labels"]:
            additions = self.additions_of(np.arange(firsts[segments.start], firsts[segments.stop]))
            pieces.append(pd.DataFrame({SOURCE_ADDITION: additions}))
        return _concat_columns(pieces, firsts[segments.stop] - firsts[segments.start])

    def _columns_by_table(self, unit: str) -> dict[str, Collection[str]]:
        """Name the two stored tables that describe words or texts, each with its columns."""
        own = TEXT_COLUMNS if unit == "text" else WORD_COLUMNS
        return {f"{unit}s": own, f"{unit}_labels": self.kinds[f"{unit}_labels"]}

    def _distinct_values(self, read: ReadSegments, unit: str, name: str) -> pd.Index:
        """Find the values that a column of text has in the whole corpus, in the order of its segments."""
        if (unit, name) not in self._known_values:
            tables = (self.units(unit, group, read, [name]) for group in self.groups())
            of_groups = (table[name].array.categories for table in tables)
            self._known_values[unit, name] = reduce(lambda known, more: known.append(more).unique(), of_groups)
        return self._known_values[unit, name]

    @cached_property
    def _known_values(self) -> dict[tuple[str, str], pd.Index]:
        """Return the cache of `_distinct_values`, by unit and column."""
        return {}


def write_table(name: str, table: pd.DataFrame, write: Callable[[str, bytes], object]) -> dict[str, Any]:
    """Encode a table, pass its path and bytes to `write`, and return its entry in a segment's `tables`."""
    data = encode_table(table)
    # Named by content, so the tables of the previous manifest stay whole until the new one replaces it.
    # Earlier releases take the end of a name for its checksum.
    path = f"corpus/{name}-{hashlib.sha256(data).hexdigest()[:24]}{checksum(data):08x}.parquet"
    write(path, data)
    return {"path": path, "checksum": checksum(data)}


def _label_tables(corpus: Corpus) -> dict[str, pd.DataFrame]:
    """Return a corpus's annotations as the tables that they are stored in, by name."""
    return {
        "text_labels": corpus.texts.drop(columns=TEXT_COLUMNS),
        "word_labels": corpus.words.drop(columns=WORD_COLUMNS),
        **{SPANS + name: table for name, table in corpus.spans.items()},
    }


def _read_unmerged(
    read_table: ReadTable, table: SegmentedTable, segments: range, columns: Collection[str] | None
) -> pd.DataFrame:
    """Read segments from their own files. With `read_table` bound, this is a `ReadSegments`."""
    return table.read(segments, columns, read_table)


def _concat_columns(pieces: list[pd.DataFrame], length: int) -> pd.DataFrame:
    """Put tables of `length` rows side by side. If there are none, return that many rows without columns."""
    if len(pieces) > 1:
        return pd.concat(pieces, axis=1)
    return pieces[0] if pieces else pd.DataFrame(index=pd.RangeIndex(length))


def _kinds_of_spans(of_segments: list[Kinds]) -> Kinds:
    """Find the column types that a table of spans has throughout. Segments that have no such spans do not count."""
    with_rows = [kinds for kinds in of_segments if kinds["text"] != EMPTY]
    if with_rows:
        return common_kinds(with_rows)
    return {name: "int32" if name in RANGE_COLUMNS else EMPTY for name in of_segments[0]}


def counting_columns(corpus: Corpus) -> dict[str, pd.Series]:
    """Return the columns whose numbers must go on rising when texts are added: sentences, and rows of a data file."""
    columns = {"sentence": corpus.words["sentence"]} if "sentence" in corpus.words else {}
    if SOURCE_COLUMN in corpus.texts and pd.api.types.is_integer_dtype(corpus.texts.get(SOURCE_ROW)):
        columns[SOURCE_ROW] = corpus.texts[SOURCE_ROW]
    return columns
