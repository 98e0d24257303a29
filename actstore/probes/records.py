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
    """The fields that saved probes and erasers share: all that it takes to compute the same activations again."""

    origin: Provenance
    recipe: Recipe
    dtype: str

    @classmethod
    def from_json(cls, description: Mapping[str, Any]) -> Self:
        """Read the description of any release. Fields that it lacks get their defaults."""
        try:
            content = cls._parse_fields(description)
            names = [declared.name for declared in fields(cls)]
            return cls(**{name: content[name] for name in names if name in content})
        except (KeyError, TypeError) as error:
            raise ActstoreError(f"This is not the whole description of a saved probe or eraser: {error}.") from error

    @classmethod
    def _parse_fields(cls, description: Mapping[str, Any]) -> dict[str, Any]:
        """Return the description with its nested entries converted to the types of their fields."""
        origin = Provenance.from_json(description["origin"])
        recipe = Recipe(**description["recipe"])
        return {**description, **vars(FittedOn.of(description)), "origin": origin, "recipe": recipe}


@dataclass(frozen=True, kw_only=True)
class ProbeRecord(FitRecord):
    """The description of a saved probe: which activations it reads, and what it predicts."""

    context: str  # `document` if the model read its sentences within their documents, and otherwise `text`
    shape: str  # of its examples: `word`, `span`, `pair` or `text`
    kind: str  # of its labels: `class`, `set` or `number`
    labels: list[str]
    positive: str | None
    threshold: float | None  # a score above this is flagged
    pool: list[str]  # for each part of an example
    layers: list[int]  # those that it reads, which are several for a scalar mix
    example_filters: list[str]  # those that chose its examples
    token_filters: list[str]  # those that chose the tokens to pool
    word_rules: WordRules | None  # how to split new text into words as its corpus was split
    pairs: bool = False  # whether the texts of its corpus were pairs
    width: int | None = None  # of the vectors that it reads
    label_type: str | None = None  # of the column that its labels came from: `text`, `number` or `boolean`

    # Only a probe that was fitted with `unit` has these.
    unit: str | None = None
    aggregate: str | None = None
    window: int | None = None
    thresholds: dict[str, float] = field(default_factory=dict)  # by unit or aggregate
    cutoffs: dict[str, float] = field(default_factory=dict)  # by aggregate, the score that separates two classes

    @property
    def has_one_score(self) -> bool:
        """Tell whether the probe gives a vector one score, and not one for each label."""
        return self.positive is not None or self.kind == "number"

    @property
    def positive_index(self) -> int | None:
        """Return the index of the positive class in `labels`, if there is one."""
        return None if self.positive is None else self.labels.index(self.positive)

    def require_one_vector(self) -> None:
        """Raise an error if this is a probe of pairs, which needs two vectors."""
        if self.shape == "pair":
            raise ActstoreError(f"{self.task} is about pairs, so its probe cannot score single vectors.")

    @classmethod
    def _parse_fields(cls, description: Mapping[str, Any]) -> dict[str, Any]:
        return super()._parse_fields(description) | {"word_rules": _word_rules(description)}


def _word_rules(description: Mapping[str, Any]) -> WordRules | None:
    """Return the word-splitting rules that a probe recorded, or infer them for a probe that recorded none.

    None means that its words were just split on whitespace.
    """
    if "word_rules" in description:
        rules = description["word_rules"]
        return WordRules(**{name: tuple(forms) for name, forms in rules.items()}) if rules else None
    # The first release did not record them. Only a treebank has these tasks, or any whose name has a capital.
    is_of_treebank = description["task"] in _TREEBANK_TASKS or not description["task"].islower()
    return WordRules() if description["shape"] == "word" and is_of_treebank else None
