"""Reads a table of which each segment of a store holds a part, such as the corpus's words or a model's tokens.

Many small parts are slow to read, so a store also keeps merged files, each with the parts of several segments. A merged
file is only a faster way to the same rows. It is named by a hash of the parts that it was made from, so it cannot be
out of date, and where it is missing or damaged the parts themselves are read.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import pandas as pd

from actstore.compute.checksums import checksum
from actstore.corpus.kinds import Kinds, conform_to_kinds
from actstore.corpus.tables import stack_tables
from actstore.messages import ActstoreError
from actstore.store.io.files import decode_table, encode_table

MERGED_FOLDER = "corpus/merged"
_CHECKSUM_BYTES = 4
Upgrade = Callable[[pd.DataFrame, Collection[str] | None], pd.DataFrame]


class ReadTable(Protocol):
    """A function that reads a table from a file, such as `Files.read_table`."""

    def __call__(self, path: str, checksum: int, columns: Collection[str] | None = None, /) -> pd.DataFrame:
        """Read one file's table, with those of `columns` that it has."""


@dataclass(frozen=True, eq=False)
class SegmentedTable:
    """Reads any run of segments as one table, whose texts, words and tokens are counted from the start of that run."""

    name: str
    files: Sequence[tuple[str, int] | None]  # each segment's path and checksum, if it has this table
    first_rows: Sequence[int] | None = None  # where each segment's rows start, if a segment without a file has rows
    numbering: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by column, what each segment's 0 stands for
    kinds: Kinds = field(default_factory=dict)  # of the columns that every segment is read as having
    upgrade: Upgrade | None = None  # adds those of the wanted columns that an earlier release did not write
    _keys: dict[range, str] = field(default_factory=dict, init=False)

    def read(self, segments: range, columns: Collection[str] | None, read_table: ReadTable) -> pd.DataFrame:
        """Read these segments from their own files."""
        parts = {index: self._read_part(index, columns, read_table) for index in segments}
        return self.stacked(parts)

    def read_merged(
        self, segments: range, columns: Collection[str] | None, read_table: ReadTable, read: Callable[[str], bytes]
    ) -> pd.DataFrame:
        """Read these segments through a merged file if there is one, and otherwise from their own files.

        A merged file from before the latest append, which lacks the last segment, is used too. `read` returns the bytes
        of a file.
        """
        for stop in (segments.stop, segments.stop - 1):
            merged = range(segments.start, stop)
            data = self.merged_data(merged, read) if len(merged) > 1 else None
            if data is not None:
                parts = {segments.start: self._conform(decode_table(data, columns), columns)}
                for index in range(stop, segments.stop):
                    parts[index] = self._read_part(index, columns, read_table)
                return self.stacked(parts)
        return self.read(segments, columns, read_table)

    def stacked(self, parts: Mapping[int, pd.DataFrame]) -> pd.DataFrame:
        """Put tables one below the other, and number their texts, words and tokens from the start of the first.

        `parts` has each table under the number of its first segment.
        """
        start = min(parts)
        if len(parts) == 1:
            return parts[start]
        renumbered = [self._renumbered(table, index, start) for index, table in parts.items()]
        with_rows = [table for table in renumbered if len(table)]
        return stack_tables(with_rows or renumbered[:1])

    def key(self, segments: range) -> str:
        """Hash all that decides the content of these segments' table."""
        if segments not in self._keys:
            selected = slice(segments.start, segments.stop)
            all_offsets = [self.first_rows or [], *self.numbering.values()]
            offsets = [of_segments[selected] for of_segments in all_offsets]
            content = json.dumps([self.name, self.files[selected], offsets, self.kinds])
            self._keys[segments] = hashlib.sha256(content.encode()).hexdigest()[:32]
        return self._keys[segments]

    def merged_path(self, segments: range) -> str:
        return f"{MERGED_FOLDER}/{self.key(segments)}"

    def merged_data(self, segments: range, read: Callable[[str], bytes]) -> bytes | None:
        """Return the Parquet data of these segments' merged file, or None if it is missing or damaged."""
        path = self.merged_path(segments)
        with suppress(ActstoreError):
            content = read(path)
            data = content[:-_CHECKSUM_BYTES]
            if content[-_CHECKSUM_BYTES:] == _trailer(path, data):
                return data
        return None

    def encode_merged(self, segments: range, table: pd.DataFrame) -> bytes:
        """Return the content of these segments' merged file: `table` as Parquet, and then a checksum."""
        data = encode_table(table)
        return data + _trailer(self.merged_path(segments), data)

    def _read_part(self, index: int, columns: Collection[str] | None, read_table: ReadTable) -> pd.DataFrame:
        """Read one segment's part. If the segment has no file, its rows have no values."""
        file = self.files[index]
        if file is None:
            length = self.first_rows[index + 1] - self.first_rows[index] if self.first_rows else 0
            return self._conform(pd.DataFrame(index=pd.RangeIndex(length)), columns)
        table = read_table(*file, columns)
        if self.upgrade:
            table = self.upgrade(table, columns)
        return self._conform(table, columns)

    def _conform(self, table: pd.DataFrame, columns: Collection[str] | None) -> pd.DataFrame:
        """Give a part each wanted column, with the type that the column has in the whole store."""
        kinds = {name: kind for name, kind in self.kinds.items() if columns is None or name in columns}
        return conform_to_kinds(table, kinds)

    def _renumbered(self, table: pd.DataFrame, index: int, start: int) -> pd.DataFrame:
        """Shift the numbers in the table of segment `index`, so that they count from the start of segment `start`.

        A number that is -1 stands for none, and stays.
        """
        columns = {}
        for name, firsts in self.numbering.items():
            shift = firsts[index] - firsts[start]
            if shift and name in table:
                columns[name] = table[name].where(table[name] < 0, table[name] + shift)
        return table.assign(**columns) if columns else table


def _trailer(path: str, data: bytes) -> bytes:
    """Make the checksum that ends a merged file. It covers the name too, so that a misplaced file is not believed."""
    return checksum(path.encode() + data).to_bytes(_CHECKSUM_BYTES, "little")
