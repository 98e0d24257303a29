"""Decides a model's rows, components and partitions, and holds a rerun to what the store already has."""

from dataclasses import asdict, dataclass, replace
from importlib.metadata import version

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import Corpus
from actstore.groups import Groups
from actstore.messages import ActstoreError
from actstore.query.units import select_units
from actstore.query.where import parse_where
from actstore.store.files import Files
from actstore.store.plan import Component, ModelPlan, Recipe, power_of_two_below, read_plan, stored_labels
from actstore.store.records import read_record_or_nothing
from actstore.version import VERSION

_USUAL_PARTITION_BYTES, _MOST_PARTITION_BYTES = 512 << 20, 4 << 30
_FEWEST_USUAL_ROWS, _MOST_ROWS = 8192, 65536
FEWEST_PARTITION_ROWS = 64


@dataclass(frozen=True)
class RowLayout:
    """The rows to store, each a group of tokens, and the tables that describe them."""

    rows: Groups
    tables: dict[str, pd.DataFrame]

    @property
    def alignment(self) -> Alignment:
        return Alignment(self.tables["tokens"], self.tables["words"])


def lay_out_rows(corpus: Corpus, alignment: Alignment, recipe: Recipe) -> RowLayout:
    units = select_units(corpus, alignment, recipe.unit, parse_where(recipe.where))
    if not len(units.groups.members):
        raise ActstoreError(f"No token passes --where {recipe.where}." if recipe.where else "The corpus has no tokens.")
    pool = recipe.pool or "last"
    if recipe.unit == "text":
        labels = pd.DataFrame({"text": units.items.astype(np.int32)})
    else:
        table = alignment.tokens if recipe.unit == "subword" else corpus.words
        labels = (
            table.select_dtypes(["number", "bool"]) if recipe.unit == "subword" else table[["text", "start", "end"]]
        )
        labels = labels.iloc[units.items].reset_index(drop=True)
    rows = labels.assign(item=units.items, token=units.groups.ends(pool) if pool in ("first", "last") else -1)
    return RowLayout(
        units.groups.needed_for(pool), {"tokens": alignment.tokens, "words": alignment.words, "rows": rows}
    )


def partition_rows_for(row_bytes: int, most_bytes: int | None = None) -> int:
    """Half a gigabyte's worth of rows, or more for wide models so that their files stay few."""
    most_bytes = _MOST_PARTITION_BYTES if most_bytes is None else min(most_bytes, _MOST_PARTITION_BYTES)
    rows = min(max(_USUAL_PARTITION_BYTES / row_bytes, _FEWEST_USUAL_ROWS), most_bytes / row_bytes, _MOST_ROWS)
    return max(power_of_two_below(rows), FEWEST_PARTITION_ROWS)


def stored_plan(files: Files, label: str) -> ModelPlan | None:
    """The plan to go on with, or None to make one. A plan with nothing written under it binds nobody."""
    if label not in stored_labels(files):
        return None
    plan = read_plan(files, label)
    recorded = (name.removesuffix(".json") for name in files.names_in(f"{plan.folder}/records"))
    has_rows = any(read_record_or_nothing(files, plan, int(name)) for name in recorded if name.isdecimal())
    return plan if has_rows else None


def require_recipe(files: Files, plan: ModelPlan, recipe: Recipe) -> None:
    stored = asdict(plan.recipe)
    differences = [
        f"{name.replace('_', '-')} is {stored[name]}, not {value}"
        for name, value in asdict(recipe).items()
        if stored[name] != value
    ]
    if differences:
        raise label_taken(files, plan.label, f"other settings ({'; '.join(differences)})")


def label_taken(files: Files, label: str, what: str) -> ActstoreError:
    return ActstoreError(
        f"{files.location} already holds {label} with {what}. Store this one under another --name, "
        f"or first run `actstore remove {files.location} --model {label}`."
    )


def with_components(plan: ModelPlan, components: dict[str, Component]) -> ModelPlan:
    """The plan with further components and layers. What it has keeps its dtype and chunks."""
    merged = dict(plan.components)
    for name, component in components.items():
        known = merged.get(name, component)
        merged[name] = replace(known, layers=sorted({*known.layers, *component.layers}))
    return replace(plan, components=merged)


def storage_versions() -> dict[str, str]:
    return {"actstore": VERSION, "numpy": version("numpy"), "zarr": version("zarr")}
