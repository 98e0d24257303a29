"""A model's plan: what its rows are, how they were made, and how they are cut into partitions."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
import pandas as pd

from actstore.compute.checksums import checksum
from actstore.corpus.tables import MESSAGE_PART
from actstore.messages import DamagedStoreError, require_choice
from actstore.store.activations.packing import packed_width
from actstore.store.activations.provenance import Provenance
from actstore.store.corpus.manifest import Manifest
from actstore.store.corpus.tables import SegmentedTable
from actstore.store.io.files import Files, content_of

_CHUNK_BYTES = 256 * 1024  # an upper bound; a chunk is the least that a read fetches and checks
_SPARSE_CHUNK_BYTES = 4 << 20  # with its zeros
MAX_CHUNK_ROWS = 1024
DTYPES = ("float32", "float16", "int8")  # from the most exact
MODEL_TABLES = ("tokens", "words", "rows")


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
    sparse: bool = False
    scalings: dict[str, str] = field(default_factory=dict)  # for int8, each layer's, keyed as in JSON

    @property
    def is_plain(self) -> bool:
        """Whether a chunk's bytes are its rows as they lie in memory."""
        return not (self.compressed or self.sparse)

    @property
    def is_packed(self) -> bool:
        return self.dtype == "int8"

    @property
    def array_name(self) -> str:
        """Packed bytes must not pass for activations."""
        return "packed" if self.is_packed else "activations"

    @property
    def value_dtype(self) -> str:
        """Of the rows that are written and read."""
        return "float32" if self.is_packed else self.dtype

    @property
    def row_bytes(self) -> int:
        return row_bytes_of(self.width, self.dtype)


@dataclass(frozen=True)
class ModelSegment:
    """How a model read one segment of the corpus. Its tables count texts, words and tokens from 0."""

    rows: int
    tables: dict[str, int]  # name -> checksum
    tokens: int = 0  # not recorded while it is the only one, nor are those below
    corpus: str = ""  # the segment's identity
    read_from: str = ""  # a digest of the tokenizer and the segment's tables, which shows cheaply that nothing changed


@dataclass(frozen=True)
class ModelPlan:
    label: str
    revision: str | None
    step: int | None
    recipe: Recipe
    provenance: Provenance
    partition_rows: int
    components: dict[str, Component] = field(default_factory=dict)
    segments: tuple[ModelSegment, ...] = ()

    @cached_property
    def first_rows(self) -> list[int]:
        """Of each segment, and last the number of all."""
        return list(accumulate((segment.rows for segment in self.segments), initial=0))

    @cached_property
    def first_tokens(self) -> list[int]:
        return list(accumulate((segment.tokens for segment in self.segments), initial=0))

    @property
    def n_rows(self) -> int:
        return self.first_rows[-1]

    @property
    def n_partitions(self) -> int:
        return -(-self.n_rows // self.partition_rows)

    @property
    def folder(self) -> str:
        return f"models/{self.label}"

    @property
    def versions(self) -> list[str]:
        """One for each state that it has grown through. They differ when the label stands for other rows or values."""
        first, *later = (sorted(segment.tables.items()) for segment in self.segments)
        start = checksum(repr((self.provenance.fingerprint, self.recipe, first)).encode())
        chained = accumulate(later, lambda before, tables: checksum(repr((before, tables)).encode()), initial=start)
        return [f"{version:08x}" for version in chained]

    @property
    def needs_format_2(self) -> bool:
        return len(self.segments) > 1 or any(c.sparse or c.is_packed for c in self.components.values())

    def up_to(self, n_segments: int) -> ModelPlan:
        return self if n_segments >= len(self.segments) else replace(self, segments=self.segments[:n_segments])

    def within(self, manifest: Manifest) -> ModelPlan:
        """Without the segments of an append that has not become part of this corpus."""
        pairs = zip(self.segments[1:], manifest.segments[1:], strict=False)
        return self.up_to(1 + len(list(takewhile(lambda pair: pair[0].corpus == pair[1].identity, pairs))))

    def rows_of(self, partition: int) -> range:
        return range(partition * self.partition_rows, min((partition + 1) * self.partition_rows, self.n_rows))

    def shard_path(self, component: str, layer: int, partition: int) -> str:
        stored = self.components[component]
        return f"{self.folder}/{component}/{stored.array_name}/c/{layer - stored.first_layer}/{partition}/0"

    def table_path(self, name: str, segment: int) -> str:
        return f"{self.folder}/{name}-{segment}.parquet" if segment else f"{self.folder}/{name}.parquet"

    def read_table(self, files: Files, name: str, segment: int) -> pd.DataFrame:
        return files.read_table(self.table_path(name, segment), self.segments[segment].tables[name])

    def first_items(self, manifest: Manifest, unit: str) -> list[int]:
        """List the number that each segment's first subword, word or text has in the whole store."""
        if unit == "subword":
            return self.first_tokens
        return (manifest.first_texts if unit == "text" else manifest.first_words).tolist()

    def table(self, manifest: Manifest, name: str) -> SegmentedTable:
        """Describe one of `MODEL_TABLES`, for reading any of its segments."""
        counted_units = {
            "tokens": {"text": "text"},
            "words": {"first_token": "subword", "stop_token": "subword"},
            "rows": {"text": "text", "item": self.recipe.unit, "token": "subword"},
        }
        numbering = {column: self.first_items(manifest, unit) for column, unit in counted_units[name].items()}
        upgrade = _with_message_parts if name == "tokens" else None
        return SegmentedTable(name, self._table_files[name], numbering=numbering, upgrade=upgrade)

    @cached_property
    def _table_files(self) -> dict[str, list[tuple[str, int]]]:
        return {
            name: [(self.table_path(name, index), segment.tables[name]) for index, segment in enumerate(self.segments)]
            for name in MODEL_TABLES
        }

    def as_json(self) -> dict[str, Any]:
        """In format 1 wherever that can say it."""
        content = asdict(self)
        content["provenance"] = self.provenance.as_json()
        if self.needs_format_2:
            return content
        for component in content["components"].values():
            del component["sparse"], component["scalings"]
        (segment,) = content.pop("segments")
        return content | {"n_rows": segment["rows"], "tables": segment["tables"]}

    def save(self, files: Files) -> None:
        files.write_document(f"{self.folder}/plan.json", self.as_json())


def _with_message_parts(tokens: pd.DataFrame, columns: Collection[str] | None) -> pd.DataFrame:
    """The first release read nothing of a message but its content, and did not have this column."""
    if "turn" not in tokens or MESSAGE_PART in tokens or (columns is not None and MESSAGE_PART not in columns):
        return tokens
    in_message = (tokens["turn"].to_numpy() >= 0).astype(np.int8)
    return tokens.assign(**{MESSAGE_PART: pd.Categorical.from_codes(in_message, ["", "content"])})


def as_flags(settings: Mapping[str, Any]) -> str:
    """Spell some of a recipe's settings as they are typed."""
    flags = {"--" + name.replace("_", "-"): value for name, value in settings.items()}
    return " ".join(flag if value is True else f"{flag} {_quoted(str(value))}" for flag, value in flags.items())


def _quoted(value: str) -> str:
    """Quote a value for a shell. A filter often has single quotes in it, and is then more readable in double ones."""
    if "'" in value and not set(value) & set('"$`\\!'):
        return f'"{value}"'
    return shlex.quote(value)


def row_bytes_of(width: int, dtype: str) -> int:
    return packed_width(width) if dtype == "int8" else width * np.dtype(dtype).itemsize


def chunk_rows_for(width: int, dtype: str, partition_rows: int, *, sparse: bool = False) -> int:
    most_bytes = _SPARSE_CHUNK_BYTES if sparse else _CHUNK_BYTES
    return min(power_of_two_below(most_bytes / row_bytes_of(width, dtype)), MAX_CHUNK_ROWS, partition_rows)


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
        return files.read_document(f"models/{label}/plan.json", partial(_parse_plan, label))
    except DamagedStoreError as error:
        advice = (
            f"Nothing can stand in for it: run `actstore remove {files.location} --model {label}`, and extract again."
        )
        raise DamagedStoreError(f"{str(error).splitlines()[0]} {advice}") from error


@lru_cache(maxsize=4)
def _parse_plan(label: str, document: bytes) -> ModelPlan:
    """A plan is never changed in place, so the same bytes need be parsed only once."""
    return plan_from(label, content_of(document))


def plan_from(label: str, content: dict[str, Any]) -> ModelPlan:
    fields = dict(content)
    listed = fields.pop("segments", None) or [{"rows": fields.pop("n_rows"), "tables": fields.pop("tables")}]
    fields["segments"] = tuple(ModelSegment(**segment) for segment in listed)
    fields["components"] = {name: Component(**component) for name, component in fields["components"].items()}
    fields["provenance"] = Provenance.from_json(fields["provenance"])
    # The folder names the model, so a renamed or copied folder never points at another's files.
    return ModelPlan(**{**fields, "label": label, "recipe": Recipe(**fields["recipe"])})
