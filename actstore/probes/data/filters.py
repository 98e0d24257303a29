"""Applies the extraction's filter and the user's to a task's examples."""

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, notify
from actstore.query.selecting.units import Columns
from actstore.query.selecting.where import parse_where
from actstore.store.activations.plan import ModelPlan
from actstore.tasks.examples import Examples


class Filters:
    """A filter chooses examples if each has one value in all of its columns. Any other chooses among their tokens.

    `like` and `tokens` show which columns there are. The examples themselves may then come in several parts.
    """

    def __init__(self, like: Examples, tokens: pd.DataFrame, plan: ModelPlan, where: str | None) -> None:
        self._shape = like.shape
        self._tokens = tokens
        self._expressions = [expression for expression in (plan.recipe.where, where) if expression]
        self._n_passing = 0
        self._n_kept = 0
        columns, rows = columns_of(like, tokens)
        self.listed: dict[str, list[str]] = {"example_filters": [], "token_filters": []}
        for expression in self._expressions:
            chooses_examples = columns.levels(parse_where(expression)) <= set(rows)
            self.listed["example_filters" if chooses_examples else "token_filters"].append(expression)
        self.on_examples = parse_where(*self.listed["example_filters"])
        self.on_tokens = where if where in self.listed["token_filters"] else None

    def apply(self, examples: Examples) -> Examples:
        """Keep the examples that pass and have a label."""
        columns, rows = columns_of(examples, self._tokens)
        passing = columns.passing(self.on_examples, **rows)
        kept = np.flatnonzero(passing & examples.is_labelled)
        self._n_passing += int(np.count_nonzero(passing))
        self._n_kept += len(kept)
        return examples.take(kept)

    def report(self, task: str, location: str) -> None:
        """Say how many examples had no label, and refuse a task that is left with none."""
        unlabelled = self._n_passing - self._n_kept
        if unlabelled:
            notify(f"{task}: {unlabelled:,} of {self._n_passing:,} {self._shape}s have no label and are left out.")
        if not self._n_kept:
            raise no_examples(task, location, self._expressions)


def no_examples(task: str, location: str, filters: list[str]) -> ActstoreError:
    place = f"{location} where {' and '.join(filters)}" if filters else location
    return ActstoreError(f"{task} has no examples in {place}.")


def columns_of(examples: Examples, tokens: pd.DataFrame | None) -> tuple[Columns, dict[str, np.ndarray]]:
    """Give the columns that a filter can name, and the examples' rows at each level where they have exactly one."""
    rows = {"text": examples.text}
    if examples.anchor is not None:
        rows["word"] = examples.anchor
    if examples.columns is not None:
        rows["span"] = np.arange(len(examples))
    level = "text" if examples.shape == "text" else "word" if examples.columns is None else "span"
    return Columns(examples.corpus, tokens, level, examples.columns), rows
