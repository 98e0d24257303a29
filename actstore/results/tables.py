"""The tables of a results folder, and reading and writing them."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from actstore.messages import ActstoreError
from actstore.spreadsheet import as_text, from_text
from actstore.store.durable import durable_stream, write_durably

SITE = ["run", "corpus", "model", "step", "component", "head", "task"]
KEY = [*SITE, "probe", "seed", "test"]
_TEXT = {
    *("run", "corpus", "model", "component", "head", "task", "probe", "test", "positive", "shape", "method"),
    *("extraction_where", "layers", "tied_layers", "best_by", "metric", "outlier_examples"),
    *("other_model", "other_component", "other_head", "a", "b", "c", "d"),
}
_WHOLE_NUMBERS = re.compile(r"step|seed|(best_|other_|mixed_)?layer|n_.*|rank_.*|id[0-9]+.*|outlier_rows|width")
_ROWS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class Table:
    file: str
    key: list[str]  # new rows replace all the old ones that have their key


TABLES = {  # in the order they are merged: a table that says what is done comes after those it vouches for
    "texts": Table("texts.parquet", ["run", "corpus_identity"]),
    "examples": Table("examples.parquet", ["run", "task"]),
    "splits": Table("splits.parquet", ["run", "task", "seed"]),
    "predictions": Table("predictions.parquet", [*KEY, "layer"]),
    "variance": Table("variance.parquet", [*SITE, "layer"]),
    "mixing": Table("mixing.csv", [*SITE, "probe", "seed", "layer"]),
    "scores": Table("scores.csv", [*KEY, "layer"]),
    "summary": Table("summary.csv", KEY),
    "dimensionality": Table("dimensionality.csv", [*SITE, "layer"]),
    "similarity": Table(
        "similarity.csv", [*SITE, "layer", "other_model", "other_component", "other_head", "other_layer"]
    ),
    "analogies": Table("analogies.csv", ["run", "model"]),
    "steering": Table("steering.csv", [*SITE, "seed", "layer"]),
}


def typed(table: pd.DataFrame) -> pd.DataFrame:
    """With text as text, and counts as whole numbers even where some are missing."""
    table = table.copy()
    for name in table:
        if name in _TEXT:
            table[name] = table[name].astype(object).fillna("").astype("str")
        elif _WHOLE_NUMBERS.fullmatch(name):
            table[name] = table[name].astype("Int64" if name == "step" or table[name].isna().any() else np.int64)
    return table


def read_csv(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(_TEXT, str), keep_default_na=False, na_values=[""])
        if "run" not in table:
            raise ValueError("it has no run column")
        table = typed(table)
    except (ValueError, TypeError) as error:
        raise ActstoreError(
            f"Cannot read {path}, which may have been saved over by another program: {error}."
        ) from error
    return table.assign(**{name: from_text(table[name]) for name in table if name in _TEXT})


def write_csv(path: Path, table: pd.DataFrame) -> None:
    table = typed(table)
    table = table.assign(**{name: as_text(table[name]) for name in table if name in _TEXT})
    write_durably(path, [table.to_csv(index=False).encode()])


def encode_parquet(table: pd.DataFrame) -> bytes:
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pandas(table, preserve_index=False), stream)
    return stream.getvalue()


def read_parquet(path: Path, only: dict[str, list] | None = None, *, categorical: bool = False) -> pd.DataFrame:
    schema = pq.read_schema(path)
    filters = [(name, "in", values) for name, values in (only or {}).items() if name in schema.names]
    strings = _string_columns(schema) if categorical else None
    table = pq.read_table(path, filters=filters or None, read_dictionary=strings).to_pandas()
    return table.astype({"step": "Int64"}) if "step" in table else table


def merge_parquet(path: Path, key: list[str], additions: Sequence[Path]) -> None:
    """Add the rows of further files to a table, a piece at a time. Of rows with one key, the latest file's stay."""
    sources = [*([path] if path.exists() else []), *additions]
    latest: dict[int, int] = {}
    for index, source in enumerate(sources):
        for batch in _batches(source, key):
            latest |= dict.fromkeys(np.unique(_hashes(batch, key)).tolist(), index)
    schema = pa.unify_schemas([_plain(pq.read_schema(source)) for source in sources], promote_options="permissive")
    with durable_stream(path) as stream, pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        for index, source in enumerate(sources):
            own = np.array([hashed for hashed, owner in latest.items() if owner == index], np.uint64)
            for batch in _batches(source):
                kept = batch.filter(np.isin(_hashes(batch, key), own))
                columns = [
                    kept[f.name].cast(f.type) if f.name in kept.column_names else pa.nulls(len(kept), f.type)
                    for f in schema
                ]
                writer.write_batch(pa.record_batch(columns, schema=schema))


def _batches(path: Path, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, read_dictionary=_string_columns(pq.read_schema(path))) as file:
        yield from file.iter_batches(_ROWS_AT_ONCE, columns=columns)


def _hashes(batch: pa.RecordBatch, key: list[str]) -> np.ndarray:
    hashes = np.zeros(len(batch), np.uint64)
    for name in key:
        column = batch[name]
        if pa.types.is_dictionary(column.type):
            own = pd.util.hash_array(column.dictionary.to_numpy(zero_copy_only=False))[column.indices.to_numpy()]
        else:
            own = pd.util.hash_array(column.cast(pa.int64()).fill_null(-1).to_numpy())
        hashes = hashes * np.uint64(1_000_003) + own
    return hashes


def _plain(schema: pa.Schema) -> pa.Schema:
    """Strings, not dictionaries: pandas would read those as categoricals, which cannot be compared with each other."""
    strings = _string_columns(schema)
    return pa.schema([(field.name, pa.string() if field.name in strings else field.type) for field in schema])


def _string_columns(schema: pa.Schema) -> list[str]:
    kinds = pa.types.is_dictionary, pa.types.is_string, pa.types.is_large_string
    return [field.name for field in schema if any(is_kind(field.type) for is_kind in kinds)]
