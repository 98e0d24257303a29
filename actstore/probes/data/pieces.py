"""Finds the rows of an analysis that needs no labels, such as PCA, in pieces that each fit in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import digest_of
from actstore.groups import blocks
from actstore.messages import notify, without_notices
from actstore.probes.data.filters import no_examples_error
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
    """A part of a population's rows, which `load` returns. It is small enough to send to a worker."""

    load: Callable[[], Rows]

    @classmethod
    def of_loaded(cls, subset: Subset, numbers: np.ndarray) -> Piece:
        """Make a piece of rows that have already been found."""
        return cls(partial(_already_loaded, subset, numbers))


@dataclass(frozen=True)
class Population:
    """All the examples whose rows an analysis takes: those of a task, or else every word or text."""

    task: str  # empty for every word or text
    pieces: list[Piece]
    examples_digest: str  # changes if the examples do
    rows_digest: str  # changes if their stored rows or their pooling do
    places: Callable[[np.ndarray], pd.DataFrame]  # gives `text`, and any `start` and `end`, of examples by number
    forms: Callable[[np.ndarray], Sequence[str]]  # gives the characters of examples by number

    def split_among_workers(self, n_workers: int) -> list[list[Piece]]:
        """Divide the pieces into at most `n_workers` shares. A single piece is cut up, if it has enough rows."""
        if len(self.pieces) > 1 or n_workers == 1:
            return [self.pieces[first::n_workers] for first in range(min(n_workers, len(self.pieces)))]
        subset, numbers = self.pieces[0].load()
        n_shares = min(n_workers, len(numbers) // BLOCK_ROWS)
        if n_shares <= 1:
            return [self.pieces]
        share_size = -(-len(numbers) // n_shares)  # rounded up
        return [[Piece.of_loaded(subset.take(rows), numbers[rows])] for rows in blocks(len(numbers), share_size)]

    def whole_subset(self) -> Subset:
        """Load every piece, and join them into one subset."""
        subsets = [piece.load()[0] for piece in self.pieces]
        return Subset.joined(subsets)


def sample_for(
    source: StoreSource, plan: ModelPlan, task: str | None, where: str | None, analysis: str
) -> tuple[str, Sample]:
    """Return a task's name and its examples that pass the filters.

    Without a task, the name is empty, every word or text is an example, and messages name the `analysis` instead.
    """
    if not task:
        every_unit = Definition.of_every(default_unit(plan), "any")
        return "", read_sample(source, analysis, every_unit, plan, where)
    found = find_task(outline_of(source), task)
    return found.name, read_sample(source, found.name, found.definition, plan, where)


def population_for(
    source: StoreSource, plan: ModelPlan, task: str | None, pool: str | None, where: str | None, analysis: str
) -> Population:
    """Return a task's examples, which are held in memory, or else every word or text, which are found when needed."""
    if task:
        name, sample = sample_for(source, plan, task, where, analysis)
        return _population_of_sample(name, sample, source, plan, pool)
    choice = UnitChoice.of(source, plan, default_unit(plan), pool, where)
    pieces = _pieces_of(choice, analysis)
    examples_digest, rows_digest = _digests_of(choice, analysis)
    return Population("", pieces, examples_digest, rows_digest, partial(_places_of, choice), partial(_forms_of, choice))


def _population_of_sample(
    task: str, sample: Sample, source: StoreSource, plan: ModelPlan, pool: str | None
) -> Population:
    """Make a population of one piece from the examples that have rows. Their numbers are positions in the sample."""
    subset = sample.rows_in(source, plan, pool)
    numbers = np.flatnonzero(subset.has_rows)
    _notify_of_examples_without_tokens(len(subset) - len(numbers), sample.examples.shape, plan)
    subset = subset.take(numbers)

    def places(numbers: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({"text": sample.texts[numbers], **sample.examples.take(numbers).offsets})

    def forms(numbers: np.ndarray) -> list[str]:
        return list(sample.examples.take(numbers).forms())

    rows_digest = digest_of([subset.digest()], numbers)
    return Population(task, [Piece.of_loaded(subset, numbers)], sample.digest, rows_digest, places, forms)


def _pieces_of(choice: UnitChoice, analysis: str) -> list[Piece]:
    """Make a piece of each group of segments. Each is read once now, so that notices and errors come before any job."""

    def count(group: range) -> tuple[range, int, int]:
        """Return the group, how many of its units pass, and how many of those have rows."""
        units = choice.in_group(group)
        return group, len(units), int(np.count_nonzero(units.rows.sizes))

    groups, n_passing, n_with_rows = zip(*choice.map_groups(count), strict=True)
    if sum(n_passing) == 0:
        filters = [where for where in (choice.plan.recipe.where, choice.where) if where]
        raise no_examples_error(analysis, choice.source.location, filters)
    _notify_of_examples_without_tokens(sum(n_passing) - sum(n_with_rows), choice.unit, choice.plan)
    if len(groups) == 1:  # it fits in memory, so it need not be found again for each layer
        return [Piece.of_loaded(*_load_group(choice, groups[0]))]
    return [Piece(partial(_load_group, choice, group)) for group in groups]


def _already_loaded(subset: Subset, numbers: np.ndarray) -> Rows:
    """Return the arguments. Unlike a lambda, a `partial` of this function can be pickled."""
    return subset, numbers


def _load_group(choice: UnitChoice, group: range) -> Rows:
    """Find the rows of the chosen words or texts in one group of segments, and their numbers in the store."""
    with without_notices():
        units = choice.in_group(group).with_rows()
    return Subset((Pooling(units.rows, units.pool),)), units.items


def _digests_of(choice: UnitChoice, analysis: str) -> tuple[str, str]:
    """Return the digests of the chosen examples and of their rows.

    A store of one segment and a store of several each keep the formula of the releases, so that results stay current.
    """
    source = choice.source
    plan = choice.plan
    manifest = source.manifest()
    if len(manifest.segments) == 1:
        with without_notices():
            name, sample = sample_for(source, plan, None, choice.where, analysis)
            population = _population_of_sample(name, sample, source, plan, choice.pool)
        return population.examples_digest, population.rows_digest
    table_checksums = []
    if choice.where or plan.recipe.where:  # any annotation may then decide which examples pass
        for segment in manifest.segments:
            table_checksums += [entry["checksum"] for entry in segment.tables.values()]
    examples_digest = digest_of([manifest.state], table_checksums)
    rows_digest = digest_of([plan.versions[-1], choice.pool, choice.where or ""])
    return examples_digest, rows_digest


def _places_of(choice: UnitChoice, items: np.ndarray) -> pd.DataFrame:
    """Return the `text`, and for words the `start` and `end`, of the words or texts with these numbers."""
    names = ["text", "start", "end"] if choice.unit == "word" else ["text"]
    return pd.DataFrame({name: _look_up(choice, name, np.int64, items) for name in names})


def _forms_of(choice: UnitChoice, items: np.ndarray) -> list[str]:
    """Return the characters of the words or texts with these numbers."""
    if choice.unit == "word":
        return list(_look_up(choice, "form", object, items))
    return list(text_strings(choice.source, items))


def _look_up(choice: UnitChoice, name: str, dtype: Any, items: np.ndarray) -> np.ndarray:
    """Read the column `name` for the words or texts with these numbers."""
    return look_up(choice.source, choice.plan, choice.unit, name, np.dtype(dtype), items)


def _notify_of_examples_without_tokens(count: int, shape: str, plan: ModelPlan) -> None:
    if count:
        notify(f"{count:,} {shape}s have no token in {plan.label} and are left out.")
