"""What each task of a corpus holds, as plain data."""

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
    """Describe each task. If an `outline` names all the columns, `corpus` needs only those that tasks read."""
    tasks = {}
    for name, definition in available_tasks(outline or corpus).items():
        with suppress(ActstoreError):  # such as coreference where texts are single sentences
            examples = definition.build(corpus)
            if len(examples := examples.take(np.flatnonzero(examples.is_labelled))):
                typed = "regression" if looks_continuous(examples.labels) else None
                tasks[f"{name}:{typed}" if typed else name] = _describe(
                    examples, Labels.of(name, [examples.labels], typed)
                )
    return tasks


def _describe(examples: Examples, labels: Labels) -> dict[str, Any]:
    counts = np.bincount(labels.values) if labels.kind == "class" else labels.values.sum(axis=0)
    by_label = pd.Series(counts if labels.names else [], labels.names, np.int64).nlargest(_MOST_LABELS_LISTED)
    of_examples, of_texts = examples.columns, examples.corpus.texts["split"].iloc[examples.text]
    splits = (of_examples["split"] if of_examples is not None and "split" in of_examples else of_texts).value_counts(
        sort=False
    )
    return {
        "shape": examples.shape,
        "kind": labels.kind,
        "examples": len(examples),
        "splits": {name: int(count) for name, count in splits.items() if name and count},
        "n_labels": len(labels.names),
        "labels": {name: int(count) for name, count in by_label.items()},
    }
