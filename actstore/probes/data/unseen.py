"""Test labels that train never has. A placeholder, or a label of another scheme, says nothing of a probe."""

from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import as_strings, parse_set
from actstore.messages import notify
from actstore.probes.data.sample import Sample
from actstore.tasks.catalogue import Task

_MOST_CLOSED_CLASSES = 100  # among more, such as lemmas, a class that train lacks is an honest miss
_PLACEHOLDERS = ("-1", "-100")


def without_unseen_in_splits(task: Task, sample: Sample, uses_given_splits: bool) -> Sample:
    """A whole split of them is left out even where splits are drawn anew, or it would become a class."""
    splits, labels = sample.column("split"), as_strings(sample.examples.labels)
    trains = next((name for name in ("train", "dev") if (splits == name).any()), None)
    if trains is None or not _is_of_table(sample):
        return sample
    known, keep = set(labels[splits == trains].unique()), np.ones(len(labels), bool)
    for name in sorted(set(splits.unique()) - {trains, ""}):
        in_split = np.asarray(splits == name)
        if placeholder := _placeholder(task, set(labels[in_split].unique()), known):
            keep &= ~in_split
            notice = f"every label in {name} is {placeholder!r}, which {trains} never has, so it counts as unlabelled."
            if (name, trains) == ("test", "train") and (splits == "dev").any():
                notice += " --test dev tests on dev."
            notify(f"{task.name}: {notice}")
        elif uses_given_splits and task.typed != "regression":
            keep &= ~(in_split & np.asarray(labels.isin(_unscorable(task, known, labels[in_split], name))))
    return sample if keep.all() else replace(sample, examples=sample.examples.take(np.flatnonzero(keep)))


def without_unseen_in_store(task: Task, sample: Sample, known: list[str], store: str) -> Sample:
    labels = as_strings(sample.examples.labels)
    unscorable = _unscorable(task, set(known), labels, store, is_closed=_is_of_table(sample))
    return replace(sample, examples=sample.examples.take(np.flatnonzero(~labels.isin(unscorable))))


def _placeholder(task: Task, of_split: set[str], known: set[str]) -> str | None:
    """The one label that a whole split has, if train never has it."""
    label, *others = of_split
    is_closed = task.typed != "regression" and len(known) <= _MOST_CLOSED_CLASSES and parse_set(label) is None
    return label if not others and label not in known and (is_closed or label in _PLACEHOLDERS) else None


def _unscorable(task: Task, known: set[str], labels: pd.Categorical, place: str, is_closed: bool = True) -> list[str]:
    unseen = sorted(set(labels.unique()) - known)
    if any(parse_set(label) is not None for label in unseen[:1]):
        return []
    is_closed = is_closed and len(known) <= _MOST_CLOSED_CLASSES
    left_out = [label for label in unseen if is_closed or label in _PLACEHOLDERS]
    for some, effect in ((left_out, "are left out"), (sorted(set(unseen) - set(left_out)), "count as mistakes")):
        if some:
            notify(
                f"Warning: {labels.isin(some).sum():,} examples of {task.name} in {place} have labels that train never "
                f"has, such as {' and '.join(map(repr, some[:3]))}, and {effect}."
            )
    return left_out


def _is_of_table(sample: Sample) -> bool:
    """As opposed to a treebank's, whose scores are compared with published ones that count every word."""
    examples = sample.examples
    return examples.shape == "text" or (examples.columns is not None and "split" in examples.columns)
