"""Cuts tokenised texts into windows, each of which goes through the model in one piece.

A text that fits the model's length is one window. A longer one becomes several that overlap by half. Each token's
values are then taken from exactly one window, which is said to supply it. In the others it is only context.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from actstore.models.edits import EDITED


@dataclass(frozen=True)
class Window:
    """A sequence of token ids that the model reads together. An array field has an entry for each id."""

    ids: np.ndarray
    tokens: np.ndarray  # the row of the token table that the id supplies, or -1 if it is only context
    types: np.ndarray | int = 0  # `token_type_ids`, for a pair of sentences
    edited: np.ndarray | int = 0  # a bit mask, with a bit for each edit's filter that selects the token

    def __len__(self) -> int:
        return len(self.ids)


class Windows:
    """All the windows of a token table, numbered in order. A `Window` is built only when it is asked for.

    Attributes:
        lengths: The number of ids in each window.
        n_long_texts: The number of texts that have more than one window.
    """

    def __init__(self, tokens: pd.DataFrame, max_length: int, causal: bool) -> None:
        self._ids = tokens["token_id"].to_numpy()
        self._special = tokens["special"].to_numpy()
        self._types = tokens["token_type_id"].to_numpy() if "token_type_id" in tokens else None
        self._edited = tokens[EDITED].to_numpy() if EDITED in tokens else None
        self._max_length = max_length
        self._causal = causal

        text_lengths = np.bincount(tokens["text"].to_numpy())
        text_lengths = text_lengths[text_lengths > 0]  # texts without tokens are not numbered here
        self._text_starts = np.concatenate([[0], np.cumsum(text_lengths)])
        splits = {text: self._split(text) for text in np.flatnonzero(text_lengths > max_length).tolist()}
        windows_per_text = np.ones(len(text_lengths), np.int64)
        windows_per_text[list(splits)] = [len(body_starts) for body_starts, _ in splits.values()]

        # For each window: its text, the first token of its body, and the first token that it supplies.
        self._text_of = np.repeat(np.arange(len(text_lengths)), windows_per_text)
        self._body_starts = self._text_starts[self._text_of]
        self._supply_starts = np.append(self._body_starts, len(tokens))
        for text, (body_starts, supply_starts) in splits.items():
            first, stop = np.searchsorted(self._text_of, [text, text + 1])
            self._body_starts[first:stop] = body_starts
            self._supply_starts[first:stop] = supply_starts
        self.n_long_texts = len(splits)
        self.lengths = np.minimum(text_lengths, max_length)[self._text_of]

    def supplying(self, tokens: np.ndarray) -> np.ndarray:
        """Return the number of the window that supplies each of these rows of the token table."""
        return np.searchsorted(self._supply_starts, tokens, side="right") - 1

    def holding(self, tokens: np.ndarray) -> list[Window]:
        """Build the windows that supply these rows of the token table, each once and in order."""
        return [self.window(number) for number in np.unique(self.supplying(tokens)).tolist()]

    def window(self, number: int) -> Window:
        """Build one window. That of a long text is a run of its tokens, the body, between its special tokens."""
        text = self._text_of[number]
        first, stop = self._text_starts[text : text + 2]
        if stop - first <= self._max_length:
            return self._build_window(slice(first, stop), np.arange(first, stop))
        n_opening, n_closing = self._count_repeated_specials(first, stop)
        body_start = self._body_starts[number]
        body_length = self._max_length - n_opening - n_closing
        rows = np.r_[first : first + n_opening, body_start : body_start + body_length, stop - n_closing : stop]
        is_supplied = (self._supply_starts[number] <= rows) & (rows < self._supply_starts[number + 1])
        return self._build_window(rows, np.where(is_supplied, rows, -1))

    def _build_window(self, rows: slice | np.ndarray, supplied: np.ndarray) -> Window:
        """Make a window from these rows of the token table. `supplied` becomes its `tokens`."""
        types = 0 if self._types is None else self._types[rows]
        edited = 0 if self._edited is None else self._edited[rows]
        return Window(self._ids[rows], supplied, types, edited)

    def _split(self, text: int) -> tuple[np.ndarray, np.ndarray]:
        """Cut a long text into windows. Return the first token of each one's body, and the first that each supplies.

        A token comes from the window that gives it most context: on its left in a causal model, else on both sides.
        """
        first, stop = self._text_starts[text : text + 2]
        n_opening, n_closing = self._count_repeated_specials(first, stop)
        body_length = self._max_length - n_opening - n_closing
        last_start = stop - n_closing - body_length
        body_starts = np.append(np.arange(first + n_opening, last_start, body_length // 2), last_start)
        previous_stops = body_starts[:-1] + body_length
        overlap_middles = (previous_stops + body_starts[1:]) // 2
        later_supply_starts = previous_stops if self._causal else overlap_middles
        return body_starts, np.append(first, later_supply_starts)

    def _count_repeated_specials(self, first: int, stop: int) -> tuple[int, int]:
        """Count the special tokens, 0 or 1, that open and that close every window of the text in rows `first:stop`."""
        n_opening = 1 if self._special[first] else 0
        n_closing = 1 if self._special[stop - 1] and not self._causal else 0
        return n_opening, n_closing
