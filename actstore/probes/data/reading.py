"""Reads a task's examples from a store a group of segments at a time, and keeps only those that pass the filters."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import PROMPT_ID, SOURCE_COLUMN, SOURCE_ROW, WORD_COLUMNS, with_columns
from actstore.messages import with_common_notices, without_repeated_notices
from actstore.probes.data.filters import ExampleFilters
from actstore.probes.data.sample import Origin, Sample, column_of
from actstore.query.selecting.segments import SegmentTables, column_by_group, may_pass, names_to_read, outline_of
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.store.corpus.manifest import Needed
from actstore.tasks.catalogue import Definition
from actstore.tasks.examples import Examples

# Splits are drawn by these columns, or results record them, whatever the task.
_ALWAYS_READ = ("split", "upos", "sentence", SOURCE_ROW, SOURCE_COLUMN, PROMPT_ID)


def read_sample(
    source: StoreSource,
    task: str,
    definition: Definition,
    plan: ModelPlan,
    where: str | None,
    group_by: str | None = None,
) -> Sample:
    """Read the examples that pass `where` and the extraction's filter. Their corpus has only their own texts and words.

    `task` is the name to use in messages. The column `group_by` is read as well, for drawing splits.
    """
    manifest = source.manifest()
    both_filters = parse_where(plan.recipe.where, where)
    grouping_columns = [group_by] if group_by else []
    names = set(grouping_columns)
    if both_filters:
        names |= names_to_read(both_filters)

    # The first group is always read. It shows what the filters are about, and any mistake in them.
    first_group, *later_groups = _segment_groups(source, definition)
    first_of_model = manifest.groups(range(len(plan.segments)))[0]
    tokens = SegmentTables(source, first_of_model, names).table(plan, "tokens")
    first_examples = _build_examples(source, definition, first_group, names)
    filters = ExampleFilters(first_examples, tokens, plan, where)

    def may_have_examples(group: range) -> bool:
        return may_pass(source, group, filters.on_examples)

    def read_group(group: range) -> tuple[Examples, Origin]:
        """Return a group's examples that pass, with a corpus of their own, and where that lies in the store."""
        examples = first_examples if group == first_group else _build_examples(source, definition, group, names)
        kept, texts, words = filters.apply(examples).alone()
        return kept, Origin(source, texts + examples.corpus.first_text, words + manifest.first_words[group.start])

    with without_repeated_notices():
        # The first group is tested too, since a notice is given only if it holds for every group.
        _, *later_passes = with_common_notices(may_have_examples, [first_group, *later_groups])
        passing_groups = [group for group, passes in zip(later_groups, later_passes, strict=True) if passes]
        parts, origins = zip(*with_common_notices(read_group, [first_group, *passing_groups]), strict=True)
    filters.report(task, source.location)

    texts = np.concatenate([part.texts for part in origins])
    words = np.concatenate([part.words for part in origins])
    origin = Origin(source, texts, words)
    examples = _with_categories_in_store_order(Examples.joined(parts), origin, ["form", *grouping_columns])
    spans = outline_of(source).spans  # these only say what kind of texts the store has
    examples = replace(examples, corpus=replace(examples.corpus, spans=spans))
    return Sample(examples, filters.on_tokens, filters.by_kind, origin)


def has_test_split(source: StoreSource, definition: Definition) -> bool:
    """Tell whether any example of a task, labelled or not, is in the split `test`."""
    return any((column_of(examples, "split") == "test").any() for examples in _examples_by_group(source, definition))


def shape_in(source: StoreSource, definition: Definition) -> str:
    """Return what a task's examples are in this store: `word`, `span`, `pair` or `text`."""
    return next(_examples_by_group(source, definition)).shape


def _examples_by_group(source: StoreSource, definition: Definition) -> Iterator[Examples]:
    """Yield a task's unfiltered examples, one group of segments at a time."""
    for group in _segment_groups(source, definition):
        yield _build_examples(source, definition, group, ())


def _segment_groups(source: StoreSource, definition: Definition) -> list[range]:
    """List the runs of segments to read at once. A task that draws its examples at random needs all in one run."""
    manifest = source.manifest()
    return [range(len(manifest.segments))] if definition.is_sampled else manifest.groups()


def _build_examples(source: StoreSource, definition: Definition, group: range, names: Collection[str]) -> Examples:
    """Build a task's examples from some segments, reading the task's own columns and also the columns `names`."""
    columns = [*definition.columns, *_ALWAYS_READ]
    needed = Needed(texts=["text", *columns], words=[*WORD_COLUMNS, *columns], spans=definition.spans)
    return definition.build(SegmentTables(source, group, names, needed).corpus())


def _with_categories_in_store_order(examples: Examples, origin: Origin, names: Collection[str]) -> Examples:
    """Give the named columns the categories that the store has up to the last example, kept or not, in its order.

    Control labels are drawn in the order of the categories, and must not depend on which segments were read.
    """
    manifest = origin.source.manifest()
    stop = origin.texts[-1] + 1
    if stop <= manifest.first_texts[manifest.groups()[0].stop]:
        return examples  # only the first group matters, and it was read
    lower_names = {name.lower() for name in names}

    def reordered(unit: str, table: pd.DataFrame) -> pd.DataFrame:
        columns = {}
        for name in table.select_dtypes("category"):
            if name.lower() not in lower_names:
                continue
            categories = pd.Index([], "str")
            for piece in column_by_group(origin.source, unit, name, stop):
                categories = categories.append(piece.array.categories).unique()
            columns[name] = table[name].array.set_categories(categories)
        return with_columns(table, columns)

    texts = reordered("text", examples.corpus.texts)
    words = reordered("word", examples.corpus.words)
    return replace(examples, corpus=replace(examples.corpus, texts=texts, words=words))
