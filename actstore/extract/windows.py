"""What goes through the model in one piece: a whole text, or one of a long text's overlapping windows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Window:
    ids: np.ndarray
    tokens: np.ndarray  # for each id, the row of the token table that it supplies, or -1 if it is only context

    def __len__(self) -> int:
        return len(self.ids)


class Windows:
    def __init__(self, tokens: pd.DataFrame, max_length: int, causal: bool) -> None:
        self._ids, self._special, self._text = (tokens[name].to_numpy() for name in ("token_id", "special", "text"))
        self._max_length, self._causal = max_length, causal
        self._text_starts = np.concatenate([[0], np.cumsum(np.bincount(self._text))])

    @property
    def long_texts(self) -> int:
        return int(np.count_nonzero(np.diff(self._text_starts) > self._max_length))

    def holding(self, tokens: np.ndarray) -> list[Window]:
        """The windows that supply these tokens."""
        wanted = np.unique(tokens)
        windows = []
        for text in np.unique(self._text[wanted]).tolist():
            first, stop = self._text_starts[text : text + 2]
            if stop - first <= self._max_length:
                windows.append(Window(self._ids[first:stop], np.arange(first, stop)))
            else:
                own = wanted[slice(*np.searchsorted(wanted, [first, stop]))]
                windows += [window for window in self._split(first, stop) if np.isin(window.tokens, own).any()]
        return windows

    def _split(self, first: int, stop: int) -> Iterator[Window]:
        """Windows that overlap by half, each framed by the text's opening and closing special token.

        A token comes from the window that gives it most context: on its left in a causal model, else on both sides.
        """
        opening, closing = int(self._special[first]), int(self._special[stop - 1] and not self._causal)
        size = self._max_length - opening - closing
        starts = np.append(np.arange(first + opening, stop - closing - size, size // 2), stop - closing - size)
        handovers = starts[:-1] + size if self._causal else (starts[:-1] + size + starts[1:]) // 2
        bounds = [first, *handovers, stop]
        for index, start in enumerate(starts):
            rows = np.r_[first : first + opening, start : start + size, stop - closing : stop]
            yield Window(self._ids[rows], np.where((bounds[index] <= rows) & (rows < bounds[index + 1]), rows, -1))
