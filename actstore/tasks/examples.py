"""Examples: a text, one or two ranges in it, and a label."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import RANGE_COLUMNS, Corpus, concatenate, repeated, stack_tables

SHAPES = ("word", "span", "pair", "text")
Renumber = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Extents:
    """One range per example. `words` is set where each range is a word."""

    start: np.ndarray
    end: np.ndarray
    words: np.ndarray | None = None

    @classmethod
    def of_words(cls, corpus: Corpus, words: np.ndarray) -> Extents:
        return cls(corpus.words["start"].to_numpy()[words], corpus.words["end"].to_numpy()[words], words)

    @classmethod
    def joined(cls, parts: Sequence[Extents]) -> Extents:
        start = np.concatenate([part.start for part in parts])
        end = np.concatenate([part.end for part in parts])
        return cls(start, end, _end_to_end([part.words for part in parts]))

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

    def alone(self) -> tuple[Examples, np.ndarray, np.ndarray]:
        """Cut their corpus down to their own texts and words. Also returns the numbers that those had in it."""
        corpus = self.corpus
        has_text = np.zeros(len(corpus.texts), bool)
        has_text[self.text] = True
        word_texts = corpus.words["text"].to_numpy()
        has_word = np.zeros(len(corpus.words), bool) if self.parts else has_text[word_texts]
        for words in (self.anchor, *(part.words for part in self.parts)):
            if words is not None:
                has_word[words] = True
        new_text = (np.cumsum(has_text) - 1).astype(word_texts.dtype)
        new_word = np.cumsum(has_word) - 1
        texts = corpus.texts[has_text].reset_index(drop=True)
        words = corpus.words[has_word].reset_index(drop=True).assign(text=new_text[word_texts[has_word]])
        renumbered = self._renumbered(new_text.__getitem__, new_word.__getitem__)
        cut = replace(renumbered, corpus=Corpus(corpus.name, texts, words))
        return cut, np.flatnonzero(has_text), np.flatnonzero(has_word)

    @classmethod
    def joined(cls, parts: Sequence[Examples]) -> Examples:
        """Put the examples of one task in several corpora end to end, and the corpora too."""
        if len(parts) == 1:
            return parts[0]
        moved = []
        n_texts = n_words = 0
        for part in parts:
            moved.append(part._renumbered(partial(np.add, n_texts), partial(np.add, n_words)))
            n_texts += len(part.corpus.texts)
            n_words += len(part.corpus.words)
        first = parts[0]
        return cls(
            concatenate(first.corpus.name, [part.corpus for part in parts]),
            np.concatenate([part.text for part in moved]),
            tuple(map(Extents.joined, zip(*(part.parts for part in moved), strict=True))),
            stack_tables([pd.DataFrame({"label": part.labels}) for part in parts])["label"].array,
            _end_to_end([part.anchor for part in moved]),
            None if first.columns is None else stack_tables([part.columns for part in parts]),
        )

    def _renumbered(self, of_texts: Renumber, of_words: Renumber) -> Examples:
        parts = tuple(part if part.words is None else replace(part, words=of_words(part.words)) for part in self.parts)
        anchor = None if self.anchor is None else of_words(self.anchor)
        return replace(self, text=of_texts(self.text), parts=parts, anchor=anchor)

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


def _end_to_end(arrays: Sequence[Any]) -> np.ndarray | None:
    return None if arrays[0] is None else np.concatenate(arrays)
