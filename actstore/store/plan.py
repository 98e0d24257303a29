"""A model's plan: what its rows are, how they were made, and how they are cut into partitions."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from actstore.compute.checksums import checksum
from actstore.messages import DamagedStoreError, require_choice
from actstore.store.files import Files

_CHUNK_BYTES = 256 * 1024  # an upper bound; a chunk is the least that a read fetches and checks
MAX_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Recipe:
    """Every setting that changes a model's stored values. One label has one recipe."""

    unit: str
    pool: str | None
    where: str | None
    spacing: str
    bos: bool
    final_norm: bool
    max_length: int | None
    dtype: str
    compute_dtype: str
    backend: str


@dataclass(frozen=True)
class Component:
    """One `(layer, token, dim)` array. Its layer axis spans the model; `layers` are those asked for."""

    first_layer: int
    last_layer: int
    layers: list[int]
    width: int
    heads: int | None
    dtype: str
    compressed: bool
    chunk_rows: int

    @property
    def row_bytes(self) -> int:
        return self.width * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class ModelPlan:
    label: str
    revision: str | None
    step: int | None
    recipe: Recipe
    provenance: dict[str, Any]
    n_rows: int
    partition_rows: int
    components: dict[str, Component]
    tables: dict[str, int]  # name -> checksum

    @property
    def n_partitions(self) -> int:
        return -(-self.n_rows // self.partition_rows)

    @property
    def folder(self) -> str:
        return f"models/{self.label}"

    @property
    def version(self) -> str:
        """Differs when the label has come to stand for other rows or values."""
        return (
            f"{checksum(repr((self.provenance['fingerprint'], self.recipe, sorted(self.tables.items()))).encode()):08x}"
        )

    def rows_of(self, partition: int) -> range:
        return range(partition * self.partition_rows, min((partition + 1) * self.partition_rows, self.n_rows))

    def shard_path(self, component: str, layer: int, partition: int) -> str:
        return f"{self.folder}/{component}/activations/c/{layer - self.components[component].first_layer}/{partition}/0"

    def table_path(self, name: str) -> str:
        return f"{self.folder}/{name}.parquet"

    def read_table(self, files: Files, name: str) -> pd.DataFrame:
        return files.read_table(self.table_path(name), self.tables[name])

    def save(self, files: Files) -> None:
        files.write_document(f"{self.folder}/plan.json", asdict(self))


def chunk_rows_for(row_bytes: int, partition_rows: int) -> int:
    return min(power_of_two_below(_CHUNK_BYTES / row_bytes), MAX_CHUNK_ROWS, partition_rows)


def power_of_two_below(number: float) -> int:
    """The largest power of two that is at most `number`, and at least 1."""
    return 1 << (max(int(number), 1).bit_length() - 1)


def stored_labels(files: Files) -> list[str]:
    """The models in a store. One whose plan was lost stays listed, so that reading it fails instead of skipping it."""
    return [
        label
        for label in files.names_in("models")
        if files.exists(f"models/{label}/plan.json") or files.exists(f"models/{label}/records")
    ]


def read_plan(files: Files, label: str) -> ModelPlan:
    require_choice("model", label, stored_labels(files))
    try:
        return plan_from(label, files.read_document(f"models/{label}/plan.json"))
    except DamagedStoreError as error:
        advice = (
            f"Nothing can stand in for it: run `actstore remove {files.location} --model {label}`, and extract again."
        )
        raise DamagedStoreError(f"{str(error).splitlines()[0]} {advice}") from error


def plan_from(label: str, content: dict[str, Any]) -> ModelPlan:
    components = {name: Component(**fields) for name, fields in content["components"].items()}
    # The folder names the model, so a renamed or copied folder never points at another's files.
    return ModelPlan(**{**content, "label": label, "recipe": Recipe(**content["recipe"]), "components": components})
