"""The examples of a task that a selection keeps, and the stored rows behind them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import as_strings, digest_of, hashes_of
from actstore.groups import Groups, grouped_by_range
from actstore.messages import ActstoreError, notify, with_common_notices
from actstore.probes.data.filters import Filters, columns_of
from actstore.query.reading.features import Pooling, Subset
from actstore.query.selecting.segments import Tables, groups_for, in_pieces, may_pass
from actstore.query.selecting.selection import choose_pool, choose_ranges, tables_for, units_in
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.tasks.examples import Examples, Extents

FindGroups = Callable[[Tables, np.ndarray], Sequence[Groups]]


@dataclass(frozen=True)
class Origin:
    """The store that some examples were read from, and its numbers for the texts and words of their corpus."""

    source: StoreSource
    texts: np.ndarray
    words: np.ndarray


@dataclass(frozen=True)
class Sample:
    """Knows no tokenizer, so that every model is probed on the same examples."""

    examples: Examples
    token_filter: str | None  # a `where` about an example's tokens, as opposed to the example
    filters: dict[str, list[str]]  # every filter that applied, under `example_filters` or `token_filters`
    origin: Origin | None = None  # None where the examples' corpus is all that there is

    @classmethod
    def of(cls, task: str, examples: Examples, tables: Tables, plan: ModelPlan, where: str | None) -> Sample:
        """Choose among examples that are in memory, with their whole corpus. `read_sample` reads a store's."""
        filters = Filters(examples, tables.table(plan, "tokens"), plan, where)
        kept = filters.apply(examples)
        filters.report(task, tables.location)
        return cls(kept, filters.on_tokens, filters.listed)

    @property
    def texts(self) -> np.ndarray:
        """The number that each example's text has in the store."""
        return self.text_numbers[self.examples.text]

    @property
    def text_numbers(self) -> np.ndarray:
        """The number that each text of the examples' corpus has in the store."""
        return self.origin.texts if self.origin else np.arange(len(self.examples.corpus.texts))

    @property
    def corpus_identity(self) -> str:
        return self.origin.source.manifest().state if self.origin else self.examples.corpus.identity

    @property
    def digest(self) -> str:
        """Changes with any annotation that decides which rows these examples are."""
        ranges = [offsets for part in self.examples.parts for offsets in (part.start, part.end)]
        filtered = self.word_columns(lambda name: name.lower() in (self.token_filter or "").lower())
        return digest_of(self.texts, *ranges, *filtered)

    def word_columns(self, is_wanted: Callable[[str], bool]) -> list[Iterator[pd.Series]]:
        """Read some columns of every word of the store, kept or not, a piece at a time."""
        if self.origin is None:
            return [iter([column]) for name, column in self.examples.corpus.words.items() if is_wanted(name)]
        source = self.origin.source
        return [in_pieces(source, "word", name) for name in source.manifest().everything.words if is_wanted(name)]

    def first_copies(self) -> np.ndarray:
        """Find, for each text of the examples' corpus, the number of the store's first text that is identical to it."""
        numbers = self.text_numbers
        if self.origin is None or numbers[-1] == len(numbers) - 1:
            codes = pd.factorize(self.examples.corpus.texts["text"])[0]
            return np.unique(codes, return_index=True)[1][codes]
        # Hashes stand for the texts, so that those which were not kept need not be held.
        pieces = in_pieces(self.origin.source, "text", "text", stop=numbers[-1] + 1)
        hashes = np.concatenate(list(map(hashes_of, pieces)))
        distinct, firsts = np.unique(hashes, return_index=True)
        return firsts[np.searchsorted(distinct, hashes[numbers])]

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
        return as_strings(self.texts) if name.lower() == "text" else column_of(self.examples, name)

    def rows_in(
        self, source: StoreSource | Tables, plan: ModelPlan, pool: str | Sequence[str] | None, store: int = 0
    ) -> Subset:
        """`pool` may be one for each part. An example gets no rows where it has no token that passes the filter."""
        pools = [pool] * 2 if pool is None or isinstance(pool, str) else pool
        if not self.examples.parts:
            return Subset((self._unit_rows(source, plan, "text", self.texts, pools[0]),), store)
        parts = []
        for part, of_part in zip(self.examples.parts, pools, strict=False):
            if part.words is None:
                parts.append(self._span_rows(source, plan, part, of_part or "mean"))
            else:
                words = self.origin.words[part.words] if self.origin else part.words
                parts.append(self._unit_rows(source, plan, "word", words, of_part))
        return Subset(tuple(parts), store)

    def by_tables(
        self, source: StoreSource | Tables, plan: ModelPlan, unit: str, find: FindGroups, count: int
    ) -> list[Groups]:
        """Gather `count` kinds of groups, with one of each for every example.

        `find` is given the tables of each group of segments that holds examples, and the places of those among all.
        """
        if isinstance(source, Tables):
            return list(find(source, np.arange(len(self.examples))))
        where = parse_where(plan.recipe.where, self.token_filter)
        groups = groups_for(source, plan)

        def in_group(held: tuple[int, np.ndarray]) -> Sequence[Groups]:
            index, places = held
            if groups[index].start >= len(plan.segments) and not may_pass(source, groups[index], where):
                return [Groups.of_singles(np.full(len(places), -1))] * count  # the filter leaves out what it lacks
            return find(tables_for(source, groups[index], plan, unit, self.token_filter), places)

        held = list(grouped_by_range(self.texts, source.manifest().first_texts[[group.start for group in groups]]))
        found = list(with_common_notices(in_group, held))
        if len(found) == 1:
            return list(found[0])
        order = np.argsort(np.concatenate([np.zeros(0, np.int64), *(places for _, places in held)]))
        return [Groups.joined([of_group[kind] for of_group in found]).take(order) for kind in range(count)]

    def _unit_rows(
        self, source: StoreSource | Tables, plan: ModelPlan, unit: str, items: np.ndarray, pool: str | None
    ) -> Pooling:
        pool = choose_pool(plan, pool)

        def find(tables: Tables, places: np.ndarray) -> list[Groups]:
            units = units_in(tables, plan, unit, pool, self.token_filter)
            with_empty = Groups.of_sizes(np.append(units.rows.sizes, 0), units.rows.members)
            positions = np.searchsorted(units.items, items[places])
            positions[np.append(units.items, -1)[positions] != items[places]] = len(units.items)
            return [with_empty.take(positions)]

        return Pooling(self.by_tables(source, plan, unit, find, 1)[0], pool)

    def _span_rows(self, source: StoreSource | Tables, plan: ModelPlan, spans: Extents, pool: str) -> Pooling:
        texts = self.texts

        def find(tables: Tables, places: np.ndarray) -> list[Groups]:
            within = texts[places] - tables.first_item(plan, "text")
            return [
                choose_ranges(tables, plan, pool, self.token_filter, within, spans.start[places], spans.end[places])
            ]

        return Pooling(self.by_tables(source, plan, "span", find, 1)[0], pool)


def column_of(examples: Examples, name: str) -> pd.Categorical:
    """Give each example's value in a column of its own, its word's or its text's."""
    columns, rows = columns_of(examples, None)
    if columns.resolve(name)[1] not in rows:
        raise ActstoreError(f"{name} is a column of words, so it cannot group {examples.shape}s.")
    return as_strings(columns.values(name, **rows))
