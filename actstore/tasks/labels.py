"""Encodes a task's labels as a probe needs them: as classes, as sets of properties (multi-label), or as numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from actstore.corpus.tables import NUMBER, as_strings, parse_set, spell_number, spell_set
from actstore.messages import ActstoreError

MOST_NUMERIC_CLASSES = 20  # with more different numbers, the user must say whether they are classes
_MOST_CHARACTERS_SHOWN = 60
_NUMBER_STRATA = 10  # numbers are stratified by this many quantiles


@dataclass(frozen=True)
class Labels:
    """The encoded labels of some examples."""

    kind: str  # "class", "set" or "number"
    names: list[str]  # of the classes or properties, sorted
    values: np.ndarray  # class numbers, (examples, properties) booleans, or floats

    @classmethod
    def of(cls, task: str, columns: Sequence[Any], typed: str | None) -> Labels:
        """Encode the label columns of one or more corpora, end to end. `task` names them in errors.

        `typed` is `regression` or `class` if the user chose. Otherwise they are sets if every cell is a list, and else
        classes.
        """
        task = task.removesuffix(f":{typed}")
        if any(holds_vectors(column) for column in columns):
            raise ActstoreError(
                f"{task} holds lists of numbers, such as vectors, and a probe predicts one number or class. "
                f"To predict them all, use `actstore regress --onto {task}`."
            )
        if typed == "regression":
            return cls("number", [], np.concatenate([_numbers(task, column) for column in columns]))
        strings = union_categoricals([_strings(task, column, typed) for column in columns]).remove_unused_categories()
        sets = [parse_set(label) for label in strings.categories]  # None for a label that is no list
        is_set = np.array([members is not None for members in sets])
        if typed is None and sets and is_set.all():
            names, indicators = _indicator_matrix(sets)
            return cls("set", names, indicators[strings.codes])
        if typed is None and is_set[strings.codes].mean() > 0.5:
            raise ActstoreError(
                f"{task} holds lists of labels, but also {_shortened(strings.categories[~is_set][0])}. "
                f"Write every cell as a list, or probe {task}:class to treat each as a class."
            )
        names = sorted(strings.categories)
        return cls("class", names, strings.reorder_categories(names).codes.astype(np.int32))

    def spell(self, values: np.ndarray) -> pd.Categorical:
        """Turn values that are encoded like these labels, such as predictions, back into strings."""
        return spell_labels(self.kind, self.names, values)

    def strata(self, additions: np.ndarray) -> np.ndarray:
        """Return each example's stratum: its class, its quantile of a number, or its combination of properties.

        `additions` says which extraction or append brought each example. Strata are worked out within each of those,
        so that a later one cannot change them.
        """
        strata = np.zeros(len(additions), np.int64)
        for addition in np.unique(additions):
            in_addition = additions == addition
            values = self.values[in_addition]
            if self.kind == "number":
                inner_quantiles = np.linspace(0, 1, _NUMBER_STRATA + 1)[1:-1]
                strata[in_addition] = np.searchsorted(np.quantile(values, inner_quantiles), values)
            elif self.kind == "set":
                strata[in_addition] = np.unique(values, axis=0, return_inverse=True)[1].ravel()
            elif additions.any():  # the classes that only other additions have are not counted
                strata[in_addition] = np.unique(values, return_inverse=True)[1]
            else:
                strata[in_addition] = values
        return strata


def spell_labels(kind: str, names: list[str], values: np.ndarray) -> pd.Categorical:
    """Turn encoded labels back into strings. The arguments are as in the fields of `Labels`."""
    if kind == "class":
        return pd.Categorical.from_codes(values, pd.Index(names, dtype="str"))
    distinct, codes = np.unique(values, axis=0, return_inverse=True)
    if kind == "number":
        spelt = [spell_number(number) for number in distinct]
    else:
        spelt = [spell_set(np.array(names)[is_member]) for is_member in distinct]
    return pd.Categorical.from_codes(codes.ravel(), pd.Index(spelt, dtype="str"))


def type_of_labels(column: Any) -> str:
    """Say whether a column of labels holds `text`, a `number` or a `boolean`."""
    if isinstance(column, pd.Categorical):  # which is also how booleans with an empty cell among them are stored
        return "boolean" if set(column.categories) <= {"True", "False", ""} else "text"
    return "boolean" if pd.api.types.is_bool_dtype(column) else "number"


def with_type(spelt: pd.Series, label_type: str) -> pd.Series | None:
    """Turn labels that are spelt as strings back into numbers or booleans. Return None if one is neither."""
    present = spelt.where(spelt != "")
    if label_type == "boolean":
        values = present.map({"True": True, "False": False, "1": True, "0": False})
    else:
        present = present.replace({"True": "1", "False": "0"})
        values = present.map(lambda label: float(label) if NUMBER.fullmatch(label) else None, na_action="ignore")
    if values.count() < present.count():
        return None
    values = values.convert_dtypes()  # so that whole numbers stay whole beside a missing one
    return values if values.hasnans else values.astype(values.dtype.numpy_dtype)


def looks_continuous(column: Any) -> bool:
    """Tell whether a column holds many different numbers, perhaps with a few other values such as `NA` among them."""
    if not isinstance(column, pd.Categorical):
        return pd.Series(column).nunique() > MOST_NUMERIC_CLASSES
    numeric = column.remove_unused_categories().categories.str.fullmatch(r"[-+−]?[0-9][0-9., ]*([eE][-+]?[0-9]+)?%?")
    return bool(numeric.sum() > max(MOST_NUMERIC_CLASSES, 0.8 * len(numeric)))


def holds_vectors(column: Any) -> bool:
    """Tell from its first few values whether a column holds lists of measurements, as opposed to sets of labels."""
    if not isinstance(column, pd.Categorical):
        return False
    lists = [label[1:-1] for label in column.categories[:MOST_NUMERIC_CLASSES].tolist() if label.startswith("[")]
    members = {member.strip(" \"'") for cell in lists for member in cell.split(",")} - {"", "NaN"}
    are_numbers = all(NUMBER.fullmatch(member) for member in members)
    return len(members) > MOST_NUMERIC_CLASSES and are_numbers and any("." in member for member in members)


def _indicator_matrix(sets: Sequence[Any]) -> tuple[list[str], np.ndarray]:
    """Return the sorted names in any of the sets, and a `(sets, names)` boolean matrix of which set has which."""
    names = sorted({name for members in sets for name in members})
    column_of = {name: column for column, name in enumerate(names)}
    indicators = np.zeros((len(sets), len(names)), bool)
    for row, members in enumerate(sets):
        indicators[row, [column_of[name] for name in members]] = True
    return names, indicators


def _shortened(label: str) -> str:
    """Quote a label for an error message, cutting it short if it is long."""
    if len(label) > _MOST_CHARACTERS_SHOWN:
        label = label[:_MOST_CHARACTERS_SHOWN] + "…"
    return repr(label)


def _strings(task: str, column: Any, typed: str | None) -> pd.Categorical:
    """Return a column as strings. Refuse one of many different numbers, unless the user asked for classes."""
    if typed is None and looks_continuous(column):
        raise ActstoreError(
            f"{task} holds over {MOST_NUMERIC_CLASSES} different numbers. "
            f"Write {task}:regression to predict the number, or {task}:class to treat each as a class."
        )
    return as_strings(column)


def _numbers(task: str, column: Any) -> np.ndarray:
    """Return a column as float64. Refuse one with any text that is not a finite number."""
    if not isinstance(column, pd.Categorical):
        return np.asarray(column, np.float64)
    column = column.remove_unused_categories()
    numbers = np.asarray(pd.to_numeric(column.categories, errors="coerce"), np.float64)
    unreadable = column.categories[~np.isfinite(numbers)]
    if len(unreadable):
        raise ActstoreError(
            f"{task}:regression needs numbers, but {task} holds {_shortened(unreadable[0])}. "
            "Write numbers with a decimal point and no other marks, and leave a cell empty where there is none."
        )
    return numbers[column.codes]
