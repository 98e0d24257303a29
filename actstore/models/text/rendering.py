"""Makes the strings that a model reads from a corpus's texts, and maps their characters back to the corpus.

The two differ under `--spacing words`, and for chats, which `chats.py` renders.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class OffsetMap:
    """Maps character offsets from one text to another, by pieces that are in ascending order.

    Piece `i` is the range `start[i]:end[i]` of the source, and stands for `target_start[i]:target_end[i]`.
    """

    start: np.ndarray
    end: np.ndarray
    target_start: np.ndarray
    target_end: np.ndarray

    def map_ranges(self, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and ends in the target of these source ranges. One that touches no piece gets (0, 0)."""
        first_piece = np.searchsorted(self.end, start, side="right")
        last_piece = np.searchsorted(self.start, end, side="left") - 1
        touches = (first_piece <= last_piece) & (start < end)
        first_piece = first_piece[touches]
        last_piece = last_piece[touches]
        # A piece of another length than its target, such as `zu` for `zum`, maps only as a whole.
        by_character = self.end - self.start == self.target_end - self.target_start
        after_start = (start[touches] - self.start[first_piece]).clip(0)
        before_end = (self.end[last_piece] - end[touches]).clip(0)
        mapped_start = np.zeros(len(start), np.int64)
        mapped_end = np.zeros(len(start), np.int64)
        mapped_start[touches] = self.target_start[first_piece] + np.where(by_character[first_piece], after_start, 0)
        mapped_end[touches] = self.target_end[last_piece] - np.where(by_character[last_piece], before_end, 0)
        return mapped_start, mapped_end


@dataclass(frozen=True)
class Rendering:
    """Some texts as a model reads them. Offsets count through all the strings, laid end to end."""

    strings: list[str]
    word_start: np.ndarray  # where each of the corpus's words is in the strings
    word_end: np.ndarray
    to_corpus: OffsetMap  # from those offsets to offsets within each text of the corpus
    messages: pd.DataFrame | None = None  # for chats: the range and the labels of each part of each message


def string_starts(strings: list[str]) -> np.ndarray:
    """Return the offset of each string when all are laid end to end, followed by their total length."""
    return np.cumsum([0, *map(len, strings)])


def render(texts: list[str], words: pd.DataFrame, spacing: str) -> Rendering:
    """Render texts as they are if `spacing` is `natural`, or else as their words with a space before each.

    The `text` column of `words` counts from the first of `texts`.
    """
    word_text = words["text"].to_numpy(np.int64)
    word_start = words["start"].to_numpy(np.int64)
    word_end = words["end"].to_numpy(np.int64)
    if spacing == "natural":
        starts = string_starts(texts)
        to_corpus = OffsetMap(starts[:-1], starts[1:], np.zeros(len(texts), np.int64), np.diff(starts))
        return Rendering(texts, starts[word_text] + word_start, starts[word_text] + word_end, to_corpus)

    spaced = [f" {form}" for form in words["form"].tolist()]
    first_words = np.searchsorted(word_text, np.arange(len(texts) + 1)).tolist()
    strings = ["".join(spaced[first_words[text] : first_words[text + 1]]) for text in range(len(texts))]
    starts = string_starts(spaced)
    rendered_start = starts[:-1] + 1  # after the space
    rendered_end = starts[1:]
    to_corpus = OffsetMap(rendered_start, rendered_end, word_start, word_end)
    return Rendering(strings, rendered_start, rendered_end, to_corpus)
