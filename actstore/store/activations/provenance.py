"""The record of where a stored model came from, which is part of its plan and of every probe fitted on it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from actstore.models.identity import Identity

# A new record leaves out these keys unless they have a value.
_ONLY_WHERE_SET = frozenset({"edits", "absent_layers", "earlier_errors", "copied_from", "autoencoder"})


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Which model computed some activations, and with which files and libraries. `docs/format.md` specifies it."""

    model: str | None = None
    adapter: str | None = None
    commit: str | None = None
    random_init: bool | None = None
    stamp: str | None = None  # equal stamps mean equal files
    fingerprint: str = ""
    other_fingerprints: list[str] = field(default_factory=list)
    sketches: dict[str, str] = field(default_factory=dict)
    token_sketch: str | None = None
    edits: list[dict[str, Any]] = field(default_factory=list)
    tokenizer: str | None = None  # a digest
    quantisation: str | None = None
    model_type: str | None = None
    window_length: int | None = None
    chat_template: str | None = None
    device: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    checked_with: dict[str, str] | None = None
    absent_layers: dict[str, list[int]] = field(default_factory=dict)
    earlier_errors: dict[str, dict[str, float]] | None = None  # in a copy, by component and layer
    copied_from: list[str] | None = None
    autoencoder: dict[str, Any] | None = None  # for its features: which it is, what it `reads`, and how well it fits

    # These two let a record of any release be written back as it was read.
    missing_keys: frozenset[str] = field(default=_ONLY_WHERE_SET, compare=False)
    unknown_keys: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Provenance:
        """Read a record. Fields that it lacks get their defaults."""
        known = {name: value for name, value in content.items() if name in _KEYS}
        unknown = {name: value for name, value in content.items() if name not in _KEYS}
        return cls(**known, missing_keys=frozenset(_KEYS) - known.keys(), unknown_keys=unknown)

    def as_json(self) -> dict[str, Any]:
        """Return the record as JSON content. A key that was missing stays missing until it is given a value."""
        defaults = Provenance()
        content = {}
        for name in _KEYS:
            value = getattr(self, name)
            if name not in self.missing_keys or value != getattr(defaults, name):
                content[name] = value
        return content | self.unknown_keys

    @property
    def identity(self) -> Identity:
        """Return the part of the record that tells this model from others."""
        return Identity.from_record(vars(self))

    def with_identity(self, identity: Identity) -> Provenance:
        """Return a copy that records this identity."""
        return replace(self, **identity.to_record())


_KEYS = tuple(each.name for each in fields(Provenance) if each.name not in ("missing_keys", "unknown_keys"))
