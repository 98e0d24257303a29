"""Takes texts apart into their subwords or words, for probes that read each of those as a row of its own."""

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
    """The subwords or words of some texts."""

    items: Groups  # for each text, its parts' numbers among the store's subwords or words
    subset: Subset  # an example for each part, text after text

    @classmethod
    def of(
        cls, sample: Sample, source: StoreSource | Tables, plan: ModelPlan, unit: str, pool: str | None, store: int = 0
    ) -> TextParts:
        """Take apart each text of a sample. Subwords are those that pooling the text would use, so none is special."""
        where = parse_where(plan.recipe.where, sample.token_filter)
        pool = choose_pool(plan, pool)
        texts = sample.texts

        def find(tables: Tables, positions: np.ndarray) -> list[Groups]:
            """Return, for each of some texts: its parts, how many stored rows each part has, and all those rows."""
            units = units_in(tables, plan, unit, pool, sample.token_filter).with_rows()
            local_items = units.items - tables.first_item(plan, unit)
            if unit == "subword":
                table = tables.table(plan, "tokens")
                kept = np.flatnonzero(poolable_tokens(table, where)[local_items])
            else:
                table = tables.corpus().words
                kept = np.arange(len(units))
            text_of_unit = table["text"].to_numpy()[local_items[kept]]
            units_per_text = np.bincount(text_of_unit, minlength=len(tables.corpus().texts))
            local_texts = texts[positions] - tables.first_item(plan, "text")
            parts = Groups.of_sizes(units_per_text, kept).take(local_texts)  # as positions in `units`
            rows = units.rows.take(parts.members)
            return [
                Groups(parts.offsets, units.items[parts.members]),
                Groups(parts.offsets, rows.sizes),
                Groups(rows.offsets[parts.offsets], rows.members),
            ]

        items, sizes, rows = sample.find_by_segments(source, plan, unit, find, n_results=3)
        rows_by_part = Groups.of_sizes(sizes.members, rows.members)
        return cls(items, Subset((Pooling(rows_by_part, pool),), store))

    @property
    def has_rows(self) -> np.ndarray:
        """Return a mask of the texts that have at least one part."""
        return self.items.sizes > 0

    def take(self, texts: np.ndarray) -> TextParts:
        """Keep the texts at these positions, with their parts."""
        parts = Groups.of_ranges(self.items.offsets[texts], self.items.offsets[texts + 1]).members
        return TextParts(self.items.take(texts), self.subset.take(parts))
