"""Reads a table of prompts and answers, and turns it into the token sequences that the model runs.

Each sequence comes with the positions at which the metrics are read. `logit_diff` is the log-probability of the
`answer` minus that of the `distractor`. `kl` and `loss` are averaged over the prompt's own tokens.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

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

ANSWER_SIGNS = {"answer": 1, "distractor": -1}  # the columns that hold answers, and their signs in `logit_diff`
CORRUPTED = "corrupted"
_LONGEST_QUOTED = 40  # characters


@dataclass(frozen=True)
class Prompts:
    """The texts to run, with their answers and their corrupted versions if the data has those."""

    corpus: Corpus
    # A row for each text, with any of `answer`, `distractor` and `corrupted`. They keep the spaces around them.
    cells: pd.DataFrame

    @classmethod
    def read(cls, data: Data, settings: CausalSettings, needed: Sequence[str] = ()) -> Prompts:
        """Read the first `settings.limit` prompts. Refuse data that lacks a `needed` column, or has an empty cell."""
        tables = []
        if isinstance(data, Corpus):
            corpus = data
        else:
            portions = list(read_portions(data, settings, settings.limit, [*ANSWER_SIGNS, CORRUPTED]))
            parsed = combine_portions(portions)
            corpus = parsed.attach_stand_offs(parsed.corpus)
            for portion in portions:
                if isinstance(portion, Portion) and portion.verbatim is not None and len(portion.verbatim.columns):
                    tables.append(portion.verbatim)
        if tables:
            cells = pd.concat(tables, ignore_index=True).map(_cell_to_text)
        else:
            cells = pd.DataFrame(index=corpus.texts.index)
        _check_cells(cells, corpus, needed)
        n_texts = min(settings.limit or len(cells), len(cells))
        return cls(corpus.texts_between(0, n_texts), cells[:n_texts])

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
        if TURNS in self.corpus.spans:
            chats = [{"messages": cell} for cell in self.cells[CORRUPTED]]
            return replace(self, corpus=load_corpus(chats))
        return replace(self, corpus=load_corpus(pd.DataFrame({"text": self.cells[CORRUPTED]})))


@dataclass(frozen=True)
class ModelInput:
    """One sequence of tokens for the model to run, and the predictions to read from it.

    A text has one. It has two if its answer and its distractor need different sequences, and then only the first has
    any `text_targets`.
    """

    text: int  # the number of its text
    window: Window
    n_text_tokens: int  # how many of its tokens, from the start, are the text's and not an answer's
    # `(n, 2)`: a position, and the id of the token that is predicted there. An id of -1 counts for `kl` but not `loss`.
    text_targets: np.ndarray
    # `(n, 3)`: a position, the id of the answer's token that is predicted there, and its sign in `logit_diff`.
    answer_targets: np.ndarray


@dataclass(frozen=True)
class PairedInput(ModelInput):
    """A corrupted text's input, with the ids that the clean text has at the same positions."""

    clean_ids: np.ndarray


class _Answer(NamedTuple):
    """One text's answer or distractor."""

    ids: list[int]
    sign: int  # in `logit_diff`


def make_inputs(prompts: Prompts, source: ModelSource, filters: Sequence[str] = ()) -> list[ModelInput]:
    """Tokenise the prompts, and return their model inputs in the order of the texts.

    `filters` are the edits' `where` expressions. Each token records which of them it passes, with a bit for each.
    """
    alignment = source.align(prompts.corpus)
    source.windows(alignment)  # called only because it refuses another model's tokenizer
    is_last_in_text = alignment.tokens["text"].diff(-1).ne(0)
    alignment = Alignment(alignment.tokens.assign(last=is_last_in_text), alignment.words)
    tokens = with_edited_tokens(prompts.corpus, alignment, filters).tokens
    for bit, where in enumerate(filters):
        passes_filter = (tokens[EDITED].to_numpy() >> bit) & 1
        if not passes_filter.any():
            raise ActstoreError(f"No token passes where {where}, so the edit would change nothing.")

    answer_ids = _tokenise_answers(prompts, source)
    inputs = []
    for text, text_tokens in tokens.groupby("text"):
        answers = [_Answer(ids[text], ANSWER_SIGNS[name]) for name, ids in answer_ids.items()]
        if source.architecture.causal:
            inputs += _causal_inputs(text, text_tokens, answers)
        else:
            inputs += _masked_inputs(text, text_tokens, answers, source.tokenizer)

    longest = max(inputs, key=lambda model_input: len(model_input.window))
    if len(longest.window) > source.max_length:
        raise ActstoreError(
            f"Text {longest.text} has {len(longest.window):,} tokens, over the limit of {source.max_length:,}."
        )
    return inputs


def digest_of_inputs(inputs: Sequence[ModelInput]) -> str:
    """Hash the inputs' tokens, their targets and the texts that they belong to."""
    arrays = []
    for model_input in inputs:
        window = model_input.window
        arrays += [np.ravel(part) for part in (len(window), window.ids, window.types, window.edited)]
        arrays += [np.ravel(model_input.text_targets), np.ravel(model_input.answer_targets)]
    return digest_of(np.concatenate(arrays), [model_input.text for model_input in inputs])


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


def _cell_to_text(cell: Any) -> str:
    """Return a cell as a file would have it. A chat becomes JSON."""
    if isinstance(cell, list | tuple | np.ndarray) and any(isinstance(message, dict) for message in cell):
        return json.dumps(list(cell), ensure_ascii=False, default=list)
    return spell(cell)


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTED else f"{text[:_LONGEST_QUOTED]}..."


def _tokenise_answers(prompts: Prompts, source: ModelSource) -> dict[str, list[list[int]]]:
    """Return the token ids of each text's answer, by column: `answer` and `distractor`, as far as the data has them.

    An answer is tokenised together with the text before it, because that can change its tokens.
    """

    def encode(strings: Any) -> list[list[int]]:
        return source.tokenizer(list(strings), add_special_tokens=False, verbose=False)["input_ids"]

    prefixes, answers = _prefixes_and_answers(prompts, source)
    ids: dict[str, list[list[int]]] = {name: [] for name in answers}
    for name in answers:
        encoded = zip(encode(prefixes), encode(prefixes + answers[name]), strict=True)
        for text, (prefix_ids, joined_ids) in enumerate(encoded):
            answer_ids = joined_ids[len(prefix_ids) :]
            if joined_ids[: len(prefix_ids)] != prefix_ids or not answer_ids:
                raise ActstoreError(
                    f"The {name} {answers[name][text]!r} of text {text} merges with that text's last token. "
                    "End the text at a word, and start the answer with a space."
                )
            ids[name].append(answer_ids)
    return ids


def _prefixes_and_answers(prompts: Prompts, source: ModelSource) -> tuple[pd.Series, pd.DataFrame]:
    """Return the string that comes just before each text's answers, and the answers with the spaces that they need."""
    texts = prompts.corpus.texts["text"]
    answers = prompts.cells.filter(ANSWER_SIGNS)
    if TURNS in prompts.corpus.spans:  # in a chat, the answer opens a new message
        return pd.Series("", texts.index), answers

    if not source.architecture.causal:
        # The answer takes the mask's place, and any space before the mask belongs to the answer's first token.
        prefixes = texts.str.partition(source.tokenizer.mask_token or "\0")[0]
        spaces = prefixes.str.endswith(" ").map({True: " ", False: ""})
        return prefixes.str.rstrip(" "), answers.apply(lambda column: spaces + column.str.strip())

    # If the texts use spaces and some text does not end in one, answers with no space would run into its last word.
    could_run_together = answers.size > 0 and texts.str.contains(r" .*\S$").any()
    if could_run_together and answers.map(lambda answer: answer[0].isalnum()).to_numpy().all():
        notify("No answer starts with a space, so one is put between each text and its answers.")
        answers = " " + answers
    return texts, answers


def _causal_inputs(text: int, tokens: pd.DataFrame, answers: list[_Answer]) -> list[ModelInput]:
    """Return one text's inputs for a causal language model. `tokens` are its rows of the token table.

    Each position predicts the next token, so an input is the text followed by all but the last of an answer's tokens.
    Answers that differ only in their last token share an input.
    """
    text_ids = tokens["token_id"].tolist()
    next_ids = [*text_ids[1:], -1]
    continuations = list(dict.fromkeys(tuple(answer.ids[:-1]) for answer in answers)) if answers else [()]
    inputs: list[ModelInput] = []
    for continuation in continuations:
        answer_targets = []
        for answer in answers:
            if tuple(answer.ids[:-1]) == continuation:
                for position, token_id in enumerate(answer.ids, start=len(text_ids) - 1):
                    answer_targets.append((position, token_id, answer.sign))
        sequence = tokens
        if continuation:
            appended = pd.DataFrame(0, range(len(continuation)), tokens.columns).assign(token_id=continuation)
            sequence = pd.concat([tokens, appended])
        text_targets = [] if inputs else list(enumerate(next_ids))
        inputs.append(_model_input(text, sequence, len(text_ids), text_targets, answer_targets))
    return inputs


def _masked_inputs(text: int, tokens: pd.DataFrame, answers: list[_Answer], tokenizer: Any) -> list[ModelInput]:
    """Return one text's inputs for a masked language model. `tokens` are its rows of the token table.

    The text's mask is repeated once for each token of an answer. Answers of the same length share an input.
    """
    is_mask = (tokens["token_id"] == tokenizer.mask_token_id).to_numpy()
    if answers and is_mask.sum() != 1:
        raise ActstoreError(
            f"A masked model reads answers at its mask, so text {text} needs one {tokenizer.mask_token}."
        )
    mask_counts = list(dict.fromkeys(len(answer.ids) for answer in answers)) if answers else [1]
    inputs: list[ModelInput] = []
    for n_masks in mask_counts:
        rows = np.repeat(np.arange(len(tokens)), np.where(is_mask, n_masks, 1))
        sequence = tokens.iloc[rows]
        is_masked = is_mask[rows]
        answer_targets = []
        for answer in answers:
            if len(answer.ids) == n_masks:
                for position, token_id in enumerate(answer.ids, start=int(is_masked.argmax())):
                    answer_targets.append((position, token_id, answer.sign))
        # Each position predicts its own token. Masks have none, and other special tokens are not counted at all.
        positions = np.flatnonzero(is_masked | ~sequence["special"].to_numpy())
        target_ids = np.where(is_masked, -1, sequence["token_id"])[positions]
        text_targets: Any = [] if inputs else np.stack([positions, target_ids], axis=1)
        inputs.append(_model_input(text, sequence, len(rows), text_targets, answer_targets))
    return inputs


def _model_input(
    text: int, tokens: pd.DataFrame, n_text_tokens: int, text_targets: Any, answer_targets: Any
) -> ModelInput:
    """Make a `ModelInput` from rows of the token table, and from lists of targets that may be empty."""
    token_types = tokens["token_type_id"].to_numpy() if "token_type_id" in tokens else 0
    filter_bits = tokens[EDITED].to_numpy() if EDITED in tokens else 0
    window = Window(tokens["token_id"].to_numpy(), np.zeros(len(tokens), int), token_types, filter_bits)
    return ModelInput(
        text,
        window,
        n_text_tokens,
        text_targets=np.array(text_targets, int).reshape(-1, 2),
        answer_targets=np.array(answer_targets, int).reshape(-1, 3),
    )
