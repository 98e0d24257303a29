"""The rows of an analysis in pieces that each fit in memory, so that the whole need not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from actstore.corpus.tables import digest_of
from actstore.groups import Groups, blocks
from actstore.messages import notify
from actstore.probes.data.sample import Sample
from actstore.query.contexts import text_strings
from actstore.query.features import BLOCK_ROWS, Pooling, Subset
from actstore.query.segments import look_up
from actstore.query.selection import choose_pool, default_unit, units_in_segment
from actstore.query.source import Source
from actstore.store.plan import ModelPlan
from actstore.tasks.examples import Examples


class Piece(Protocol):
    """Small enough to send to a worker."""

    def load(self) -> tuple[Subset, np.ndarray]:
        """Its examples that have a vector, and a number for each that `Population` knows it by."""


class Population(Protocol):
    """All the examples whose rows an analysis takes."""

    examples_digest: str
    rows_digest: str

    def shared_out(self, ways: int) -> list[list[Piece]]:
        """In at most so many shares."""

    def places(self, numbers: np.ndarray) -> pd.DataFrame:
        """`text`, and any `start` and `end` of each range."""

    def forms(self, numbers: np.ndarray) -> Sequence[str]: ...


@dataclass(frozen=True)
class _HeldPiece:
    subset: Subset
    numbers: np.ndarray

    def load(self) -> tuple[Subset, np.ndarray]:
        return self.subset, self.numbers


class HeldPopulation:
    """A sample, which is in memory."""

    def __init__(self, sample: Sample, source: Source, plan: ModelPlan, pool: str | None) -> None:
        subset = sample.rows_in(source, plan, pool)
        self._examples: Examples = sample.examples
        self._numbers = np.flatnonzero(subset.has_rows)
        if lacking := len(subset) - len(self._numbers):
            notify(f"{lacking:,} {sample.examples.shape}s have no token in {plan.label} and are left out.")
        self._subset = subset.take(self._numbers)
        self.examples_digest, self.rows_digest = sample.digest, digest_of([self._subset.digest()], self._numbers)

    def shared_out(self, ways: int) -> list[list[Piece]]:
        count = len(self._numbers)
        if (ways := min(ways, count // BLOCK_ROWS)) <= 1:
            return [[_HeldPiece(self._subset, self._numbers)]]
        return [[_HeldPiece(self._subset.take(rows), self._numbers[rows])] for rows in blocks(count, -(-count // ways))]

    def places(self, numbers: np.ndarray) -> pd.DataFrame:
        examples = self._examples.take(numbers)
        return pd.DataFrame({"text": examples.text, **examples.offsets})

    def forms(self, numbers: np.ndarray) -> Sequence[str]:
        return list(self._examples.take(numbers).forms())


@dataclass(frozen=True)
class _SegmentPiece:
    of: SegmentedPopulation
    index: int

    def load(self) -> tuple[Subset, np.ndarray]:
        of = self.of
        units = units_in_segment(of.source, of.plan, of.unit, of.pool, of.where, self.index).with_rows()
        return Subset((Pooling(units.rows, units.pool),)), units.items


class SegmentedPopulation:
    """Every word or text of a store of several segments that passes a filter. Each is read only when it is needed."""

    def __init__(self, source: Source, plan: ModelPlan, pool: str | None, where: str | None) -> None:
        self.source, self.plan, self.where = source, plan, where
        self.unit, self.pool = default_unit(plan), choose_pool(plan, pool)
        manifest = source.manifest()
        labels = [entry["checksum"] for segment in manifest.segments for entry in segment.tables.values()]
        self.examples_digest = digest_of([manifest.state], labels if where or plan.recipe.where else [])
        self.rows_digest = digest_of([plan.versions[-1], self.pool, where or ""])

    def shared_out(self, ways: int) -> list[list[Piece]]:
        indices = range(len(self.source.manifest().segments))
        return [[_SegmentPiece(self, index) for index in indices[first::ways]] for first in indices[:ways]]

    def places(self, numbers: np.ndarray) -> pd.DataFrame:
        names = ["text", "start", "end"] if self.unit == "word" else ["text"]
        return pd.DataFrame({name: self._column(name, np.dtype(np.int64), numbers) for name in names})

    def forms(self, numbers: np.ndarray) -> Sequence[str]:
        if self.unit == "word":
            return list(self._column("form", np.dtype(object), numbers))
        return list(text_strings(self.source, numbers))

    def _column(self, name: str, dtype: np.dtype, numbers: np.ndarray) -> np.ndarray:
        return look_up(self.source, self.plan, self.unit, name, True, dtype, numbers)


def whole_subset(population: Population) -> Subset:
    (pieces,) = population.shared_out(1)
    subsets = [piece.load()[0] for piece in pieces]
    if len(subsets) == 1:
        return subsets[0]
    return Subset((Pooling(Groups.joined([subset.parts[0].rows for subset in subsets]), subsets[0].parts[0].pool),))
