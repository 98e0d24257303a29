"""Shows stored subwords, words and texts with the characters around them, for search results and lists of mistakes."""

from itertools import pairwise

import numpy as np
import pandas as pd

from actstore.query.selecting.segments import look_up, look_up_texts
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan

_CONTEXT_CHARACTERS = 60  # on each side


def in_context(source: StoreSource, plan: ModelPlan, unit: str, items: np.ndarray) -> pd.DataFrame:
    """Return a table of the subwords, words or texts with these numbers. Only the segments that hold them are read.

    Its columns are `token` (the number), `text`, `start`, `end`, `form` (the characters) and `context`.
    """

    def column(name: str) -> np.ndarray:
        return look_up(source, plan, unit, name, np.dtype(np.int64), items)

    texts = column("text")
    strings = text_strings(source, texts)
    if unit == "text":
        starts = np.zeros_like(texts)
        ends = np.array([len(string) for string in strings], np.int64)
        contexts = [marked_context(string, np.zeros(0)) for string in strings]
    else:
        starts = column("start")
        ends = column("end")
        contexts = list(map(marked_context, strings, np.stack([starts, ends], axis=1)))
    forms = [string[start:end] for string, start, end in zip(strings, starts, ends, strict=True)]
    return pd.DataFrame(
        {"token": items, "text": texts, "start": starts, "end": ends, "form": forms, "context": contexts}
    )


def text_strings(source: StoreSource, texts: np.ndarray) -> np.ndarray:
    """Return the strings of the texts with these numbers."""
    return look_up_texts(source, "text", np.dtype(object), texts)


def marked_context(text: str, offsets: np.ndarray) -> str:
    """Return the excerpt that `context_pieces` cuts from a text, with each range in ⟦brackets⟧."""
    output = []
    open_ranges = 0  # a bit for each range
    for piece, ranges in context_pieces(text, offsets):
        n_closing = (open_ranges & ~ranges).bit_count()
        n_opening = (ranges & ~open_ranges).bit_count()
        output += ["⟧" * n_closing, "⟦" * n_opening, piece]
        open_ranges = ranges
    return "".join(output) + "⟧" * open_ranges.bit_count()


def context_pieces(text: str, offsets: np.ndarray) -> list[tuple[str, int]]:
    """Cut an excerpt around some ranges of a text, and split it wherever a range starts or ends.

    `offsets` are each range's start and end in turn, or NaN for no range. Without any, the text's beginning is taken.
    Each piece comes with a bit mask, in which bit `i` says that it lies in range `i`. An ellipsis marks omitted text.
    """
    ranges = [(int(start), int(end)) for start, end in np.reshape(offsets, (-1, 2)) if np.isfinite(start)]
    bounds = [offset for start_and_end in ranges for offset in start_and_end]
    if bounds:
        first = max(min(bounds) - _CONTEXT_CHARACTERS, 0)
        stop = min(max(bounds) + _CONTEXT_CHARACTERS, len(text))
    else:
        first = 0
        stop = min(4 * _CONTEXT_CHARACTERS, len(text))

    pieces = []
    if first > 0:
        pieces.append(("…", 0))
    for piece_start, piece_end in pairwise(sorted({first, *bounds, stop})):
        mask = sum(1 << bit for bit, (start, end) in enumerate(ranges) if start <= piece_start < end)
        pieces.append((text[piece_start:piece_end], mask))
    if stop < len(text):
        pieces.append(("…", 0))
    return pieces
