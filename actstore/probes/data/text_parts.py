"""Texts taken apart into their subwords or words, each of which is a row to a probe."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from actstore.groups import Groups
from actstore.probes.data.sample import Sample
from actstore.query.features import Pooling, Subset
from actstore.query.segments import table_of
from actstore.query.selection import choose_units
from actstore.query.source import Tables
from actstore.query.units import poolable_tokens
from actstore.query.where import parse_where
from actstore.store.plan import ModelPlan


@dataclass(frozen=True)
class TextParts:
    items: Groups  # each text's rows in the table of tokens or of words
    subset: Subset  # an example for each of those, text after text

    @classmethod
    def of(
        cls, sample: Sample, source: Tables, plan: ModelPlan, unit: str, pool: str | None, store: int = 0
    ) -> TextParts:
        """The tokens are those that pooling would take."""
        table, where = table_of(source, plan, unit), parse_where(plan.recipe.where, sample.token_filter)
        units = choose_units(source, plan, unit, pool, sample.token_filter).with_rows()
        keep = poolable_tokens(table, where)[units.items] if unit == "subword" else np.ones(len(units), bool)
        sizes = np.bincount(table["text"].to_numpy()[units.items[keep]], minlength=len(source.corpus().texts))
        places = Groups.of_sizes(sizes, np.flatnonzero(keep)).take(sample.examples.text)
        rows = Pooling(units.rows.take(places.members), units.pool)
        return cls(Groups(places.offsets, units.items[places.members]), Subset((rows,), store))

    @property
    def has_rows(self) -> np.ndarray:
        return self.items.sizes > 0

    def take(self, texts: np.ndarray) -> TextParts:
        rows = Groups.of_ranges(self.items.offsets[texts], self.items.offsets[texts + 1]).members
        return TextParts(self.items.take(texts), self.subset.take(rows))
