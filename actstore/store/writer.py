"""Writes and removes what describes a model, and holds a rerun to what the store already has."""

from collections.abc import Mapping
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from actstore.compute.checksums import checksum
from actstore.corpus.tables import MESSAGE_PART, same_values
from actstore.messages import ActstoreError, require_choice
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

ORDINARY = "ordinary"  # the table of rows that `batches` gives by default, which spares reading any other
ModelTables = Mapping[str, pd.DataFrame]


def stored_plan(files: Files, label: str) -> ModelPlan | None:
    """The plan to go on with, or None to make one. A plan with nothing written under it binds nobody."""
    if label not in stored_labels(files):
        return None
    plan = read_plan(files, label)
    return plan if any(read_record_or_nothing(files, plan, number) for number in _recorded(files, plan)) else None


def with_segment(
    files: Files, plan: ModelPlan, index: int, tables: ModelTables, corpus: str, read_from: str
) -> ModelPlan:
    """Write a segment's tables where they are missing. The plan that vouches for them is still to be saved."""
    known = plan.segments[index].tables if index < len(plan.segments) else {}
    checksums = dict(known)
    if index and plan.recipe.unit == "subword" and not plan.recipe.where:
        tables = {**tables, ORDINARY: _ordinary_rows(tables["rows"])}
    for name, table in tables.items():
        if name not in known or not files.exists(plan.table_path(name, index)):
            data = encode_table(table)
            files.write(plan.table_path(name, index), data)
            checksums[name] = checksum(data)
    segments = list(plan.segments)
    segments[index : index + 1] = [
        ModelSegment(len(tables["rows"]), checksums, len(tables["tokens"]), corpus, read_from)
    ]
    if not segments[0].tokens:
        first = files.read_table(plan.table_path("tokens", 0), segments[0].tables["tokens"], ["special"])
        segments[0] = replace(segments[0], tokens=len(first))
    return replace(plan, segments=tuple(segments))


def save_plan(files: Files, plan: ModelPlan) -> None:
    if plan.needs_format_2 and read_root(files)[0] < FORMAT_VERSION:
        with corpus_lock(files) as locked:
            raise_format(locked)
    plan.save(files)


def drop_later_segments(files: Files, plan: ModelPlan, manifest: Manifest) -> None:
    """Forget the rows of an append that was given up, so that they are never taken for those of the next."""
    for partition in _recorded(files, plan):
        if partition >= plan.n_partitions:
            files.delete(record_path(plan, partition))
    for partition in range(plan.n_partitions)[-1:]:
        record, rows = read_record_or_nothing(files, plan, partition), len(plan.rows_of(partition))
        shortened = {point: shard._replace(rows=min(shard.rows, rows)) for point, shard in record.items()}
        write_record(files, plan, partition, shortened)
    write_tree(files, plan, manifest)
    plan.save(files)


def has_tables(files: Files, plan: ModelPlan, index: int, tables: ModelTables) -> bool:
    """Whether these are the tables that a segment was made with. A lost one is known by its checksum alone."""

    def is_stored(name: str, table: pd.DataFrame) -> bool:
        forms = table, table.drop(columns=MESSAGE_PART, errors="ignore")  # which the first release did not have
        if files.exists(plan.table_path(name, index)):
            stored = plan.read_table(files, name, index)
            return any(same_values(form, stored) for form in forms)
        return any(checksum(encode_table(form)) == plan.segments[index].tables[name] for form in forms)

    return all(is_stored(name, table) for name, table in tables.items())


def require_recipe(files: Files, plan: ModelPlan, recipe: Recipe) -> None:
    """Refuse other settings than those of the stored model, and say which flags make them the same."""
    given = asdict(recipe)
    stored = {name: value for name, value in asdict(plan.recipe).items() if value != given[name]}
    if not stored:
        return
    lacking = {name: value for name, value in stored.items() if value}
    # A model that is stored without pooling has another unit, and --unit subword says all.
    surplus = {name: True for name, value in stored.items() if not value and name != "pool"}
    remedies = [f"give {as_flags(lacking)}"] if lacking else []
    remedies += [f"leave out {as_flags(surplus)}"] if surplus else []
    raise ActstoreError(
        f"{files.location} already holds {plan.label} with other settings ({recipe_differences(plan.recipe, recipe)}). "
        f"To add to it, {' and '.join(remedies)}. To keep both, use another --name or another store."
    )


def recipe_differences(stored: Recipe, given: Recipe) -> str:
    pairs = zip(asdict(stored).items(), asdict(given).values(), strict=True)
    return "; ".join(f"{name.replace('_', '-')} is {old}, not {new}" for (name, old), new in pairs if old != new)


def label_taken_error(files: Files, label: str, what: str) -> ActstoreError:
    return ActstoreError(
        f"{files.location} already holds {label} with {what}. Store this one under another --name, "
        f"or first run `actstore remove {files.location} --model {label}`."
    )


def with_components(plan: ModelPlan, components: dict[str, Component]) -> ModelPlan:
    """The plan with further components and layers. What it has keeps its dtype, chunks and scalings."""
    merged = dict(plan.components)
    for name, new in components.items():
        known = merged.get(name, new)
        merged[name] = replace(
            known, layers=sorted({*known.layers, *new.layers}), scalings=new.scalings | known.scalings
        )
    return replace(plan, components=merged)


def _recorded(files: Files, plan: ModelPlan) -> list[int]:
    names = (name.removesuffix(".json") for name in files.names_in(f"{plan.folder}/records"))
    return [int(name) for name in names if name.isdecimal()]


def _ordinary_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """The runs of rows that are no special token."""
    edges = np.flatnonzero(np.diff(~rows["special"].to_numpy(), prepend=False, append=False)).astype(np.int32)
    return pd.DataFrame({"first": edges[::2], "stop": edges[1::2]})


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
    merge_small_segments(files)
