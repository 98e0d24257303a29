"""Writes a results folder. Results land in `.pending/` as they finish, and are merged into the tables together."""

import os
import re
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from actstore.messages import ActstoreError, first_line
from actstore.options import format_numbers
from actstore.results.differences import SavedPredictions
from actstore.results.ledger import slots_of
from actstore.results.parquet import append_parquet, columns_of, encode_parquet, merge_parquet, read_parquet
from actstore.results.runs import RUNS, RunBook
from actstore.results.summary import summarise, with_comparisons
from actstore.results.tables import (
    APPENDED,
    FIRST_TABLES,
    IDENTIFYING,
    KEY,
    OF_PROBES,
    PARQUET,
    SUPERSEDED,
    file_of,
    key_of,
    read_csv,
    typed,
    write_csv,
)
from actstore.store.io.durable import PARTIAL_SUFFIX, write_durably
from actstore.store.io.files import Location
from actstore.store.io.locks import FolderLock

REPORT = "report.html"
_OF_ALL_SCORES = (*KEY, "layer", "accuracy", "r2", "validation_score", "n_test", "extraction_where")


class ResultsFolder:
    """Several processes may use one at once."""

    def __init__(self, location: Location | None) -> None:
        """None is a temporary folder that lasts as long as this object."""
        if location is None:
            location = tempfile.mkdtemp(prefix="actstore-results-")
            weakref.finalize(self, shutil.rmtree, location, ignore_errors=True)
        if "://" in os.fspath(location):
            raise ActstoreError(f"Results go to a local folder, not to {location}.")
        self.path = Path(location).expanduser()
        self.runs, self.lock = RunBook(self.path), FolderLock(self.path, ".lock")
        self._pending, self._merging = self.path / ".pending", self.path / ".merging"
        # Looked for first, since another process may be starting the folder.
        has_tables = any((self.path / name).exists() for name in ("zarr.json", REPORT, *map(file_of, FIRST_TABLES)))
        if self.path.is_file() or (has_tables and not self.exists):
            raise ActstoreError(f"{self.path} holds files that are not actstore's results. Choose another folder.")

    @property
    def exists(self) -> bool:
        return (self.path / RUNS).is_file()

    def table_names(self) -> list[str]:
        of_runs = (entry["table"] for entry in self.runs.entries().values() if "table" in entry)
        return list(dict.fromkeys([*FIRST_TABLES, *OF_PROBES, *of_runs]))

    def add(self, **tables: pd.DataFrame) -> None:
        """Keep rows of several tables: all of them or, if this is cut short, none."""
        batch = self._pending / f"{time.time_ns()}-{uuid.uuid4().hex}"
        partial = batch.with_suffix(PARTIAL_SUFFIX)
        for name, table in tables.items():
            write_durably(partial / f"{name}.parquet", [encode_parquet(table if name in PARQUET else typed(table))])
        partial.rename(batch)

    @contextmanager
    def merging_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.merge()

    def merge(self) -> None:
        """Safe to cut short and repeat: what was being merged is finished first, and in the same way."""
        if not self._merging.exists() and not self._finished_batches():
            return
        with self.lock:
            self._merge_batches()
            for batch in self._finished_batches():
                self._merging.mkdir(exist_ok=True)
                batch.rename(self._merging / batch.name)
            self._merge_batches()

    def mark_superseded(self, names: Collection[str]) -> None:
        """Bring the marks in these tables up to date with the ledgers."""
        with self.lock:
            for name in names:
                table = None if name in PARQUET else self.read(name)
                if table is not None and len(table) and not table[SUPERSEDED].equals(self.runs.superseded(table)):
                    self._write_csv(name, table)

    def read(self, name: str, only: dict[str, list] | None = None, *, categorical: bool = False) -> pd.DataFrame:
        """A table, with only the given values in the given columns. Empty where there is no such table yet."""
        path = self.path / file_of(name)
        if not self.runs.has_table(name):
            return pd.DataFrame(columns=[*IDENTIFYING, SUPERSEDED])
        if name in PARQUET:
            try:
                return read_parquet(path, only, categorical=categorical)
            except (ValueError, OSError) as error:
                raise ActstoreError(f"Cannot read {path}, which is damaged: {first_line(error)}") from error
        table = read_csv(path)
        if name == "scores" and (lacking := [column for column in _OF_ALL_SCORES if column not in table]):
            raise ActstoreError(f"{path} has no column {lacking[0]}. It may have been saved over by another program.")
        return rows_with(table if SUPERSEDED in table else table.assign(**{SUPERSEDED: False}), only or {})

    def finished(self, table: str, each_head: bool) -> set[tuple[str, str]]:
        """Find the runs and slots that have rows in a table."""
        rows = self.read(table)
        return set(zip(rows["run"], slots_of(rows, each_head), strict=True))

    def restore_summary(self) -> None:
        """Write `summary.csv` again from the scores, if it has been deleted."""
        if self.runs.has_table("scores") and not self.runs.has_table("summary"):
            with self.lock:
                self._write_csv("scores", self.read("scores"))

    def summarise(self, scores: pd.DataFrame) -> pd.DataFrame:
        return typed(summarise(scores, self._tied_layers))

    def _tied_layers(self, curves: list[pd.DataFrame]) -> list[str]:
        """A run's results never change, so what `summary.csv` says of the same layers holds, unless it is format 1."""
        which, known = [name for name in KEY if name != "step"], {}
        if "chosen_by" in (summary := self.read("summary")):
            known = summary.set_index([*which, "layers"])["tied_layers"].to_dict()
        keys = [(*curve.iloc[0][which], format_numbers(curve["layer"])) for curve in curves]
        new = {key: curve for key, curve in zip(keys, curves, strict=True) if key not in known}
        known |= zip(new, SavedPredictions(self.read).tied_layers(list(new.values())), strict=True)
        return [known[key] for key in keys]

    def _finished_batches(self) -> list[Path]:
        return sorted(batch for batch in self._pending.glob("*") if batch.suffix != PARTIAL_SUFFIX)

    def _merge_batches(self) -> None:
        if not self._merging.exists():
            return
        files = sorted(self._merging.glob("*/*.parquet"))
        # A table that says what is done comes after those that it vouches for.
        for name in sorted({file.stem for file in files}, key=lambda name: (name not in PARQUET, name)):
            additions, path = [file for file in files if file.stem == name], self.path / file_of(name)
            key = key_of(name, columns_of(additions[0]))
            if name in APPENDED:
                append_parquet(path, additions[0].parent.name, additions, key, self._merging)
            elif name in PARQUET:
                merge_parquet([path, *additions] if path.exists() else additions, key, path)
            else:
                self._merge_csv(name, key, additions)
        merged = self.path / ".merged"
        shutil.rmtree(merged, ignore_errors=True)
        shutil.rmtree(self._merging.rename(merged))

    def _merge_csv(self, name: str, key: list[str], additions: list[Path]) -> None:
        pieces = [piece for piece in (self.read(name), *map(pd.read_parquet, additions)) if len(piece)]
        table = typed(pd.concat([piece.assign(_age=age) for age, piece in enumerate(pieces)], ignore_index=True))
        table = table[table["_age"] == table.groupby(key, dropna=False)["_age"].transform("max")].drop(columns="_age")
        self._write_csv(name, in_order(table, list(self.runs.entries())))

    def _write_csv(self, name: str, table: pd.DataFrame) -> None:
        table = table.assign(**{SUPERSEDED: self.runs.superseded(table)})
        if name == "scores":
            table = with_comparisons(table)
            write_csv(self.path / file_of("summary"), self.summarise(table))
        write_csv(self.path / file_of(name), table[[*table.columns.drop(SUPERSEDED), SUPERSEDED]])


def require_no_result_at(out: Location) -> None:
    """For a file that is about to be written."""
    path = Path(out).expanduser().resolve()
    if (path.parent / RUNS).is_file():
        own = REPORT, RUNS, *map(file_of, ResultsFolder(path.parent).table_names())
        if path.name.lower() in own:
            raise ActstoreError(f"{out} belongs to a results folder. Choose another --out.")


def rows_with(table: pd.DataFrame, only: dict[str, list]) -> pd.DataFrame:
    for column, values in only.items():
        table = table[table[column].isin(values)] if column in table else table
    return table.reset_index(drop=True)


def in_order(table: pd.DataFrame, runs: list[str]) -> pd.DataFrame:
    """Runs in the given order, and checkpoints and heads by number."""

    def sort_key(column: pd.Series) -> pd.Series:
        if column.name == "run":
            return column.map({run: index for index, run in enumerate(runs)})
        if column.name in ("model", "other_model", "head"):
            return column.map({name: _padded(name) for name in column.unique()})
        return column

    return table.sort_values(
        [name for name in IDENTIFYING if name in table], key=sort_key, kind="stable", ignore_index=True
    )


def _padded(name: str) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name)
