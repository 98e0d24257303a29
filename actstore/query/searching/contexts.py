"""Stored subwords, words and texts as people read them."""

from itertools import pairwise

import numpy as np
import pandas as pd

from actstore.query.selecting.segments import look_up, look_up_texts
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan

_CONTEXT_CHARACTERS = 60


def in_context(source: StoreSource, plan: ModelPlan, unit: str, items: np.ndarray) -> pd.DataFrame:
    """Each one's `token`, `text`, `start`, `end`, `form` and `context`. Reads only the segments that hold them."""

    def column(name: str) -> np.ndarray:
        return look_up(source, plan, unit, name, np.dtype(np.int64), items)

    texts = column("text")
    strings = text_strings(source, texts)
    if unit == "text":
        start, end = 0 * texts, np.array([len(text) for text in strings], np.int64)
        contexts = [marked_context(text, np.zeros(0)) for text in strings]
    else:
        start, end = column("start"), column("end")
        contexts = list(map(marked_context, strings, np.stack([start, end], axis=1)))
    forms = [text[first:stop] for text, first, stop in zip(strings, start, end, strict=True)]
    return pd.DataFrame({"token": items, "text": texts, "start": start, "end": end, "form": forms, "context": contexts})


def text_strings(source: StoreSource, texts: np.ndarray) -> np.ndarray:
    return look_up_texts(source, "text", np.dtype(object), texts)


def marked_context(text: str, offsets: np.ndarray) -> str:
    """Ranges in brackets, with a little of the text around them. `offsets` are starts and ends, or NaN."""
    spelt, before = [], 0
    for piece, inside in context_pieces(text, offsets):
        spelt += ["⟧" * (before & ~inside).bit_count(), "⟦" * (inside & ~before).bit_count(), piece]
        before = inside
    return "".join(spelt) + "⟧" * before.bit_count()


def context_pieces(text: str, offsets: np.ndarray) -> list[tuple[str, int]]:
    """The same as runs of characters, each with a bit for every range that it is in. An ellipsis shows any cut."""
    ranges = [(int(start), int(end)) for start, end in np.reshape(offsets, (-1, 2)) if np.isfinite(start)]
    bounds = [offset for both in ranges for offset in both]
    first = max(min(bounds) - _CONTEXT_CHARACTERS, 0) if bounds else 0
    stop = min(max(bounds) + _CONTEXT_CHARACTERS if bounds else 4 * _CONTEXT_CHARACTERS, len(text))
    runs = [
        (text[begin:until], sum(1 << bit for bit, (start, end) in enumerate(ranges) if start <= begin < end))
        for begin, until in pairwise(sorted({first, *bounds, stop}))
    ]
    return [("…", 0)] * (first > 0) + runs + [("…", 0)] * (stop < len(text))
