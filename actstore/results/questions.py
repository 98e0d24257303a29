"""Decides whether a call asks the same question as earlier ones. Only then may it supersede their results."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from actstore.results.ledger import Inputs, Ledger
from actstore.store.corpus.manifest import Manifest

ANALYSED = ""  # the name of the analysed store, among those that test or calibrate


@dataclass(frozen=True)
class Question:
    """What a call asks, beyond its settings."""

    parts: dict[str, str] = field(default_factory=dict)  # by name, a digest of its prompts, its edits and the like
    stores: dict[str, Manifest] = field(default_factory=dict)  # by name, the stores that it is asked of

    def is_asked_in(self, ledger: Ledger, inputs: Inputs) -> bool:
        """Tell whether the ledger is of this question, asked of these stores or of their earlier selves."""
        known = ledger.latest | (ledger.question or {})
        if any(known.get(name, content) != content for name, content in self.parts.items()):
            return False
        # The second release recorded only inputs. A part that its ledger lacks may be of another probe or edit.
        if ledger.question is None and any(name in inputs and name not in known for name in self.parts):
            return False
        return all(
            starts_with(self.stores[name], state) for name, state in ledger.stores.items() if name in self.stores
        )

    def closeness_to(self, ledger: Ledger) -> tuple[int, int]:
        """Rank a ledger among several that could take this question: by its stores' texts, then its shared parts."""
        texts = sum(state["texts"] for state in ledger.stores.values())
        return texts, len(self.parts.keys() & (ledger.question or {}).keys())

    def record_in(self, ledger: Ledger) -> None:
        """Make this the ledger's question, with the stores as they are now."""
        ledger.question = (ledger.question or {}) | self.parts
        ledger.stores |= {name: state_of(manifest) for name, manifest in self.stores.items()}


def state_of(manifest: Manifest) -> dict[str, Any]:
    """Identify all the texts that a store has now."""
    return {"identity": manifest.state, "texts": int(manifest.first_texts[-1])}


def starts_with(manifest: Manifest, state: Mapping[str, Any]) -> bool:
    """Tell whether a store is in this state, or has grown from it."""
    ends = manifest.first_texts.tolist()
    if state["texts"] not in ends[1:]:
        return False
    first_segments = manifest.segments[: ends.index(state["texts"], 1)]
    return bool(replace(manifest, segments=first_segments).state == state["identity"])
