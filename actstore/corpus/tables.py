"""The corpus: texts, the words in them, and annotations of both."""

from __future__ import annotations

import hashlib
import keyword
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

TEXT_COLUMNS = ["text"]
WORD_COLUMNS = ["text", "start", "end", "form"]
TOKEN_COLUMNS = ["text", "position", "token_id", "special", "start", "end"]
_RESERVED = {"model", "layer", "token", "dim", "head", "step", "revision", "lower", *WORD_COLUMNS, *TOKEN_COLUMNS}


@dataclass(frozen=True, eq=False)
class Corpus:
    """Texts and words, each with its annotations as further columns.

    `texts.text` is the string. `words.text` is a row number of `texts`, and `start` and `end` count its characters.
    String annotations are categorical, with `""` where there is no value.
    """

    name: str
    texts: pd.DataFrame
    words: pd.DataFrame

    @cached_property
    def identity(self) -> str:
        """A hash of the texts and words alone: annotations can change without changing what a model reads."""
        digest = hashlib.sha256(f"{len(self.texts)},{len(self.words)}".encode())
        for strings in (self.texts["text"], self.words["form"]):
            for first in range(0, len(strings), 100_000):
                digest.update(("\0".join(strings.iloc[first : first + 100_000].tolist()) + "\0").encode())
        for column in ("text", "start", "end"):
            digest.update(self.words[column].to_numpy("<i4").tobytes())
        return digest.hexdigest()[:32]

    @cached_property
    def lower(self) -> pd.Categorical:
        """Each word's form in lower case: its word type."""
        return map_categories(self.words["form"].array, str.lower)

    def keep_texts(self, keep: np.ndarray) -> Corpus:
        """The corpus of the texts where `keep` is true, numbered anew."""
        renumbered = (np.cumsum(keep) - 1).astype(np.int32)
        words = self.words[keep[self.words["text"].to_numpy()]].reset_index(drop=True)
        words["text"] = renumbered[words["text"].to_numpy()]
        return replace(self, texts=self.texts[keep].reset_index(drop=True), words=words)


def concatenate(name: str, parts: Sequence[Corpus]) -> Corpus:
    first_texts = np.cumsum([0, *(len(part.texts) for part in parts[:-1])]).tolist()
    words = [part.words.assign(text=part.words["text"] + first) for part, first in zip(parts, first_texts, strict=True)]
    return Corpus(name, _stack([part.texts for part in parts]), _stack(words))


def map_categories(values: pd.Categorical, convert: Callable[[str], str]) -> pd.Categorical:
    """Apply `convert` once per distinct value."""
    converted = pd.Categorical([convert(value) for value in values.categories])
    return pd.Categorical.from_codes(converted.codes[values.codes], dtype=converted.dtype, validate=False)


def repeated(value: str, count: int) -> pd.Categorical:
    return pd.Categorical.from_codes(np.zeros(count, np.int8), [value])


def column_name(name: str) -> str:
    """A name that `where` can spell and that no built-in coordinate has."""
    cleaned = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name)).strip("_")
    if cleaned in _RESERVED or keyword.iskeyword(cleaned) or not cleaned.isidentifier():
        return f"col_{cleaned}"
    return cleaned


def _stack(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Tables one below the other. A column that a table lacks has no value there."""
    dtypes = {name: table[name].dtype for table in tables for name in table}
    columns = {}
    for name, dtype in dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype):
            columns[name] = union_categoricals([t[name].array if name in t else repeated("", len(t)) for t in tables])
        else:
            columns[name] = np.concatenate([t[name] if name in t else np.full(len(t), np.nan) for t in tables])
    return pd.DataFrame(columns, copy=False)
