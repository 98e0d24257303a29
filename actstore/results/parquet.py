"""Reads, merges and appends to the Parquet tables of a results folder.

A table is a single file that each merge rewrites, or a folder of files that each merge adds to. `key` is always the
columns that identify a result: its new rows replace all of its old ones. Each file's footer lists the hashes of the
keys that it has rows for, so that a merge can tell which files to rewrite without reading their rows.
"""

import io
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from actstore.store.io.durable import durable_stream, sync_folder

_ROWS_PER_BATCH = 1 << 19
_FOOTER_ENTRY = b"actstore_keys"


def encode_parquet(table: pd.DataFrame) -> bytes:
    """Return the bytes of a Parquet file that holds the table, without its index."""
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pandas(table, preserve_index=False, nthreads=1), stream)
    return stream.getvalue()


def columns_of(path: Path) -> list[str]:
    """Return the names of a Parquet file's columns."""
    return list(pq.read_schema(path).names)


def read_parquet(path: Path, only: dict[str, list] | None = None, *, categorical: bool = False) -> pd.DataFrame:
    """Read a Parquet file, or a folder of them.

    `only` maps columns to the values to keep, and may name absent columns. `categorical` reads text as categoricals.
    """
    schema = pq.ParquetDataset(path).schema
    filters = [(name, "in", values) for name, values in (only or {}).items() if name in schema.names]
    categorical_columns = _string_columns(schema) if categorical else None
    table = pq.read_table(path, filters=filters or None, read_dictionary=categorical_columns).to_pandas()
    return table.astype({"step": "Int64"}) if "step" in table else table


def merge_parquet(sources: Sequence[Path], key: list[str], out: Path, leave_out: Collection[int] = ()) -> None:
    """Write the rows of several files as one, a record batch at a time. `out` may be one of the sources.

    For each key, keep only the rows of the last source that has it. Drop the keys whose hashes are in `leave_out`.
    """
    hashes_by_source = [_key_hashes_in_file(source, key) for source in sources]
    last_source = {}  # by the hash of each key that is kept
    for index, hashes in enumerate(hashes_by_source):
        for hashed in hashes:
            if hashed not in leave_out:
                last_source[hashed] = index

    schemas = [_with_plain_strings(pq.read_schema(source)) for source in sources]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    with durable_stream(out) as stream, pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        for index, source in enumerate(sources):
            dropped = [hashed for hashed in hashes_by_source[index] if last_source.get(hashed) != index]
            dropped_hashes = np.array(dropped, np.uint64)
            for batch in _record_batches(source):
                if dropped:
                    batch = batch.filter(~np.isin(_key_hashes(batch, key), dropped_hashes))
                writer.write_batch(_cast_to_schema(batch, schema))
        writer.add_key_value_metadata({_FOOTER_ENTRY: json.dumps(list(last_source))})


def append_parquet(folder: Path, name: str, new_files: Sequence[Path], key: list[str], scratch: Path) -> None:
    """Add the rows of `new_files` to a table that is a folder, as one file called `name`.

    An earlier file is rewritten only if it has rows that the new ones replace. It is safe to interrupt this and call
    it again. Files are made in `scratch` and then moved, because readers take every file in the folder.
    """
    _make_table_folder(folder, key)
    new = scratch / "new.parquet"
    rewritten = scratch / "rewritten.parquet"
    merge_parquet(new_files, key, new)
    new_hashes = _key_hashes_in_file(new, key)
    for earlier in folder.glob("*.parquet"):
        if earlier.stem != name and not new_hashes.isdisjoint(_key_hashes_in_file(earlier, key)):
            merge_parquet([earlier], key, rewritten, leave_out=new_hashes)
            rewritten.replace(earlier)
    new.replace(folder / f"{name}.parquet")
    sync_folder(folder)


def _make_table_folder(folder: Path, key: list[str]) -> None:
    """Create a table's folder. Format 1 has a single file at that path, which becomes the folder's first file."""
    staging = folder.with_name(f".{folder.name}")
    if folder.is_file():
        merge_parquet([folder], key, staging / "0.parquet")
        folder.unlink()
    if staging.is_dir():  # which an interrupted call may also have left
        staging.rename(folder)
    folder.mkdir(exist_ok=True)
    sync_folder(folder.parent)


def _key_hashes_in_file(path: Path, key: list[str]) -> set[int]:
    """Return the hash of every key in a file: from its footer if they are listed there, or else from its rows."""
    footer = pq.read_metadata(path).metadata or {}
    if footer.get(_FOOTER_ENTRY):
        return set(json.loads(footer[_FOOTER_ENTRY]))
    hashes: set[int] = set()
    for batch in _record_batches(path, key):
        hashes.update(np.unique(_key_hashes(batch, key)).tolist())
    return hashes


def _record_batches(path: Path, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Read a file a piece at a time, with its text columns dictionary-encoded."""
    with pq.ParquetFile(path, read_dictionary=_string_columns(pq.read_schema(path))) as file:
        yield from file.iter_batches(_ROWS_PER_BATCH, columns=columns)


def _key_hashes(batch: pa.RecordBatch, key: list[str]) -> np.ndarray:
    """Return a 64-bit hash of each row's key. Its columns must be dictionary-encoded text, or integers."""
    hashes = np.zeros(len(batch), np.uint64)
    for name in key:
        column = batch[name]
        if pa.types.is_dictionary(column.type):
            distinct = column.dictionary.to_numpy(zero_copy_only=False)
            column_hashes = pd.util.hash_array(distinct, categorize=False)[column.indices.to_numpy()]
        else:
            column_hashes = pd.util.hash_array(column.cast(pa.int64()).fill_null(-1).to_numpy())
        hashes = hashes * np.uint64(1_000_003) + column_hashes
    return hashes


def _cast_to_schema(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Give a record batch the schema's columns and types. Columns that it lacks are filled with nulls."""
    columns = []
    for field in schema:
        if field.name in batch.column_names:
            columns.append(batch[field.name].cast(field.type))
        else:
            columns.append(pa.nulls(len(batch), field.type))
    return pa.record_batch(columns, schema=schema)


def _with_plain_strings(schema: pa.Schema) -> pa.Schema:
    """Make every text column a plain string column.

    pandas would read dictionary columns as categoricals, which cannot be compared with each other.
    """
    strings = _string_columns(schema)
    return pa.schema([(field.name, pa.string() if field.name in strings else field.type) for field in schema])


def _string_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the columns that hold text, in any of Arrow's types for it."""
    names = []
    for field in schema:
        if pa.types.is_dictionary(field.type) or pa.types.is_string(field.type) or pa.types.is_large_string(field.type):
            names.append(field.name)
    return names
