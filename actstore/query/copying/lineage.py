"""Makes and reads a copy's lineage: the table that lets its texts keep the splits that they had in the original.

Where a text is drawn to depends on all the other texts, and on the task, the grouping and the seed. So the table has a
row for every text of the original, copied or not, with all that a draw reads and nothing more. Its values are numbers
that stand for labels and groups, and it holds no string. `probes/data/lineage.py` repeats the original's draws from it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from actstore.corpus.tables import SOURCE_STORE, as_strings, hashes_of, stack_tables
from actstore.messages import ActstoreError, notify, without_notices
from actstore.query.selecting.segments import column_by_group, outline_of
from actstore.query.sources.base import StoreSource
from actstore.store.corpus.manifest import LINEAGE
from actstore.tasks.catalogue import available_tasks
from actstore.tasks.examples import Examples
from actstore.tasks.labels import Labels, looks_continuous

# The columns are `text`, which is the text's number in the copy, `addition`, and those that start with these.
STRATA = "strata:"  # and a task's name
GROUPS = "groups:"  # and the name of a column of texts. Texts with equal values there have equal numbers
ABSENT = -1  # the text was left out, has no example of the task, or has no value in the column
MOST_CELLS = 50_000_000


def read_lineage(source: StoreSource) -> pd.DataFrame | None:
    """Read a store's lineage. Return None unless it is a copy that left texts out."""
    entry = source.manifest().segments[0].tables.get(LINEAGE)
    return None if entry is None else source.read_table(entry["path"], entry["checksum"])


def original_additions(lineage: pd.DataFrame, source: StoreSource, texts: np.ndarray) -> np.ndarray:
    """Return the addition that brought each of these texts to the original. Later appends follow the original's."""
    copied = lineage["addition"][lineage["text"] != ABSENT].to_numpy(np.int64)
    manifest = source.manifest()
    appends_since = manifest.additions_of(texts) - manifest.additions_of(np.array(len(copied) - 1))
    since = int(lineage["addition"].max()) + appends_since
    return np.where(texts < len(copied), copied.take(texts, mode="clip"), since)


def lineage_of_copy(sources: Sequence[StoreSource], kept: Sequence[np.ndarray]) -> pd.DataFrame | None:
    """Make the lineage of a copy that has the texts `kept` of each source. Return None if no draw needs one."""
    earlier = [read_lineage(source) for source in sources]
    n_texts = [int(source.manifest().first_texts[-1]) for source in sources]
    if sum(map(len, kept)) == sum(n_texts) and all(lineage is None for lineage in earlier):
        return None
    n_tasks = max(len(available_tasks(outline_of(source))) for source in sources)
    if not n_tasks:
        return None
    if 2 * n_tasks * sum(n_texts) > MOST_CELLS:
        notify("There are too many texts and tasks to record their splits, so the copy draws its own.")
        return None

    tables = []
    n_copied = 0
    n_additions = 0
    for number, source in enumerate(sources):
        table = _describe_texts(source, earlier[number], number)
        # One more entry makes `ABSENT`, as an index, stand for itself.
        new_numbers = np.full(n_texts[number] + 1, ABSENT)
        new_numbers[kept[number]] = n_copied + np.arange(len(kept[number]))
        table["text"] = new_numbers[table["text"]]
        table["addition"] = table["addition"] + n_additions
        tables.append(table)
        n_copied += len(kept[number])
        n_additions = table["addition"].max() + 1
    return _joined(tables)


def _joined(tables: Sequence[dict[str, np.ndarray]]) -> pd.DataFrame:
    """Put the sources' columns end to end, and number each column's groups in the order of their first texts."""
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        values = np.concatenate([table.get(name, np.full(len(table["text"]), ABSENT)) for table in tables])
        if name.startswith(GROUPS):
            values = np.where(values == ABSENT, ABSENT, pd.factorize(values)[0])
        columns[name] = values.astype(np.int32)
    return pd.DataFrame(columns)


def _describe_texts(source: StoreSource, earlier: pd.DataFrame | None, number: int) -> dict[str, np.ndarray]:
    """Return the lineage's columns for one source, with hashes for groups. Its own lineage, `earlier`, comes first."""
    manifest = source.manifest()
    texts = np.arange(manifest.first_texts[-1])
    additions = manifest.additions_of(texts) if earlier is None else original_additions(earlier, source, texts)
    own = {"text": texts, "addition": additions, **dict(_task_strata(source, additions))}
    for name in ("text", *manifest.kinds["text_labels"]):
        own[GROUPS + name] = np.concatenate([_hashes(piece) for piece in column_by_group(source, "text", name)])
    if SOURCE_STORE not in manifest.kinds["text_labels"]:
        own[GROUPS + SOURCE_STORE] = np.full(len(texts), number)
    if earlier is None:
        return own

    is_copied = (earlier["text"] != ABSENT).to_numpy()
    n_copied = np.count_nonzero(is_copied)
    columns = {}
    for name, values in own.items():
        recorded = earlier[name].to_numpy(np.int64, copy=True) if name in earlier else np.full(len(earlier), ABSENT)
        if name.startswith(GROUPS):
            # A group that has a copied text takes that text's hash. Any other keeps a number that is its alone.
            hashes = np.append(np.arange(recorded.max() + 1) + ((number + 1) << 32), ABSENT)
            hashes[recorded[is_copied]] = values[:n_copied]
            recorded = np.where(recorded == ABSENT, ABSENT, hashes[recorded])
        if name.startswith(GROUPS) or name not in earlier:
            recorded[is_copied] = values[:n_copied]
        columns[name] = np.append(recorded, values[n_copied:])
    return columns


def _hashes(column: pd.Series) -> np.ndarray:
    """Hash each of a column's values as a string. An empty one gives `ABSENT`."""
    strings = column if column.name == "text" else pd.Series(as_strings(column.array))
    return np.where(strings == "", ABSENT, hashes_of(strings).view(np.int64))


def _task_strata(source: StoreSource, additions: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the values of the column of strata of each task, and of its regression if it can be one."""
    manifest = source.manifest()
    tasks = available_tasks(outline_of(source))
    pieces: dict[str, list[pd.DataFrame]] = {name: [] for name in tasks}
    has_only_text_labels = not manifest.kinds["word_labels"] and not manifest.span_names
    needed = manifest.everything._replace(words=()) if has_only_text_labels else None
    for group in manifest.groups():
        corpus = manifest.corpus(group, source.read_segments, needed)
        for name, definition in tasks.items():
            with without_notices(), suppress(ActstoreError):  # a task that cannot be built cannot be probed
                pieces[name].append(_label_of_each_text(definition.build(corpus)))

    for name, of_task in pieces.items():
        if not any(len(piece) for piece in of_task):
            continue
        table = stack_tables(of_task)
        texts = table["text"].to_numpy()
        is_in_mixed_addition = np.isin(additions[texts], additions[texts[table["is_mixed"]]])
        column = table["label"].array
        for typed, suffix in (("class" if looks_continuous(column) else None, ""), ("regression", ":regression")):
            strata = np.full(len(additions), ABSENT)
            try:
                labels = Labels.of(name, [column], typed)
                strata[texts] = np.where(is_in_mixed_addition, 0, labels.strata(additions[texts]))
            except ActstoreError:
                if suffix:  # the labels are no numbers
                    continue
                strata[texts] = 0  # they are vectors, of which `regress` needs to know only which texts have one
            yield f"{STRATA}{name}{suffix}", strata


def _label_of_each_text(examples: Examples) -> pd.DataFrame:
    """List the texts that have labelled examples, each with its first `label`, and whether others differ from that."""
    labelled = np.flatnonzero(examples.is_labelled)
    labels = examples.labels[labelled]
    codes = pd.factorize(labels)[0]
    texts, firsts, text_of_example = np.unique(examples.text[labelled], return_index=True, return_inverse=True)
    n_different = np.bincount(text_of_example, weights=codes != codes[firsts][text_of_example], minlength=len(texts))
    columns = {"text": texts + examples.corpus.first_text, "label": labels[firsts], "is_mixed": n_different > 0}
    return pd.DataFrame(columns)
