"""The rows of an analysis in pieces that each fit in memory, so that the whole need not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import digest_of
from actstore.groups import Groups, blocks
from actstore.messages import notify, without_notices
from actstore.probes.data.filters import no_examples
from actstore.probes.data.reading import read_sample
from actstore.probes.data.sample import Sample
from actstore.query.reading.features import BLOCK_ROWS, Pooling, Subset
from actstore.query.searching.contexts import text_strings
from actstore.query.selecting.segments import look_up, outline_of
from actstore.query.selecting.selection import UnitChoice, default_unit
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.tasks.catalogue import Definition, find_task

Rows = tuple[Subset, np.ndarray]  # examples that have a vector, and a number for each that `Population` knows it by


@dataclass(frozen=True)
class Piece:
    """Small enough to send to a worker."""

    load: Callable[[], Rows]

    @classmethod
    def holding(cls, subset: Subset, numbers: np.ndarray) -> Piece:
        return cls(partial(_held, subset, numbers))


@dataclass(frozen=True)
class Population:
    """All the examples whose rows an analysis takes."""

    task: str  # empty for every word or text
    pieces: list[Piece]
    examples_digest: str
    rows_digest: str
    places: Callable[[np.ndarray], pd.DataFrame]  # gives `text`, and any `start` and `end`, of some examples
    forms: Callable[[np.ndarray], Sequence[str]]

    def split_among_workers(self, ways: int) -> list[list[Piece]]:
        """Divide the pieces into at most so many shares. A single piece is cut up."""
        if len(self.pieces) > 1 or ways == 1:
            return [self.pieces[first::ways] for first in range(min(ways, len(self.pieces)))]
        subset, numbers = self.pieces[0].load()
        ways = min(ways, len(numbers) // BLOCK_ROWS)
        if ways <= 1:
            return [self.pieces]
        parts = blocks(len(numbers), -(-len(numbers) // ways))
        return [[Piece.holding(subset.take(rows), numbers[rows])] for rows in parts]

    def whole_subset(self) -> Subset:
        subsets = [piece.load()[0] for piece in self.pieces]
        if len(subsets) == 1:
            return subsets[0]
        rows = Groups.joined([subset.parts[0].rows for subset in subsets])
        return Subset((Pooling(rows, subsets[0].parts[0].pool),))


def sample_for(
    source: StoreSource, plan: ModelPlan, task: str | None, where: str | None, analysis: str
) -> tuple[str, Sample]:
    """Give the task's name, which is empty for every word or text, and its examples that pass the filters."""
    if not task:
        return "", read_sample(source, analysis, Definition.of_every(default_unit(plan), "any"), plan, where)
    found = find_task(outline_of(source), task)
    return found.name, read_sample(source, found.name, found.definition, plan, where)


def population_for(
    source: StoreSource, plan: ModelPlan, task: str | None, pool: str | None, where: str | None, analysis: str
) -> Population:
    """Take a task's examples, which are held in memory, or else every word or text, which are found when needed."""
    if task:
        return _of_sample(*sample_for(source, plan, task, where, analysis), source, plan, pool)
    choice = UnitChoice.of(source, plan, default_unit(plan), pool, where)
    pieces = _pieces_of(choice, analysis)
    digests = _digests_of(choice, analysis)
    return Population("", pieces, *digests, partial(_places_of, choice), partial(_forms_of, choice))


def _of_sample(task: str, sample: Sample, source: StoreSource, plan: ModelPlan, pool: str | None) -> Population:
    subset = sample.rows_in(source, plan, pool)
    numbers = np.flatnonzero(subset.has_rows)
    _mention_lacking(len(subset) - len(numbers), sample.examples.shape, plan)
    subset = subset.take(numbers)

    def places(numbers: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({"text": sample.texts[numbers], **sample.examples.take(numbers).offsets})

    def forms(numbers: np.ndarray) -> list[str]:
        return list(sample.examples.take(numbers).forms())

    rows_digest = digest_of([subset.digest()], numbers)
    return Population(task, [Piece.holding(subset, numbers)], sample.digest, rows_digest, places, forms)


def _pieces_of(choice: UnitChoice, analysis: str) -> list[Piece]:
    """Make a piece of each group of segments. They are looked through once, for the notices and errors."""

    def count(group: range) -> tuple[range, int, int]:
        units = choice.in_group(group)
        return group, len(units), int(np.count_nonzero(units.rows.sizes))

    groups, totals, with_rows = zip(*choice.by_group(count), strict=True)
    if not sum(totals):
        filters = [where for where in (choice.plan.recipe.where, choice.where) if where]
        raise no_examples(analysis, choice.source.location, filters)
    _mention_lacking(sum(totals) - sum(with_rows), choice.unit, choice.plan)
    if len(groups) == 1:  # it fits in memory, so it need not be found again for each layer
        return [Piece.holding(*_load_group(choice, groups[0]))]
    return [Piece(partial(_load_group, choice, group)) for group in groups]


def _held(subset: Subset, numbers: np.ndarray) -> Rows:
    return subset, numbers


def _load_group(choice: UnitChoice, group: range) -> Rows:
    with without_notices():
        units = choice.in_group(group).with_rows()
    return Subset((Pooling(units.rows, units.pool),)), units.items


def _digests_of(choice: UnitChoice, analysis: str) -> tuple[str, str]:
    """Hash the examples and the rows. Both formulas are those of the releases, so that their results stay done."""
    source = choice.source
    plan = choice.plan
    manifest = source.manifest()
    if len(manifest.segments) == 1:
        with without_notices():
            held = _of_sample(*sample_for(source, plan, None, choice.where, analysis), source, plan, choice.pool)
        return held.examples_digest, held.rows_digest
    labels = [entry["checksum"] for segment in manifest.segments for entry in segment.tables.values()]
    examples_digest = digest_of([manifest.state], labels if choice.where or plan.recipe.where else [])
    return examples_digest, digest_of([plan.versions[-1], choice.pool, choice.where or ""])


def _places_of(choice: UnitChoice, items: np.ndarray) -> pd.DataFrame:
    names = ["text", "start", "end"] if choice.unit == "word" else ["text"]
    return pd.DataFrame({name: _look_up(choice, name, np.int64, items) for name in names})


def _forms_of(choice: UnitChoice, items: np.ndarray) -> list[str]:
    return list(
        _look_up(choice, "form", object, items) if choice.unit == "word" else text_strings(choice.source, items)
    )


def _look_up(choice: UnitChoice, name: str, dtype: Any, items: np.ndarray) -> np.ndarray:
    return look_up(choice.source, choice.plan, choice.unit, name, np.dtype(dtype), items)


def _mention_lacking(count: int, shape: str, plan: ModelPlan) -> None:
    if count:
        notify(f"{count:,} {shape}s have no token in {plan.label} and are left out.")
