"""Checks every file of a store against its records."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from actstore.compute.progress import progress_bar
from actstore.messages import DamagedStoreError, UnfinishedStoreError
from actstore.store.files import Files, Location
from actstore.store.locks import model_lock
from actstore.store.plan import ModelPlan, read_plan, stored_labels
from actstore.store.records import PartitionRecord, planned_points, read_record, write_record
from actstore.store.root import read_corpus, read_identity, read_manifest
from actstore.store.shards import Shard
from actstore.store.zarr_tree import render_tree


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
    with _noting(found):
        read_corpus(store_files, read_manifest(store_files))
    labels = stored_labels(store_files)
    if not labels:
        found.problems.append("No model has been extracted.")
    for label in labels:
        with model_lock(store_files, label) if repair else nullcontext(store_files) as files, _noting(found):
            plan = read_plan(files, label)
            _verify_shards(files, plan, found, repair)
            tables = {}
            for name in plan.tables:
                with _noting(found):
                    tables[name] = plan.read_table(files, name)
                if repair and name not in tables:
                    files.delete(plan.table_path(name))
            if "rows" in tables:
                _verify_zarr_tree(files, render_tree(plan, tables["rows"]), found, repair)
    return found


def _verify_shards(files: Files, plan: ModelPlan, found: Verification, repair: bool) -> None:
    unfinished = 0
    with progress_bar(f"Verifying {plan.label}", plan.n_partitions, "partitions") as bar:
        for partition in range(plan.n_partitions):
            problems_before = len(found.problems)
            record: PartitionRecord = {}
            with _noting(found):
                record = read_record(files, plan, partition)
            sound = {}
            for (component, layer), shard in record.items():
                with _noting(found):
                    Shard(files, plan, component, layer, partition).check(shard)
                    sound[component, layer] = shard
            found.shards += len(sound)
            found.bytes += sum(shard.size for shard in sound.values())
            if any(point not in record for point in planned_points(plan)):
                unfinished += 1
            if repair and len(found.problems) > problems_before:
                write_record(files, plan, partition, sound)
            bar.update()
    if unfinished:
        found.problems.append(f"{plan.label} is unfinished in {unfinished} of {plan.n_partitions} partitions.")


def _verify_zarr_tree(files: Files, expected: dict[str, bytes], found: Verification, repair: bool) -> None:
    for path, data in expected.items():
        if not files.exists(path) or _meaning(path, files.read(path)) != _meaning(path, data):
            found.problems.append(f"{path} is missing or damaged, so plain xarray would misread the store.")
            if repair:
                files.write(path, data)


def _meaning(path: str, data: bytes) -> Any:
    """What a Zarr file says, whichever library versions wrote it. None if it cannot be decoded."""
    from numcodecs import CRC32C, Zstd

    try:
        if not path.endswith("zarr.json"):
            return bytes(Zstd().decode(CRC32C().decode(data)))
        metadata = json.loads(data)
        return [metadata.get(key) for key in ("node_type", "shape", "data_type", "chunk_grid", "dimension_names")]
    except (ValueError, RuntimeError, AttributeError):
        return None


@contextmanager
def _noting(found: Verification) -> Iterator[None]:
    try:
        yield
    except (DamagedStoreError, UnfinishedStoreError) as error:
        found.problems.append(str(error).splitlines()[0])
