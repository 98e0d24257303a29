"""`Sample` holds the examples of a task that pass the filters, and finds their stored rows in any model.

A sample that is read from a store has a small corpus of its own, with only its examples' texts and words.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import as_strings, digest_of, hashes_of
from actstore.groups import Groups, grouped_by_range
from actstore.messages import ActstoreError, notify, with_common_notices
from actstore.probes.data.filters import ExampleFilters, columns_of
from actstore.query.reading.features import Pooling, Subset
from actstore.query.selecting.segments import Tables, column_by_group, groups_for, may_pass
from actstore.query.selecting.selection import choose_pool, choose_ranges, tables_for, units_in
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.tasks.examples import Examples, Extents

FindGroups = Callable[[Tables, np.ndarray], Sequence[Groups]]


@dataclass(frozen=True)
class Origin:
    """The store that a sample was read from, and the numbers there of the texts and words of the sample's corpus."""

    source: StoreSource
    texts: np.ndarray
    words: np.ndarray


@dataclass(frozen=True)
class Sample:
    """A task's filtered examples. They depend on no tokenizer, so every model is probed on the same ones."""

    examples: Examples
    token_filter: str | None  # a `where` that chooses among an example's tokens, as opposed to among examples
    filters: dict[str, list[str]]  # every filter that applied, under `example_filters` or `token_filters`
    origin: Origin | None = None  # None if the examples come with their whole corpus

    @classmethod
    def of(cls, task: str, examples: Examples, tables: Tables, plan: ModelPlan, where: str | None) -> Sample:
        """Filter examples that are in memory with their whole corpus. `read_sample` reads those of a store."""
        filters = ExampleFilters(examples, tables.table(plan, "tokens"), plan, where)
        kept = filters.apply(examples)
        filters.report(task, tables.location)
        return cls(kept, filters.on_tokens, filters.by_kind)

    @property
    def texts(self) -> np.ndarray:
        """Return the number that each example's text has in the store."""
        return self.text_numbers[self.examples.text]

    @property
    def text_numbers(self) -> np.ndarray:
        """Return the number that each text of the sample's corpus has in the store."""
        return self.origin.texts if self.origin else np.arange(len(self.examples.corpus.texts))

    @property
    def corpus_identity(self) -> str:
        """Return a hash of all the texts of the store or corpus that the examples came from."""
        return self.origin.source.manifest().state if self.origin else self.examples.corpus.identity

    @property
    def digest(self) -> str:
        """Hash all that decides the examples' rows: their texts, their ranges, and the token filter's word columns."""
        ranges = []
        for part in self.examples.parts:
            ranges += [part.start, part.end]
        token_filter = (self.token_filter or "").lower()
        filtered_columns = self.word_columns(lambda name: name.lower() in token_filter)
        return digest_of(self.texts, *ranges, *filtered_columns)

    def word_columns(self, is_wanted: Callable[[str], bool]) -> list[Iterator[pd.Series]]:
        """Return the word columns whose names pass a test, for all the store's words, each as an iterator of pieces."""
        if self.origin is None:
            return [iter([column]) for name, column in self.examples.corpus.words.items() if is_wanted(name)]
        source = self.origin.source
        return [column_by_group(source, "word", name) for name in source.manifest().everything.words if is_wanted(name)]

    def first_copies(self) -> np.ndarray:
        """Find, for each text of the sample's corpus, the number of the store's first text that is identical to it."""
        numbers = self.text_numbers
        if self.origin is None or numbers[-1] == len(numbers) - 1:  # the sample has every text up to its last
            codes = pd.factorize(self.examples.corpus.texts["text"])[0]
            _, firsts = np.unique(codes, return_index=True)
            return firsts[codes]
        # Hashes stand for the texts, so that those which were not kept need not be held.
        pieces = column_by_group(self.origin.source, "text", "text", stop=numbers[-1] + 1)
        hashes = np.concatenate([hashes_of(piece) for piece in pieces])
        distinct, firsts = np.unique(hashes, return_index=True)
        return firsts[np.searchsorted(distinct, hashes[numbers])]

    def frequent(self, task: str, min_count: int) -> Sample:
        """Keep the examples whose label and form each occur at least `min_count` times. A text needs only its label."""
        if min_count == 1:
            return self
        examples = self.examples
        columns = [as_strings(examples.labels)]
        if examples.shape != "text":
            columns.append(examples.forms())
        keep = np.ones(len(examples), bool)
        for column in columns:
            keep &= np.bincount(column.codes)[column.codes] >= min_count
        if not keep.any():
            raise ActstoreError(
                f"{task} has no example whose form and label occur {min_count} times. Lower --min-count."
            )
        notify(f"{task}: --min-count {min_count} leaves out {np.count_nonzero(~keep):,} of {len(keep):,} examples.")
        return replace(self, examples=examples.take(np.flatnonzero(keep)))

    def column(self, name: str) -> pd.Categorical:
        """Return, as strings, each example's value in a column of its own, of its word or of its text."""
        return as_strings(self.texts) if name.lower() == "text" else column_of(self.examples, name)

    def rows_in(
        self, source: StoreSource | Tables, plan: ModelPlan, pool: str | Sequence[str] | None, store: int = 0
    ) -> Subset:
        """Find each example's stored rows in one model. An example gets none if none of its tokens passes the filter.

        `pool` is one pooling, or one for each part of a pair. `store` is recorded as the subset's index of its store.
        """
        pools = [pool, pool] if pool is None or isinstance(pool, str) else pool
        if not self.examples.parts:  # the examples are whole texts
            return Subset((self._unit_rows(source, plan, "text", self.texts, pools[0]),), store)
        parts = []
        for part, part_pool in zip(self.examples.parts, pools, strict=False):
            if part.words is None:
                parts.append(self._span_rows(source, plan, part, part_pool or "mean"))
            else:
                words = self.origin.words[part.words] if self.origin else part.words
                parts.append(self._unit_rows(source, plan, "word", words, part_pool))
        return Subset(tuple(parts), store)

    def find_by_segments(
        self, source: StoreSource | Tables, plan: ModelPlan, unit: str, find: FindGroups, n_results: int
    ) -> list[Groups]:
        """Call `find` on each run of segments that holds examples, and join its results in the order of the examples.

        `find` gets those segments' tables, with the columns that `unit` needs, and the positions of the examples that
        they hold. It returns `n_results` instances of `Groups`, each of which has one group for each such example.
        """
        if isinstance(source, Tables):
            return list(find(source, np.arange(len(self.examples))))
        where = parse_where(plan.recipe.where, self.token_filter)
        segment_groups = groups_for(source, plan)

        def find_in(located: tuple[int, np.ndarray]) -> Sequence[Groups]:
            index, positions = located
            segments = segment_groups[index]
            model_lacks_them = segments.start >= len(plan.segments)
            if model_lacks_them and not may_pass(source, segments, where):
                # The filter leaves these examples out anyway, so they get empty groups instead of an error.
                return [Groups.of_singles(np.full(len(positions), -1))] * n_results
            return find(tables_for(source, segments, plan, unit, self.token_filter), positions)

        first_texts = source.manifest().first_texts[[segments.start for segments in segment_groups]]
        located = list(grouped_by_range(self.texts, first_texts))
        found = list(with_common_notices(find_in, located))
        if len(found) == 1:
            return list(found[0])
        all_positions = np.concatenate([np.zeros(0, np.int64), *(positions for _, positions in located)])
        example_order = np.argsort(all_positions)
        joined = []
        for index in range(n_results):
            joined.append(Groups.joined([results[index] for results in found]).take(example_order))
        return joined

    def _unit_rows(
        self, source: StoreSource | Tables, plan: ModelPlan, unit: str, items: np.ndarray, pool: str | None
    ) -> Pooling:
        """Find the stored rows of one word or text for each example. `items` are their numbers in the store."""
        pool = choose_pool(plan, pool)

        def find(tables: Tables, positions: np.ndarray) -> list[Groups]:
            units = units_in(tables, plan, unit, pool, self.token_filter)
            wanted = items[positions]
            # An empty group is put after the units' own, for the items that the token filter dropped.
            rows = Groups.of_sizes(np.append(units.rows.sizes, 0), units.rows.members)
            matches = np.searchsorted(units.items, wanted)
            is_dropped = np.append(units.items, -1)[matches] != wanted
            matches[is_dropped] = len(units.items)
            return [rows.take(matches)]

        return Pooling(self.find_by_segments(source, plan, unit, find, n_results=1)[0], pool)

    def _span_rows(self, source: StoreSource | Tables, plan: ModelPlan, spans: Extents, pool: str) -> Pooling:
        """Find the stored rows of the tokens that overlap one range of characters for each example."""
        texts = self.texts

        def find(tables: Tables, positions: np.ndarray) -> list[Groups]:
            local_texts = texts[positions] - tables.first_item(plan, "text")
            starts = spans.start[positions]
            ends = spans.end[positions]
            return [choose_ranges(tables, plan, pool, self.token_filter, local_texts, starts, ends)]

        return Pooling(self.find_by_segments(source, plan, "span", find, n_results=1)[0], pool)


def column_of(examples: Examples, name: str) -> pd.Categorical:
    """Return, as strings, each example's value in a column of its own, of its word or of its text."""
    columns, rows_by_level = columns_of(examples, None)
    _, level = columns.resolve(name)
    if level not in rows_by_level:
        raise ActstoreError(f"{name} is a column of words, so it cannot group {examples.shape}s.")
    return as_strings(columns.values(name, **rows_by_level))
