"""Decides which results hold: what each was computed from, which may be used again, and which are superseded.

A result has a slot, such as a model's layer for a task and a probe. It depends on inputs, each a name with a digest of
its content. Within one run a name has one digest, so a run never mixes two models or two sets of labels under one name.
Calls that ask the same question share a ledger, and a run is added to it when an input has changed. Only runs of one
ledger supersede each other. `questions.py` decides which calls ask the same question.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from actstore.results.tables import OTHER_SIDE

Inputs = Mapping[str, str]
SLOT = ["model", "component", "head", "task", "probe", "baseline", "seed", "layer", *OTHER_SIDE]


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def run_id(settings: Mapping[str, Any], variant: int) -> str:
    # Led by a letter, or a spreadsheet could read it as a number.
    return "r" + hashlib.sha256(json.dumps([settings, variant], sort_keys=True).encode()).hexdigest()[:10]


def slot_of(place: Mapping[str, Any], each_head: bool) -> str:
    """The heads of `--heads each` are computed together, so they share a slot."""
    return "|".join("each" if each_head and name == "head" else _spelt(place[name]) for name in SLOT if name in place)


def model_in(slot: str) -> str:
    """Give the first part of a slot, which is its model wherever it has one."""
    return slot.partition("|")[0]


def _spelt(value: Any) -> str:
    return "" if pd.isna(value) else str(value)


def slots_of(rows: pd.DataFrame, each_head: bool) -> list[str]:
    return [slot_of(row, each_head) for row in rows[[name for name in SLOT if name in rows]].to_dict("records")]


def named_inputs(models: Mapping[str, Any], tasks: Mapping[str, str]) -> dict[str, str]:
    """The inputs that `runs.json` spells out. For results of format 1, no others are known."""
    of_models = {f"model {label}": digest(model) for label, model in models.items()}
    return of_models | {f"task {name}": examples for name, examples in tasks.items()}


@dataclass
class Ledger:
    each_head: bool
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)  # by run, in the order they were made
    latest: dict[str, str] = field(default_factory=dict)  # each input as it was last seen
    slots: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by run and slot, the inputs' names
    current: dict[str, str] = field(default_factory=dict)  # by slot, the run that was last asked for it
    question: dict[str, str] | None = None  # None in a ledger of the second release
    stores: dict[str, dict[str, Any]] = field(default_factory=dict)  # by name, the state that each was last seen in
    detail_tables: list[str] = field(default_factory=list)  # those that its results have rows in
    lost: dict[str, list[str]] = field(default_factory=dict)  # by run, the slots whose details were deleted

    def key(self, run: str, slot: str) -> str | None:
        """None where it is not known what the run's result there was computed from."""
        names = self.slots.get(run, {}).get(slot)
        return None if names is None else result_key({name: self.inputs[run][name] for name in names})

    def agrees(self, run: str, inputs: Inputs) -> bool:
        return all(self.inputs[run].get(name, content) == content for name, content in inputs.items())

    def choose_run(
        self, wanted: Mapping[str, Inputs], seen: Inputs, finished: Collection[tuple[str, str]]
    ) -> str | None:
        """The run that can take all of a call's slots, or None if a new one is needed. `seen` are all its inputs."""

        def can_take(run: str, slot: str) -> bool:
            key = self.key(run, slot)
            return key == result_key(wanted[slot]) or (run, slot) not in finished

        fitting = [run for run in self.inputs if self.agrees(run, seen) and all(can_take(run, slot) for slot in wanted)]
        return max(
            reversed(fitting), key=lambda run: sum(self.current.get(slot) == run for slot in wanted), default=None
        )

    def record(self, run: str, wanted: Mapping[str, Inputs]) -> None:
        for slot, inputs in wanted.items():
            self.inputs.setdefault(run, {}).update(inputs)
            self.slots.setdefault(run, {})[slot] = sorted(inputs)

    def make_current(self, run: str, slots: Iterable[str], seen: Inputs) -> None:
        self.inputs[run].update(seen)
        self.latest.update(seen)
        self.current.update(dict.fromkeys(slots, run))

    def holds(self, run: str, slot: str, key: str, finished: Collection[tuple[str, str]]) -> bool:
        """Tell whether the run has the whole result with this key. `finished` are the runs and slots that have rows."""
        return (run, slot) in finished and self.key(run, slot) == key and slot not in self.lost.get(run, ())

    def lose_tables(self, names: Collection[str]) -> None:
        """Record that these tables are gone, so that all results so far are computed again when they are asked for."""
        if names:
            self.lost = {run: sorted(slots) for run, slots in self.slots.items()}
            self.detail_tables = [name for name in self.detail_tables if name not in names]

    def mark_whole(self, run: str, slots: Collection[str], detail_tables: Collection[str]) -> None:
        """Record that these results now have all their rows."""
        self.detail_tables = sorted({*self.detail_tables, *detail_tables})
        if run in self.lost:
            self.lost[run] = [slot for slot in self.lost[run] if slot not in slots]

    def is_superseded(self, run: str, slot: str, row: Mapping[str, Any]) -> bool:
        """Whether a later call has taken its slot, or has seen one of its inputs changed."""
        by_columns = [f"model {row.get('model')}", f"model {row.get('other_model')}", f"task {row.get('task')}"]
        names = [name for name in self.slots.get(run, {}).get(slot, by_columns) if name in self.inputs[run]]
        has_changed = any(self.latest.get(name, self.inputs[run][name]) != self.inputs[run][name] for name in names)
        return has_changed or self.current.get(slot, run) != run


@dataclass(frozen=True)
class Receipt:
    """Names results that a call returned, so that the ledger can later tell whether they still hold."""

    ledger: str
    table: str
    keys: dict[str, str]  # by slot


def result_key(inputs: Inputs) -> str:
    """Within one ledger and slot, results with one key are the same."""
    return digest(dict(inputs))
