"""From a table of texts and answers to what the model reads, and where each measure is taken."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.causal.settings import CausalSettings
from actstore.corpus.alignment import Alignment
from actstore.corpus.formats.cells import spell
from actstore.corpus.joining import Portion
from actstore.corpus.load import Data, combine_portions, load_corpus, read_portions
from actstore.corpus.tables import TURNS, Corpus, digest_of
from actstore.messages import ActstoreError, notify
from actstore.models.edits import EDITED
from actstore.models.text.windows import Window
from actstore.query.selecting.units import with_edited_tokens

if TYPE_CHECKING:
    from actstore.models.sources import ModelSource

ANSWERS = {"answer": 1, "distractor": -1}  # with their signs in `logit_diff`
CORRUPTED = "corrupted"
_LONGEST_QUOTED = 40


@dataclass(frozen=True)
class Prompts:
    corpus: Corpus
    cells: pd.DataFrame  # any of `answer`, `distractor` and `corrupted`, with the spaces that they were written with

    @classmethod
    def read(cls, data: Data, settings: CausalSettings, needed: Sequence[str] = ()) -> Prompts:
        contents = (
            []
            if isinstance(data, Corpus)
            else list(read_portions(data, settings, settings.limit, [*ANSWERS, CORRUPTED]))
        )
        reading = combine_portions(contents)
        corpus = data if isinstance(data, Corpus) else reading.attach_stand_offs(reading.corpus)
        tables = [
            c.verbatim
            for c in contents
            if isinstance(c, Portion) and c.verbatim is not None and len(c.verbatim.columns)
        ]
        cells = pd.concat(tables, ignore_index=True).map(_as_text) if tables else pd.DataFrame(index=corpus.texts.index)
        for name in (*needed, *(["answer"] if "distractor" in cells else [])):
            if name not in cells:
                raise ActstoreError(f"The data needs a column named {name}, beside the text.")
        if len(cells) != len(corpus.texts):
            raise ActstoreError("Answers need a table with one text a row, and the same columns in every file.")
        for name in cells:
            if len(empty := np.flatnonzero(cells[name].str.strip() == "")):
                raise ActstoreError(
                    f"The {name} of text {empty[0]} ({corpus.texts['text'][empty[0]][:60]!r}) is empty."
                )
        count = min(settings.limit or len(cells), len(cells))
        return cls(corpus.texts_between(0, count), cells[:count])

    @property
    def has_answers(self) -> bool:
        return "answer" in self.cells

    @property
    def in_words(self) -> str:
        """A few words that tell these prompts from others: their number, and the first with its answers."""
        cells = [f"{name} {_shortened(self.cells[name].iloc[0])!r}" for name in self.cells]
        first = repr(_shortened(self.corpus.texts["text"].iloc[0]))
        return ", ".join([f"{len(self.cells):,} prompts such as {first}", *cells])

    @property
    def groups(self) -> np.ndarray:
        """Identical texts are resampled together."""
        return pd.factorize(self.corpus.texts["text"])[0]

    def corrupted(self) -> Prompts:
        if TURNS in self.corpus.spans:
            chats = [{"messages": cell} for cell in self.cells[CORRUPTED]]
            return replace(self, corpus=load_corpus(chats))
        return replace(self, corpus=load_corpus(pd.DataFrame({"text": self.cells[CORRUPTED]})))


@dataclass(frozen=True)
class Line:
    """What goes through the model for one text: once, or twice where its answers need different tokens before them."""

    text: int
    window: Window
    n_own: int  # how many of its tokens are the text's
    own: np.ndarray  # rows of a position and the token that is predicted there, or -1 where `kl` alone counts
    answers: np.ndarray  # rows of a position, a token and its sign


@dataclass(frozen=True)
class PairedLine(Line):
    """Its window is the corrupted text's."""

    clean_ids: np.ndarray


def lines_of(prompts: Prompts, source: ModelSource, filters: Sequence[str] = ()) -> list[Line]:
    corpus, alignment = prompts.corpus, source.align(prompts.corpus)
    source.windows(alignment)  # which refuses a tokenizer of another model
    is_last = alignment.tokens["text"].diff(-1).ne(0)
    tokens = with_edited_tokens(
        corpus, Alignment(alignment.tokens.assign(last=is_last), alignment.words), filters
    ).tokens
    for bit, where in enumerate(filters):
        if not (tokens[EDITED].to_numpy() >> bit & 1).any():
            raise ActstoreError(f"No token passes where {where}, so the edit would change nothing.")
    answers, lines = _answer_ids(prompts, source), []
    make = _causal_lines if source.architecture.causal else _masked_lines
    for text, rows in tokens.groupby("text"):
        of_text = [(ids[text], ANSWERS[name]) for name, ids in answers.items()]
        lines += make(text, rows, of_text, source.tokenizer)
    if (longest := max(lines, key=lambda line: len(line.window))) and len(longest.window) > source.max_length:
        raise ActstoreError(
            f"Text {longest.text} has {len(longest.window):,} tokens, over the limit of {source.max_length:,}."
        )
    return lines


def digest_of_lines(lines: Sequence[Line]) -> str:
    parts = (
        np.concatenate(
            [
                np.ravel(part)
                for part in (len(n.window), n.window.ids, n.window.types, n.window.edited, n.own, n.answers)
            ]
        )
        for n in lines
    )
    return digest_of(np.concatenate(list(parts)), [line.text for line in lines])


def _as_text(cell: Any) -> str:
    """Spell a cell as a file would have it. A chat becomes JSON."""
    if isinstance(cell, list | tuple | np.ndarray) and any(isinstance(message, dict) for message in cell):
        return json.dumps(list(cell), ensure_ascii=False, default=list)
    return spell(cell)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTED else f"{text[:_LONGEST_QUOTED]}..."


def _answer_ids(prompts: Prompts, source: ModelSource) -> dict[str, list[list[int]]]:
    """As the tokenizer reads each answer after its text."""
    texts, answers = prompts.corpus.texts["text"], prompts.cells.filter(ANSWERS)

    def encode(strings: Any) -> list[list[int]]:
        return source.tokenizer(list(strings), add_special_tokens=False, verbose=False)["input_ids"]

    if TURNS in prompts.corpus.spans:
        before = pd.Series("", texts.index)
    elif source.architecture.causal:
        before = texts
    else:
        before = texts.str.partition(source.tokenizer.mask_token or "\0")[0]
        spaces = before.str.endswith(" ").map({True: " ", False: ""})
        before, answers = before.str.rstrip(" "), answers.apply(lambda column: spaces + column.str.strip())
    runs_on = source.architecture.causal and before.str.contains(r" .*\S$").any() and answers.size
    if runs_on and answers.map(lambda answer: answer[0].isalnum()).to_numpy().all():
        notify("No answer starts with a space, so one is put between each text and its answers.")
        answers = " " + answers
    ids: dict[str, list[list[int]]] = {name: [] for name in answers}
    for name in answers:
        for text, (alone, whole) in enumerate(zip(encode(before), encode(before + answers[name]), strict=True)):
            if whole[: len(alone)] != alone or len(whole) == len(alone):
                raise ActstoreError(
                    f"The {name} {answers[name][text]!r} of text {text} merges with that text's last token. "
                    "End the text at a word, and start the answer with a space."
                )
            ids[name].append(whole[len(alone) :])
    return ids


def _line(text: int, tokens: pd.DataFrame, n_own: int, own: Any, answers: Any) -> Line:
    further = (tokens[name].to_numpy() if name in tokens else 0 for name in ("token_type_id", EDITED))
    window = Window(tokens["token_id"].to_numpy(), np.zeros(len(tokens), int), *further)
    return Line(text, window, n_own, np.array(own, int).reshape(-1, 2), np.array(answers, int).reshape(-1, 3))


def _causal_lines(text: int, tokens: pd.DataFrame, answers: list[tuple[list[int], int]], _: Any) -> list[Line]:
    ids = tokens["token_id"].tolist()
    lines: list[Line] = []
    for lead in dict.fromkeys(tuple(answer[:-1]) for answer, _ in answers) or [()]:
        read = [
            (len(ids) - 1 + n, id, sign)
            for answer, sign in answers
            if tuple(answer[:-1]) == lead
            for n, id in enumerate(answer)
        ]
        further = pd.DataFrame(0, range(len(lead)), tokens.columns).assign(token_id=lead)
        whole = pd.concat([tokens, further]) if lead else tokens
        lines.append(_line(text, whole, len(ids), [] if lines else list(enumerate([*ids[1:], -1])), read))
    return lines


def _masked_lines(text: int, tokens: pd.DataFrame, answers: list[tuple[list[int], int]], tokenizer: Any) -> list[Line]:
    """An answer of several tokens gets as many masks."""
    is_mask = (tokens["token_id"] == tokenizer.mask_token_id).to_numpy()
    lines: list[Line] = []
    if answers and is_mask.sum() != 1:
        raise ActstoreError(
            f"A masked model reads answers at its mask, so text {text} needs one {tokenizer.mask_token}."
        )
    for length in dict.fromkeys(len(answer) for answer, _ in answers) or [1]:
        rows = np.repeat(np.arange(len(tokens)), np.where(is_mask, length, 1))
        whole, masked = tokens.iloc[rows], is_mask[rows]
        read = [
            (masked.argmax() + n, id, sign)
            for answer, sign in answers
            if len(answer) == length
            for n, id in enumerate(answer)
        ]
        counted = np.flatnonzero(masked | ~whole["special"].to_numpy())
        own = np.stack([counted, np.where(masked, -1, whole["token_id"])[counted]], axis=1)
        lines.append(_line(text, whole, len(rows), [] if lines else own, read))
    return lines
