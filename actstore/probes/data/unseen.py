"""Leaves out held-out examples whose labels never occur in train, where scoring them would say nothing of a probe.

Such a label is usually a placeholder, like the -1 of a hidden test set, or belongs to another labelling scheme. A set
of classes counts as closed if it is small. In an open one, such as lemmas, an unseen class is an honest mistake.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.tables import as_strings, parse_set
from actstore.messages import notify
from actstore.probes.data.sample import Sample
from actstore.tasks.catalogue import Task

_MAX_CLOSED_CLASSES = 100
_PLACEHOLDERS = ("-1", "-100")


def without_unseen_in_splits(task: Task, sample: Sample, uses_given_splits: bool) -> Sample:
    """Leave out the examples of the given splits whose labels the training split never has, and say so.

    A split that has only a placeholder is left out even if splits are drawn anew, or the placeholder would become a
    class. Other unseen labels matter only if the given splits are used. A treebank is left as it is.
    """
    splits = sample.column("split")
    labels = as_strings(sample.examples.labels)
    train_name = next((name for name in ("train", "dev") if (splits == name).any()), None)
    if train_name is None or not _comes_from_table(sample):
        return sample
    known = set(labels[splits == train_name].unique())
    keep = np.ones(len(labels), bool)
    for name in sorted(set(splits.unique()) - {train_name, ""}):
        in_split = np.asarray(splits == name)
        placeholder = _placeholder(task, set(labels[in_split].unique()), known)
        if placeholder:
            keep &= ~in_split
            notice = (
                f"every label in {name} is {placeholder!r}, which {train_name} never has, so it counts as unlabelled."
            )
            if name == "test" and train_name == "train" and (splits == "dev").any():
                notice += " --test dev tests on dev."
            notify(f"{task.name}: {notice}")
        elif uses_given_splits and task.typed != "regression":
            left_out = _labels_to_leave_out(task, known, labels[in_split], name)
            keep &= ~(in_split & np.asarray(labels.isin(left_out)))
    if keep.all():
        return sample
    return replace(sample, examples=sample.examples.take(np.flatnonzero(keep)))


def without_unseen_in_store(task: Task, sample: Sample, known: list[str], store: str) -> Sample:
    """Leave out a further store's examples whose labels are not among the `known` ones and should not be scored."""
    labels = as_strings(sample.examples.labels)
    left_out = _labels_to_leave_out(task, set(known), labels, store, may_be_closed=_comes_from_table(sample))
    return replace(sample, examples=sample.examples.take(np.flatnonzero(~labels.isin(left_out))))


def _placeholder(task: Task, split_labels: set[str], known: set[str]) -> str | None:
    """Return a split's only label if it is a placeholder: unknown to train, and a usual one or outside a closed set."""
    label, *others = split_labels
    if others or label in known:
        return None
    is_closed = task.typed != "regression" and len(known) <= _MAX_CLOSED_CLASSES and parse_set(label) is None
    return label if is_closed or label in _PLACEHOLDERS else None


def _labels_to_leave_out(
    task: Task, known: set[str], labels: pd.Categorical, place: str, may_be_closed: bool = True
) -> list[str]:
    """List the unseen labels that are not scored: all of them for a closed set of classes, and else the placeholders.

    Warn of those, and of the other unseen labels, which count as mistakes. `place` names their split or store.
    """
    unseen = sorted(set(labels.unique()) - known)
    if unseen and parse_set(unseen[0]) is not None:
        return []  # the labels are sets of properties, and a new combination can be scored
    is_closed = may_be_closed and len(known) <= _MAX_CLOSED_CLASSES
    left_out = [label for label in unseen if is_closed or label in _PLACEHOLDERS]
    scored = sorted(set(unseen) - set(left_out))
    for affected, effect in ((left_out, "are left out"), (scored, "count as mistakes")):
        if affected:
            n_examples = labels.isin(affected).sum()
            listed = " and ".join(map(repr, affected[:3]))
            notify(
                f"Warning: {n_examples:,} examples of {task.name} in {place} have labels that train never has, "
                f"such as {listed}, and {effect}."
            )
    return left_out


def _comes_from_table(sample: Sample) -> bool:
    """Tell whether the examples are rows of a data table: whole texts, or spans that have splits of their own.

    The others come from a treebank, whose scores are compared with published ones that count every word.
    """
    examples = sample.examples
    return examples.shape == "text" or (examples.columns is not None and "split" in examples.columns)
