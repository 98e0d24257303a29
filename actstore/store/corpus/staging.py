"""Segments on their way into a store. Their tables wait in a temporary folder, so that a refusal writes nothing."""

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
from actstore.store.corpus.manifest import SPANS, Manifest, Segment, counting_columns
from actstore.store.io.files import Files, decode_table


class Staging:
    """Reads tables from the temporary folder, or else from the store."""

    def __init__(self, files: Files, folder: Path) -> None:
        self.files, self._folder = files, folder

    def stage(self, corpus: Corpus, *, opens_addition: bool = True) -> Segment:
        return Segment.of(corpus, lambda path, data: self._place(path).write_bytes(data), opens_addition=opens_addition)

    def stage_addition(self, corpora: Iterable[Corpus]) -> Manifest:
        named = [(corpus.name, self.stage(corpus, opens_addition=not index)) for index, corpus in enumerate(corpora)]
        return Manifest(named[0][0], tuple(segment for _, segment in named))

    def named_like(self, staged: Segment, stored: Segment) -> Segment:
        """Give staged tables the paths of the stored ones that they repeat, which a release named otherwise."""
        tables = dict(staged.tables)
        for name, entry in staged.tables.items():
            known = stored.tables.get(name)
            if known and known != entry and known["checksum"] == entry["checksum"]:
                shutil.copyfile(self._place(entry["path"]), self._place(known["path"]))
                tables[name] = known
        return replace(staged, tables=tables)

    def read_table(self, path: str, checksum: int, columns: Collection[str] | None = None) -> pd.DataFrame:
        if self._place(path).exists():
            return decode_table(self._place(path).read_bytes(), columns)
        return self.files.read_table(path, checksum, columns)

    def corpora(self, manifest: Manifest) -> Iterator[Corpus]:
        return (segment.read(manifest.name, self.read_table) for segment in manifest.segments)

    def publish(self, files: Files, segments: Iterable[Segment]) -> None:
        """Write the staged tables of these that the store does not have whole."""
        for entry in (entry for segment in segments for entry in segment.tables.values()):
            if self._place(entry["path"]).exists() and not _is_whole(files, entry):
                files.write(entry["path"], self._place(entry["path"]).read_bytes())

    def is_whole(self, segment: Segment) -> bool:
        """Or will be, once it is published."""
        return all(self._place(e["path"]).exists() or _is_whole(self.files, e) for e in segment.tables.values())

    def _place(self, path: str) -> Path:
        return self._folder / Path(path).name


@contextmanager
def staging_for(files: Files) -> Iterator[Staging]:
    with tempfile.TemporaryDirectory(prefix="actstore-tables-") as folder:
        yield Staging(files, Path(folder))


def numbered_after(corpus: Corpus, earlier: Sequence[Segment]) -> Corpus:
    """With its sentences and rows numbered after those of these segments."""
    reached = {name: max((s.counted.get(name, 0) for s in earlier), default=0) for name in counting_columns(corpus)}
    texts = shifted(corpus.texts, **{SOURCE_ROW: reached.get(SOURCE_ROW, 0)})
    return replace(corpus, texts=texts, words=shifted(corpus.words, sentence=reached.get("sentence", 0)))


def require_joinable(stored: Manifest, given: Manifest, ours: str, theirs: str) -> None:
    """`ours` and `theirs` name them in the message."""
    if _kind_of_texts(stored) != _kind_of_texts(given):
        raise ActstoreError(
            f"{ours} holds {_kind_of_texts(stored)}, but {theirs} {_kind_of_texts(given)}. They cannot share a store."
        )
    for table in (table for table in given.kinds if table in stored.kinds):
        if set(stored.kinds[table]) & set(RANGE_COLUMNS) != set(given.kinds[table]) & set(RANGE_COLUMNS):
            raise ActstoreError(f"{table.removeprefix(SPANS)} has pairs of spans in only one of {ours} and {theirs}.")
        for name, here, there in conflicting_kinds(stored.kinds[table], given.kinds[table]):
            raise ActstoreError(
                f"The column {name} holds {here} in {ours}, but {there} in {theirs}. Spell them alike, or rename one."
            )
    for unit, other in (("text", "word"), ("word", "text")):  # of two columns with one name, a task takes only one
        for name in sorted(_only_of(stored, unit, other) & _only_of(given, other, unit)):
            raise ActstoreError(f"The column {name} labels {unit}s in {ours}, but {other}s in {theirs}. Rename one.")


def _only_of(manifest: Manifest, unit: str, other: str) -> set[str]:
    return manifest.kinds[f"{unit}_labels"].keys() - manifest.kinds[f"{other}_labels"].keys()


def _kind_of_texts(manifest: Manifest) -> str:
    if SPANS + TOKEN_IDS in manifest.kinds:
        return f"{'chats' if SPANS + TURNS in manifest.kinds else 'texts'} with token ids"
    if SPANS + TURNS in manifest.kinds:
        return "chats"
    if SPANS + PAIRS in manifest.kinds:
        return "pairs of sentences"
    return "whole documents (--context document)" if "sentence" in manifest.kinds["word_labels"] else "plain texts"


def _is_whole(files: Files, entry: dict) -> bool:
    with suppress(DamagedStoreError):
        return bool(files.read_checked(entry["path"], entry["checksum"]))
    return False
