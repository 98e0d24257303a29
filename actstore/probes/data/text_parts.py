"""Texts taken apart into their subwords or words, each of which is a row to a probe."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from actstore.groups import Groups
from actstore.probes.data.sample import Sample
from actstore.query.reading.features import Pooling, Subset
from actstore.query.selecting.segments import Tables
from actstore.query.selecting.selection import choose_pool, units_in
from actstore.query.selecting.units import poolable_tokens
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan


@dataclass(frozen=True)
class TextParts:
    items: Groups  # each text's rows in the table of tokens or of words
    subset: Subset  # an example for each of those, text after text

    @classmethod
    def of(
        cls, sample: Sample, source: StoreSource | Tables, plan: ModelPlan, unit: str, pool: str | None, store: int = 0
    ) -> TextParts:
        """The tokens are those that pooling would take."""
        where = parse_where(plan.recipe.where, sample.token_filter)
        pool = choose_pool(plan, pool)
        texts = sample.texts

        def find(tables: Tables, places: np.ndarray) -> list[Groups]:
            units = units_in(tables, plan, unit, pool, sample.token_filter).with_rows()
            table = tables.table(plan, "tokens") if unit == "subword" else tables.corpus().words
            rows = units.items - tables.first_item(plan, unit)
            keep = poolable_tokens(table, where)[rows] if unit == "subword" else np.ones(len(units), bool)
            sizes = np.bincount(table["text"].to_numpy()[rows[keep]], minlength=len(tables.corpus().texts))
            of_texts = Groups.of_sizes(sizes, np.flatnonzero(keep)).take(
                texts[places] - tables.first_item(plan, "text")
            )
            stored = units.rows.take(of_texts.members)
            return [
                Groups(of_texts.offsets, units.items[of_texts.members]),
                Groups(of_texts.offsets, stored.sizes),
                Groups(stored.offsets[of_texts.offsets], stored.members),
            ]

        # By text: its parts, how many stored rows each of those has, and those rows.
        items, sizes, rows = sample.by_tables(source, plan, unit, find, 3)
        return cls(items, Subset((Pooling(Groups.of_sizes(sizes.members, rows.members), pool),), store))

    @property
    def has_rows(self) -> np.ndarray:
        return self.items.sizes > 0

    def take(self, texts: np.ndarray) -> TextParts:
        rows = Groups.of_ranges(self.items.offsets[texts], self.items.offsets[texts + 1]).members
        return TextParts(self.items.take(texts), self.subset.take(rows))
