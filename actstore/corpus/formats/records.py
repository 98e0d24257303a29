"""Tables whose cells have types: JSON, JSON lines, Parquet, DataFrames and Hugging Face datasets."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from actstore.corpus.datafile import DataFile, in_portions
from actstore.corpus.formats.rows import UserTable, plain_headings
from actstore.messages import ActstoreError

_ARROW_BATCH_ROWS = 1000


def json_records(file: DataFile) -> Iterator[tuple[int, dict[str, Any]]]:
    return ((number, _record(file, line, number)) for number, line in file.lines() if line.strip())


def read_json_lines(file: DataFile) -> Iterator[UserTable]:
    for lines in file.lots_of_lines():
        records = {number: _record(file, line, number) for number, line in lines}
        yield rows_of(pd.DataFrame(list(records.values()), list(records), dtype=object), str(file.path), "line")


def read_json(file: DataFile) -> UserTable:
    records = _parse(file, "\n".join(line for _, line in file.lines()), 1)
    if not isinstance(records, list):
        raise ActstoreError(f"{file.path} must hold a list of objects, or else one object a line.")
    return rows_from_python(records, str(file.path))


def read_parquet(file: DataFile) -> Iterator[UserTable]:
    try:
        with pq.ParquetFile(file.path) as opened:
            yield from _from_arrow(opened.iter_batches(_ARROW_BATCH_ROWS), str(file.path))
    except (pa.ArrowException, OSError) as error:
        raise ActstoreError(f"Cannot read {file.path} as Parquet: {str(error).splitlines()[0]}") from error


def read_arrow(file: DataFile) -> Iterator[UserTable]:
    """As Hugging Face datasets saves them."""
    try:
        with pa.OSFile(str(file.path)) as stream:
            yield from _from_arrow(pa.ipc.open_stream(stream), str(file.path))
    except (pa.ArrowException, OSError) as error:
        raise ActstoreError(f"Cannot read {file.path} as an Arrow stream: {str(error).splitlines()[0]}") from error


def tables_from_python(data: Any, source: str, limit: int | None) -> Iterator[UserTable]:
    """As `rows_from_python`, a portion at a time. Of a stream, only the first `limit` rows are taken."""
    if isinstance(data, list | Iterator):
        entries = data if isinstance(data, list) else islice(data, limit and max(limit, 1))
        yield from _numbered(in_portions(entries, lambda entry: len(str(entry))), source)
    elif hasattr(data, "with_format"):  # a Hugging Face dataset
        tables = data.with_format("arrow").iter(_ARROW_BATCH_ROWS)
        yield from _from_arrow((batch for table in tables for batch in table.to_batches()), source)
    else:
        yield rows_from_python(data, source)


def _from_arrow(batches: Iterable[pa.RecordBatch], source: str) -> Iterator[UserTable]:
    return _numbered(map(pa.Table.from_batches, in_portions(batches, lambda batch: batch.nbytes)), source)


def _numbered(portions: Iterable[Any], source: str) -> Iterator[UserTable]:
    rows_before = 0
    for portion in portions:
        rows = rows_from_python(portion, source)
        yield replace(rows, table=rows.table.set_axis(rows.table.index + rows_before))
        rows_before += len(rows.table)


def rows_from_python(data: Any, source: str) -> UserTable:
    """From a DataFrame, a dataset, a dict of columns, or a list of texts, chats or records."""
    if isinstance(data, list):
        records = [
            entry if isinstance(entry, dict) else {"messages" if isinstance(entry, list) else "text": entry}
            for entry in data
        ]
        data = pd.DataFrame(records, dtype=object)
    table = data.to_pandas() if hasattr(data, "to_pandas") else pd.DataFrame(data)
    return rows_of(
        table.reset_index(drop=all(name is None or name in table for name in table.index.names)), source, "row"
    )


def rows_of(table: pd.DataFrame, source: str, counted_in: str) -> UserTable:
    names = plain_headings(table.columns, lambda cause: ActstoreError(f"In {source}, {cause}"))
    return UserTable(source, counted_in, table.set_axis(names, axis=1))


def _record(file: DataFile, line: str, number: int) -> dict[str, Any]:
    if not isinstance(record := _parse(file, line, number), dict):
        raise file.error(number, 'each line must be a JSON object, such as {"text": "..."}.')
    return record


def _parse(file: DataFile, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise file.error(
            first_line + error.lineno - 1, f"this is not JSON: {error.msg} at column {error.colno}."
        ) from error
    except (RecursionError, ValueError) as error:
        raise file.error(first_line, "the JSON is nested too deeply, or holds too long a number.") from error
