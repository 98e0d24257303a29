"""Examples: a text, one or two ranges in it, and a label."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import RANGE_COLUMNS, Corpus, repeated

SHAPES = ("word", "span", "pair", "text")


@dataclass(frozen=True)
class Extents:
    """One range per example. `words` is set where each range is a word."""

    start: np.ndarray
    end: np.ndarray
    words: np.ndarray | None = None

    @classmethod
    def of_words(cls, corpus: Corpus, words: np.ndarray) -> Extents:
        return cls(corpus.words["start"].to_numpy()[words], corpus.words["end"].to_numpy()[words], words)

    def take(self, rows: np.ndarray) -> Extents:
        return Extents(self.start[rows], self.end[rows], None if self.words is None else self.words[rows])


@dataclass(frozen=True)
class Examples:
    corpus: Corpus
    text: np.ndarray
    parts: tuple[Extents, ...]  # none for whole texts
    labels: Any  # categorical with "" for no label, or numbers with NaN. A set is spelt as a JSON list.
    anchor: np.ndarray | None = None  # the word whose columns describe the example
    columns: pd.DataFrame | None = None  # the example's own further columns

    @classmethod
    def of_words(cls, corpus: Corpus, words: np.ndarray, labels: Any) -> Examples:
        return cls(corpus, corpus.words["text"].to_numpy()[words], (Extents.of_words(corpus, words),), labels, words)

    @classmethod
    def of_every(cls, corpus: Corpus, unit: str, label: str) -> Examples:
        """Every `word` or `text`, all with one label."""
        rows = np.arange(len(corpus.words if unit == "word" else corpus.texts))
        labels = repeated(label, len(rows))
        return cls.of_words(corpus, rows, labels) if unit == "word" else cls(corpus, rows, (), labels)

    @classmethod
    def of_spans(cls, corpus: Corpus, table: pd.DataFrame, label: str = "label") -> Examples:
        """From a table with `text`, `start` and `end`, and for pairs `start2` and `end2`."""
        suffixes = ("", "2") if "start2" in table else ("",)
        parts = tuple(Extents(table[f"start{n}"].to_numpy(), table[f"end{n}"].to_numpy()) for n in suffixes)
        columns = table.drop(columns=RANGE_COLUMNS, errors="ignore").reset_index(drop=True)
        return cls(corpus, table["text"].to_numpy(), parts, table[label].array, None, columns)

    def __len__(self) -> int:
        return len(self.text)

    @property
    def shape(self) -> str:
        if len(self.parts) != 1:
            return "pair" if self.parts else "text"
        return "span" if self.parts[0].words is None else "word"

    @property
    def is_labelled(self) -> np.ndarray:
        return np.asarray(self.labels != "" if isinstance(self.labels, pd.Categorical) else ~pd.isna(self.labels))

    @property
    def offsets(self) -> dict[str, np.ndarray]:
        """As the columns `start` and `end`, and for pairs `start2` and `end2`."""
        return {
            name + suffix: getattr(part, name)
            for suffix, part in zip(("", "2"), self.parts, strict=False)
            for name in ("start", "end")
        }

    def take(self, rows: np.ndarray) -> Examples:
        return replace(
            self,
            text=self.text[rows],
            parts=tuple(part.take(rows) for part in self.parts),
            labels=self.labels[rows],
            anchor=None if self.anchor is None else self.anchor[rows],
            columns=None if self.columns is None else self.columns.iloc[rows].reset_index(drop=True),
        )

    def forms(self) -> pd.Categorical:
        """What each example says: its word, span or text, or a pair's two with ` | ` between."""
        if self.shape == "word":
            return self.corpus.words["form"].array[self.parts[0].words]
        strings = self.corpus.texts["text"].to_numpy(object)[self.text]
        pieces = [
            [string[start:end] for string, start, end in zip(strings, p.start.tolist(), p.end.tolist(), strict=True)]
            for p in self.parts
        ]
        return pd.Categorical([" | ".join(both) for both in zip(*pieces, strict=True)] if pieces else strings)
