"""The strings that a model reads, and how their characters map back to the corpus."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Pieces:
    """Stretches of rendered text, in order, each standing for a range of its corpus text."""

    start: np.ndarray
    end: np.ndarray
    corpus_start: np.ndarray
    corpus_end: np.ndarray

    def to_corpus(self, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corpus range of each rendered range: (0, 0) where it touches no piece."""
        first = np.searchsorted(self.end, start, side="right")
        last = np.searchsorted(self.start, end, side="left") - 1
        touches = (first <= last) & (start < end)
        first, last = first[touches], last[touches]
        # A piece of another length than its range, such as `zu` for `zum`, maps only as a whole.
        by_character = self.end - self.start == self.corpus_end - self.corpus_start
        mapped = np.zeros((2, len(start)), np.int64)
        from_start, from_end = start[touches] - self.start[first], self.end[last] - end[touches]
        mapped[0, touches] = self.corpus_start[first] + np.where(by_character[first], from_start.clip(0), 0)
        mapped[1, touches] = self.corpus_end[last] - np.where(by_character[last], from_end.clip(0), 0)
        return mapped[0], mapped[1]


@dataclass(frozen=True)
class Rendering:
    """Some texts as a model reads them. Offsets count through all the strings, laid end to end."""

    strings: list[str]
    word_start: np.ndarray
    word_end: np.ndarray
    pieces: Pieces
    messages: pd.DataFrame | None = None  # for chats: each message's `start`, `end`, `role`, `turn` and `last_turn`


def string_starts(strings: list[str]) -> np.ndarray:
    return np.cumsum([0, *map(len, strings)])


def render(texts: list[str], words: pd.DataFrame, spacing: str) -> Rendering:
    """`words.text` counts from the first of `texts`."""
    word_text, start, end = (words[name].to_numpy(np.int64) for name in ("text", "start", "end"))
    if spacing == "natural":
        starts = string_starts(texts)
        pieces = Pieces(starts[:-1], starts[1:], np.zeros(len(texts), np.int64), np.diff(starts))
        return Rendering(texts, starts[word_text] + start, starts[word_text] + end, pieces)

    spaced = [f" {form}" for form in words["form"].tolist()]
    first_words = np.searchsorted(word_text, np.arange(len(texts) + 1)).tolist()
    strings = ["".join(spaced[first_words[text] : first_words[text + 1]]) for text in range(len(texts))]
    starts = string_starts(spaced)
    return Rendering(strings, starts[:-1] + 1, starts[1:], Pieces(starts[:-1] + 1, starts[1:], start, end))
