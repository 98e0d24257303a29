"""Reads and writes the tables of a results folder, so that a crash at any moment loses no finished result.

Each finished job's rows are written to a folder of their own in `.pending/`. A merge moves those folders to
`.merging/`, adds their rows to the tables, and then deletes them.
"""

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
    IDENTIFYING,
    KEY,
    OPTIONAL_PROBE_TABLES,
    PARQUET,
    STANDARD_TABLES,
    SUPERSEDED,
    file_of,
    key_columns,
    read_csv,
    with_standard_dtypes,
    write_csv,
)
from actstore.store.io.durable import PARTIAL_SUFFIX, write_durably
from actstore.store.io.files import Location
from actstore.store.io.locks import FolderLock

REPORT = "report.html"
_REQUIRED_SCORE_COLUMNS = (*KEY, "layer", "accuracy", "r2", "validation_score", "n_test", "extraction_where")


class ResultsFolder:
    """A results folder on the local disk. Several processes may use one at once."""

    def __init__(self, location: Location | None) -> None:
        """Open a folder, which need not exist yet. None makes a temporary one that lasts as long as this object."""
        if location is None:
            location = tempfile.mkdtemp(prefix="actstore-results-")
            weakref.finalize(self, shutil.rmtree, location, ignore_errors=True)
        if "://" in os.fspath(location):
            raise ActstoreError(f"Results go to a local folder, not to {location}.")
        self.path = Path(location).expanduser()
        self.runs = RunBook(self.path)
        self.lock = FolderLock(self.path, ".lock")
        self._pending = self.path / ".pending"
        self._merging = self.path / ".merging"

        # Look for tables before `runs.json`. Another process may be starting the folder, and it writes that file first.
        file_names = ["zarr.json", REPORT, *map(file_of, STANDARD_TABLES)]
        has_tables = any((self.path / name).exists() for name in file_names)
        if self.path.is_file() or (has_tables and not self.exists):
            raise ActstoreError(f"{self.path} holds files that are not actstore's results. Choose another folder.")

    @property
    def exists(self) -> bool:
        """Tell whether any run has been recorded here."""
        return (self.path / RUNS).is_file()

    def table_names(self) -> list[str]:
        """List the tables that the folder may have: the standard ones, and the main table of each of its runs."""
        main_tables = [entry["table"] for entry in self.runs.entries().values() if "table" in entry]
        return list(dict.fromkeys([*STANDARD_TABLES, *OPTIONAL_PROBE_TABLES, *main_tables]))

    def add(self, **tables: pd.DataFrame) -> None:
        """Write rows of several tables to `.pending/`, atomically. They can be read after the next `merge`."""
        finished = self._pending / f"{time.time_ns()}-{uuid.uuid4().hex}"
        unfinished = finished.with_suffix(PARTIAL_SUFFIX)
        for name, table in tables.items():
            rows = table if name in PARQUET else with_standard_dtypes(table)
            write_durably(unfinished / f"{name}.parquet", [encode_parquet(rows)])
        unfinished.rename(finished)

    @contextmanager
    def merging_afterwards(self) -> Iterator[None]:
        """Merge the pending rows when the block ends, even if it raises."""
        try:
            yield
        finally:
            self.merge()

    def merge(self) -> None:
        """Merge all pending rows into the tables. It is safe to interrupt this and call it again."""
        if not self._merging.exists() and not self._pending_folders():
            return
        with self.lock:
            # An interrupted merge is finished first, with no new rows, so that it writes the same files again.
            self._finish_merge()
            for pending in self._pending_folders():
                self._merging.mkdir(exist_ok=True)
                pending.rename(self._merging / pending.name)
            self._finish_merge()

    def mark_superseded(self, names: Collection[str]) -> None:
        """Rewrite any of these tables whose `superseded` column no longer agrees with the ledgers."""
        with self.lock:
            for name in names:
                if name in PARQUET:  # only CSV files have the column
                    continue
                table = self.read(name)
                if len(table) and not table[SUPERSEDED].equals(self.runs.superseded(table)):
                    self._write_csv(name, table)

    def read(self, name: str, only: dict[str, list] | None = None, *, categorical: bool = False) -> pd.DataFrame:
        """Read a table, or return an empty one if the folder does not have it.

        `only` maps columns to the values to keep. `categorical` reads a Parquet table's text as categoricals.
        """
        path = self.path / file_of(name)
        if not self.runs.has_table(name):
            return pd.DataFrame(columns=[*IDENTIFYING, SUPERSEDED])
        if name in PARQUET:
            try:
                return read_parquet(path, only, categorical=categorical)
            except (ValueError, OSError) as error:
                raise ActstoreError(f"Cannot read {path}, which is damaged: {first_line(error)}") from error
        table = read_csv(path)
        if name == "scores":
            for column in _REQUIRED_SCORE_COLUMNS:
                if column not in table:
                    raise ActstoreError(
                        f"{path} has no column {column}. It may have been saved over by another program."
                    )
        if SUPERSEDED not in table:  # as in format 1
            table = table.assign(**{SUPERSEDED: False})
        return filter_rows(table, only or {})

    def finished(self, table: str, each_head: bool) -> set[tuple[str, str]]:
        """Return every `(run, slot)` that has rows in a table. `each_head` is true for runs of `--heads each`."""
        rows = self.read(table)
        return set(zip(rows["run"], slots_of(rows, each_head), strict=True))

    def restore_summary(self) -> None:
        """Write `summary.csv` again from the scores, if it has been deleted."""
        if self.runs.has_table("scores") and not self.runs.has_table("summary"):
            with self.lock:
                self._write_csv("scores", self.read("scores"))

    def summarise(self, scores: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `summary.csv` for some of this folder's scores."""
        return with_standard_dtypes(summarise(scores, self._tied_layers))

    def _tied_layers(self, curves: list[pd.DataFrame]) -> list[str]:
        """Return the `tied_layers` of each curve of scores, and run paired tests only for those that are new.

        A run's results never change, so `summary.csv` is still right about a curve that has the same layers.
        """
        columns = [name for name in KEY if name != "step"]
        summary = self.read("summary")
        tied_layers = {}
        if "chosen_by" in summary:  # format 1 lacks the column, and its tied layers are not reused
            tied_layers = summary.set_index([*columns, "layers"])["tied_layers"].to_dict()
        keys = [(*curve.iloc[0][columns], format_numbers(curve["layer"])) for curve in curves]
        new_curves = {key: curve for key, curve in zip(keys, curves, strict=True) if key not in tied_layers}
        computed = SavedPredictions(self.read).tied_layers(list(new_curves.values()))
        tied_layers.update(zip(new_curves, computed, strict=True))
        return [tied_layers[key] for key in keys]

    def _pending_folders(self) -> list[Path]:
        """List the folders that `add` has finished writing, oldest first."""
        return sorted(path for path in self._pending.glob("*") if path.suffix != PARTIAL_SUFFIX)

    def _finish_merge(self) -> None:
        """Add the rows in `.merging/` to their tables, and then delete that folder."""
        if not self._merging.exists():
            return
        files = sorted(self._merging.glob("*/*.parquet"))
        # Parquet tables go first. A result counts as done once a CSV file has it, so its details must be there by then.
        names = sorted({file.stem for file in files}, key=lambda name: (name not in PARQUET, name))
        for name in names:
            new_files = [file for file in files if file.stem == name]
            path = self.path / file_of(name)
            key = key_columns(name, columns_of(new_files[0]))
            if name in APPENDED:
                append_parquet(path, new_files[0].parent.name, new_files, key, self._merging)
            elif name in PARQUET:
                sources = [path, *new_files] if path.exists() else new_files
                merge_parquet(sources, key, path)
            else:
                self._merge_csv(name, key, new_files)
        # The folder is renamed before it is deleted, so that a half-deleted one is never merged again.
        merged = self.path / ".merged"
        shutil.rmtree(merged, ignore_errors=True)
        self._merging.rename(merged)
        shutil.rmtree(merged)

    def _merge_csv(self, name: str, key: list[str], new_files: list[Path]) -> None:
        """Add the rows of Parquet files to a CSV table. For each value of `key`, keep only the latest file's rows."""
        parts = [self.read(name), *map(pd.read_parquet, new_files)]
        numbered = [part.assign(_part=number) for number, part in enumerate(parts) if len(part)]
        table = with_standard_dtypes(pd.concat(numbered, ignore_index=True))
        latest_part = table.groupby(key, dropna=False)["_part"].transform("max")
        table = table[table["_part"] == latest_part].drop(columns="_part")
        self._write_csv(name, sort_rows(table, list(self.runs.entries())))

    def _write_csv(self, name: str, table: pd.DataFrame) -> None:
        """Write a table with an up-to-date `superseded` as its last column. For the scores, write the summary too."""
        table = table.assign(**{SUPERSEDED: self.runs.superseded(table)})
        if name == "scores":
            table = with_comparisons(table)
            write_csv(self.path / file_of("summary"), self.summarise(table))
        columns = [*table.columns.drop(SUPERSEDED), SUPERSEDED]
        write_csv(self.path / file_of(name), table[columns])


def require_no_result_at(out: Location) -> None:
    """Refuse an output file that would overwrite one of a results folder's own files."""
    path = Path(out).expanduser().resolve()
    if not (path.parent / RUNS).is_file():
        return
    own_files = [REPORT, RUNS, *map(file_of, ResultsFolder(path.parent).table_names())]
    if path.name.lower() in own_files:
        raise ActstoreError(f"{out} belongs to a results folder. Choose another --out.")


def filter_rows(table: pd.DataFrame, only: dict[str, list]) -> pd.DataFrame:
    """Keep the rows that have one of the listed values in each column of `only`. Ignore columns that are absent."""
    for column, values in only.items():
        if column in table:
            table = table[table[column].isin(values)]
    return table.reset_index(drop=True)


def sort_rows(table: pd.DataFrame, runs: list[str]) -> pd.DataFrame:
    """Sort a table by its identifying columns. Runs go in the given order, and checkpoints and heads by number."""

    def sort_key(column: pd.Series) -> pd.Series:
        if column.name == "run":
            return column.map({run: index for index, run in enumerate(runs)})
        if column.name in ("model", "other_model", "head"):
            return column.map({name: _pad_numbers(name) for name in column.unique()})
        return column

    columns = [name for name in IDENTIFYING if name in table]
    return table.sort_values(columns, key=sort_key, kind="stable", ignore_index=True)


def _pad_numbers(name: str) -> str:
    """Pad the numbers in a name with zeros, so that `step2` sorts before `step10`."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name)
