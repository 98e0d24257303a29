"""Holds a task's examples as columns of arrays. An example is a text, up to two ranges of characters in it, and a
label.

Examples know nothing of tokens or models. The probes find the stored rows behind their ranges.
"""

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
    """One range of characters for each example. If the ranges are words, `words` has their rows in the corpus."""

    start: np.ndarray
    end: np.ndarray
    words: np.ndarray | None = None

    @classmethod
    def of_words(cls, corpus: Corpus, words: np.ndarray) -> Extents:
        """Return the ranges of these rows of the corpus's table of words."""
        return cls(corpus.words["start"].to_numpy()[words], corpus.words["end"].to_numpy()[words], words)

    @classmethod
    def joined(cls, parts: Sequence[Extents]) -> Extents:
        """Concatenate the ranges of several sets of examples."""
        start = np.concatenate([part.start for part in parts])
        end = np.concatenate([part.end for part in parts])
        return cls(start, end, _concatenate_or_none([part.words for part in parts]))

    def take(self, rows: np.ndarray) -> Extents:
        return Extents(self.start[rows], self.end[rows], None if self.words is None else self.words[rows])


@dataclass(frozen=True)
class Examples:
    """Some examples from one corpus. Every array has one entry for each example."""

    corpus: Corpus
    text: np.ndarray  # the number of the text that the example is in
    parts: tuple[Extents, ...]  # one for words and spans, two for pairs, and none for whole texts
    labels: Any  # categorical with "" for no label, or numbers with NaN. A set is spelt as a JSON list.
    anchor: np.ndarray | None = None  # the word whose columns describe the example
    columns: pd.DataFrame | None = None  # the example's own further columns

    @classmethod
    def of_words(cls, corpus: Corpus, words: np.ndarray, labels: Any) -> Examples:
        """Make an example of each of these rows of the corpus's table of words."""
        text = corpus.words["text"].to_numpy()[words]
        return cls(corpus, text, (Extents.of_words(corpus, words),), labels, anchor=words)

    @classmethod
    def of_every(cls, corpus: Corpus, unit: str, label: str) -> Examples:
        """Make an example of every `word` or of every `text`, all with one label."""
        rows = np.arange(len(corpus.words if unit == "word" else corpus.texts))
        labels = repeated(label, len(rows))
        return cls.of_words(corpus, rows, labels) if unit == "word" else cls(corpus, rows, (), labels)

    @classmethod
    def of_spans(cls, corpus: Corpus, table: pd.DataFrame, label: str = "label") -> Examples:
        """Make examples from a table with `text`, `start` and `end`, and for pairs `start2` and `end2`.

        `label` names the column that holds their labels.
        """
        suffixes = ("", "2") if "start2" in table else ("",)
        parts = tuple(Extents(table[f"start{n}"].to_numpy(), table[f"end{n}"].to_numpy()) for n in suffixes)
        columns = table.drop(columns=RANGE_COLUMNS, errors="ignore").reset_index(drop=True)
        return cls(corpus, table["text"].to_numpy(), parts, table[label].array, None, columns)

    def __len__(self) -> int:
        return len(self.text)

    @property
    def shape(self) -> str:
        """Say which of `SHAPES` the examples have."""
        if not self.parts:
            return "text"
        if len(self.parts) > 1:
            return "pair"
        return "span" if self.parts[0].words is None else "word"

    @property
    def is_labelled(self) -> np.ndarray:
        """Return a mask of the examples that have a label."""
        if isinstance(self.labels, pd.Categorical):
            return np.asarray(self.labels != "")
        return np.asarray(~pd.isna(self.labels))

    @property
    def offsets(self) -> dict[str, np.ndarray]:
        """Return the ranges as the columns `start` and `end`, and for pairs `start2` and `end2`."""
        columns = {}
        for suffix, part in zip(("", "2"), self.parts, strict=False):
            columns[f"start{suffix}"] = part.start
            columns[f"end{suffix}"] = part.end
        return columns

    def take(self, rows: np.ndarray) -> Examples:
        """Return the examples at these positions, in the same corpus."""
        return replace(
            self,
            text=self.text[rows],
            parts=tuple(part.take(rows) for part in self.parts),
            labels=self.labels[rows],
            anchor=None if self.anchor is None else self.anchor[rows],
            columns=None if self.columns is None else self.columns.iloc[rows].reset_index(drop=True),
        )

    def alone(self) -> tuple[Examples, np.ndarray, np.ndarray]:
        """Cut the corpus down to the texts and words of these examples. Examples of whole texts keep all their words.

        Return the examples in that smaller corpus, and the numbers that its texts and its words had in the original.
        """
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
        renumbered = self._renumbered(lambda old: new_text[old], lambda old: new_word[old])
        cut = replace(renumbered, corpus=Corpus(corpus.name, texts, words))
        return cut, np.flatnonzero(has_text), np.flatnonzero(has_word)

    @classmethod
    def joined(cls, parts: Sequence[Examples]) -> Examples:
        """Put the examples of one task in several corpora end to end, and the corpora too."""
        if len(parts) == 1:
            return parts[0]
        moved = []
        n_texts = 0
        n_words = 0
        for part in parts:
            moved.append(part._renumbered(partial(np.add, n_texts), partial(np.add, n_words)))
            n_texts += len(part.corpus.texts)
            n_words += len(part.corpus.words)
        first = parts[0]
        extents_by_position = zip(*(part.parts for part in moved), strict=True)
        labels = stack_tables([pd.DataFrame({"label": part.labels}) for part in parts])
        return cls(
            corpus=concatenate(first.corpus.name, [part.corpus for part in parts]),
            text=np.concatenate([part.text for part in moved]),
            parts=tuple(Extents.joined(extents) for extents in extents_by_position),
            labels=labels["label"].array,
            anchor=_concatenate_or_none([part.anchor for part in moved]),
            columns=None if first.columns is None else stack_tables([part.columns for part in parts]),
        )

    def _renumbered(self, of_texts: Renumber, of_words: Renumber) -> Examples:
        """Map the numbers of the examples' texts and words through these two functions. The corpus stays as it is."""
        parts = tuple(part if part.words is None else replace(part, words=of_words(part.words)) for part in self.parts)
        anchor = None if self.anchor is None else of_words(self.anchor)
        return replace(self, text=of_texts(self.text), parts=parts, anchor=anchor)

    def forms(self) -> pd.Categorical:
        """Return each example's string: its word, span or text, or a pair's two strings with ` | ` between them."""
        if self.shape == "word":
            return self.corpus.words["form"].array[self.parts[0].words]
        texts = self.corpus.texts["text"].to_numpy(object)[self.text]
        if not self.parts:
            return pd.Categorical(texts)
        strings_by_part = []
        for part in self.parts:
            ranges = zip(texts, part.start.tolist(), part.end.tolist(), strict=True)
            strings_by_part.append([text[start:end] for text, start, end in ranges])
        return pd.Categorical([" | ".join(strings) for strings in zip(*strings_by_part, strict=True)])


def _concatenate_or_none(arrays: Sequence[Any]) -> np.ndarray | None:
    """Concatenate the values of an optional field, which are either all arrays or all None."""
    return None if arrays[0] is None else np.concatenate(arrays)
