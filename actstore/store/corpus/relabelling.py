"""Reads just the texts and columns that new annotations concern, and puts the changed ones back into their segments."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus, concatenate, stack_tables, with_columns
from actstore.store.corpus.manifest import Manifest, Needed, ReadSegments
from actstore.store.corpus.tables import SegmentedTable
from actstore.store.io.files import Files

Concerns = Callable[[Corpus], np.ndarray]  # tells which texts of a corpus may get annotations


class Concerned:
    """Some texts of a store as one corpus. `to_find` are the columns that `concerns` reads."""

    def __init__(self, files: Files, manifest: Manifest, concerns: Concerns, to_find: Needed, needed: Needed) -> None:
        self._files = files
        self._manifest = manifest
        read: ReadSegments = partial(_read_group, files)
        parts = []
        numbers = []
        has_other_text = False
        for group in manifest.groups():
            keep = concerns(manifest.corpus(group, read, to_find)).copy()
            if not has_other_text and not keep.all():
                # One text that gets nothing shows that a new column has gaps, which decides its type.
                keep[np.argmin(keep)] = True
                has_other_text = True
            if keep.any():
                parts.append(manifest.corpus(group, read, needed | to_find).keep_texts(keep))
                numbers.append(np.flatnonzero(keep) + manifest.first_texts[group.start])
        self.corpus = concatenate(manifest.name, parts)
        self._numbers = np.concatenate(numbers)

    def segments_with(self, changes: Corpus) -> Iterator[tuple[int, Corpus]]:
        """Yield each segment that changes, with its number. `changes` has only the columns and spans that differ."""
        manifest = self._manifest
        pairs = ((self.corpus.texts, changes.texts), (self.corpus.words, changes.words))
        has_new_types = any(_type(old[name]) != _type(new[name]) for old, new in pairs for name in new if name in old)
        bounds = np.searchsorted(self._numbers, manifest.first_texts)
        word_bounds = np.searchsorted(self.corpus.words["text"].to_numpy(), bounds)
        for index in range(len(manifest.segments)):
            first, stop = bounds[index : index + 2]
            if first == stop and not has_new_types:
                continue
            stored = manifest.read_segment(index, self._files.read_table)
            texts = self._numbers[first:stop] - stored.first_text
            words = np.flatnonzero(np.isin(stored.words["text"].to_numpy(), texts))
            spans = {
                name: _with_spans(stored.spans.get(name), table[table["text"].between(first, stop - 1)], first, texts)
                for name, table in changes.spans.items()
            }
            changed = replace(
                stored,
                texts=_with_rows(stored.texts, texts, changes.texts.iloc[first:stop]),
                words=_with_rows(stored.words, words, changes.words.iloc[slice(*word_bounds[index : index + 2])]),
                spans={**stored.spans, **spans},
            )
            yield index, changed


def _read_group(files: Files, table: SegmentedTable, group: range, columns: Collection[str] | None) -> pd.DataFrame:
    return table.read_merged(group, columns, files.read_table, files.read)


def _type(column: pd.Series) -> str:
    return str(column.dtype.name)


def _with_rows(table: pd.DataFrame, rows: np.ndarray, given: pd.DataFrame) -> pd.DataFrame:
    """Put the values of `given` at these rows of a table. A new column has no values at its other rows."""
    others = np.setdiff1d(np.arange(len(table)), rows)
    order = np.argsort(np.concatenate([others, rows]))
    pieces = [table.filter(list(given)).iloc[others], given] if len(others) else [given]
    both = stack_tables(pieces)
    columns = {name: both[name].array[order] for name in given}
    for name in both.select_dtypes("category"):
        columns[name] = columns[name].remove_unused_categories()  # or each segment would hold the values of all
    return with_columns(table, columns)


def _with_spans(stored: pd.DataFrame | None, given: pd.DataFrame, first: int, texts: np.ndarray) -> pd.DataFrame:
    """Replace the spans of these texts of a segment. In `given`, they are numbered from `first`."""
    given = given.assign(text=texts[given["text"].to_numpy() - first].astype(given["text"].dtype))
    others = [] if stored is None else [stored[~stored["text"].isin(texts)]]
    table = stack_tables([*filter(len, others), given])
    return table.sort_values("text", kind="stable", ignore_index=True)
