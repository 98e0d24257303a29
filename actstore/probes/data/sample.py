"""The examples of a task that a selection keeps, and the stored rows behind them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import as_strings, digest_of
from actstore.groups import Groups
from actstore.messages import ActstoreError, notify
from actstore.query.features import Pooling, Subset
from actstore.query.selection import choose_ranges, choose_units
from actstore.query.source import Tables
from actstore.query.units import Columns
from actstore.query.where import parse_where
from actstore.store.plan import ModelPlan
from actstore.tasks.examples import Examples


@dataclass(frozen=True)
class Sample:
    """Knows no tokenizer, so that every model is probed on the same examples."""

    examples: Examples
    token_filter: str | None  # a `where` about an example's tokens, as opposed to the example
    filters: dict[str, list[str]]  # every filter that applied, under `example_filters` or `token_filters`

    @classmethod
    def of(cls, task: str, examples: Examples, source: Tables, plan: ModelPlan, where: str | None) -> Sample:
        columns, rows = _columns_of(examples, source.table(plan, "tokens"))
        keep, token_filter = np.ones(len(examples), bool), None
        filters: dict[str, list[str]] = {"example_filters": [], "token_filters": []}
        for expression in filter(None, (plan.recipe.where, where)):
            chooses_examples = columns.levels(parsed := parse_where(expression)) <= set(rows)
            filters["example_filters" if chooses_examples else "token_filters"].append(expression)
            if chooses_examples:
                keep &= columns.passing(parsed, **rows)
            elif expression is where:
                token_filter = where
        if unlabelled := np.count_nonzero(keep & ~examples.is_labelled):
            notify(f"{task}: {unlabelled:,} of {keep.sum():,} {examples.shape}s have no label and are left out.")
        keep &= examples.is_labelled
        if not keep.any():
            both = " and ".join(filter(None, (plan.recipe.where, where)))
            place = f"{source.location} where {both}" if both else source.location
            raise ActstoreError(f"{task} has no examples in {place}.")
        return cls(examples.take(np.flatnonzero(keep)), token_filter, filters)

    @property
    def digest(self) -> str:
        """Changes with any annotation that decides which rows these examples are."""
        examples, words = self.examples, self.examples.corpus.words
        ranges = [offsets for part in examples.parts for offsets in (part.start, part.end)]
        filtered = [words[name] for name in words if name.lower() in (self.token_filter or "").lower()]
        return digest_of(examples.text, *ranges, *filtered)

    def frequent(self, task: str, min_count: int) -> Sample:
        """The examples whose form and label each occur `min_count` times. A whole text's form is not counted."""
        if min_count == 1:
            return self
        examples = self.examples
        counted = [as_strings(examples.labels), *([] if examples.shape == "text" else [examples.forms()])]
        keep = np.all([np.bincount(column.codes)[column.codes] >= min_count for column in counted], axis=0)
        if not keep.any():
            raise ActstoreError(
                f"{task} has no example whose form and label occur {min_count} times. Lower --min-count."
            )
        notify(f"{task}: --min-count {min_count} leaves out {np.count_nonzero(~keep):,} of {len(keep):,} examples.")
        return replace(self, examples=examples.take(np.flatnonzero(keep)))

    def column(self, name: str) -> pd.Categorical:
        """Each example's value in a column of its own, its word's or its text's."""
        columns, rows = _columns_of(self.examples, None)
        if columns.resolve(name)[1] not in rows:
            raise ActstoreError(f"{name} is a column of words, so it cannot group {self.examples.shape}s.")
        return as_strings(columns.values(name, **rows))

    def rows_in(self, source: Tables, plan: ModelPlan, pool: str | Sequence[str] | None, store: int = 0) -> Subset:
        """`pool` may be one for each part. An example gets no rows where it has no token that passes the filter."""
        examples = self.examples
        pools = [pool] * 2 if pool is None or isinstance(pool, str) else pool
        if not examples.parts:
            return Subset((_unit_rows(source, plan, "text", examples.text, pools[0], self.token_filter),), store)
        parts = []
        for part, of_part in zip(examples.parts, pools, strict=False):
            if part.words is not None:
                parts.append(_unit_rows(source, plan, "word", part.words, of_part, self.token_filter))
            else:
                rows = choose_ranges(
                    source, plan, of_part or "mean", self.token_filter, examples.text, part.start, part.end
                )
                parts.append(Pooling(rows, of_part or "mean"))
        return Subset(tuple(parts), store)


def _columns_of(examples: Examples, tokens: pd.DataFrame | None) -> tuple[Columns, dict[str, np.ndarray]]:
    """The columns that a filter can name, and the examples' rows at each level where they have exactly one."""
    rows = {"text": examples.text}
    if examples.anchor is not None:
        rows["word"] = examples.anchor
    if examples.columns is not None:
        rows["span"] = np.arange(len(examples))
    level = "text" if examples.shape == "text" else "word" if examples.columns is None else "span"
    return Columns(examples.corpus, tokens, level, examples.columns), rows


def _unit_rows(
    source: Tables, plan: ModelPlan, unit: str, items: np.ndarray, pool: str | None, where: str | None
) -> Pooling:
    units = choose_units(source, plan, unit, pool, where)
    with_empty = Groups.of_sizes(np.append(units.rows.sizes, 0), units.rows.members)
    positions = np.searchsorted(units.items, items)
    positions[np.append(units.items, -1)[positions] != items] = len(units.items)
    return Pooling(with_empty.take(positions), units.pool)
