"""Writes a results folder. Results land in `.pending/` as they finish, and are merged into the tables together."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from actstore.messages import ActstoreError
from actstore.results.summary import summarise, with_comparisons
from actstore.results.tables import TABLES, encode_parquet, merge_parquet, read_csv, read_parquet, typed, write_csv
from actstore.store.durable import PARTIAL_SUFFIX, write_durably
from actstore.store.files import Location

RESULTS_VERSION = 1
REPORT = "report.html"
_RUNS = "runs.json"


class ResultsFolder:
    def __init__(self, location: Location | None) -> None:
        """None is a temporary folder that lasts as long as this object."""
        if location is None:
            location = tempfile.mkdtemp(prefix="actstore-results-")
            weakref.finalize(self, shutil.rmtree, location, ignore_errors=True)
        if "://" in os.fspath(location):
            raise ActstoreError(f"Results go to a local folder, not to {location}.")
        self.path = Path(location).expanduser()
        self._pending = self.path / ".pending"
        self._lock = FileLock(self.path / ".lock")
        ours = ["zarr.json", REPORT, *(table.file for table in TABLES.values())]
        if self.path.is_file() or (not self.exists and any((self.path / name).exists() for name in ours)):
            raise ActstoreError(f"{self.path} holds files that are not actstore's results. Choose another folder.")

    @property
    def exists(self) -> bool:
        return (self.path / _RUNS).is_file()

    def runs(self) -> dict[str, Any]:
        try:
            runs: dict[str, Any] = json.loads((self.path / _RUNS).read_bytes()) if self.exists else {}
            newest = max((run["format_version"] for run in runs.values()), default=RESULTS_VERSION)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ActstoreError(f"{self.path / _RUNS} is damaged, or was not written by actstore.") from error
        if newest > RESULTS_VERSION:
            raise ActstoreError(f"{self.path} has format version {newest}, which needs a newer actstore.")
        return runs

    def claim_run(self, hashed: Mapping[str, Any], notes: Mapping[str, Any], **members: Mapping[str, Any]) -> str:
        """The id of the run with these settings, recorded along with `notes`.

        `members` are its models and tasks by name. Where a name has meant something else in that run, such as other
        weights under one label, a new run is made, so that nothing is skipped as done that is not.
        """
        members = json.loads(json.dumps(members))
        with self._lock:
            runs = self.runs()
            for variant in count():
                # Led by a letter, or a spreadsheet could read it as a number.
                run = "r" + hashlib.sha256(json.dumps([hashed, variant], sort_keys=True).encode()).hexdigest()[:10]
                entry = runs.get(run, {"format_version": RESULTS_VERSION, **hashed, **notes})
                if all(entry.get(kind, {}).get(n, v) == v for kind, own in members.items() for n, v in own.items()):
                    break
            entry = entry | {kind: {**entry.get(kind, {}), **own} for kind, own in members.items()}
            if runs.get(run) != entry:
                write_durably(self.path / _RUNS, [json.dumps(runs | {run: entry}, indent=1).encode()])
        return run

    def add(self, **tables: pd.DataFrame) -> None:
        """Keep rows of several tables: all of them or, if this is cut short, none."""
        batch = self._pending / f"{time.time_ns()}-{uuid.uuid4().hex}"
        partial = batch.with_suffix(PARTIAL_SUFFIX)
        for name, table in tables.items():
            is_csv = TABLES[name].file.endswith(".csv")
            write_durably(partial / f"{name}.parquet", [encode_parquet(typed(table) if is_csv else table)])
        partial.rename(batch)

    @contextmanager
    def merging_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.merge()

    def merge(self) -> None:
        """Safe to cut short and repeat."""
        if not self._pending.is_dir() or not any(self._pending.iterdir()):
            return
        with self._lock:
            batches = sorted(batch for batch in self._pending.iterdir() if batch.suffix != PARTIAL_SUFFIX)
            for name, table in TABLES.items():
                additions = [file for batch in batches if (file := batch / f"{name}.parquet").exists()]
                if additions and table.file.endswith(".csv"):
                    self._merge_csv(name, additions)
                elif additions:
                    merge_parquet(self.path / table.file, table.key, additions)
            for batch in batches:
                shutil.rmtree(batch)

    def read(self, name: str, only: dict[str, list] | None = None, *, categorical: bool = False) -> pd.DataFrame:
        """A table, with only the given values in the given columns. Empty where there is no such table yet."""
        path = self.path / TABLES[name].file
        if not path.exists():
            return pd.DataFrame(columns=TABLES[name].key)
        if path.suffix == ".parquet":
            return read_parquet(path, only, categorical=categorical)
        table = read_csv(path)
        for column, values in (only or {}).items():
            table = table[table[column].isin(values)] if column in table else table
        return table.reset_index(drop=True)

    def _merge_csv(self, name: str, additions: list[Path]) -> None:
        key, stored = TABLES[name].key, self.read(name)
        pieces = [*([stored] if len(stored) else []), *map(pd.read_parquet, additions)]
        table = typed(pd.concat([piece.assign(_age=age) for age, piece in enumerate(pieces)], ignore_index=True))
        table = table[table["_age"] == table.groupby(key, dropna=False)["_age"].transform("max")].drop(columns="_age")
        table = table.sort_values(key, key=self._sort_key, kind="stable", ignore_index=True)
        if name == "scores":
            table = with_comparisons(table)
            write_csv(self.path / TABLES["summary"].file, summarise(table))
        write_csv(self.path / TABLES[name].file, table)

    def _sort_key(self, column: pd.Series) -> pd.Series:
        """Runs in the order they were made, and checkpoints and heads by number."""
        if column.name == "run":
            return column.map({run: index for index, run in enumerate(self.runs())})
        if column.name in ("model", "other_model", "head"):
            return column.map({name: _padded(name) for name in column.unique()})
        return column


def _padded(name: str) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name)
