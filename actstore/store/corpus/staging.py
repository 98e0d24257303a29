"""Holds the tables of new segments in a temporary folder until a store accepts them, so that a refusal writes nothing.

This module also checks that new texts can join those of a store, and numbers them to follow on.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from actstore.corpus.kinds import conflicting_kinds
from actstore.corpus.tables import PAIRS, RANGE_COLUMNS, SOURCE_ROW, TOKEN_IDS, TURNS, Corpus, shifted
from actstore.messages import ActstoreError, DamagedStoreError
from actstore.store.corpus.manifest import LINEAGE, SPANS, Manifest, Segment, counting_columns, write_table
from actstore.store.io.files import Files, decode_table


class Staging:
    """A temporary folder of tables on their way into the store `files`. It reads staged and stored tables alike."""

    def __init__(self, files: Files, folder: Path) -> None:
        self.files = files
        self._folder = folder

    def stage(self, corpus: Corpus, *, opens_addition: bool = True) -> Segment:
        """Write a corpus's tables to the temporary folder, and return the segment that they make."""
        return Segment.of(corpus, self._write, opens_addition=opens_addition)

    def with_lineage(self, segment: Segment, lineage: pd.DataFrame) -> Segment:
        """Write a copy's lineage to the temporary folder, and return the segment with that table added."""
        return replace(segment, tables={**segment.tables, LINEAGE: write_table(LINEAGE, lineage, self._write)})

    def stage_addition(self, corpora: Iterable[Corpus]) -> Manifest:
        """Stage corpora as the segments of one addition, and return their manifest, which is named after the first."""
        names = []
        segments = []
        for index, corpus in enumerate(corpora):
            names.append(corpus.name)
            segments.append(self.stage(corpus, opens_addition=index == 0))
        return Manifest(names[0], tuple(segments))

    def named_like(self, staged: Segment, stored: Segment) -> Segment:
        """Give staged tables the paths of stored ones with equal content, which an earlier release named otherwise.

        The stored segment's lineage is kept too, since no data can bring it again.
        """
        tables = dict(staged.tables)
        for name, entry in staged.tables.items():
            known = stored.tables.get(name)
            if known and known != entry and known["checksum"] == entry["checksum"]:
                shutil.copyfile(self._staged_path(entry["path"]), self._staged_path(known["path"]))
                tables[name] = known
        if LINEAGE in stored.tables:
            tables[LINEAGE] = stored.tables[LINEAGE]
        return replace(staged, tables=tables)

    def read_table(self, path: str, checksum: int, columns: Collection[str] | None = None) -> pd.DataFrame:
        """Read a table from the temporary folder, or else from the store."""
        if self._staged_path(path).exists():
            return decode_table(self._staged_path(path).read_bytes(), columns)
        return self.files.read_table(path, checksum, columns)

    def corpora(self, manifest: Manifest) -> Iterator[Corpus]:
        """Read a manifest's segments one at a time."""
        return (segment.read(manifest.name, self.read_table) for segment in manifest.segments)

    def publish(self, files: Files, segments: Iterable[Segment]) -> None:
        """Copy the staged tables of these segments into the store, except those that it already has undamaged."""
        for segment in segments:
            for entry in segment.tables.values():
                staged = self._staged_path(entry["path"])
                if staged.exists() and not _is_whole(files, entry):
                    files.write(entry["path"], staged.read_bytes())

    def is_whole(self, segment: Segment) -> bool:
        """Tell whether each of a segment's tables is either staged, or in the store and undamaged."""
        return all(
            self._staged_path(entry["path"]).exists() or _is_whole(self.files, entry)
            for entry in segment.tables.values()
        )

    def _write(self, path: str, data: bytes) -> None:
        self._staged_path(path).write_bytes(data)

    def _staged_path(self, path: str) -> Path:
        return self._folder / Path(path).name


@contextmanager
def staging_for(files: Files) -> Iterator[Staging]:
    """Yield a `Staging` for a store, and delete its temporary folder when the block ends."""
    with tempfile.TemporaryDirectory(prefix="actstore-tables-") as folder:
        yield Staging(files, Path(folder))


def numbered_after(corpus: Corpus, earlier: Sequence[Segment]) -> Corpus:
    """Return the corpus with its sentences and its rows of a data file numbered after those of earlier segments."""
    next_number = {}
    for name in counting_columns(corpus):
        next_number[name] = max((segment.counted.get(name, 0) for segment in earlier), default=0)
    texts = shifted(corpus.texts, **{SOURCE_ROW: next_number.get(SOURCE_ROW, 0)})
    words = shifted(corpus.words, sentence=next_number.get("sentence", 0))
    return replace(corpus, texts=texts, words=words)


def require_joinable(stored: Manifest, given: Manifest, ours: str, theirs: str) -> None:
    """Raise unless two corpora can share a store: they need the same kind of texts, and columns that agree.

    In the error, `ours` is the name of `stored`, and `theirs` that of `given`.
    """
    if _kind_of_texts(stored) != _kind_of_texts(given):
        raise ActstoreError(
            f"{ours} holds {_kind_of_texts(stored)}, but {theirs} {_kind_of_texts(given)}. They cannot share a store."
        )
    shared_tables = [table for table in given.kinds if table in stored.kinds]
    for table in shared_tables:
        if set(stored.kinds[table]) & set(RANGE_COLUMNS) != set(given.kinds[table]) & set(RANGE_COLUMNS):
            raise ActstoreError(f"{table.removeprefix(SPANS)} has pairs of spans in only one of {ours} and {theirs}.")
        for name, here, there in conflicting_kinds(stored.kinds[table], given.kinds[table]):
            raise ActstoreError(
                f"The column {name} holds {here} in {ours}, but {there} in {theirs}. Spell them alike, or rename one."
            )
    for unit, other in (("text", "word"), ("word", "text")):  # of two columns with one name, a task takes only one
        for name in sorted(_columns_only_of(stored, unit, other) & _columns_only_of(given, other, unit)):
            raise ActstoreError(f"The column {name} labels {unit}s in {ours}, but {other}s in {theirs}. Rename one.")


def _columns_only_of(manifest: Manifest, unit: str, other: str) -> set[str]:
    """Return the columns that label `unit` (`text` or `word`), and do not also label the `other` one."""
    return manifest.kinds[f"{unit}_labels"].keys() - manifest.kinds[f"{other}_labels"].keys()


def _kind_of_texts(manifest: Manifest) -> str:
    """Say what kind of texts a corpus holds, in words for an error message."""
    if SPANS + TOKEN_IDS in manifest.kinds:
        return f"{'chats' if SPANS + TURNS in manifest.kinds else 'texts'} with token ids"
    if SPANS + TURNS in manifest.kinds:
        return "chats"
    if SPANS + PAIRS in manifest.kinds:
        return "pairs of sentences"
    return "whole documents (--context document)" if "sentence" in manifest.kinds["word_labels"] else "plain texts"


def _is_whole(files: Files, entry: dict) -> bool:
    """Tell whether the store has the table of a manifest's entry, with the right checksum."""
    with suppress(DamagedStoreError):
        return bool(files.read_checked(entry["path"], entry["checksum"]))
    return False
