"""Which results each step of a study gave. Whether those are still done is for their ledgers to say.

A study cannot simply ask each analysis again, since the activations that it read may have been dropped.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from actstore.messages import ActstoreError
from actstore.registry import analysis_named
from actstore.results.folder import ResultsFolder
from actstore.results.ledger import Receipt, model_in
from actstore.results.receipts import ReceiptChecker
from actstore.results.view import without_superseded
from actstore.store.io.durable import write_durably


@dataclass(frozen=True)
class Milestone:
    """One step of a study, for one model."""

    slot: str  # which step of which model
    key: str  # of everything in the study that the step depends on
    analyses: Sequence[str] = ()  # its own, and then any whose results it uses
    rows: dict[str, list[str]] = field(default_factory=dict)  # its corpus and model, as its table has them

    @property
    def revisions(self) -> list[int]:
        return [analysis_named(name).revision for name in self.analyses]


class Journal:
    def __init__(self, folder: ResultsFolder) -> None:
        self._folder = folder
        self._path = folder.path / "study.json"
        self._entries = self._read()
        self._checker = ReceiptChecker(folder)

    def has(self, milestone: Milestone) -> bool:
        """Tell whether this step was run as it would be now, and all its results still hold."""
        entry = self._entries.get(milestone.slot) or self._entries.get(milestone.key)
        if entry is None or entry["key"] != milestone.key:
            return False
        if "receipts" not in entry:
            return self._has_rows_of_earlier_release(milestone)
        receipts = [Receipt(**receipt) for receipt in entry["receipts"]]
        return entry["revisions"] == milestone.revisions and self._checker.all_current(receipts)

    def add(self, milestones: Sequence[Milestone], receipts: Sequence[Receipt] = ()) -> None:
        """Record that these steps gave the results of these receipts."""
        with self._folder.lock:
            self._entries = self._read()
            for milestone in milestones:
                own = [asdict(receipt) for receipt in _of_models(receipts, milestone, milestones)]
                self._entries[milestone.slot] = {
                    "key": milestone.key,
                    "revisions": milestone.revisions,
                    "receipts": own,
                }
            write_durably(self._path, [json.dumps(self._entries, indent=1, sort_keys=True).encode()])
        self.look_again()

    @property
    def state(self) -> str:
        """A digest of all the steps that have been run, which the report is of."""
        return key_of({slot: entry for slot, entry in self._entries.items() if slot != "report"})

    def look_again(self) -> None:
        """Forget what was read from the folder, after an analysis has written to it."""
        self._checker = ReceiptChecker(self._folder)

    def _has_rows_of_earlier_release(self, milestone: Milestone) -> bool:
        """The first two releases kept no receipts, and every analysis of theirs had the revision 1."""
        if not milestone.analyses:
            return True
        rows = self._folder.read(analysis_named(milestone.analyses[0]).table, milestone.rows)
        return set(milestone.revisions) == {1} and len(without_superseded(rows)) > 0

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        except ValueError as error:
            raise ActstoreError(f"{self._path} is damaged. Delete it: each step is then checked anew.") from error
        if isinstance(content, dict):
            return content
        # The second release wrote a line of slot and key for each step, and the first only the key.
        return {line.split()[0]: {"key": line.split()[-1]} for line in content}


def _of_models(receipts: Sequence[Receipt], milestone: Milestone, together: Sequence[Milestone]) -> list[Receipt]:
    """Leave out the results of the other models that one call analysed, so that each model can be redone alone."""
    others = {label for other in together if other is not milestone for label in other.rows.get("model", ())}
    return [
        Receipt(receipt.ledger, receipt.table, {s: key for s, key in receipt.keys.items() if model_in(s) not in others})
        for receipt in receipts
    ]


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=vars).encode()).hexdigest()[:24]
