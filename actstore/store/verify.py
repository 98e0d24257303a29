"""Checks every file of a store against its records."""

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
    """What `verify_store` found. `ok` is true where there is no problem."""

    problems: list[str] = field(default_factory=list)
    """A line for each."""
    shards: int = 0
    """How many were sound."""
    bytes: int = 0
    """Their size."""

    @property
    def ok(self) -> bool:
        return not self.problems


def verify_store(store: Location, *, repair: bool = False) -> Verification:
    """Read a whole store and check it against its checksums.

    With `repair`, damaged shards are struck from the completion records, so that the next extraction computes only
    those again, and damaged Zarr metadata is rewritten.
    """
    store_files = Files(store)
    read_identity(store_files)
    found = Verification()
    manifest = None
    with _noting(found):
        manifest = read_manifest(store_files)
    for entry in (entry for segment in (manifest.segments if manifest else ()) for entry in segment.tables.values()):
        with _noting(found):
            store_files.read_checked(entry["path"], entry["checksum"])
    labels = stored_labels(store_files)
    if not labels:
        found.problems.append("No model has been extracted.")
    for label in labels:
        with model_lock(store_files, label) if repair else nullcontext(store_files) as files, _noting(found):
            _verify_model(files, read_plan(files, label), manifest, found, repair)
    for path in damaged_merged_files(store_files) if manifest else ():
        found.problems.append(f"{path} fails its checksum, so the tables that it merges are slower to read.")
        if repair:
            store_files.delete(path)
    return found


def _verify_model(files: Files, whole: ModelPlan, manifest: Manifest | None, found: Verification, repair: bool) -> None:
    plan = whole.within(manifest) if manifest else whole
    is_growing = plan != whole  # an append is under way, or was cut short
    if manifest and len(plan.segments) < len(manifest.segments):
        found.problems.append(f"{plan.label} lacks the texts from {manifest.first_texts[len(plan.segments)]:,} on.")
    _verify_shards(files, plan, found, repair, is_growing)
    has_rows = True
    for index, segment in enumerate(plan.segments):
        for name, checksum in segment.tables.items():
            problems_before = len(found.problems)
            with _noting(found):
                files.read_checked(plan.table_path(name, index), checksum)
            if len(found.problems) > problems_before:
                has_rows = has_rows and name != "rows"
                if repair:
                    files.delete(plan.table_path(name, index))
    for path, data in render_tree(files, plan, manifest) if manifest and has_rows and not is_growing else ():
        if not has_file(files, path, data):
            found.problems.append(f"{path} is missing or damaged, so plain xarray would misread the store.")
            if repair:
                files.write(path, data)


def _verify_shards(files: Files, plan: ModelPlan, found: Verification, repair: bool, is_growing: bool) -> None:
    unfinished = 0
    with progress_bar(f"Verifying {plan.label}", plan.n_partitions, "partitions") as bar:
        for partition in range(plan.n_partitions):
            problems_before = len(found.problems)
            record: PartitionRecord = {}
            with _noting(found):
                record = read_record(files, plan, partition)
            sound, finished = {}, with_rows(record, len(plan.rows_of(partition)))
            for (component, layer), shard in record.items():
                is_short = (component, layer) not in finished
                with _noting(found):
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
def _noting(found: Verification) -> Iterator[None]:
    try:
        yield
    except (DamagedStoreError, UnfinishedStoreError) as error:
        found.problems.append(str(error).splitlines()[0])
