"""Collects texts one by one into a corpus, at four bytes per word and column."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus

Range = tuple[int, int]


class CorpusBuilder:
    def __init__(self) -> None:
        self._texts: list[str] = []
        self._ranges = {"text": array("i"), "start": array("i"), "end": array("i")}
        self._text_columns: dict[str, _StringColumn] = defaultdict(_StringColumn)
        self._word_columns: dict[str, _StringColumn] = defaultdict(_StringColumn)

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

    def build(self, name: str) -> Corpus:
        """The corpus so far, without the annotations that never had a value."""
        ranges = {column: np.frombuffer(values, np.int32) for column, values in self._ranges.items()}
        forms = self._word_columns["form"].finish(len(ranges["text"]))
        words = {**ranges, "form": forms, **_finish(self._word_columns, len(forms))}
        texts = {"text": self._texts, **_finish(self._text_columns, len(self._texts))}
        return Corpus(name, pd.DataFrame(texts), pd.DataFrame(words, copy=False))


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
