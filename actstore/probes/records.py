"""The typed records of saved probes and erasers. `docs/results.md` specifies their JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from actstore.corpus.word_splitting import WordRules
from actstore.messages import ActstoreError
from actstore.models.edits import FittedOn
from actstore.store.activations.plan import Recipe
from actstore.store.activations.provenance import Provenance

_TREEBANK_TASKS = ("upos", "xpos", "lemma", "inflection", "feats", "pos", "chunk", "ner_tag")


@dataclass(frozen=True, kw_only=True)
class FitRecord(FittedOn):
    """What probes and erasers both record: all that it takes to compute the same activations again."""

    origin: Provenance
    recipe: Recipe
    dtype: str

    @classmethod
    def from_json(cls, description: Mapping[str, Any]) -> Self:
        """Read the description of any release. Fields that it lacks get their defaults."""
        try:
            content = cls._converted(description)
            return cls(**{each.name: content[each.name] for each in fields(cls) if each.name in content})
        except (KeyError, TypeError) as error:
            raise ActstoreError(f"This is not the whole description of a saved probe or eraser: {error}.") from error

    @classmethod
    def _converted(cls, description: Mapping[str, Any]) -> dict[str, Any]:
        origin = Provenance.from_json(description["origin"])
        recipe = Recipe(**description["recipe"])
        return {**description, **vars(FittedOn.of(description)), "origin": origin, "recipe": recipe}


@dataclass(frozen=True, kw_only=True)
class ProbeRecord(FitRecord):
    """What a saved probe reads, and what it predicts."""

    context: str
    shape: str  # of its examples: `word`, `span`, `pair` or `text`
    kind: str  # of its labels: `class`, `set` or `number`
    labels: list[str]
    positive: str | None
    threshold: float | None
    pool: list[str]  # for each part of an example
    layers: list[int]
    example_filters: list[str]
    token_filters: list[str]
    word_rules: WordRules | None
    pairs: bool = False
    width: int | None = None

    # Only a probe that was fitted with `unit` has these.
    unit: str | None = None
    aggregate: str | None = None
    window: int | None = None
    thresholds: dict[str, float] = field(default_factory=dict)  # by unit or aggregate
    cutoffs: dict[str, float] = field(default_factory=dict)  # by aggregate

    @property
    def has_one_score(self) -> bool:
        """Whether it gives a vector one score, and not one for each label."""
        return self.positive is not None or self.kind == "number"

    @property
    def positive_index(self) -> int | None:
        """The place of the positive class among the labels."""
        return None if self.positive is None else self.labels.index(self.positive)

    def require_one_vector(self) -> None:
        """Refuse a probe that needs two vectors."""
        if self.shape == "pair":
            raise ActstoreError(f"{self.task} is about pairs, so its probe cannot score single vectors.")

    @classmethod
    def _converted(cls, description: Mapping[str, Any]) -> dict[str, Any]:
        return super()._converted(description) | {"word_rules": _word_rules(description)}


def _word_rules(description: Mapping[str, Any]) -> WordRules | None:
    if "word_rules" in description:
        rules = description["word_rules"]
        return WordRules(**{name: tuple(forms) for name, forms in rules.items()}) if rules else None
    # The first release did not record them. Only a treebank has these tasks, or any whose name has a capital.
    is_of_treebank = description["task"] in _TREEBANK_TASKS or not description["task"].islower()
    return WordRules() if description["shape"] == "word" and is_of_treebank else None
