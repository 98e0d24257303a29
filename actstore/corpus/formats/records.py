"""Tables whose cells have types: JSON, JSON lines, Parquet, DataFrames and Hugging Face datasets."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa

from actstore.corpus.datafile import DataFile
from actstore.corpus.formats.rows import UserTable, plain_headings
from actstore.messages import ActstoreError


def json_records(file: DataFile) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in file.lines():
        if line.strip():
            record = _parse(file, line, number)
            if not isinstance(record, dict):
                raise file.error(number, 'each line must be a JSON object, such as {"text": "..."}.')
            yield number, record


def read_json_lines(file: DataFile) -> UserTable:
    records = dict(json_records(file))
    return rows_of(pd.DataFrame(list(records.values()), list(records), dtype=object), str(file.path), "line")


def read_json(file: DataFile) -> UserTable:
    records = _parse(file, "\n".join(line for _, line in file.lines()), 1)
    if not isinstance(records, list):
        raise ActstoreError(f"{file.path} must hold a list of objects, or else one object a line.")
    return rows_from_python(records, str(file.path))


def read_parquet(file: DataFile) -> UserTable:
    try:
        return rows_from_python(pd.read_parquet(file.path), str(file.path))
    except (pa.ArrowException, OSError) as error:
        raise ActstoreError(f"Cannot read {file.path} as Parquet: {str(error).splitlines()[0]}") from error


def read_arrow(file: DataFile) -> UserTable:
    """As Hugging Face datasets saves them."""
    try:
        with pa.memory_map(str(file.path)) as stream:
            return rows_from_python(pa.ipc.open_stream(stream).read_all(), str(file.path))
    except (pa.ArrowException, OSError) as error:
        raise ActstoreError(f"Cannot read {file.path} as an Arrow stream: {str(error).splitlines()[0]}") from error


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


def _parse(file: DataFile, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise file.error(
            first_line + error.lineno - 1, f"this is not JSON: {error.msg} at column {error.colno}."
        ) from error
    except (RecursionError, ValueError) as error:
        raise file.error(first_line, "the JSON is nested too deeply, or holds too long a number.") from error
