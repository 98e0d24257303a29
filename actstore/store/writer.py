"""Writes a model: first its plan, then each partition's shards, then that partition's record."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.messages import DamagedStoreError, require_choice
from actstore.store.files import Files, Location, checksum, encode_table
from actstore.store.locks import model_lock
from actstore.store.plan import ModelPlan, stored_labels
from actstore.store.records import PartitionRecord, Point, planned_points, read_record_or_nothing, write_record
from actstore.store.root import read_identity
from actstore.store.shards import Shard
from actstore.store.zarr_tree import render_tree


def save_plan(files: Files, plan: ModelPlan, tables: Mapping[str, pd.DataFrame]) -> ModelPlan:
    """Write a model's tables and Zarr metadata where they are missing, and last the plan that vouches for them."""
    checksums = dict(plan.tables)
    for name, table in tables.items():
        if name not in checksums or not files.exists(plan.table_path(name)):
            data = encode_table(table)
            files.write(plan.table_path(name), data)
            checksums[name] = checksum(data)
    for path, data in render_tree(plan, tables["rows"]).items():
        if not files.exists(path) or files.read(path) != data:
            files.write(path, data)
    plan = replace(plan, tables=checksums)
    plan.save(files)
    return plan


def has_tables(files: Files, plan: ModelPlan, tables: Mapping[str, pd.DataFrame]) -> bool:
    """Whether these are the tables that the plan was made with. A lost one is known by its checksum alone."""
    return all(
        plan.read_table(files, name).equals(table)
        if files.exists(plan.table_path(name))
        else checksum(encode_table(table)) == plan.tables[name]
        for name, table in tables.items()
    )


def intact_shards(files: Files, plan: ModelPlan, partition: int) -> PartitionRecord:
    """The recorded shards whose size and footer are still as written."""
    intact = {}
    for (component, layer), record in read_record_or_nothing(files, plan, partition).items():
        with suppress(DamagedStoreError):
            Shard(files, plan, component, layer, partition).check(record, every_chunk=False)
            intact[component, layer] = record
    return intact


def missing_work(files: Files, plan: ModelPlan) -> dict[int, list[Point]]:
    """For each partition that is not whole, the shards it lacks."""
    work = {}
    for partition in range(plan.n_partitions):
        intact = intact_shards(files, plan, partition)
        if missing := [point for point in planned_points(plan) if point not in intact]:
            work[partition] = missing
    return work


def write_partition(files: Files, plan: ModelPlan, partition: int, values: Mapping[Point, np.ndarray]) -> None:
    record = read_record_or_nothing(files, plan, partition)
    for (component, layer), rows in values.items():
        record[component, layer] = Shard(files, plan, component, layer, partition).write(rows)
    write_record(files, plan, partition, record)


def remove_model_files(files: Files, label: str) -> None:
    # Records first and the plan next, so that no state on the way reads as whole or as damaged.
    for path in (f"models/{label}/records", f"models/{label}/plan.json", f"models/{label}"):
        files.delete(path)


def remove_model(store: Location, model: str) -> None:
    """Delete one model's activations from a store."""
    files = Files(store)
    read_identity(files)
    with model_lock(files, require_choice("model", model, stored_labels(files))):
        remove_model_files(files, model)
