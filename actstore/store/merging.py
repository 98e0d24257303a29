"""Keeps merged files of a store's small segments, so that many small appends are as quick to read as one large one.

`corpus/tables.py` reads those files. This module decides which should exist, and writes and deletes them.
"""

from collections.abc import Iterator
from contextlib import suppress

from actstore.messages import DamagedStoreError, UnfinishedStoreError
from actstore.store.activations.plan import MODEL_TABLES, read_plan, stored_labels
from actstore.store.corpus.root import read_manifest
from actstore.store.corpus.tables import MERGED_FOLDER, SegmentedTable
from actstore.store.io.files import Files
from actstore.store.io.locks import corpus_lock


def merge_small_segments(files: Files) -> None:
    """Write the merged files that the store lacks, and delete those that it no longer needs.

    A store that needs neither is not locked or changed.
    """
    if set(_wanted_files(files)) == _present_files(files):
        return
    with corpus_lock(files) as locked:
        wanted = _wanted_files(locked)
        present = _present_files(locked)
        for path, (table, segments) in wanted.items():
            # Damage is reported by whatever reads the damaged table, and must not fail a write that has succeeded.
            with suppress(DamagedStoreError):
                if path not in present:
                    merged = table.read_merged(segments, None, locked.read_table, locked.read)
                    locked.write(path, table.encode_merged(segments, merged))
        for path in present - set(wanted):
            locked.delete(path)


def damaged_merged_files(files: Files) -> list[str]:
    """List the merged files that are there and fail their checksums."""
    present = _present_files(files)
    return [
        path
        for path, (table, segments) in _wanted_files(files).items()
        if path in present and table.merged_data(segments, files.read) is None
    ]


def _present_files(files: Files) -> set[str]:
    """Return the paths of the merged files that the store has."""
    return {f"{MERGED_FOLDER}/{name}" for name in files.names_in(MERGED_FOLDER)}


def _wanted_files(files: Files) -> dict[str, tuple[SegmentedTable, range]]:
    """Return the merged files that the store should have: by path, the table and the segments that each one holds."""
    return {table.merged_path(group): (table, group) for table, group in _groups_of_tables(files) if len(group) > 1}


def _groups_of_tables(files: Files) -> Iterator[tuple[SegmentedTable, range]]:
    """Yield each table of the corpus and of every model, with each group of segments that is read together.

    Yield nothing if no group has several segments. Skip what a damaged manifest or plan describes.
    """
    try:
        manifest = read_manifest(files)
    except (DamagedStoreError, UnfinishedStoreError):
        return
    if all(len(group) == 1 for group in manifest.groups()):
        return
    for table in manifest.tables.values():
        for group in manifest.groups():
            yield table, group
    for label in stored_labels(files):
        try:
            plan = read_plan(files, label).within(manifest)
        except DamagedStoreError:
            continue
        for name in MODEL_TABLES:
            for group in manifest.groups(range(len(plan.segments))):
                yield plan.table(manifest, name), group
