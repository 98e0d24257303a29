"""Checks every file of a store against its checksums, and can mark what is damaged. This is `actstore verify`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from actstore.compute.progress import progress_bar
from actstore.messages import DamagedStoreError, UnfinishedStoreError
from actstore.store.activations.plan import ModelPlan, read_plan, stored_labels
from actstore.store.activations.records import PartitionRecord, planned_points, read_record, with_rows, write_record
from actstore.store.activations.shards import Shard
from actstore.store.corpus.manifest import Manifest
from actstore.store.corpus.root import read_identity, read_manifest
from actstore.store.io.files import Files, Location
from actstore.store.io.locks import model_lock
from actstore.store.merging import damaged_merged_files
from actstore.store.zarr_tree import has_file, render_tree


@dataclass
class Verification:
    """The result of `verify_store`. `ok` is true if it found no problem."""

    problems: list[str] = field(default_factory=list)
    """One line for each problem."""
    shards: int = 0
    """The number of undamaged shards."""
    bytes: int = 0
    """The total size of those shards."""

    @property
    def ok(self) -> bool:
        return not self.problems


def verify_store(store: Location, *, repair: bool = False) -> Verification:
    """Read a whole store and check it against its checksums.

    With `repair`, damaged shards are removed from the completion records, so that the next extraction computes only
    those again, and damaged Zarr metadata is rewritten.
    """
    store_files = Files(store)
    read_identity(store_files)
    found = Verification()
    manifest = None
    with _noting_problems(found):
        manifest = read_manifest(store_files)
    if manifest:
        _verify_corpus(store_files, manifest, found)
    labels = stored_labels(store_files)
    if not labels:
        found.problems.append("No model has been extracted.")
    for label in labels:
        lock = model_lock(store_files, label) if repair else nullcontext(store_files)
        with lock as files, _noting_problems(found):
            _verify_model(files, read_plan(files, label), manifest, found, repair)
    if manifest:
        for path in damaged_merged_files(store_files):
            found.problems.append(f"{path} fails its checksum, so the tables that it merges are slower to read.")
            if repair:
                store_files.delete(path)
    return found


def _verify_corpus(files: Files, manifest: Manifest, found: Verification) -> None:
    """Check every table of the corpus, and add its problems to `found`."""
    for segment in manifest.segments:
        for entry in segment.tables.values():
            with _noting_problems(found):
                files.read_checked(entry["path"], entry["checksum"])


def _verify_model(files: Files, saved: ModelPlan, manifest: Manifest | None, found: Verification, repair: bool) -> None:
    """Check a model's shards, tables and Zarr metadata. `manifest` is None if it could not be read."""
    plan = saved.within(manifest) if manifest else saved
    is_growing = plan != saved  # an append is under way, or was cut short
    if manifest and len(plan.segments) < len(manifest.segments):
        found.problems.append(f"{plan.label} lacks the texts from {manifest.first_texts[len(plan.segments)]:,} on.")
    _verify_shards(files, plan, found, repair, is_growing)
    damaged_tables = _verify_model_tables(files, plan, found, repair)
    # The coordinates are made from the table of rows.
    if manifest and "rows" not in damaged_tables and not is_growing:
        for path, data in render_tree(files, plan, manifest):
            if not has_file(files, path, data):
                found.problems.append(f"{path} is missing or damaged, so plain xarray would misread the store.")
                if repair:
                    files.write(path, data)


def _verify_model_tables(files: Files, plan: ModelPlan, found: Verification, repair: bool) -> set[str]:
    """Check a model's tables, and return the names of those that are damaged. With `repair`, delete their files."""
    damaged = set()
    for index, segment in enumerate(plan.segments):
        for name, checksum in segment.tables.items():
            problems_before = len(found.problems)
            with _noting_problems(found):
                files.read_checked(plan.table_path(name, index), checksum)
            if len(found.problems) > problems_before:
                damaged.add(name)
                if repair:
                    files.delete(plan.table_path(name, index))
    return damaged


def _verify_shards(files: Files, plan: ModelPlan, found: Verification, repair: bool, is_growing: bool) -> None:
    """Check and count a model's recorded shards. With `repair`, remove damaged ones from their records.

    `is_growing` says that an append may have extended shards since their records were written.
    """
    unfinished = 0
    with progress_bar(f"Verifying {plan.label}", plan.n_partitions, "partitions") as bar:
        for partition in range(plan.n_partitions):
            problems_before = len(found.problems)
            record: PartitionRecord = {}
            with _noting_problems(found):
                record = read_record(files, plan, partition)
            finished = with_rows(record, len(plan.rows_of(partition)))
            sound = {}
            for (component, layer), shard in record.items():
                is_short = (component, layer) not in finished
                with _noting_problems(found):
                    Shard(files, plan, component, layer, partition).check(shard, may_have_grown=is_growing or is_short)
                    sound[component, layer] = shard
            found.shards += len(sound)
            found.bytes += sum(shard.size for shard in sound.values())
            if any(point not in finished for point in planned_points(plan)):
                unfinished += 1
            if repair and len(found.problems) > problems_before:
                write_record(files, plan, partition, sound)
            bar.update()
    if unfinished:
        found.problems.append(f"{plan.label} is unfinished in {unfinished} of {plan.n_partitions} partitions.")


@contextmanager
def _noting_problems(found: Verification) -> Iterator[None]:
    """End the block at an error about a damaged or unfinished store, and add its first line to the problems."""
    try:
        yield
    except (DamagedStoreError, UnfinishedStoreError) as error:
        found.problems.append(str(error).splitlines()[0])
