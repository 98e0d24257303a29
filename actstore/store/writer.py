"""Writes and removes a model's plan and tables, and checks that a repeated command agrees with the stored model.

Extraction, copying and storing arrays share these steps. The activations go through `activations/partitions.py`.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from actstore.compute.checksums import checksum
from actstore.corpus.tables import CHAT_COLUMNS, MESSAGE_PART, same_values
from actstore.messages import ActstoreError, notify, require_choice
from actstore.store.activations.plan import (
    Component,
    ModelPlan,
    ModelSegment,
    Recipe,
    as_flags,
    read_plan,
    stored_labels,
)
from actstore.store.activations.records import read_record_or_nothing, record_path, write_record
from actstore.store.corpus.manifest import Manifest
from actstore.store.corpus.root import FORMAT_VERSION, raise_format, read_identity, read_root
from actstore.store.io.files import Files, Location, encode_table
from actstore.store.io.locks import corpus_lock, model_lock
from actstore.store.merging import merge_small_segments
from actstore.store.zarr_tree import write_tree

# The table of the rows that are not special tokens. `batches` gives those by default, and then reads no other table.
ORDINARY = "ordinary"
ModelTables = Mapping[str, pd.DataFrame]  # one segment's `tokens`, `words` and `rows`


def stored_plan(files: Files, label: str) -> ModelPlan | None:
    """Return the stored plan of a model, or None if a new one is to be made. Ignore one with no finished partition."""
    if label not in stored_labels(files):
        return None
    plan = read_plan(files, label)
    for partition in _recorded_partitions(files, plan):
        if read_record_or_nothing(files, plan, partition):
            return plan
    return None


def with_segment(
    files: Files, plan: ModelPlan, index: int, tables: ModelTables, corpus: str, read_from: str
) -> ModelPlan:
    """Write the missing tables of segment `index`, and return the plan with that segment. The caller saves the plan.

    `corpus` is the identity of the corpus's segment, and `read_from` a digest of it and the tokenizer.
    """
    known = plan.segments[index].tables if index < len(plan.segments) else {}
    checksums = dict(known)
    if index > 0 and plan.recipe.unit == "subword" and not plan.recipe.where:
        tables = {**tables, ORDINARY: _ordinary_rows(tables["rows"])}
    for name, table in tables.items():
        if name not in known or not files.exists(plan.table_path(name, index)):
            data = encode_table(table)
            files.write(plan.table_path(name, index), data)
            checksums[name] = checksum(data)
    segments = list(plan.segments)
    segment = ModelSegment(len(tables["rows"]), checksums, len(tables["tokens"]), corpus, read_from)
    segments[index : index + 1] = [segment]  # replaces it, or appends it
    if not segments[0].tokens:  # format 1 did not record their number
        first = files.read_table(plan.table_path("tokens", 0), segments[0].tables["tokens"], ["special"])
        segments[0] = replace(segments[0], tokens=len(first))
    return replace(plan, segments=tuple(segments))


def save_plan(files: Files, plan: ModelPlan) -> None:
    """Save a plan, after raising the store's format version if the plan needs that."""
    if plan.needs_format_2 and read_root(files)[0] < FORMAT_VERSION:
        with corpus_lock(files) as locked:
            raise_format(locked)
    plan.save(files)


def drop_later_segments(files: Files, plan: ModelPlan, manifest: Manifest) -> None:
    """Forget the rows of an append that was given up, so that they are never taken for those of the next.

    `plan` has only the segments that stay. The completion records are cut back to its rows, and it is saved.
    """
    for partition in _recorded_partitions(files, plan):
        if partition >= plan.n_partitions:
            files.delete(record_path(plan, partition))
    if plan.n_partitions:
        last = plan.n_partitions - 1
        record = read_record_or_nothing(files, plan, last)
        rows = len(plan.rows_of(last))
        shortened = {point: shard._replace(rows=min(shard.rows, rows)) for point, shard in record.items()}
        write_record(files, plan, last, shortened)
    write_tree(files, plan, manifest)
    plan.save(files)


def has_tables(files: Files, plan: ModelPlan, index: int, tables: ModelTables) -> bool:
    """Tell whether these are the tables that segment `index` was made with. A lost one is compared by its checksum."""

    def is_stored(name: str, table: pd.DataFrame) -> bool:
        forms = [table, table.drop(columns=MESSAGE_PART, errors="ignore")]  # the first release lacked that column
        if files.exists(plan.table_path(name, index)):
            stored = plan.read_table(files, name, index)
            return any(same_values(form, stored) for form in forms) or _differ_only_in_labels(plan, table, stored)
        return any(checksum(encode_table(form)) == plan.segments[index].tables[name] for form in forms)

    return all(is_stored(name, table) for name, table in tables.items())


def _differ_only_in_labels(plan: ModelPlan, table: pd.DataFrame, stored: pd.DataFrame) -> bool:
    """Tell whether two tables have the same tokens, but not the same parts of chats for them. If so, give a warning.

    Earlier releases labelled some reasoning and tool calls wrongly, and their activations are right all the same.
    """
    labels = [*CHAT_COLUMNS, MESSAGE_PART, "start", "end"]
    if MESSAGE_PART not in table:
        return False
    if not same_values(table.drop(columns=labels), stored.drop(columns=labels, errors="ignore")):
        return False
    notify(
        f"Warning: an earlier actstore gave some tokens of {plan.label} another {MESSAGE_PART} or role, and they keep "
        "those. To correct them, extract the model again under another --name."
    )
    return True


def require_recipe(files: Files, plan: ModelPlan, recipe: Recipe) -> None:
    """Refuse other settings than those of the stored model, and say which flags make them the same."""
    given = asdict(recipe)
    stored = {name: value for name, value in asdict(plan.recipe).items() if value != given[name]}
    if not stored:
        return
    lacking = {name: value for name, value in stored.items() if value}
    # A model that is stored without pooling has another unit, and --unit subword says all.
    surplus = {name: True for name, value in stored.items() if not value and name != "pool"}
    remedies = []
    if lacking:
        remedies.append(f"give {as_flags(lacking)}")
    if surplus:
        remedies.append(f"leave out {as_flags(surplus)}")
    raise ActstoreError(
        f"{files.location} already holds {plan.label} with other settings ({recipe_differences(plan.recipe, recipe)}). "
        f"To add to it, {' and '.join(remedies)}. To keep both, use another --name or another store."
    )


def recipe_differences(stored: Recipe, given: Recipe) -> str:
    """Say how two recipes differ, as in `dtype is float16, not float32`. The text is empty if they are equal."""
    differences = []
    for name, stored_value in asdict(stored).items():
        given_value = getattr(given, name)
        if stored_value != given_value:
            differences.append(f"{name.replace('_', '-')} is {stored_value}, not {given_value}")
    return "; ".join(differences)


def label_taken_error(files: Files, label: str, what: str) -> ActstoreError:
    """Build the error for a label that the store uses for another model. `what` says how that one differs."""
    return ActstoreError(
        f"{files.location} already holds {label} with {what}. Store this one under another --name, "
        f"or first run `actstore remove {files.location} --model {label}`."
    )


def with_components(plan: ModelPlan, components: dict[str, Component]) -> ModelPlan:
    """Return the plan with further components and layers. Those that it has keep their dtype, chunks and scalings."""
    merged = dict(plan.components)
    for name, new in components.items():
        known = merged.get(name, new)
        merged[name] = replace(
            known, layers=sorted({*known.layers, *new.layers}), scalings=new.scalings | known.scalings
        )
    return replace(plan, components=merged)


def _recorded_partitions(files: Files, plan: ModelPlan) -> list[int]:
    """List the partitions that have a completion record's file, even those beyond the plan's rows."""
    names = (name.removesuffix(".json") for name in files.names_in(f"{plan.folder}/records"))
    return [int(name) for name in names if name.isdecimal()]


def _ordinary_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the runs of rows that are not special tokens, as a table of each run's `first` row and its `stop`."""
    edges = np.flatnonzero(np.diff(~rows["special"].to_numpy(), prepend=False, append=False)).astype(np.int32)
    return pd.DataFrame({"first": edges[::2], "stop": edges[1::2]})


def remove_model_files(files: Files, label: str) -> None:
    """Delete a model's folder. The caller holds the model's lock."""
    # Records first and the plan next, so that no state on the way reads as whole or as damaged.
    for path in (f"models/{label}/records", f"models/{label}/plan.json", f"models/{label}"):
        files.delete(path)


def remove_model(store: Location, model: str) -> None:
    """Delete one model's activations from a store."""
    files = Files(store)
    read_identity(files)  # raises unless this is a store
    # Any folder counts, so that a removal that was cut short can be finished.
    folders = [name for name in files.names_in("models") if name != "zarr.json"]
    with model_lock(files, require_choice("model", model, folders)) as locked:
        remove_model_files(locked, model)
    merge_small_segments(files)  # this also deletes the model's merged files
