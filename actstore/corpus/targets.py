"""Tables with a row per target word or span: each text once, and the columns on the words."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import RANGE_COLUMNS, TARGET_SPANS, TARGET_WORDS, TURNS, Corpus, stack_tables, with_columns
from actstore.groups import Groups
from actstore.messages import ActstoreError, notify

TARGET_TABLES = (TARGET_WORDS, TARGET_SPANS)


def with_texts_once(corpus: Corpus) -> Corpus:
    """Rows that repeat a text share it. Each keeps its own split, and the text has one only where they agree."""
    names = [name for name in TARGET_TABLES if name in corpus.spans]
    if not names:
        return corpus
    if len(names) > 1 or len(corpus.spans[names[0]]) != len(corpus.texts) or TURNS in corpus.spans:
        raise ActstoreError("A table of target words or spans cannot share a store with chats or other layouts.")
    if corpus.spans[names[0]].filter(RANGE_COLUMNS).isna().to_numpy().any():
        raise ActstoreError("Some of these tables have start2 and end2 columns, and some do not.")
    text = pd.factorize(corpus.texts["text"])[0].astype(np.int32)
    table = corpus.spans[names[0]].assign(text=text, split=corpus.texts["split"].array)
    once = corpus.keep_texts(~corpus.texts["text"].duplicated().to_numpy())
    split, _ = _where_agreed(table["split"].array, text, len(once.texts))
    table = table.sort_values("text", kind="stable", ignore_index=True)
    return with_targets_on_words(replace(once, texts=once.texts.assign(split=split), spans={names[0]: table}))


def with_targets_on_words(corpus: Corpus) -> Corpus:
    """So that `where` and `select` can use a target's columns."""
    columns = {}
    for table in (corpus.spans[name] for name in TARGET_TABLES if name in corpus.spans):
        covered = Groups.of_ranges(*corpus.words_in(table["text"], table["start"], table["end"]))
        rows, words = covered.owners, covered.members
        disputed = {}
        for name in table.columns.drop([*RANGE_COLUMNS, "split"], errors="ignore"):
            columns[name], disputed[name] = _where_agreed(table[name].array[rows], words, len(corpus.words))
        if any(disputed.values()):
            notify(
                f"Up to {max(disputed.values()):,} words lie in targets that differ in "
                f"{', '.join(name for name, count in disputed.items() if count)}. Probes use every target, "
                "but in `select` such a word has no value there."
            )
    return replace(
        corpus, words=with_columns(corpus.words, {n: v for n, v in columns.items() if n not in corpus.words})
    )


def _where_agreed(values: Any, owners: np.ndarray, count: int) -> tuple[Any, int]:
    """A value for each of `count` owners, or none where it has none or several; and how many have several."""
    distinct = pd.DataFrame({"owner": owners, "value": values}).drop_duplicates()
    agreed = distinct.drop_duplicates("owner", keep=False)
    with_blank = stack_tables([agreed[["value"]], pd.DataFrame(index=[0])])["value"].array
    rows = np.full(count, len(agreed))
    rows[agreed["owner"]] = np.arange(len(agreed))
    return with_blank[rows], distinct["owner"].nunique() - len(agreed)
