"""`runs.json`, which says what each run stands for, and the ledgers beside it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from actstore.messages import ActstoreError
from actstore.results.ledger import SLOT, Inputs, Ledger, named_inputs, run_id, slot_of
from actstore.results.naming import description_of
from actstore.results.questions import ANALYSED, Question, starts_with
from actstore.results.tables import file_of
from actstore.store.io.durable import write_durably

RESULTS_VERSION = 2
RUNS = "runs.json"
_LEDGERS = "ledgers"


@dataclass(frozen=True)
class RunSettings:
    """All that the results of a run share."""

    hashed: dict[str, Any]  # without defaults, so that a new setting renames no old run
    notes: dict[str, Any]  # for readers

    @property
    def name(self) -> str:
        return run_id(self.hashed, 0)

    @property
    def each_head(self) -> bool:
        return self.hashed["settings"].get("heads") == "each"

    def for_question(self, number: int) -> "RunSettings":
        """Name the runs of a further question with these settings apart from those of the first, which is 0."""
        return replace(self, hashed={**self.hashed, "question": number}) if number else self


class RunBook:
    """Whoever changes it holds the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self._path, self._ledgers = folder / RUNS, folder / _LEDGERS

    def entries(self) -> dict[str, Any]:
        try:
            runs: dict[str, Any] = json.loads(self._path.read_bytes()) if self._path.is_file() else {}
            newest = max((run["format_version"] for run in runs.values()), default=RESULTS_VERSION)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ActstoreError(f"{self._path} is damaged, or was not written by actstore.") from error
        if newest > RESULTS_VERSION:
            raise ActstoreError(f"{self._path.parent} has format version {newest}, which needs a newer actstore.")
        return runs

    def ledger_for(self, settings: RunSettings, question: Question, inputs: Inputs) -> tuple[RunSettings, Ledger]:
        """Find the ledger of this question, or begin one. The settings that are returned name it and its runs."""
        entries = self.entries()
        fitting = []
        for numbered in map(settings.for_question, count()):
            ledger = self._ledger_with_old_runs(numbered, entries)
            if not ledger.inputs:
                break
            if ledger.question is None:
                _infer_store(ledger, entries, question)
            if question.is_asked_in(ledger, inputs):
                fitting.append((numbered, ledger))
        return max(fitting, key=lambda found: question.closeness_to(found[1]), default=(numbered, ledger))

    def ledger(self, name: str) -> Ledger | None:
        """Read a ledger, and allow for any of its tables that have been deleted since."""
        path = self._ledgers / f"{name}.json"
        if not path.exists():
            return None
        ledger = self._read_ledger(path)
        ledger.lose_tables([table for table in ledger.detail_tables if not self.has_table(table)])
        return ledger

    def has_table(self, name: str) -> bool:
        """Tell whether a table's file is there, or its folder has any file."""
        path = self._path.parent / file_of(name)
        return path.is_file() or (path.is_dir() and any(path.iterdir()))

    def record_lost_tables(self) -> None:
        """Tell every ledger of deleted tables now, since the next result will make their files again."""
        for path in self._ledgers.glob("*.json"):
            ledger = self.ledger(path.stem)
            if ledger and ledger.lost:
                self.save_ledger(path.stem, ledger)

    def new_run(self, settings: RunSettings, ledger: Ledger) -> str:
        return next(run for variant in count() if (run := run_id(settings.hashed, variant)) not in ledger.inputs)

    def save(self, settings: RunSettings, ledger: Ledger, run: str, **members: Mapping[str, Any]) -> None:
        """`members` are the run's further models and tasks, by name. Writes only what has changed."""
        entries = self.entries()
        entry = {**settings.hashed, **settings.notes}
        if run not in entries:
            entry["created"] = datetime.now().astimezone().isoformat(timespec="seconds")
        entry["description"] = description_of(entry, settings.hashed["settings"])
        entry |= {**entries.get(run, {}), "format_version": RESULTS_VERSION}
        entry |= {kind: {**entry.get(kind, {}), **named} for kind, named in members.items() if named}
        _write_if_changed(self._path, entries | {run: entry}, indent=1)
        self.save_ledger(settings.name, ledger)

    def save_ledger(self, name: str, ledger: Ledger) -> None:
        """Write a ledger, if it has changed."""
        _write_if_changed(self._ledgers / f"{name}.json", vars(ledger), indent=None)

    def superseded(self, rows: pd.DataFrame) -> pd.Series:
        """Of a table's rows."""
        marks = pd.Series(False, rows.index)
        columns = ["run", *(name for name in SLOT if name in rows)]
        for ledger in self._ledgers_of_several_runs():
            places = rows.loc[rows["run"].isin(list(ledger.inputs)), columns]
            for index, row in zip(places.index, places.to_dict("records"), strict=True):
                marks[index] = ledger.is_superseded(row["run"], slot_of(row, ledger.each_head), row)
        return marks

    def _ledger_with_old_runs(self, settings: RunSettings, entries: Mapping[str, Any]) -> Ledger:
        """Add any runs that have these settings but no ledger, as those of format 1."""
        ledger = self.ledger(settings.name) or Ledger(settings.each_head)
        for run in (run_id(settings.hashed, variant) for variant in count()):
            if run not in entries:
                break
            ledger.inputs.setdefault(run, named_inputs(entries[run].get("models", {}), entries[run].get("tasks", {})))
        return ledger

    def _ledgers_of_several_runs(self) -> Iterator[Ledger]:
        ledgers = map(self._read_ledger, self._ledgers.glob("*.json"))
        return (ledger for ledger in ledgers if len(ledger.inputs) > 1)

    def _read_ledger(self, path: Path) -> Ledger:
        try:
            return Ledger(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ActstoreError(
                f"{path} is damaged. Delete it: its results are then checked or computed anew."
            ) from error


def _infer_store(ledger: Ledger, entries: Mapping[str, Any], question: Question) -> None:
    """Give an earlier release's ledger the state of its store, which only the entries of its runs recorded."""
    states = [entries[run]["corpus_state"] for run in ledger.inputs if "corpus_state" in entries.get(run, {})]
    if states and ANALYSED in question.stores:
        store = question.stores[ANALYSED]
        same = [state for state in states if state["texts"] == store.first_texts[-1] and starts_with(store, state)]
        ledger.stores[ANALYSED] = (same or states)[-1]


def _write_if_changed(path: Path, content: Any, indent: int | None) -> None:
    data = json.dumps(content, indent=indent).encode()
    if not path.exists() or json.loads(path.read_bytes()) != json.loads(data):
        write_durably(path, [data])
