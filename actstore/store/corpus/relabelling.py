"""Reads only the texts and columns that new annotations may change, and puts the changes back into their segments.

This lets `annotate` label a few texts of a large store without holding its whole corpus in memory.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus, concatenate, stack_tables, with_columns
from actstore.store.corpus.manifest import Manifest, Needed, ReadSegments
from actstore.store.corpus.tables import SegmentedTable
from actstore.store.io.files import Files

FindTexts = Callable[[Corpus], np.ndarray]  # returns a mask of the texts of a corpus that may get annotations


class AffectedTexts:
    """The texts of a store that may get new annotations, gathered into one `corpus`."""

    def __init__(self, files: Files, manifest: Manifest, find: FindTexts, to_find: Needed, needed: Needed) -> None:
        """Gather the texts that `find` picks. It reads the columns `to_find`, and `corpus` also gets `needed`."""
        self._files = files
        self._manifest = manifest
        read: ReadSegments = partial(_read_group, files)
        parts = []
        numbers = []
        has_unaffected_text = False
        for group in manifest.groups():
            keep = find(manifest.corpus(group, read, to_find)).copy()
            if not has_unaffected_text and not keep.all():
                # One text that gets nothing shows that a new column has gaps, which decides its type.
                keep[np.argmin(keep)] = True
                has_unaffected_text = True
            if keep.any():
                parts.append(manifest.corpus(group, read, needed | to_find).keep_texts(keep))
                numbers.append(np.flatnonzero(keep) + manifest.first_texts[group.start])
        self.corpus = concatenate(manifest.name, parts)
        self._numbers = np.concatenate(numbers)  # of the gathered texts, in the whole store

    def segments_with(self, changes: Corpus) -> Iterator[tuple[int, Corpus]]:
        """Yield the number and the new content of each segment that changes.

        `changes` has the same texts and words as `corpus`, but only the columns and tables of spans that differ.
        If a column's type changes, so does every segment.
        """
        manifest = self._manifest
        has_new_types = _changes_type(self.corpus.texts, changes.texts) or _changes_type(
            self.corpus.words, changes.words
        )
        # Where each segment starts among the gathered texts, and among their words.
        text_bounds = np.searchsorted(self._numbers, manifest.first_texts)
        word_bounds = np.searchsorted(self.corpus.words["text"].to_numpy(), text_bounds)
        for index in range(len(manifest.segments)):
            first, stop = text_bounds[index : index + 2]
            first_word, stop_word = word_bounds[index : index + 2]
            if first == stop and not has_new_types:
                continue
            stored = manifest.read_segment(index, self._files.read_table)
            texts = self._numbers[first:stop] - stored.first_text
            words = np.flatnonzero(np.isin(stored.words["text"].to_numpy(), texts))
            spans = dict(stored.spans)
            for name, table in changes.spans.items():
                in_segment = table[table["text"].between(first, stop - 1)]
                spans[name] = _with_spans(stored.spans.get(name), in_segment, first, texts)
            changed = replace(
                stored,
                texts=_with_rows(stored.texts, texts, changes.texts.iloc[first:stop]),
                words=_with_rows(stored.words, words, changes.words.iloc[first_word:stop_word]),
                spans=spans,
            )
            yield index, changed


def _read_group(files: Files, table: SegmentedTable, group: range, columns: Collection[str] | None) -> pd.DataFrame:
    """Read a group of segments, through their merged file if there is one."""
    return table.read_merged(group, columns, files.read_table, files.read)


def _changes_type(old: pd.DataFrame, new: pd.DataFrame) -> bool:
    """Tell whether any column that both tables have differs in its dtype."""
    return any(old[name].dtype.name != new[name].dtype.name for name in new if name in old)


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
    """Replace the spans of some `texts` of a segment.

    `texts` are numbered within the segment. In `given`, the text `texts[i]` has the number `first + i`.
    """
    numbers_in_segment = texts[given["text"].to_numpy() - first]
    tables = [given.assign(text=numbers_in_segment.astype(given["text"].dtype))]
    if stored is not None:
        of_other_texts = stored[~stored["text"].isin(texts)]
        if len(of_other_texts):
            tables.insert(0, of_other_texts)
    return stack_tables(tables).sort_values("text", kind="stable", ignore_index=True)
