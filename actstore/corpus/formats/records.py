"""Reads tables whose cells have types: JSON, JSON lines, Parquet, DataFrames and Hugging Face datasets.

Each becomes a `UserTable`, or one for each portion where the format can be read bit by bit. `source` is what error
messages call the data.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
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


def looks_like_json_lines(lines: Sequence[str]) -> bool:
    """Tell whether a file's first line looks like a whole JSON object."""
    return bool(lines) and lines[0].lstrip().startswith('{"') and lines[0].rstrip().endswith("}")


def json_records(file: DataFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number and the JSON object of each line that is not blank."""
    return ((number, _parse_record(file, line, number)) for number, line in file.lines() if line.strip())


def read_json_lines(file: DataFile) -> Iterator[UserTable]:
    """Yield a table for each portion of a file that has a JSON object on each line."""
    for lines in file.lines_in_portions():
        records = {number: _parse_record(file, line, number) for number, line in lines}
        table = pd.DataFrame(list(records.values()), index=list(records), dtype=object)
        yield _user_table(table, str(file.path), "line")


def read_json(file: DataFile) -> UserTable:
    """Read a file that holds one JSON list."""
    records = _parse_json(file, "\n".join(line for _, line in file.lines()), 1)
    if not isinstance(records, list):
        raise ActstoreError(f"{file.path} must hold a list of objects, or else one object a line.")
    return _table_from_python(records, str(file.path))


def read_parquet(file: DataFile) -> Iterator[UserTable]:
    """Yield a table for each portion of a Parquet file."""
    try:
        with pq.ParquetFile(file.path) as opened:
            yield from _tables_from_arrow(opened.iter_batches(_ARROW_BATCH_ROWS), str(file.path))
    except (pa.ArrowException, OSError) as error:
        raise ActstoreError(f"Cannot read {file.path} as Parquet: {str(error).splitlines()[0]}") from error


def read_arrow(file: DataFile) -> Iterator[UserTable]:
    """Yield a table for each portion of an Arrow stream, which is the format that Hugging Face datasets saves."""
    try:
        with pa.OSFile(str(file.path)) as stream:
            yield from _tables_from_arrow(pa.ipc.open_stream(stream), str(file.path))
    except (pa.ArrowException, OSError) as error:
        raise ActstoreError(f"Cannot read {file.path} as an Arrow stream: {str(error).splitlines()[0]}") from error


def tables_from_python(data: Any, source: str, limit: int | None) -> Iterator[UserTable]:
    """Yield a table for each portion of data in memory. From an iterator, only the first `limit` rows are taken."""
    if isinstance(data, list | Iterator):
        if isinstance(data, Iterator) and limit is not None:
            # A negative limit is refused later, by code that needs a text to get that far.
            data = islice(data, 1 if limit < 0 else limit)
        yield from _numbered_tables(in_portions(data, lambda entry: len(str(entry))), source)
    elif hasattr(data, "with_format"):  # a Hugging Face dataset
        tables = data.with_format("arrow").iter(_ARROW_BATCH_ROWS)
        batches = (batch for table in tables for batch in table.to_batches())
        yield from _tables_from_arrow(batches, source)
    else:
        yield _table_from_python(data, source)


def _tables_from_arrow(batches: Iterable[pa.RecordBatch], source: str) -> Iterator[UserTable]:
    """Gather Arrow's record batches into portions, and yield a table for each."""
    portions = in_portions(batches, lambda batch: batch.nbytes)
    return _numbered_tables(map(pa.Table.from_batches, portions), source)


def _numbered_tables(portions: Iterable[Any], source: str) -> Iterator[UserTable]:
    """Yield a table for each portion, with row numbers that run on from one table to the next."""
    rows_before = 0
    for portion in portions:
        rows = _table_from_python(portion, source)
        yield replace(rows, table=rows.table.set_axis(rows.table.index + rows_before))
        rows_before += len(rows.table)


def _table_from_python(data: Any, source: str) -> UserTable:
    """Make one table of a DataFrame, an Arrow table, a dict of columns, or a list of texts, chats or records."""
    if isinstance(data, list):
        data = pd.DataFrame([_as_record(entry) for entry in data], dtype=object)
    if isinstance(data, pa.Table):
        data = data.to_pandas(integer_object_nulls=True)  # or a tool's argument 1 would become 1.0 beside a gap
    table = data.to_pandas() if hasattr(data, "to_pandas") else pd.DataFrame(data)
    # A named index holds data, so it becomes a column, unless there is one of that name already.
    index_adds_nothing = all(name is None or name in table for name in table.index.names)
    return _user_table(table.reset_index(drop=index_adds_nothing), source, "row")


def _as_record(entry: Any) -> dict[Any, Any]:
    """Turn an entry of a list into a row: a dict is one already, a list is a chat, and anything else is a text."""
    if isinstance(entry, dict):
        return entry
    return {"messages": entry} if isinstance(entry, list) else {"text": entry}


def _user_table(table: pd.DataFrame, source: str, row_noun: str) -> UserTable:
    """Wrap a DataFrame as a `UserTable`, with its headings normalised."""
    names = plain_headings(table.columns, lambda cause: ActstoreError(f"In {source}, {cause}"))
    return UserTable(source, row_noun, table.set_axis(names, axis=1))


def _parse_record(file: DataFile, line: str, number: int) -> dict[str, Any]:
    """Parse a line as JSON, and refuse anything but an object."""
    record = _parse_json(file, line, number)
    if not isinstance(record, dict):
        raise file.error(number, 'each line must be a JSON object, such as {"text": "..."}.')
    return record


def _parse_json(file: DataFile, text: str, first_line: int) -> Any:
    """Parse JSON that starts on line `first_line` of the file, so that an error can name the right line."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise file.error(line, f"this is not JSON: {error.msg} at column {error.colno}.") from error
    except (RecursionError, ValueError) as error:
        raise file.error(first_line, "the JSON is nested too deeply, or holds too long a number.") from error
