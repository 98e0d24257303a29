"""Records in `study.json` which results each step of a study gave, so that a later run can skip the step.

A study cannot simply ask each analysis again, since the activations that it read may have been dropped. So the journal
keeps receipts, which name results. The results' ledgers then say whether those are still current.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from actstore.messages import ActstoreError
from actstore.registry import analysis_named
from actstore.results.folder import ResultsFolder
from actstore.results.ledger import Receipt, model_in
from actstore.results.receipts import ReceiptChecker
from actstore.results.view import without_superseded
from actstore.store.corpus.root import CORPUS_MANIFEST, read_manifest
from actstore.store.io.durable import write_durably
from actstore.store.io.files import Files


@dataclass(frozen=True)
class ModelStep:
    """One step of a study for one model, as the journal identifies it."""

    slot: str  # says which step of which model this is
    key: str  # a digest of everything in the study that the step depends on
    analyses: Sequence[str] = ()  # its own analysis, and then any whose results it uses
    rows: dict[str, list[str]] = field(default_factory=dict)  # a filter for its rows of results, by corpus and model
    store_state: str | None = None  # a digest of the texts and labels in the step's store, if that exists
    is_stored: bool = False  # the model's activations are in that store
    is_relabelled: Callable[[], bool] = lambda: False  # tells whether that store differs from the study's files

    @property
    def revisions(self) -> list[int]:
        """Return each analysis's revision, which is raised when a change of code outdates its results."""
        return [analysis_named(name).revision for name in self.analyses]


class Journal:
    """The steps that have been run into a results folder."""

    def __init__(self, folder: ResultsFolder) -> None:
        self._folder = folder
        self._path = folder.path / "study.json"
        self._entries = self._read()
        self._checker = ReceiptChecker(folder)

    def is_done(self, step: ModelStep) -> bool:
        """Tell whether this step was run as it would be now, and all its results are still current."""
        entry = self._entries.get(step.slot) or self._entries.get(step.key)  # the first release had no slots
        if entry is None or entry["key"] != step.key:
            return False
        if "receipts" not in entry:
            return self._is_done_by_earlier_release(step)
        if step.store_state and entry.get("store") and step.store_state != entry["store"]:
            return False
        receipts = [Receipt(**receipt) for receipt in entry["receipts"]]
        return entry["revisions"] == step.revisions and self._checker.all_current(receipts)

    def add(self, steps: Sequence[ModelStep], receipts: Sequence[Receipt] = ()) -> None:
        """Record that these steps, which were run together, gave the results that these receipts name."""
        with self._folder.lock:
            self._entries = self._read()
            for step in steps:
                own_receipts = [asdict(receipt) for receipt in _own_receipts(receipts, step, steps)]
                self._entries[step.slot] = {
                    "key": step.key,
                    "revisions": step.revisions,
                    "receipts": own_receipts,
                    "store": step.store_state,
                }
            write_durably(self._path, [json.dumps(self._entries, indent=1, sort_keys=True).encode()])
        self.refresh()

    @property
    def state(self) -> str:
        """Return a digest of all the steps that have been run. The report is outdated when this changes."""
        return key_of({slot: entry for slot, entry in self._entries.items() if slot != "report"})

    def refresh(self) -> None:
        """Forget the ledgers that were read from the folder, after an analysis has written to it."""
        self._checker = ReceiptChecker(self._folder)

    def _is_done_by_earlier_release(self, step: ModelStep) -> bool:
        """Judge a step of the first two releases, which kept no receipts, by whether it still has any results.

        Every analysis had the revision 1 in those releases, so one that has been revised since is not done.
        """
        if not step.analyses:
            return True
        if step.is_stored or step.is_relabelled():  # the analysis itself can then tell whether its labels changed
            return False
        rows = self._folder.read(analysis_named(step.analyses[0]).table, step.rows)
        return set(step.revisions) == {1} and len(without_superseded(rows)) > 0

    def _read(self) -> dict[str, Any]:
        """Read the journal's entries by slot, in the format of any release."""
        try:
            content = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        except ValueError as error:
            raise ActstoreError(f"{self._path} is damaged. Delete it: each step is then checked anew.") from error
        if isinstance(content, dict):
            return content
        # The second release wrote a line of slot and key for each step, and the first only the key.
        return {line.split()[0]: {"key": line.split()[-1]} for line in content}


def _own_receipts(receipts: Sequence[Receipt], step: ModelStep, run_together: Sequence[ModelStep]) -> list[Receipt]:
    """Return the receipts without the results of the other steps' models, so that each model can be redone alone."""
    other_models: set[str] = set()
    for other in run_together:
        if other is not step:
            other_models.update(other.rows.get("model", ()))
    own = []
    for receipt in receipts:
        keys = {slot: key for slot, key in receipt.keys.items() if model_in(slot) not in other_models}
        own.append(Receipt(receipt.ledger, receipt.table, keys))
    return own


def state_of_store(files: Files) -> str | None:
    """Return a digest that changes when a store is appended to or annotated, or None if there is no store."""
    if not files.exists(CORPUS_MANIFEST):
        return None
    checksums = []
    for segment in read_manifest(files).segments:
        checksums.append({name: table["checksum"] for name, table in segment.tables.items()})
    return key_of(checksums)


def key_of(*parts: Any) -> str:
    """Hash any values that JSON can hold. An object counts as its attributes, so their names must not change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=vars).encode()).hexdigest()[:24]
