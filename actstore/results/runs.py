"""Reads and writes `runs.json`, which says what each run stands for, and the ledgers in `ledgers/`.

`ledger.py` explains ledgers and slots. A ledger is named after the first of its runs.
"""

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
    """What all the results of a run share. Both fields go into the run's entry in `runs.json`."""

    hashed: dict[str, Any]  # what its name is a hash of; without defaults, so that a new setting renames no old run
    notes: dict[str, Any]  # what is recorded only for readers

    @property
    def name(self) -> str:
        """Return the name of the first run with these settings, which is also the name of their ledger."""
        return run_id(self.hashed, 0)

    @property
    def each_head(self) -> bool:
        """Tell whether the run is of `--heads each`."""
        return self.hashed["settings"].get("heads") == "each"

    def for_question(self, number: int) -> "RunSettings":
        """Add a question's number to what is hashed, so that its runs get their own names. Question 0 adds nothing."""
        if number == 0:
            return self
        return replace(self, hashed={**self.hashed, "question": number})


class RunBook:
    """The `runs.json` and the ledgers of one results folder. Hold the folder's lock while changing them."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / RUNS
        self._ledgers = folder / _LEDGERS

    def entries(self) -> dict[str, Any]:
        """Read `runs.json`: each run's entry by its name. Refuse a damaged file, or one of a newer format."""
        try:
            runs: dict[str, Any] = json.loads(self._path.read_bytes()) if self._path.is_file() else {}
            newest = max((run["format_version"] for run in runs.values()), default=RESULTS_VERSION)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ActstoreError(f"{self._path} is damaged, or was not written by actstore.") from error
        if newest > RESULTS_VERSION:
            raise ActstoreError(f"{self._path.parent} has format version {newest}, which needs a newer actstore.")
        return runs

    def ledger_for(self, settings: RunSettings, question: Question, inputs: Inputs) -> tuple[RunSettings, Ledger]:
        """Find the ledger that is closest to this question, or begin an empty one if none is for it.

        Return the settings with that ledger's question number, which name it and its runs, and the ledger.
        """
        entries = self.entries()
        matches = []
        for number in count():
            numbered = settings.for_question(number)
            ledger = self._ledger_with_old_runs(numbered, entries)
            if not ledger.inputs:  # this is the first number that no question has
                break
            if ledger.question is None:
                _infer_store_state(ledger, entries, question)
            if question.is_asked_in(ledger, inputs):
                matches.append((numbered, ledger))
        if not matches:
            return numbered, ledger
        return max(matches, key=lambda match: question.closeness_to(match[1]))

    def ledger(self, name: str) -> Ledger | None:
        """Read a ledger, or return None if there is none. If one of its tables is gone, mark its results as lost."""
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
        """Save in every ledger which results lost a table, before a new result makes that file again and hides it."""
        for path in self._ledgers.glob("*.json"):
            ledger = self.ledger(path.stem)
            if ledger and ledger.lost:
                self.save_ledger(path.stem, ledger)

    def new_run(self, settings: RunSettings, ledger: Ledger) -> str:
        """Return the first name for a run with these settings that the ledger does not have yet."""
        names = (run_id(settings.hashed, variant) for variant in count())
        return next(name for name in names if name not in ledger.inputs)

    def save(
        self, settings: RunSettings, ledger: Ledger, run: str, models: Mapping[str, Any], tasks: Mapping[str, str]
    ) -> None:
        """Save a run's entry and its ledger. An existing entry keeps what it has, and gains these models and tasks."""
        entries = self.entries()
        entry = {**settings.hashed, **settings.notes}
        if run not in entries:
            entry["created"] = datetime.now().astimezone().isoformat(timespec="seconds")
        entry["description"] = description_of(entry, settings.hashed["settings"])
        entry.update(entries.get(run, {}))
        entry["format_version"] = RESULTS_VERSION
        if models:
            entry["models"] = {**entry.get("models", {}), **models}
        if tasks:
            entry["tasks"] = {**entry.get("tasks", {}), **tasks}
        _write_json_if_changed(self._path, entries | {run: entry}, indent=1)
        self.save_ledger(settings.name, ledger)

    def save_ledger(self, name: str, ledger: Ledger) -> None:
        """Write a ledger, if it has changed."""
        _write_json_if_changed(self._ledgers / f"{name}.json", vars(ledger), indent=None)

    def superseded(self, rows: pd.DataFrame) -> pd.Series:
        """Return a boolean for each row of a table, which is true where the ledgers say that it is superseded."""
        is_superseded = pd.Series(False, rows.index)
        columns = ["run", *(name for name in SLOT if name in rows)]
        for ledger in self._ledgers_with_several_runs():
            ledger_rows = rows.loc[rows["run"].isin(list(ledger.inputs)), columns]
            for index, row in zip(ledger_rows.index, ledger_rows.to_dict("records"), strict=True):
                is_superseded[index] = ledger.is_superseded(row["run"], slot_of(row, ledger.each_head), row)
        return is_superseded

    def _ledger_with_old_runs(self, settings: RunSettings, entries: Mapping[str, Any]) -> Ledger:
        """Read or begin the ledger of these settings, and add their runs that only `runs.json` has, as in format 1."""
        ledger = self.ledger(settings.name) or Ledger(settings.each_head)
        for variant in count():
            run = run_id(settings.hashed, variant)
            if run not in entries:
                break
            entry = entries[run]
            ledger.inputs.setdefault(run, named_inputs(entry.get("models", {}), entry.get("tasks", {})))
        return ledger

    def _ledgers_with_several_runs(self) -> Iterator[Ledger]:
        """Yield the ledgers in which one run could supersede another."""
        for path in self._ledgers.glob("*.json"):
            ledger = self._read_ledger(path)
            if len(ledger.inputs) > 1:
                yield ledger

    def _read_ledger(self, path: Path) -> Ledger:
        try:
            return Ledger(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ActstoreError(
                f"{path} is damaged. Delete it: its results are then checked or computed anew."
            ) from error


def _infer_store_state(ledger: Ledger, entries: Mapping[str, Any], question: Question) -> None:
    """Fill in the analysed store's state in an earlier release's ledger, from the entries of the ledger's runs.

    Use the state that the question's store is in now if any run had it, and otherwise the newest run's state.
    """
    states = [entries[run]["corpus_state"] for run in ledger.inputs if "corpus_state" in entries.get(run, {})]
    if not states or ANALYSED not in question.stores:
        return
    store = question.stores[ANALYSED]
    n_texts = store.first_texts[-1]
    same_as_now = [state for state in states if state["texts"] == n_texts and starts_with(store, state)]
    ledger.stores[ANALYSED] = same_as_now[-1] if same_as_now else states[-1]


def _write_json_if_changed(path: Path, content: Any, indent: int | None) -> None:
    data = json.dumps(content, indent=indent).encode()
    if not path.exists() or json.loads(path.read_bytes()) != json.loads(data):
        write_durably(path, [data])
