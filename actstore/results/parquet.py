"""Parquet tables: single files that are merged into, and folders of files that are appended to."""

import io
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from actstore.store.io.durable import durable_stream, sync_folder

_ROWS_AT_ONCE = 1 << 19
_KEYS = b"actstore_keys"  # in a file's footer: the hash of every key that it has rows for


def encode_parquet(table: pd.DataFrame) -> bytes:
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pandas(table, preserve_index=False, nthreads=1), stream)
    return stream.getvalue()


def columns_of(path: Path) -> list[str]:
    return list(pq.read_schema(path).names)


def read_parquet(path: Path, only: dict[str, list] | None = None, *, categorical: bool = False) -> pd.DataFrame:
    schema = pq.ParquetDataset(path).schema
    filters = [(name, "in", values) for name, values in (only or {}).items() if name in schema.names]
    strings = _string_columns(schema) if categorical else None
    table = pq.read_table(path, filters=filters or None, read_dictionary=strings).to_pandas()
    return table.astype({"step": "Int64"}) if "step" in table else table


def merge_parquet(sources: Sequence[Path], key: list[str], out: Path, leave_out: Collection[int] = ()) -> None:
    """Write the rows of several files as one, a piece at a time. Of rows with one key, the latest file's stay."""
    keys = [_keys_in(source, key) for source in sources]
    latest = {hashed: index for index, own in enumerate(keys) for hashed in own if hashed not in leave_out}
    schema = pa.unify_schemas([_plain(pq.read_schema(source)) for source in sources], promote_options="permissive")
    with durable_stream(out) as stream, pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        for index, source in enumerate(sources):
            lost = np.array([hashed for hashed in keys[index] if latest.get(hashed) != index], np.uint64)
            for batch in _batches(source):
                kept = batch.filter(~np.isin(_hashes(batch, key), lost)) if len(lost) else batch
                columns = [
                    kept[field.name].cast(field.type)
                    if field.name in kept.column_names
                    else pa.nulls(len(kept), field.type)
                    for field in schema
                ]
                writer.write_batch(pa.record_batch(columns, schema=schema))
        writer.add_key_value_metadata({_KEYS: json.dumps(list(latest))})


def append_parquet(folder: Path, name: str, additions: Sequence[Path], key: list[str], scratch: Path) -> None:
    """Add a file to a table. An earlier one is rewritten only if it has rows that the new ones replace.

    Safe to cut short and repeat. Files are made in `scratch`, since readers take every file in the folder.
    """
    _make_folder(folder, key)
    new, rewritten = scratch / "new.parquet", scratch / "rewritten.parquet"
    merge_parquet(additions, key, new)
    new_keys = _keys_in(new, key)
    for earlier in folder.glob("*.parquet"):
        if earlier.stem != name and not new_keys.isdisjoint(_keys_in(earlier, key)):
            merge_parquet([earlier], key, rewritten, leave_out=new_keys)
            rewritten.replace(earlier)
    new.replace(folder / f"{name}.parquet")
    sync_folder(folder)


def _make_folder(folder: Path, key: list[str]) -> None:
    """Format 1 has a single file in its place, which becomes the folder's first."""
    staging = folder.with_name(f".{folder.name}")
    if folder.is_file():
        merge_parquet([folder], key, staging / "0.parquet")
        folder.unlink()
    if staging.is_dir():
        staging.rename(folder)
    folder.mkdir(exist_ok=True)
    sync_folder(folder.parent)


def _keys_in(path: Path, key: list[str]) -> set[int]:
    if listed := (pq.read_metadata(path).metadata or {}).get(_KEYS):
        return set(json.loads(listed))
    return {hashed for batch in _batches(path, key) for hashed in np.unique(_hashes(batch, key)).tolist()}


def _batches(path: Path, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, read_dictionary=_string_columns(pq.read_schema(path))) as file:
        yield from file.iter_batches(_ROWS_AT_ONCE, columns=columns)


def _hashes(batch: pa.RecordBatch, key: list[str]) -> np.ndarray:
    hashes = np.zeros(len(batch), np.uint64)
    for name in key:
        column = batch[name]
        if pa.types.is_dictionary(column.type):
            distinct = column.dictionary.to_numpy(zero_copy_only=False)
            of_column = pd.util.hash_array(distinct, categorize=False)[column.indices.to_numpy()]
        else:
            of_column = pd.util.hash_array(column.cast(pa.int64()).fill_null(-1).to_numpy())
        hashes = hashes * np.uint64(1_000_003) + of_column
    return hashes


def _plain(schema: pa.Schema) -> pa.Schema:
    """Strings, not dictionaries: pandas would read those as categoricals, which cannot be compared with each other."""
    strings = _string_columns(schema)
    return pa.schema([(field.name, pa.string() if field.name in strings else field.type) for field in schema])


def _string_columns(schema: pa.Schema) -> list[str]:
    kinds = pa.types.is_dictionary, pa.types.is_string, pa.types.is_large_string
    return [field.name for field in schema if any(is_kind(field.type) for is_kind in kinds)]
