"""A stored model's plan: what its rows are, how they were made, and how they are cut into partitions.

The plan is saved as `models/LABEL/plan.json` before any activations are. It gives the path of each of the model's
files, and the completion records then say which of the shards exist.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate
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
_SPARSE_CHUNK_BYTES = 4 << 20  # the same for a sparse chunk, counted as if it were dense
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
    # As JSON. It is not in the `repr`, which `ModelPlan.versions` hashes together with the tokens that it changes.
    template_options: str | None = field(default=None, repr=False)

    def as_json(self) -> dict[str, Any]:
        """Return the fields as they are saved and hashed: without `template_options` if there are none."""
        content = asdict(self)
        if self.template_options is None:
            del content["template_options"]
        return content


@dataclass(frozen=True)
class Component:
    """The layout of one component's `(layer, token, dim)` array.

    Its layer axis spans the model, from `first_layer` to `last_layer` inclusive. Only `layers` are extracted.
    """

    first_layer: int
    last_layer: int
    layers: list[int]
    width: int
    heads: int | None
    dtype: str
    compressed: bool
    chunk_rows: int
    sparse: bool = False
    scalings: dict[str, str] = field(default_factory=dict)  # for int8, each layer's `Scaling` by `str(layer)`

    @property
    def is_plain(self) -> bool:
        """Tell whether a chunk's bytes are its rows as they lie in memory."""
        return not (self.compressed or self.sparse)

    @property
    def is_packed(self) -> bool:
        """Tell whether the rows are quantised to int8, as in `packing.py`."""
        return self.dtype == "int8"

    @property
    def array_name(self) -> str:
        """Return the Zarr array's name. A packed one has another, so that nobody takes its bytes for activations."""
        return "packed" if self.is_packed else "activations"

    @property
    def value_dtype(self) -> str:
        """Return the dtype of the rows that a writer is given and a reader returns."""
        return "float32" if self.is_packed else self.dtype

    @property
    def row_bytes(self) -> int:
        return row_bytes_of(self.width, self.dtype)


@dataclass(frozen=True)
class ModelSegment:
    """How a model read one segment of the corpus. Its tables count texts, words and tokens from 0."""

    rows: int
    tables: dict[str, int]  # each table's checksum, by name
    tokens: int = 0  # format 1, which has only one segment, records neither this field nor those below
    corpus: str = ""  # the segment's identity
    read_from: str = ""  # a digest of the tokenizer and the segment's tables, which shows cheaply that nothing changed


@dataclass(frozen=True)
class ModelPlan:
    """All that a store knows about one model, apart from which of its shards are finished.

    `label` is the model's name in the store. `revision` and `step` say which checkpoint of a series it is, if any.
    """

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
        """List the number of each segment's first row, followed by the total number of rows."""
        return list(accumulate((segment.rows for segment in self.segments), initial=0))

    @cached_property
    def first_tokens(self) -> list[int]:
        """List the number of each segment's first token, followed by the total number of tokens."""
        return list(accumulate((segment.tokens for segment in self.segments), initial=0))

    @property
    def n_rows(self) -> int:
        return self.first_rows[-1]

    @property
    def n_partitions(self) -> int:
        return math.ceil(self.n_rows / self.partition_rows)

    @property
    def is_imported(self) -> bool:
        """Tell whether its values came as an array, so that nothing but they themselves identifies it."""
        return self.recipe.backend == "array" and not self.provenance.autoencoder

    @property
    def folder(self) -> str:
        return f"models/{self.label}"

    @property
    def versions(self) -> list[str]:
        """List a checksum for each state that the model has grown through: one segment, two segments, and so on.

        Each covers the fingerprint, the recipe and the tables so far. So it changes when the label comes to stand for
        other rows or values.
        """
        first, *later = (sorted(segment.tables.items()) for segment in self.segments)
        versions = [checksum(repr((self.provenance.fingerprint, self.recipe, first)).encode())]
        for tables in later:
            versions.append(checksum(repr((versions[-1], tables)).encode()))
        return [f"{version:08x}" for version in versions]

    @property
    def needs_format_2(self) -> bool:
        """Tell whether the model has what format 1 lacks: segments, a template's options, or sparse or int8 values."""
        if len(self.segments) > 1 or self.recipe.template_options:
            return True
        return any(component.sparse or component.is_packed for component in self.components.values())

    def up_to(self, n_segments: int) -> ModelPlan:
        """Return the plan with only its first `n_segments` segments."""
        return self if n_segments >= len(self.segments) else replace(self, segments=self.segments[:n_segments])

    def within(self, manifest: Manifest) -> ModelPlan:
        """Return the plan without the segments of any append that has not become part of this corpus."""
        n_shared = 1  # the first segment always is the corpus's, and format 1 does not record its identity
        for of_model, of_corpus in zip(self.segments[1:], manifest.segments[1:], strict=False):
            if of_model.corpus != of_corpus.identity:
                break
            n_shared += 1
        return self.up_to(n_shared)

    def rows_of(self, partition: int) -> range:
        return range(partition * self.partition_rows, min((partition + 1) * self.partition_rows, self.n_rows))

    def shard_path(self, component: str, layer: int, partition: int) -> str:
        """Return the path at which Zarr expects the shard of one layer and partition."""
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
        """Return a reader for one of `MODEL_TABLES`, which can read any run of its segments."""
        # By table, the columns that hold numbers of texts, words or subwords, and which of those each one counts.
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
        """Return, for each of `MODEL_TABLES`, the path and checksum of each segment's file."""
        files = {}
        for name in MODEL_TABLES:
            files[name] = [
                (self.table_path(name, index), segment.tables[name]) for index, segment in enumerate(self.segments)
            ]
        return files

    def as_json(self) -> dict[str, Any]:
        """Return the content of `plan.json`, in format 1 unless the model needs format 2."""
        content = asdict(self)
        content["provenance"] = self.provenance.as_json()
        content["recipe"] = self.recipe.as_json()
        if self.needs_format_2:
            return content
        for component in content["components"].values():
            del component["sparse"], component["scalings"]
        (segment,) = content.pop("segments")
        return content | {"n_rows": segment["rows"], "tables": segment["tables"]}

    def save(self, files: Files) -> None:
        files.write_document(f"{self.folder}/plan.json", self.as_json())


def _with_message_parts(tokens: pd.DataFrame, columns: Collection[str] | None) -> pd.DataFrame:
    """Add the column that says which part of a chat message a token is in, if it is wanted and missing.

    The first release did not write that column, and read nothing of a message but its content.
    """
    is_missing = "turn" in tokens and MESSAGE_PART not in tokens
    is_wanted = columns is None or MESSAGE_PART in columns
    if not (is_missing and is_wanted):
        return tokens
    in_message = (tokens["turn"].to_numpy() >= 0).astype(np.int8)
    return tokens.assign(**{MESSAGE_PART: pd.Categorical.from_codes(in_message, ["", "content"])})


def as_flags(settings: Mapping[str, Any]) -> str:
    """Spell some of a recipe's settings as they are typed on the command line."""
    words = []
    for name, value in settings.items():
        words.append("--" + name.replace("_", "-"))
        if value is not True:
            words.append(_quoted(str(value)))
    return " ".join(words)


def _quoted(value: str) -> str:
    """Quote a value for a shell. A filter often has single quotes in it, and is then more readable in double ones."""
    if "'" in value and not set(value) & set('"$`\\!'):
        return f'"{value}"'
    return shlex.quote(value)


def row_bytes_of(width: int, dtype: str) -> int:
    """Return the bytes of one stored row of `width` values, before any compression."""
    return packed_width(width) if dtype == "int8" else width * np.dtype(dtype).itemsize


def chunk_rows_for(width: int, dtype: str, partition_rows: int, *, sparse: bool = False) -> int:
    """Choose the rows per chunk: the largest power of two within the limits on a chunk's bytes and rows."""
    most_bytes = _SPARSE_CHUNK_BYTES if sparse else _CHUNK_BYTES
    return min(power_of_two_below(most_bytes / row_bytes_of(width, dtype)), MAX_CHUNK_ROWS, partition_rows)


def power_of_two_below(number: float) -> int:
    """Return the largest power of two that is at most `number`, or 1 if there is none."""
    return 1 << (max(int(number), 1).bit_length() - 1)


def stored_labels(files: Files) -> list[str]:
    """List the models in a store. One whose plan was lost stays listed, so that it is reported and not skipped."""
    return [
        label
        for label in files.names_in("models")
        if files.exists(f"models/{label}/plan.json") or files.exists(f"models/{label}/records")
    ]


def read_plan(files: Files, label: str) -> ModelPlan:
    """Read a stored model's plan. Raise if the store has no such model, or if the plan is damaged."""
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
    """Parse the bytes of `plan.json`. The result can be cached, because a plan is never changed in place."""
    return plan_from(label, content_of(document))


def plan_from(label: str, content: dict[str, Any]) -> ModelPlan:
    """Build a plan from the content of `plan.json`, in either format."""
    fields = dict(content)
    listed = fields.pop("segments", None)
    if not listed:  # format 1
        listed = [{"rows": fields.pop("n_rows"), "tables": fields.pop("tables")}]
    fields["segments"] = tuple(ModelSegment(**segment) for segment in listed)
    fields["components"] = {name: Component(**component) for name, component in fields["components"].items()}
    fields["provenance"] = Provenance.from_json(fields["provenance"])
    fields["recipe"] = Recipe(**fields["recipe"])
    # The folder names the model, so a renamed or copied folder never points at another's files.
    fields["label"] = label
    return ModelPlan(**fields)
