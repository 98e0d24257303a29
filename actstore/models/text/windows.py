"""What goes through the model in one piece: a whole text, or one of a long text's overlapping windows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from actstore.models.edits import EDITED


@dataclass(frozen=True)
class Window:
    ids: np.ndarray
    tokens: np.ndarray  # for each id, the row of the token table that it supplies, or -1 if it is only context
    types: np.ndarray | int = 0  # `token_type_ids`, for a pair of sentences
    edited: np.ndarray | int = 0  # a bit for each filter of the edits that selects it

    def __len__(self) -> int:
        return len(self.ids)


class Windows:
    """Every window of a corpus, numbered in order. Each supplies a run of tokens, so each token comes from one."""

    def __init__(self, tokens: pd.DataFrame, max_length: int, causal: bool) -> None:
        self._ids, self._special = tokens["token_id"].to_numpy(), tokens["special"].to_numpy()
        self._further = [tokens[name].to_numpy() if name in tokens else None for name in ("token_type_id", EDITED)]
        self._max_length, self._causal = max_length, causal
        sizes = np.bincount(tokens["text"].to_numpy())
        sizes = sizes[sizes > 0]
        self._text_starts = np.concatenate([[0], np.cumsum(sizes)])
        counts = np.ones(len(sizes), np.int64)
        splits = {text: self._split(text) for text in np.flatnonzero(sizes > max_length).tolist()}
        counts[list(splits)] = [len(bodies) for bodies, _ in splits.values()]
        self._text = np.repeat(np.arange(len(sizes)), counts)
        self._body_starts = self._text_starts[self._text]
        self._supply_starts = np.append(self._body_starts, len(tokens))
        for text, (bodies, supplies) in splits.items():
            numbers = slice(*np.searchsorted(self._text, [text, text + 1]))
            self._body_starts[numbers], self._supply_starts[numbers] = bodies, supplies
        self.long_texts = len(splits)
        self.lengths = np.minimum(sizes, max_length)[self._text]

    def supplying(self, tokens: np.ndarray) -> np.ndarray:
        """The number of each token's window."""
        return np.searchsorted(self._supply_starts, tokens, side="right") - 1

    def holding(self, tokens: np.ndarray) -> list[Window]:
        """The windows that supply these tokens."""
        return [self.window(number) for number in np.unique(self.supplying(tokens)).tolist()]

    def window(self, number: int) -> Window:
        text = self._text[number]
        first, stop = self._text_starts[text : text + 2]
        if stop - first <= self._max_length:
            return self._window_of(slice(first, stop), np.arange(first, stop))
        opening, closing = self._frame(first, stop)
        start, size = self._body_starts[number], self._max_length - opening - closing
        rows = np.r_[first : first + opening, start : start + size, stop - closing : stop]
        supplied = (self._supply_starts[number] <= rows) & (rows < self._supply_starts[number + 1])
        return self._window_of(rows, np.where(supplied, rows, -1))

    def _window_of(self, rows: slice | np.ndarray, supplied: np.ndarray) -> Window:
        return Window(self._ids[rows], supplied, *(0 if column is None else column[rows] for column in self._further))

    def _split(self, text: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each of a long text's windows starts, and the first token that it supplies. They overlap by half.

        A token comes from the window that gives it most context: on its left in a causal model, else on both sides.
        """
        first, stop = self._text_starts[text : text + 2]
        opening, closing = self._frame(first, stop)
        size = self._max_length - opening - closing
        starts = np.append(np.arange(first + opening, stop - closing - size, size // 2), stop - closing - size)
        handovers = starts[:-1] + size if self._causal else (starts[:-1] + size + starts[1:]) // 2
        return starts, np.append(first, handovers)

    def _frame(self, first: int, stop: int) -> tuple[int, int]:
        """How many of a text's opening and closing special tokens each of its windows repeats."""
        return int(self._special[first]), int(self._special[stop - 1] and not self._causal)
