"""Writes and removes what describes a model: its tables, its Zarr metadata and its plan."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from actstore.compute.checksums import checksum
from actstore.messages import require_choice
from actstore.store.files import Files, Location, encode_table
from actstore.store.locks import model_lock
from actstore.store.plan import ModelPlan
from actstore.store.root import read_identity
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
    return all(_is_table(files, plan, name, table) for name, table in tables.items())


def _is_table(files: Files, plan: ModelPlan, name: str, table: pd.DataFrame) -> bool:
    forms = table, table.drop(columns="message_part", errors="ignore")  # which the first release did not have
    if files.exists(plan.table_path(name)):
        return any(map(plan.read_table(files, name).equals, forms))
    return any(checksum(encode_table(form)) == plan.tables[name] for form in forms)


def remove_model_files(files: Files, label: str) -> None:
    # Records first and the plan next, so that no state on the way reads as whole or as damaged.
    for path in (f"models/{label}/records", f"models/{label}/plan.json", f"models/{label}"):
        files.delete(path)


def remove_model(store: Location, model: str) -> None:
    """Delete one model's activations from a store."""
    files = Files(store)
    read_identity(files)
    # Any folder counts, so that a removal that was cut short can be finished.
    folders = [name for name in files.names_in("models") if name != "zarr.json"]
    with model_lock(files, require_choice("model", model, folders)) as locked:
        remove_model_files(locked, model)
