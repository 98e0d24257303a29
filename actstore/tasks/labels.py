"""Labels as a probe sees them: a class, a set of properties, or a number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from actstore.corpus.tables import NUMBER, as_strings, parse_set, spell_number, spell_set
from actstore.messages import ActstoreError

MOST_NUMERIC_CLASSES = 20
_MOST_CHARACTERS_SHOWN = 60


@dataclass(frozen=True)
class Labels:
    kind: str  # "class", "set" or "number"
    names: list[str]  # of the classes or properties, sorted
    values: np.ndarray  # class numbers, (examples, properties) booleans, or floats

    @classmethod
    def of(cls, task: str, columns: Sequence[Any], typed: str | None) -> Labels:
        """The labels of one or more corpora, end to end. `typed` is `regression` or `class` where the user said."""
        task = task.removesuffix(f":{typed}")
        if any(holds_vectors(column) for column in columns):
            raise ActstoreError(
                f"{task} holds lists of numbers, such as vectors, and a probe predicts one number or class. "
                "Give each number a column of its own."
            )
        if typed == "regression":
            return cls("number", [], np.concatenate([_numbers(task, column) for column in columns]))
        spelt = union_categoricals([_strings(task, column, typed) for column in columns]).remove_unused_categories()
        sets = [parse_set(label) for label in spelt.categories]
        if typed is None and sets and all(members is not None for members in sets):
            names = sorted({name for members in sets for name in members or ()})
            places = {name: place for place, name in enumerate(names)}
            table = np.zeros((len(sets), len(names)), bool)
            for row, members in enumerate(sets):
                table[row, [places[name] for name in members or ()]] = True
            return cls("set", names, table[spelt.codes])
        is_set = np.array([members is not None for members in sets])
        if typed is None and is_set[spelt.codes].mean() > 0.5:
            raise ActstoreError(
                f"{task} holds lists of labels, but also {_shortened(spelt.categories[~is_set][0])}. "
                f"Write every cell as a list, or probe {task}:class to treat each as a class."
            )
        names = sorted(spelt.categories)
        return cls("class", names, spelt.reorder_categories(names).codes.astype(np.int32))

    def spell(self, values: np.ndarray) -> pd.Categorical:
        return spell_labels(self.kind, self.names, values)


def spell_labels(kind: str, names: list[str], values: np.ndarray) -> pd.Categorical:
    if kind == "class":
        return pd.Categorical.from_codes(values, pd.Index(names, dtype="str"))
    distinct, codes = np.unique(values, axis=0, return_inverse=True)
    spelt = [spell_number(row) if kind == "number" else spell_set(np.array(names)[row]) for row in distinct]
    return pd.Categorical.from_codes(codes.ravel(), pd.Index(spelt, dtype="str"))


def looks_continuous(column: Any) -> bool:
    """Whether a column is many different numbers, perhaps with a few other values such as `NA` among them."""
    if not isinstance(column, pd.Categorical):
        return pd.Series(column).nunique() > MOST_NUMERIC_CLASSES
    numeric = column.remove_unused_categories().categories.str.fullmatch(r"[-+−]?[0-9][0-9., ]*([eE][-+]?[0-9]+)?%?")
    return bool(numeric.sum() > max(MOST_NUMERIC_CLASSES, 0.8 * len(numeric)))


def holds_vectors(column: Any) -> bool:
    """Tell from its first few values whether a column holds lists of measurements, as opposed to sets of labels."""
    if not isinstance(column, pd.Categorical):
        return False
    sets = [parse_set(label) for label in column.categories[:MOST_NUMERIC_CLASSES].tolist()]
    members = {member for of_cell in sets for member in of_cell or ()}
    are_numbers = all(NUMBER.fullmatch(member) for member in members)
    return len(members) > MOST_NUMERIC_CLASSES and are_numbers and any("." in member for member in members)


def _shortened(label: str) -> str:
    return repr(label if len(label) <= _MOST_CHARACTERS_SHOWN else label[:_MOST_CHARACTERS_SHOWN] + "…")


def _strings(task: str, column: Any, typed: str | None) -> pd.Categorical:
    if typed is None and looks_continuous(column):
        raise ActstoreError(
            f"{task} holds over {MOST_NUMERIC_CLASSES} different numbers. "
            f"Write {task}:regression to predict the number, or {task}:class to treat each as a class."
        )
    return as_strings(column)


def _numbers(task: str, column: Any) -> np.ndarray:
    if not isinstance(column, pd.Categorical):
        return np.asarray(column, np.float64)
    column = column.remove_unused_categories()
    numbers = np.asarray(pd.to_numeric(column.categories, errors="coerce"), np.float64)
    if len(unreadable := column.categories[~np.isfinite(numbers)]):
        raise ActstoreError(
            f"{task}:regression needs numbers, but {task} holds {_shortened(unreadable[0])}. "
            "Write numbers with a decimal point and no other marks, and leave a cell empty where there is none."
        )
    return numbers[column.codes]
