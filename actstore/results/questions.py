"""Decides whether a call asks the same question as earlier calls with the same settings.

Only then does it share their ledger, and only then may it supersede their results. Probing a store again after it has
grown is the same question. Probing another store, or running other prompts or edits, is a different one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from actstore.results.ledger import Inputs, Ledger
from actstore.store.corpus.manifest import Manifest

ANALYSED = ""  # the analysed store's name in `Question.stores`, which also has those of `--test` and `--calibrate`


@dataclass(frozen=True)
class Question:
    """What a call asks, beyond its settings."""

    parts: dict[str, str] = field(default_factory=dict)  # by name, a digest of its prompts, its edits and the like
    stores: dict[str, Manifest] = field(default_factory=dict)  # by name, the stores that it reads

    def is_asked_in(self, ledger: Ledger, inputs: Inputs) -> bool:
        """Tell whether a ledger is for this question. `inputs` are all the inputs of the call that asks it.

        No part may differ from the ledger's, and each store must be the one that the ledger saw, or have grown from it.
        """
        known = ledger.latest | (ledger.question or {})
        if any(name in known and known[name] != content for name, content in self.parts.items()):
            return False
        # The second release recorded only inputs. If its ledger lacks one, it may be for another probe or edit.
        if ledger.question is None and any(name in inputs and name not in known for name in self.parts):
            return False
        for name, state in ledger.stores.items():
            if name in self.stores and not starts_with(self.stores[name], state):
                return False
        return True

    def closeness_to(self, ledger: Ledger) -> tuple[int, int]:
        """Return a sort key for choosing among ledgers that are all for this question.

        The closest is the one whose stores had the most texts, and then the one that shares the most parts.
        """
        n_texts = sum(state["texts"] for state in ledger.stores.values())
        shared_parts = self.parts.keys() & (ledger.question or {}).keys()
        return n_texts, len(shared_parts)

    def record_in(self, ledger: Ledger) -> None:
        """Add this question's parts to the ledger's, and record the stores as they are now."""
        ledger.question = (ledger.question or {}) | self.parts
        ledger.stores |= {name: state_of(manifest) for name, manifest in self.stores.items()}


def state_of(manifest: Manifest) -> dict[str, Any]:
    """Return a store's state: a digest of all the texts that it has now, and their number."""
    return {"identity": manifest.state, "texts": int(manifest.first_texts[-1])}


def starts_with(manifest: Manifest, state: Mapping[str, Any]) -> bool:
    """Tell whether a store is in this state, or has grown from it by adding segments."""
    texts_in_first_n_segments = manifest.first_texts.tolist()
    if state["texts"] not in texts_in_first_n_segments[1:]:
        return False
    n_segments = texts_in_first_n_segments.index(state["texts"], 1)
    earlier = replace(manifest, segments=manifest.segments[:n_segments])
    return bool(earlier.state == state["identity"])
