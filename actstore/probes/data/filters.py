"""Applies the extraction's filter and the user's filter to a task's examples."""

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, notify
from actstore.query.selecting.units import Columns
from actstore.query.selecting.where import parse_where
from actstore.store.activations.plan import ModelPlan
from actstore.tasks.examples import Examples


class ExampleFilters:
    """Sorts the extraction's filter and the user's by what they choose, and applies those that choose examples.

    A filter chooses examples if every column that it names has one value for each example. Any other filter chooses
    among the examples' tokens, and applies later, when their rows are found. `like` is any examples of the task, and
    with `tokens` it only shows which columns there are. `apply` can then be given the examples in several parts.
    """

    def __init__(self, like: Examples, tokens: pd.DataFrame, plan: ModelPlan, where: str | None) -> None:
        self._shape = like.shape
        self._tokens = tokens
        self._expressions = [expression for expression in (plan.recipe.where, where) if expression]
        self._n_passing = 0
        self._n_kept = 0
        columns, rows_by_level = columns_of(like, tokens)
        self.by_kind: dict[str, list[str]] = {"example_filters": [], "token_filters": []}
        for expression in self._expressions:
            chooses_examples = columns.levels(parse_where(expression)) <= set(rows_by_level)
            self.by_kind["example_filters" if chooses_examples else "token_filters"].append(expression)
        self.on_examples = parse_where(*self.by_kind["example_filters"])
        # This is only ever the user's filter, since finding rows always applies the extraction's.
        self.on_tokens = where if where in self.by_kind["token_filters"] else None

    def apply(self, examples: Examples) -> Examples:
        """Keep the examples that pass and have a label, and count them for `report`."""
        columns, rows_by_level = columns_of(examples, self._tokens)
        passing = columns.passing(self.on_examples, **rows_by_level)
        kept = np.flatnonzero(passing & examples.is_labelled)
        self._n_passing += int(np.count_nonzero(passing))
        self._n_kept += len(kept)
        return examples.take(kept)

    def report(self, task: str, location: str) -> None:
        """Say how many examples had no label, and raise an error if the task is left with no examples."""
        n_unlabelled = self._n_passing - self._n_kept
        if n_unlabelled:
            notify(f"{task}: {n_unlabelled:,} of {self._n_passing:,} {self._shape}s have no label and are left out.")
        if not self._n_kept:
            raise no_examples_error(task, location, self._expressions)


def no_examples_error(task: str, location: str, filters: list[str]) -> ActstoreError:
    place = f"{location} where {' and '.join(filters)}" if filters else location
    return ActstoreError(f"{task} has no examples in {place}.")


def columns_of(examples: Examples, tokens: pd.DataFrame | None) -> tuple[Columns, dict[str, np.ndarray]]:
    """Return the columns that a filter can name, and the examples' row numbers in the tables of those columns.

    The row numbers are by level (`text`, `word` or `span`), for each level at which an example has exactly one row.
    """
    rows_by_level = {"text": examples.text}
    if examples.anchor is not None:
        rows_by_level["word"] = examples.anchor
    if examples.columns is not None:
        rows_by_level["span"] = np.arange(len(examples))
    if examples.shape == "text":
        own_level = "text"
    elif examples.columns is None:
        own_level = "word"
    else:
        own_level = "span"
    return Columns(examples.corpus, tokens, own_level, examples.columns), rows_by_level
