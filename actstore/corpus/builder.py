"""Collects texts one by one into a corpus, at four bytes per word and column."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain

import numpy as np
import pandas as pd

from actstore.corpus.tables import RANGE_COLUMNS, Corpus

Range = tuple[int, int]


class CorpusBuilder:
    def __init__(self) -> None:
        self._texts: list[str] = []
        self._ranges = {"text": array("i"), "start": array("i"), "end": array("i")}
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
        """Add a text. Without `ranges` its words split on whitespace; without a `form` label they spell themselves."""
        if ranges is None:
            ranges = [match.span() for match in re.finditer(r"\S+", text)]
        labels = dict(word_labels or {})
        forms = labels.pop("form", None) or [text[start:end] for start, end in ranges]
        for name, values in {"form": forms, **labels}.items():
            self._word_columns[name].put(len(self._ranges["text"]), values)
        for name, value in (text_labels or {}).items():
            self._text_columns[name].put(len(self._texts), [value])
        self._ranges["text"].extend([len(self._texts)] * len(ranges))
        self._ranges["start"].extend(start for start, _ in ranges)
        self._ranges["end"].extend(end for _, end in ranges)
        self._texts.append(text)

    def add_words(
        self, forms: Sequence[str], word_labels: Mapping[str, Sequence[str]], **text_labels: str
    ) -> list[Range]:
        """Add a text that is known only as words, with a space between each two. Returns their ranges."""
        ends = accumulate(len(form) + 1 for form in forms)
        ranges = [(end - 1 - len(form), end - 1) for form, end in zip(forms, ends, strict=True)]
        self.add(" ".join(forms), ranges, word_labels, text_labels)
        return ranges

    def add_span(self, table: str, *ranges: Range, **labels: str) -> None:
        """Label one range, or a pair of them, in the text that was added last."""
        offsets = (len(self._texts) - 1, *chain(*ranges))
        self._spans[table].append({**dict(zip(RANGE_COLUMNS, offsets, strict=False)), **labels})

    def build(self, name: str) -> Corpus:
        """The corpus so far, without the annotations that never had a value."""
        ranges = {column: np.frombuffer(values, np.int32) for column, values in self._ranges.items()}
        forms = self._word_columns["form"].finish(len(ranges["text"]))
        words = {**ranges, "form": forms, **_finish(self._word_columns, len(forms))}
        texts = {"text": self._texts, **_finish(self._text_columns, len(self._texts))}
        spans = {table: span_table(pd.DataFrame(rows)) for table, rows in self._spans.items()}
        return Corpus(name, pd.DataFrame(texts), pd.DataFrame(words, copy=False), spans)


def span_table(table: pd.DataFrame) -> pd.DataFrame:
    """Ranges as whole numbers, and the other columns as categorical strings."""
    table = table.fillna({name: "" for name in table if name not in RANGE_COLUMNS})
    return table.astype({name: np.int32 if name in RANGE_COLUMNS else "category" for name in table})


class _StringColumn:
    """Dictionary-encoded strings. Code 0 is the empty string: no value."""

    def __init__(self) -> None:
        self.codes = array("i")
        self.code_of = {"": 0}

    def put(self, first_row: int, values: Iterable[str]) -> None:
        code_of = self.code_of
        self.codes.frombytes(bytes(self.codes.itemsize * (first_row - len(self.codes))))
        self.codes.extend([code_of.setdefault(value, len(code_of)) for value in values])

    def finish(self, rows: int) -> pd.Categorical:
        self.put(rows, [])
        return pd.Categorical.from_codes(np.frombuffer(self.codes, np.int32), list(self.code_of))


def _finish(columns: Mapping[str, _StringColumn], rows: int) -> dict[str, pd.Categorical]:
    return {name: column.finish(rows) for name, column in columns.items() if len(column.code_of) > 1}
