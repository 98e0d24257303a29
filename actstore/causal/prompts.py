"""Reads a table of prompts, with their answers and their corrupted versions. `inputs.py` then tokenises them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from actstore.causal.settings import CausalSettings
from actstore.corpus.formats.cells import spell
from actstore.corpus.formats.chats import is_chat_cell
from actstore.corpus.formats.rows import CHAT_CONTEXT
from actstore.corpus.joining import Portion
from actstore.corpus.load import Data, combine_portions, load_corpus, read_portions
from actstore.corpus.tables import TURNS, Corpus, parse_set
from actstore.messages import ActstoreError, without_notices

ANSWER_SIGNS = {"answer": 1, "distractor": -1}  # the columns that hold answers, and their signs in `logit_diff`
CORRUPTED = "corrupted"
_LONGEST_QUOTED = 40  # characters


@dataclass(frozen=True)
class Prompts:
    """The texts to run, with their answers and their corrupted versions if the data has those."""

    corpus: Corpus
    # A row for each text, with any of `answer`, `distractor` and `corrupted`. They keep the spaces around them.
    cells: pd.DataFrame
    chat_context: pd.DataFrame  # the columns, such as `system`, that a corrupted chat is read with too
    exact_answers: bool

    @classmethod
    def read(cls, data: Data, settings: CausalSettings, needed: Sequence[str] = ()) -> Prompts:
        """Read the first `settings.limit` prompts. Refuse data that lacks a `needed` column, or has an empty cell."""
        tables = []
        if isinstance(data, Corpus):
            corpus = data
        else:
            portions = list(read_portions(data, settings, settings.limit, [*ANSWER_SIGNS, CORRUPTED, *CHAT_CONTEXT]))
            parsed = combine_portions(portions)
            corpus = parsed.attach_stand_offs(parsed.corpus)
            for portion in portions:
                if isinstance(portion, Portion) and portion.verbatim is not None:
                    tables.append(portion.verbatim)
        table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
        cells = table.filter([*ANSWER_SIGNS, CORRUPTED]).map(_cell_to_text)
        if not len(cells.columns):
            cells = pd.DataFrame(index=corpus.texts.index)
        _check_cells(cells, corpus, needed)
        if not settings.exact_answers:
            _refuse_lists(cells)
        n_texts = min(settings.limit or len(cells), len(cells))
        return cls(
            corpus.texts_between(0, n_texts),
            cells[:n_texts],
            table.filter(CHAT_CONTEXT)[:n_texts],
            settings.exact_answers,
        )

    @property
    def has_answers(self) -> bool:
        return "answer" in self.cells

    @property
    def description(self) -> str:
        """Return a few words that tell these prompts from others: their number, and the first with its answers."""
        first_text = _shorten(self.corpus.texts["text"].iloc[0])
        first_cells = [f"{name} {_shorten(self.cells[name].iloc[0])!r}" for name in self.cells]
        return ", ".join([f"{len(self.cells):,} prompts such as {first_text!r}", *first_cells])

    @property
    def groups(self) -> np.ndarray:
        """Return each text's group for the bootstrap. Identical texts share one, so they are resampled together."""
        return pd.factorize(self.corpus.texts["text"])[0]

    def corrupted(self) -> Prompts:
        """Return the same prompts with their corrupted versions as the texts."""
        cells = self.cells[CORRUPTED]
        if TURNS in self.corpus.spans:
            if not cells.map(is_chat_cell).all():
                raise ActstoreError("The texts are chats, so each cell of the column corrupted must be a whole chat.")
            table = self.chat_context.assign(messages=cells)
        else:
            # A CSV file's texts lose the spaces around them, so their corrupted versions must too.
            clean = self.corpus.texts["text"]
            texts = cells.where(clean != clean.str.strip(), cells.str.strip())
            table = self.corpus.texts.filter(["subject"]).assign(text=texts)
        with without_notices():  # they were given for the clean texts
            return replace(self, corpus=load_corpus(table))


def _check_cells(cells: pd.DataFrame, corpus: Corpus, needed: Sequence[str]) -> None:
    """Refuse a missing column, a table that does not have one row for each text, and an empty cell."""
    required = [*needed, "answer"] if "distractor" in cells else needed
    for name in required:
        if name not in cells:
            raise ActstoreError(f"The data needs a column named {name}, beside the text.")
    if len(cells) != len(corpus.texts):
        raise ActstoreError("Answers need a table with one text a row, and the same columns in every file.")
    for name in cells:
        empty_rows = np.flatnonzero(cells[name].str.strip() == "")
        if len(empty_rows):
            text = empty_rows[0]
            raise ActstoreError(f"The {name} of text {text} ({corpus.texts['text'][text][:60]!r}) is empty.")


def _refuse_lists(cells: pd.DataFrame) -> None:
    """Refuse an answer that is a list of alternatives, which would be read with its brackets and quotes."""
    for name in cells.filter(list(ANSWER_SIGNS)):
        for text, cell in enumerate(cells[name]):
            has_quotes = '"' in cell or "'" in cell
            if has_quotes and parse_set(cell.strip()):
                raise ActstoreError(
                    f"The {name} of text {text} is a list, {_shorten(cell)}. Give one string, as --columns "
                    f"{name}={name}.0 does, or add --exact-answers if the model is to write that list."
                )


def _cell_to_text(cell: Any) -> str:
    """Return a cell as a file would have it. A chat becomes JSON."""
    if isinstance(cell, list | tuple | np.ndarray) and any(isinstance(message, dict) for message in cell):
        return json.dumps(list(cell), ensure_ascii=False, default=list)
    return spell(cell)


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTED else f"{text[:_LONGEST_QUOTED]}..."
