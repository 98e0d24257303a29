"""Finds what `regress` predicts and controls for: the variables that `--onto` and `--covariates` name.

Either is a stored layer, as `LABEL[/COMPONENT[/LAYER]]`, or a column of the corpus.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import digest_of, parse_set, strays_among_numbers
from actstore.messages import ActstoreError, require_choice, unknown_choice
from actstore.options import format_numbers
from actstore.probes.data.reading import read_sample
from actstore.probes.data.sample import Sample
from actstore.probes.data.sites import Site
from actstore.probes.fitting.variables import HeldVariable, StoredVariable, Variable
from actstore.probes.settings import Selection
from actstore.query.selecting.segments import outline_of
from actstore.query.selecting.selection import choose_layers, default_unit, pool_for
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan
from actstore.tasks.catalogue import Definition, Task, available_tasks, find_task, plain_task_name

MOST_COVARIATES = 256  # columns in all. They have no penalty, so many more would overfit


@dataclass(frozen=True)
class Named:
    """A stored layer or a column, under its full name."""

    name: str
    site: Site | None = None  # with just the one layer, or None for a column

    @classmethod
    def find(cls, source: StoreSource, name: str) -> Named:
        """Look up a name. A stored label comes before a column of the same name."""
        label, _, point = name.partition("/")
        if label in source.labels():
            return cls._of_layer(source, source.plan(label), point)
        outline = outline_of(source)
        columns = [*available_tasks(outline), *outline.texts, *outline.words]
        found = plain_task_name(name, columns)
        if found not in columns:
            raise unknown_choice("stored label or column", label, [*source.labels(), *dict.fromkeys(columns)])
        return cls(found)

    @classmethod
    def _of_layer(cls, source: StoreSource, plan: ModelPlan, point: str) -> Named:
        """Find `COMPONENT[/LAYER]` in a model. What is left out must be the only one that is stored."""
        component, _, layer = point.partition("/")
        if not component:
            component = next(iter(plan.components)) if len(plan.components) == 1 else "resid"
        require_choice(f"component of {plan.label}", component, plan.components)
        layers = choose_layers(plan, component, layer or None)
        name = f"{plan.label}/{component}/{layers[-1]}"
        if len(layers) > 1:
            raise ActstoreError(f"{plan.label} has the layers {format_numbers(layers)}. Name one, as in {name}.")
        source.readers(plan, component, layers)  # refuses an unfinished layer
        return cls(name, Site(plan, component, layers, heads=None, each_head=False))

    def stored_variable(self, source: StoreSource, sample: Sample, pool: str | None) -> StoredVariable:
        """Find the examples' rows at this layer. One that was stored already pooled keeps its own pooling."""
        assert self.site is not None
        plan = self.site.plan
        (features,) = self.site.features([(source, plan)], self.site.layers)
        return StoredVariable(
            features, sample.rows_in(source, plan, pool_for(plan, self.site.component, plan.recipe.pool or pool))
        )


@dataclass(frozen=True)
class RegressionData:
    """The examples of a regression, with their targets and covariates. Some examples may lack either."""

    task: Task  # its name is empty unless the user chose one
    sample: Sample
    targets: Variable
    covariates: HeldVariable
    covariate_names: list[str]  # one for each of their columns
    examples_of: str  # the task or column that chose the examples, or nothing if they are every word or text

    @classmethod
    def read(
        cls,
        source: StoreSource,
        plan: ModelPlan,
        onto: Named,
        covariates: Sequence[Named],
        task_name: str | None,
        selection: Selection,
        group_by: str | None,
    ) -> RegressionData:
        """Read the examples for a model: a task's, those that have the column `onto`, or every word or text."""
        outline = outline_of(source)
        is_own_task = not task_name and onto.site is None
        if task_name:
            task = find_task(outline, task_name)
        elif onto.site is None:
            task = replace(find_task(outline, onto.name), name="")
        else:
            unit = "text" if default_unit(onto.site.plan) == "text" else default_unit(plan)
            task = Task("", None, Definition.of_every(unit, "any"), outline)
        columns = [named.name for named in (onto, *covariates) if named.site is None]
        definition = replace(task.definition, columns=[*task.definition.columns, *columns])
        sample = read_sample(source, task.name or onto.name, definition, plan, selection.where, group_by)

        targets: Variable
        if onto.site:
            targets = onto.stored_variable(source, sample, selection.pool)
        else:
            column = sample.examples.labels if is_own_task else sample.column(onto.name)
            targets = HeldVariable(_target_numbers(onto.name, column))
        tables = [_covariate_table(source, sample, named, selection.pool) for named in covariates]
        table = pd.concat([pd.DataFrame(index=range(len(targets))), *tables], axis=1)
        _require_few("--covariates", table.shape[1])
        examples_of = onto.name if is_own_task else task.name
        return cls(task, sample, targets, HeldVariable(table.to_numpy(np.float64)), list(table.columns), examples_of)

    @property
    def digest(self) -> str:
        """Hash the covariates, and the targets' values or else their stored rows."""
        if isinstance(self.targets, StoredVariable):
            targets = np.array([self.targets.subset.digest()])
        else:
            targets = self.targets.values.ravel()
        return digest_of(targets, self.covariate_names, self.covariates.values.ravel())


def _covariate_table(source: StoreSource, sample: Sample, named: Named, pool: str | None) -> pd.DataFrame:
    """Return a covariate's columns, with NaN where it is missing. Text gets a column of 0 and 1 for each value."""
    if named.site:
        variable = named.stored_variable(source, sample, pool)
        _require_few(named.name, variable.width)
        values = variable.read(np.arange(len(variable)))
    else:
        column = sample.column(named.name).remove_unused_categories()
        numbers = _parse_numbers(named.name, column)
        if numbers is None:
            strays = strays_among_numbers(column.categories.tolist())
            if strays:
                raise ActstoreError(
                    f"The covariate {named.name} holds numbers, but also {strays[0]!r}. Leave such cells empty, or "
                    f"leave their examples out with --where."
                )
            _require_few(named.name, len(column.categories))
            indicators = pd.get_dummies(pd.Series(column), dtype=float).drop(columns="", errors="ignore")
            indicators[np.asarray(column == "")] = np.nan
            return indicators.rename(columns=lambda value: f"{named.name}={value}")
        values = numbers
    if values.shape[1] == 1:
        return pd.DataFrame(values, columns=[named.name])
    return pd.DataFrame(values).add_prefix(f"{named.name} ")


def _require_few(what: str, n_columns: int) -> None:
    if n_columns > MOST_COVARIATES:
        raise ActstoreError(
            f"{what} would be {n_columns:,} columns of covariates, and the limit is {MOST_COVARIATES}. "
            "Text takes a column for each of its values."
        )


def _target_numbers(name: str, column: pd.Categorical | np.ndarray) -> np.ndarray:
    """Return a column of numbers, or of lists of numbers, as `(examples, targets)`. Refuse any other."""
    if not isinstance(column, pd.Categorical):
        return np.asarray(column, np.float64)[:, None]
    numbers = _parse_numbers(name, column.remove_unused_categories())
    if numbers is None:
        raise ActstoreError(f"{name} holds neither numbers nor lists of numbers. For classes, use `actstore probe`.")
    return numbers


def _parse_numbers(name: str, column: pd.Categorical) -> np.ndarray | None:
    """Parse cells that are each a number or a JSON list of them, with NaN for an empty one. Return None for others."""
    vectors = {}
    for code, cell in enumerate(column.categories.tolist()):
        if parse_set(cell):
            raise ActstoreError(
                f"{name} was stored as sets of labels, such as {cell[:40]}, so their order is lost. Give each cell as "
                "text such as '[3, 1.5]', or store the numbers with add_activations."
            )
        if cell:
            try:
                vectors[code] = np.array(json.loads(cell), np.float64, ndmin=1)
            except (ValueError, TypeError, RecursionError):
                return None
    shapes = {vector.shape for vector in vectors.values()} or {(1,)}
    if len(shapes) > 1 or len(min(shapes)) > 1 or shapes == {(0,)}:
        sizes = " and ".join(" by ".join(map(str, shape)) for shape in sorted(shapes)[:2])
        raise ActstoreError(f"{name} must have one flat list of the same length in every cell, not of {sizes} numbers.")
    numbers = np.full((len(column.categories), *min(shapes)), np.nan)
    for code, vector in vectors.items():
        numbers[code] = vector
    return numbers[column.codes]
