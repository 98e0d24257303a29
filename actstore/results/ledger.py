"""The ledger, which records what each result was computed from, and so which can be reused and which are superseded.

A result has a slot, such as a model's layer for a task and a probe. It depends on inputs, each a name with a digest of
its content. Within one run a name has one digest, so a run never mixes two models or two sets of labels under one name.
Calls that ask the same question share a ledger, and a run is added to it when an input has changed. Only runs of one
ledger supersede each other. `questions.py` decides which calls ask the same question, and `runs.py` saves the ledgers.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from actstore.results.tables import OTHER_SIDE

Inputs = Mapping[str, str]  # each input's name, and a digest of its content
# The columns whose values make a slot.
SLOT = ["model", "component", "head", "task", "probe", "baseline", "seed", "layer", *OTHER_SIDE]


def digest(content: Any) -> str:
    """Return a short hash of anything that can be written as JSON."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def run_id(settings: Mapping[str, Any], variant: int) -> str:
    """Return the name of a run. `variant` counts, from 0, the runs that have these settings but different inputs."""
    # It starts with a letter, so that a spreadsheet cannot read it as a number.
    return "r" + hashlib.sha256(json.dumps([settings, variant], sort_keys=True).encode()).hexdigest()[:10]


def result_key(inputs: Inputs) -> str:
    """Hash all of a result's inputs. Within one ledger and slot, results with the same key are the same."""
    return digest(dict(inputs))


def slot_of(row: Mapping[str, Any], each_head: bool) -> str:
    """Return a row's slot: its values in the `SLOT` columns that it has, joined by `|`.

    The heads of `--heads each` are computed together, so with `each_head` they all share one slot.
    """
    parts = []
    for name in SLOT:
        if name not in row:
            continue
        if each_head and name == "head":
            parts.append("each")
        elif pd.isna(row[name]):
            parts.append("")
        else:
            parts.append(str(row[name]))
    return "|".join(parts)


def slots_of(rows: pd.DataFrame, each_head: bool) -> list[str]:
    """Return the slot of each row of a table."""
    columns = [name for name in SLOT if name in rows]
    return [slot_of(row, each_head) for row in rows[columns].to_dict("records")]


def model_in(slot: str) -> str:
    """Return the first part of a slot, which is its model wherever it has one."""
    return slot.partition("|")[0]


def named_inputs(models: Mapping[str, Any], tasks: Mapping[str, str]) -> dict[str, str]:
    """Turn a run's `models` and `tasks`, as `runs.json` has them, into inputs.

    For results of format 1, these are the only inputs that are known.
    """
    model_inputs = {f"model {label}": digest(model) for label, model in models.items()}
    task_inputs = {f"task {name}": examples_digest for name, examples_digest in tasks.items()}
    return model_inputs | task_inputs


@dataclass
class Ledger:
    """The runs that answer one question, and what their results were computed from. Its fields are saved as JSON.

    In its methods, `finished` is every `(run, slot)` that has rows in the results' main table.
    """

    each_head: bool  # whether its runs are of `--heads each`
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)  # each run's inputs, with the oldest run first
    latest: dict[str, str] = field(default_factory=dict)  # each input's digest when it was last seen
    slots: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by run and slot, the names of its inputs
    current: dict[str, str] = field(default_factory=dict)  # by slot, the run that it was last assigned to
    question: dict[str, str] | None = None  # the question's `parts`; None in a ledger of the second release
    stores: dict[str, dict[str, Any]] = field(default_factory=dict)  # by name, the state that each was last seen in
    detail_tables: list[str] = field(default_factory=list)  # the further tables that its results have rows in
    lost: dict[str, list[str]] = field(default_factory=dict)  # by run, the slots whose rows in those were deleted

    def key(self, run: str, slot: str) -> str | None:
        """Return the `result_key` of the result in a run's slot, or None if its inputs were not recorded."""
        names = self.slots.get(run, {}).get(slot)
        if names is None:
            return None
        return result_key({name: self.inputs[run][name] for name in names})

    def agrees(self, run: str, inputs: Inputs) -> bool:
        """Tell whether the run has the same digest for each of these inputs that it knows."""
        return all(self.inputs[run].get(name, content) == content for name, content in inputs.items())

    def choose_run(
        self, inputs_by_slot: Mapping[str, Inputs], all_inputs: Inputs, finished: Collection[tuple[str, str]]
    ) -> str | None:
        """Return an existing run that can take all of a call's results, or None if a new run is needed.

        A run can take them if it agrees with `all_inputs`, and each slot is empty or already has the same result. Of
        several such runs, prefer the one that is current for the most slots, and then the newest.
        """

        def can_take(run: str, slot: str) -> bool:
            return (run, slot) not in finished or self.key(run, slot) == result_key(inputs_by_slot[slot])

        def count_current_slots(run: str) -> int:
            return sum(self.current.get(slot) == run for slot in inputs_by_slot)

        candidates = []
        for run in self.inputs:
            if self.agrees(run, all_inputs) and all(can_take(run, slot) for slot in inputs_by_slot):
                candidates.append(run)
        return max(reversed(candidates), key=count_current_slots, default=None)

    def record(self, run: str, inputs_by_slot: Mapping[str, Inputs]) -> None:
        """Record which inputs the results in these slots of a run are computed from."""
        for slot, inputs in inputs_by_slot.items():
            self.inputs.setdefault(run, {}).update(inputs)
            self.slots.setdefault(run, {})[slot] = sorted(inputs)

    def make_current(self, run: str, slots: Iterable[str], all_inputs: Inputs) -> None:
        """Make this the current run for these slots, and record these digests as the inputs' latest."""
        self.inputs[run].update(all_inputs)
        self.latest.update(all_inputs)
        self.current.update(dict.fromkeys(slots, run))

    def has_result(self, run: str, slot: str, key: str, finished: Collection[tuple[str, str]]) -> bool:
        """Tell whether a run's slot has the result with this `result_key`, with none of its rows deleted."""
        return (run, slot) in finished and self.key(run, slot) == key and slot not in self.lost.get(run, ())

    def lose_tables(self, names: Collection[str]) -> None:
        """Record that these tables are gone, so that all results so far are computed again when they are asked for."""
        if names:
            self.lost = {run: sorted(slots) for run, slots in self.slots.items()}
            self.detail_tables = [name for name in self.detail_tables if name not in names]

    def mark_complete(self, run: str, slots: Collection[str], detail_tables: Collection[str]) -> None:
        """Record that the results in these slots now have all their rows, and which detail tables those are in."""
        self.detail_tables = sorted({*self.detail_tables, *detail_tables})
        if run in self.lost:
            self.lost[run] = [slot for slot in self.lost[run] if slot not in slots]

    def is_superseded(self, run: str, slot: str, row: Mapping[str, Any]) -> bool:
        """Tell whether a later call has given this slot to another run, or has seen one of its inputs changed.

        If the slot's inputs were not recorded, they are taken to be the models and the task in the result's `row`.
        """
        if self.current.get(slot, run) != run:
            return True
        names_from_row = [f"model {row.get('model')}", f"model {row.get('other_model')}", f"task {row.get('task')}"]
        names = self.slots.get(run, {}).get(slot, names_from_row)
        used = self.inputs[run]
        return any(name in used and name in self.latest and self.latest[name] != used[name] for name in names)


@dataclass(frozen=True)
class Receipt:
    """Names the results that a call returned, so that the ledger can later tell whether they are still current."""

    ledger: str  # the ledger's name
    table: str  # the results' main table
    keys: dict[str, str]  # by slot, the `result_key`
