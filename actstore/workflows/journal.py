"""What a study has finished. It is kept among the results, since dropped activations can no longer show that."""

import hashlib
import json
from typing import Any, NamedTuple

from actstore.results.folder import ResultsFolder
from actstore.store.durable import write_durably


class Milestone(NamedTuple):
    """A slot is done with one key at a time, so going back to earlier labels is noticed."""

    slot: str  # which step of which model
    key: str  # of everything that the step depends on


class Journal:
    def __init__(self, folder: ResultsFolder) -> None:
        self._folder, self._path = folder, folder.path / "study.json"
        self._lines = self._read()

    def has(self, milestone: Milestone) -> bool:
        """Format 1 has keys without their slots."""
        in_slot = {line for line in self._lines if line.startswith(f"{milestone.slot} ")}
        return " ".join(milestone) in in_slot if in_slot else milestone.key in self._lines

    def add(self, milestones: list[Milestone]) -> None:
        slots = tuple(f"{milestone.slot} " for milestone in milestones)
        with self._folder.lock:
            self._lines = {line for line in self._read() if not line.startswith(slots)} | set(map(" ".join, milestones))
            write_durably(self._path, [json.dumps(sorted(self._lines), indent=1).encode()])

    @property
    def report(self) -> Milestone:
        return Milestone("report", key_of(sorted(line for line in self._lines if not line.startswith("report"))))

    def _read(self) -> set[str]:
        return set(json.loads(self._path.read_bytes())) if self._path.exists() else set()


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=vars).encode()).hexdigest()[:24]
