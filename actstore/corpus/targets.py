"""Finishes a corpus that was read from a table in which each row labels a target: a word or a span of its text.

Such a table repeats a text for each of its targets, but a model should read the text only once.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import RANGE_COLUMNS, TARGET_SPANS, TARGET_WORDS, TURNS, Corpus, stack_tables, with_columns
from actstore.groups import Groups
from actstore.messages import ActstoreError, notify

TARGET_TABLES = (TARGET_WORDS, TARGET_SPANS)


def merge_repeated_texts(corpus: Corpus) -> Corpus:
    """Keep each distinct text once, and point all its targets at it. A corpus without targets is returned as it is.

    Each target keeps its own split. A text has a split only if all its targets agree on it.
    """
    names = [name for name in TARGET_TABLES if name in corpus.spans]
    if not names:
        return corpus
    name = names[0]
    targets = corpus.spans[name]
    if len(names) > 1 or targets["text"].nunique() != len(corpus.texts) or TURNS in corpus.spans:
        raise ActstoreError("A table of target words or spans cannot share a store with chats or other layouts.")
    if targets.filter(RANGE_COLUMNS).isna().to_numpy().any():
        raise ActstoreError("Some of these tables have start2 and end2 columns, and some do not.")

    given_texts = targets["text"].to_numpy()
    text_of_target = pd.factorize(corpus.texts["text"])[0].astype(np.int32)[given_texts]
    targets = targets.assign(text=text_of_target, split=corpus.texts["split"].array[given_texts])
    distinct = corpus.keep_texts(~corpus.texts["text"].duplicated().to_numpy())
    splits, _ = _unanimous_values(targets["split"].array, text_of_target, len(distinct.texts))
    targets = targets.sort_values("text", kind="stable", ignore_index=True)
    merged = replace(distinct, texts=distinct.texts.assign(split=splits), spans={name: targets})
    return with_targets_on_words(merged)


def with_targets_on_words(corpus: Corpus) -> Corpus:
    """Copy the targets' columns to the words that they cover, so that `where` and `select` can use them.

    A word gets no value where its targets disagree. Columns that the words already have are left as they are.
    """
    columns = {}
    for table_name in TARGET_TABLES:
        if table_name not in corpus.spans:
            continue
        targets = corpus.spans[table_name]
        words_of_target = Groups.of_ranges(*corpus.words_in(targets["text"], targets["start"], targets["end"]))
        # These two have an entry for each pair of a target and a word that it covers.
        target_rows = words_of_target.owners
        word_rows = words_of_target.members
        conflicts = {}
        for name in targets.columns.drop([*RANGE_COLUMNS, "split"], errors="ignore"):
            values = targets[name].array[target_rows]
            columns[name], conflicts[name] = _unanimous_values(values, word_rows, len(corpus.words))
        if any(conflicts.values()):
            listed = ", ".join(name for name, count in conflicts.items() if count)
            notify(
                f"Up to {max(conflicts.values()):,} words lie in targets that differ in {listed}. "
                "Probes use every target, but in `select` such a word has no value there."
            )
    new_columns = {name: values for name, values in columns.items() if name not in corpus.words}
    return replace(corpus, words=with_columns(corpus.words, new_columns))


def _unanimous_values(values: Any, groups: np.ndarray, n_groups: int) -> tuple[Any, int]:
    """Find the value that all members of each group share. `groups` has the group of each value.

    Return an array of `n_groups`, with a missing value for a group that is empty or disagrees, and the number of
    groups that disagree.
    """
    distinct = pd.DataFrame({"group": groups, "value": values}).drop_duplicates()
    unanimous = distinct.drop_duplicates("group", keep=False)
    values_then_missing = stack_tables([unanimous[["value"]], pd.DataFrame(index=[0])])["value"].array
    rows = np.full(n_groups, len(unanimous))
    rows[unanimous["group"]] = np.arange(len(unanimous))
    return values_then_missing[rows], distinct["group"].nunique() - len(unanimous)
