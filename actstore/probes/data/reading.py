"""Reads a task's examples from a store a group of segments at a time, and keeps only those that pass the filters."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import PROMPT_ID, SOURCE_COLUMN, SOURCE_ROW, WORD_COLUMNS, with_columns
from actstore.messages import with_common_notices, without_repeated_notices
from actstore.probes.data.filters import Filters
from actstore.probes.data.sample import Origin, Sample, column_of
from actstore.query.selecting.segments import SegmentTables, in_pieces, may_pass, outline_of
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.store.corpus.manifest import Needed
from actstore.tasks.catalogue import Definition
from actstore.tasks.examples import Examples

# Splits are drawn by these, or results record them, whatever the task.
_OF_EVERY_SAMPLE = ("split", "upos", "sentence", SOURCE_ROW, SOURCE_COLUMN, PROMPT_ID)


def read_sample(
    source: StoreSource,
    task: str,
    definition: Definition,
    plan: ModelPlan,
    where: str | None,
    group_by: str | None = None,
) -> Sample:
    """Read the examples that pass the filters. Their corpus has only their own texts and words."""
    both = parse_where(plan.recipe.where, where)
    names = {*(both.names if both else ()), *filter(None, [group_by])}
    first, *later = _groups(source, definition)
    # The first group is always read. It shows what the filters are about, and any mistake in them.
    tokens = SegmentTables(source, source.manifest().groups(range(len(plan.segments)))[0], names).table(plan, "tokens")
    examples = _build(source, definition, first, names)
    filters = Filters(examples, tokens, plan, where)

    def chosen_in(group: range) -> tuple[Examples, Origin]:
        built = examples if group == first else _build(source, definition, group, names)
        kept, texts, words = filters.apply(built).alone()
        first_word = source.manifest().first_words[group.start]
        return kept, Origin(source, texts + built.corpus.first_text, words + first_word)

    with without_repeated_notices():
        passes = with_common_notices(lambda group: may_pass(source, group, filters.on_examples), [first, *later])
        wanted = [group for group, passing in zip(later, list(passes)[1:], strict=True) if passing]
        parts, origins = zip(*with_common_notices(chosen_in, [first, *wanted]), strict=True)
    filters.report(task, source.location)
    origin = Origin(source, np.concatenate([o.texts for o in origins]), np.concatenate([o.words for o in origins]))
    joined = _numbered_as_in_store(Examples.joined(parts), origin, ["form", *filter(None, [group_by])])
    spans = outline_of(source).spans  # without rows: they only say what kind of texts these are
    joined = replace(joined, corpus=replace(joined.corpus, spans=spans))
    return Sample(joined, filters.on_tokens, filters.listed, origin)


def has_test_split(source: StoreSource, definition: Definition) -> bool:
    """Tell whether any example of a task, labelled or not, is in the split `test`."""
    return any((column_of(examples, "split") == "test").any() for examples in _by_group(source, definition))


def shape_in(source: StoreSource, definition: Definition) -> str:
    return next(_by_group(source, definition)).shape


def _by_group(source: StoreSource, definition: Definition) -> Iterator[Examples]:
    return (_build(source, definition, group, ()) for group in _groups(source, definition))


def _groups(source: StoreSource, definition: Definition) -> list[range]:
    manifest = source.manifest()
    return [range(len(manifest.segments))] if definition.is_sampled else manifest.groups()


def _build(source: StoreSource, definition: Definition, group: range, names: Collection[str]) -> Examples:
    columns = [*definition.columns, *_OF_EVERY_SAMPLE]
    needed = Needed(["text", *columns], [*WORD_COLUMNS, *columns], definition.spans)
    return definition.build(SegmentTables(source, group, names, needed).corpus())


def _numbered_as_in_store(examples: Examples, origin: Origin, names: Collection[str]) -> Examples:
    """Number the values of these columns in the order in which the store first has them, kept or not.

    Control labels are drawn in that order, so they do not depend on which segments were read.
    """
    manifest = origin.source.manifest()
    stop = origin.texts[-1] + 1
    if stop <= manifest.first_texts[manifest.groups()[0].stop]:
        return examples
    tables = {"text": examples.corpus.texts, "word": examples.corpus.words}
    for unit, table in tables.items():
        columns = {}
        for name in table.select_dtypes("category"):
            if name.lower() in map(str.lower, names):
                values = pd.Index([], "str")
                for piece in in_pieces(origin.source, unit, name, stop):
                    values = values.append(piece.array.categories).unique()
                columns[name] = table[name].array.set_categories(values)
        tables[unit] = with_columns(table, columns)
    return replace(examples, corpus=replace(examples.corpus, texts=tables["text"], words=tables["word"]))
