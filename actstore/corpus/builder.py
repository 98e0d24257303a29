"""Collects texts one by one into a corpus. Each file format fills a `CorpusBuilder`.

Annotations are dictionary-encoded as they arrive, so a word takes only four bytes for each column.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain

import numpy as np
import pandas as pd

from actstore.corpus.tables import RANGE_COLUMNS, Corpus

Range = tuple[int, int]  # the start and the exclusive end of some characters of a text


class CorpusBuilder:
    """Accumulates texts with their words, spans and labels, and then builds a `Corpus` of them."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._word_ranges = {"text": array("i"), "start": array("i"), "end": array("i")}
        self._text_columns: dict[str, _StringColumn] = defaultdict(_StringColumn)
        self._word_columns: dict[str, _StringColumn] = defaultdict(_StringColumn)
        self._spans: dict[str, list[dict[str, int | str]]] = defaultdict(list)

    def add(
        self,
        text: str,
        ranges: Sequence[Range] | None = None,
        word_labels: Mapping[str, Sequence[str]] | None = None,
        text_labels: Mapping[str, str] | None = None,
    ) -> None:
        """Add a text and its words.

        Args:
            text: The string.
            ranges: Each word's characters. By default, the text is split on whitespace.
            word_labels: A value for each word, by column. By default, a word's `form` is its own characters.
            text_labels: The text's value, by column.
        """
        if ranges is None:
            ranges = [match.span() for match in re.finditer(r"\S+", text)]
        text_number = len(self._texts)
        first_word = len(self._word_ranges["text"])

        labels = dict(word_labels or {})
        forms = labels.pop("form", None) or [text[start:end] for start, end in ranges]
        for name, values in {"form": forms, **labels}.items():
            self._word_columns[name].put(first_word, values)
        for name, value in (text_labels or {}).items():
            self._text_columns[name].put(text_number, [value])

        self._word_ranges["text"].extend([text_number] * len(ranges))
        self._word_ranges["start"].extend(start for start, _ in ranges)
        self._word_ranges["end"].extend(end for _, end in ranges)
        self._texts.append(text)

    def add_words(
        self, forms: Sequence[str], word_labels: Mapping[str, Sequence[str]], **text_labels: str
    ) -> list[Range]:
        """Join words with spaces and add them as a text. Return each word's range in that text."""
        next_starts = accumulate(len(form) + 1 for form in forms)
        ranges = [(start - 1 - len(form), start - 1) for form, start in zip(forms, next_starts, strict=True)]
        self.add(" ".join(forms), ranges, word_labels, text_labels)
        return ranges

    def add_span(self, table: str, *ranges: Range, **labels: str) -> None:
        """Add a row to the named table of spans. It labels one range, or a pair, in the text that was added last."""
        offsets = (len(self._texts) - 1, *chain(*ranges))
        position = dict(zip(RANGE_COLUMNS, offsets, strict=False))
        self._spans[table].append({**position, **labels})

    def build(self, name: str) -> Corpus:
        """Return the corpus of all that was added, leaving out the text and word columns that never had a value."""
        ranges = {column: np.frombuffer(values, np.int32) for column, values in self._word_ranges.items()}
        n_words = len(ranges["text"])
        forms = self._word_columns["form"].finish(n_words)
        words = {**ranges, "form": forms, **_finish_columns(self._word_columns, n_words)}
        texts = {"text": self._texts, **_finish_columns(self._text_columns, len(self._texts))}
        spans = {table: span_table(pd.DataFrame(rows)) for table, rows in self._spans.items()}
        return Corpus(name, pd.DataFrame(texts), pd.DataFrame(words, copy=False), spans)


def span_table(table: pd.DataFrame) -> pd.DataFrame:
    """Give a table the types that spans have: int32 for the ranges, and categorical strings for the labels."""
    table = table.fillna({name: "" for name in table if name not in RANGE_COLUMNS})
    return table.astype({name: np.int32 if name in RANGE_COLUMNS else "category" for name in table})


class _StringColumn:
    """A growing column of dictionary-encoded strings. Code 0 is the empty string, which means no value."""

    def __init__(self) -> None:
        self.codes = array("i")
        self.code_of = {"": 0}

    def put(self, first_row: int, values: Iterable[str]) -> None:
        """Append values from `first_row` on. Any rows that were skipped before it get no value."""
        code_of = self.code_of
        n_skipped = first_row - len(self.codes)
        self.codes.frombytes(bytes(self.codes.itemsize * n_skipped))
        self.codes.extend([code_of.setdefault(value, len(code_of)) for value in values])

    def finish(self, n_rows: int) -> pd.Categorical:
        """Pad the column to `n_rows`, and return it as a categorical."""
        self.put(n_rows, [])
        return pd.Categorical.from_codes(np.frombuffer(self.codes, np.int32), list(self.code_of))


def _finish_columns(columns: Mapping[str, _StringColumn], n_rows: int) -> dict[str, pd.Categorical]:
    """Return the columns that have any value, each as a categorical of `n_rows`."""
    return {name: column.finish(n_rows) for name, column in columns.items() if len(column.code_of) > 1}
