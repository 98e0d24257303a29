"""Summarises each task of a corpus as plain data, for `actstore info` and the explorer."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus
from actstore.messages import ActstoreError
from actstore.tasks.catalogue import available_tasks
from actstore.tasks.examples import Examples
from actstore.tasks.labels import Labels, looks_continuous

_MOST_LABELS_LISTED = 100


def describe_tasks(corpus: Corpus, outline: Corpus | None = None) -> dict[str, Any]:
    """Describe each task that can be built and has labelled examples, by the name to probe it under.

    If `outline` is a corpus that names all the columns, `corpus` needs only those that the tasks read.
    """
    tasks = {}
    for name, definition in available_tasks(outline or corpus).items():
        with suppress(ActstoreError):  # such as coreference where texts are single sentences
            examples = definition.build(corpus)
            examples = examples.take(np.flatnonzero(examples.is_labelled))
            if not len(examples):
                continue
            label_type = "regression" if looks_continuous(examples.labels) else None
            labels = Labels.of(name, [examples.labels], label_type)
            full_name = f"{name}:{label_type}" if label_type else name
            tasks[full_name] = _describe(examples, labels)
    return tasks


def _describe(examples: Examples, labels: Labels) -> dict[str, Any]:
    """Count a task's examples: in all, in each split, and with each of the commonest labels."""
    counts = np.bincount(labels.values) if labels.kind == "class" else labels.values.sum(axis=0)
    by_label = pd.Series(counts if labels.names else [], labels.names, np.int64).nlargest(_MOST_LABELS_LISTED)
    if examples.columns is not None and "split" in examples.columns:
        split_of_example = examples.columns["split"]
    else:
        split_of_example = examples.corpus.texts["split"].iloc[examples.text]
    splits = split_of_example.value_counts(sort=False)
    return {
        "shape": examples.shape,
        "kind": labels.kind,
        "examples": len(examples),
        "splits": {name: int(count) for name, count in splits.items() if name and count},
        "n_labels": len(labels.names),
        "labels": {name: int(count) for name, count in by_label.items()},
    }
