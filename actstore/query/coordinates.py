"""The labels on a selection's axes."""

from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus
from actstore.query.selection import HeadChoice
from actstore.store.plan import Component, ModelPlan

Coordinates = dict[str, tuple[str, Any]]


def model_coordinates(plans: list[ModelPlan]) -> Coordinates:
    return {
        "model": ("model", [plan.label for plan in plans]),
        "revision": ("model", np.array([plan.revision or "" for plan in plans], object)),
        "step": ("model", [np.nan if plan.step is None else plan.step for plan in plans]),
    }


def token_coordinates(corpus: Corpus, tokens: pd.DataFrame, unit: str, items: np.ndarray) -> Coordinates:
    """The unit's own columns, then those of its text. `token` is the row number in the unit's table."""
    if unit == "text":
        own = {"text": items}
    else:
        table = tokens if unit == "subword" else corpus.words
        own = {name: _take(table[name].array, items) for name in table}
        if unit == "word":
            own["lower"] = _take(corpus.lower, items)
    inherited = {name: _take(corpus.texts[name].array, own["text"]) for name in corpus.texts if name not in own}
    return {name: ("token", values) for name, values in {"token": items, **own, **inherited}.items()}


def head_coordinates(components: list[Component], choice: HeadChoice | None) -> Coordinates:
    """The head of each `dim`, where all the models agree on it."""
    first = components[0]
    if first.heads is None or any((other.heads, other.width) != (first.heads, first.width) for other in components):
        return {}
    heads = choice.heads if choice else range(first.heads)
    return {} if heads is None else {"head": ("dim", np.repeat(heads, first.width // first.heads))}


def _take(column: Any, rows: np.ndarray) -> np.ndarray:
    if not isinstance(column, pd.Categorical):
        return np.asarray(column)[rows]
    codes = column.codes[rows]
    if len(rows) < len(column.categories):
        return np.asarray(column.categories[codes], object)
    return np.asarray(column.categories, object)[codes]
