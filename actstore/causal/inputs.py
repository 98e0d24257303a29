"""Turns prompts into the token sequences that the model runs, each with the positions at which the metrics are read.

`logit_diff` is the log-probability of the `answer` minus that of the `distractor`. `kl` and `loss` are averaged over
the prompt's own tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.causal.answers import Answer, TextAnswers, tokenise_answers
from actstore.causal.prompts import ANSWER_SIGNS, Prompts
from actstore.corpus.alignment import Alignment
from actstore.corpus.replies import announce_begun_replies, numbers_of_reply_turns
from actstore.corpus.tables import GENERATED, LAST, TURNS, digest_of, stack_tables
from actstore.messages import ActstoreError
from actstore.models.edits import EDITED
from actstore.models.text.previews import describe_first_text, spell_tokens
from actstore.models.text.tokenising import special_ids
from actstore.models.text.windows import Window
from actstore.query.selecting.units import last_given_tokens, with_edited_tokens
from actstore.query.selecting.where import FROM_END

if TYPE_CHECKING:
    from actstore.models.sources import ModelSource


@dataclass(frozen=True)
class ModelInput:
    """One sequence of tokens for the model to run, and the predictions to read from it.

    A text has one. It has two if its answer and its distractor need different sequences, and then only the first has
    any `text_targets`.
    """

    text: int  # the number of its text
    window: Window
    # Each token's position in the text, or -1 for an answer's token. The copies of a mask share one position.
    positions: np.ndarray
    # `(n, 2)`: a position, and the id of the token that is predicted there. An id of -1 counts for `kl` but not `loss`.
    text_targets: np.ndarray
    # `(n, 3)`: a position, the id of the answer's token that is predicted there, and its sign in `logit_diff`.
    answer_targets: np.ndarray

    @property
    def n_text_tokens(self) -> int:
        return int(self.positions.max()) + 1

    def text_ids(self, ids: np.ndarray) -> np.ndarray:
        """Given an id for each token of the window, return one for each position of the text."""
        positions, first_tokens = np.unique(self.positions, return_index=True)
        return ids[first_tokens[positions >= 0]]


@dataclass(frozen=True)
class PairedInput(ModelInput):
    """A corrupted text's input. Each further field has an entry for each of its tokens."""

    clean_ids: np.ndarray
    sites: np.ndarray  # which of a layer's patches replaces the token, or -1 if none does
    patches_heads: np.ndarray  # whether a head is patched at the token


def make_inputs(prompts: Prompts, source: ModelSource, filters: Sequence[str] = ()) -> list[ModelInput]:
    """Tokenise the prompts, and return their model inputs in the order of the texts.

    `filters` are the edits' `where` expressions. Each token records which of them it passes, with a bit for each.
    """
    is_causal = source.architecture.causal
    continued = is_causal and prompts.has_answers
    if continued:
        announce_begun_replies(prompts.corpus)
    alignment = source.align(prompts.corpus, continued=continued)
    source.windows(alignment)  # called only because it refuses another model's tokenizer
    all_answers = tokenise_answers(prompts, source)
    tokens = _TokenTable(prompts, source, alignment, all_answers, filters)

    inputs = []
    for text, (_, answers) in enumerate(all_answers):
        if is_causal:
            inputs += _causal_inputs(text, tokens, answers)
        else:
            inputs += _masked_inputs(text, tokens, answers, source.tokenizer)

    longest = max(inputs, key=lambda model_input: len(model_input.window))
    if len(longest.window) > source.max_length:
        raise ActstoreError(
            f"Text {longest.text} has {len(longest.window):,} tokens, over the limit of {source.max_length:,}."
        )
    return inputs


def require_chosen_tokens(inputs: Sequence[ModelInput], filters: Sequence[str]) -> None:
    """Refuse a filter that chooses no token of any of these inputs."""
    all_bits = np.bitwise_or.reduce(np.concatenate([np.ravel(model_input.window.edited) for model_input in inputs]))
    for bit, where in enumerate(filters):
        if not (all_bits >> bit) & 1:
            raise ActstoreError(f"No token passes where {where}, so nothing would change.")


def digest_of_inputs(inputs: Sequence[ModelInput]) -> str:
    """Hash the inputs' tokens, their targets and the texts that they belong to."""
    arrays = []
    for model_input in inputs:
        window = model_input.window
        arrays += [np.ravel(part) for part in (len(window), window.ids, window.types, window.edited)]
        arrays += [np.ravel(model_input.text_targets), np.ravel(model_input.answer_targets)]
    return digest_of(np.concatenate(arrays), [model_input.text for model_input in inputs])


def describe_first_input(inputs: Sequence[ModelInput], source: ModelSource) -> str:
    """Show the first text as the model reads it, and where each of its answers is read and as which tokens."""
    tokenizer = source.tokenizer
    first = inputs[0]
    text_ids = first.text_ids(first.window.ids).tolist()
    lines = [describe_first_text(tokenizer, text_ids)]
    targets = np.concatenate([other.answer_targets for other in inputs if other.text == first.text])
    for name, sign in ANSWER_SIGNS.items():
        answer_ids = targets[targets[:, 2] == sign, 1].tolist()
        if answer_ids:
            pieces = tokenizer.convert_ids_to_tokens(answer_ids)
            place = f"after the last of those, {spell_tokens(tokenizer, text_ids[-1:])!r}"
            if not source.architecture.causal:
                place = "at the mask"
            lines.append(f"The {name} is read {place}, as the tokens {pieces}.")
    return "\n".join(lines)


class _TokenTable:
    """The tokens of all the prompts, followed by those of their answers, with the filters that each one passes."""

    def __init__(
        self,
        prompts: Prompts,
        source: ModelSource,
        alignment: Alignment,
        all_answers: Sequence[TextAnswers],
        filters: Sequence[str],
    ) -> None:
        tokens = alignment.tokens
        bounds = np.searchsorted(tokens["text"], np.arange(len(all_answers) + 1))
        stops = bounds[1:] - [text_answers.n_merged for text_answers in all_answers]
        empty = np.flatnonzero(stops <= bounds[:-1])
        if len(empty):
            raise ActstoreError(f"Text {empty[0]} has no token of its own to read an answer after. Try --bos.")
        self._text_rows = [np.arange(start, stop) for start, stop in zip(bounds, stops, strict=False)]
        self._answer_rows: dict[tuple[int, int], np.ndarray] = {}  # by text and sign

        self.special = tokens["special"].to_numpy()
        self.ids = tokens["token_id"].to_numpy()
        self._types = tokens["token_type_id"].to_numpy() if "token_type_id" in tokens else None
        self._bits: np.ndarray | None = None
        n_rows = len(tokens)
        answer_ids = []
        for text, (_, answers) in enumerate(all_answers):
            for answer in answers:
                self._answer_rows[text, answer.sign] = n_rows + np.arange(len(answer.ids))
                n_rows += len(answer.ids)
                answer_ids += answer.ids
        self.ids = np.append(self.ids, np.array(answer_ids, self.ids.dtype))
        if self._types is not None:
            self._types = np.pad(self._types, (0, len(answer_ids)))
        if filters:
            self._bits = self._filter_bits(prompts, source, alignment, all_answers, filters)

    def rows_of_text(self, text: int) -> np.ndarray:
        return self._text_rows[text]

    def rows_of_answer(self, text: int, answer: Answer) -> np.ndarray:
        return self._answer_rows[text, answer.sign]

    def window(self, rows: np.ndarray) -> Window:
        """Return the sequence of these rows' tokens."""
        types = 0 if self._types is None else self._types[rows]
        bits = 0 if self._bits is None else self._bits[rows]
        return Window(self.ids[rows], np.zeros(len(rows), int), types, bits)

    def _filter_bits(
        self,
        prompts: Prompts,
        source: ModelSource,
        alignment: Alignment,
        all_answers: Sequence[TextAnswers],
        filters: Sequence[str],
    ) -> np.ndarray:
        """Test each filter on every token. An answer's tokens are labelled as those of a generated reply would be."""
        corpus = prompts.corpus
        texts = corpus.texts["text"].tolist()
        rows = []
        for text, (_, answers) in enumerate(all_answers):
            for answer in answers:
                # Each answer is written after its text, so that a filter can name its tokens' characters.
                shift = len(texts[text])
                texts[text] += answer.string
                for position, (start, end) in enumerate(answer.ranges, start=len(self._text_rows[text])):
                    rows.append((text, position, shift + start, shift + end))
        replies = pd.DataFrame(np.array(rows, np.int32).reshape(-1, 4), columns=["text", "position", "start", "end"])
        replies["token_id"] = self.ids[len(alignment.tokens) :]
        replies["special"] = replies["token_id"].isin(special_ids(source.tokenizer))
        given = alignment.tokens
        if "token_type_id" in given:
            replies["token_type_id"] = 0
        if TURNS in corpus.spans and source.architecture.causal and len(replies):
            reply_turns = numbers_of_reply_turns(corpus)
            given = given.assign(last_turn=given["turn"] == reply_turns[given["text"]])
            replies["turn"] = reply_turns[replies["text"]]
            replies["last_turn"] = True
            replies["role"] = pd.Categorical(["assistant"] * len(replies))
            replies["message_part"] = pd.Categorical(["content"] * len(replies))

        tokens = stack_tables([given, replies]) if len(replies) else given.copy()
        is_generated = np.ones(len(tokens), bool)
        is_generated[np.concatenate(self._text_rows)] = False
        tokens[GENERATED] = is_generated
        tokens[LAST] = last_given_tokens(tokens)
        text_lengths = np.array([len(text_rows) for text_rows in self._text_rows])
        tokens[FROM_END] = tokens["position"] - text_lengths[tokens["text"]]
        corpus = replace(corpus, texts=corpus.texts.assign(text=texts))
        return with_edited_tokens(corpus, Alignment(tokens, alignment.words), filters).tokens[EDITED].to_numpy()


def _causal_inputs(text: int, tokens: _TokenTable, answers: list[Answer]) -> list[ModelInput]:
    """Return one text's inputs for a causal language model.

    Each position predicts the next token, so an input is the text followed by all but the last of an answer's tokens.
    Answers that differ only in their last token share an input.
    """
    text_rows = tokens.rows_of_text(text)
    next_ids = [*tokens.ids[text_rows[1:]], -1]
    answers_by_start: dict[tuple[int, ...], list[Answer]] = {} if answers else {(): []}
    for answer in answers:
        answers_by_start.setdefault(tuple(answer.ids[:-1]), []).append(answer)

    inputs: list[ModelInput] = []
    for sharing in answers_by_start.values():
        rows = np.append(text_rows, tokens.rows_of_answer(text, sharing[0])[:-1]) if sharing else text_rows
        positions = np.arange(len(rows))
        positions[len(text_rows) :] = -1
        text_targets = [] if inputs else list(enumerate(next_ids))
        answer_targets = _answer_targets(sharing, len(text_rows) - 1)
        inputs.append(ModelInput(text, tokens.window(rows), positions, _as_targets(text_targets, 2), answer_targets))
    return inputs


def _masked_inputs(text: int, tokens: _TokenTable, answers: list[Answer], tokenizer: Any) -> list[ModelInput]:
    """Return one text's inputs for a masked language model.

    The text's mask is repeated once for each token of an answer. Answers of the same length share an input.
    """
    text_rows = tokens.rows_of_text(text)
    is_mask = tokens.ids[text_rows] == tokenizer.mask_token_id
    if answers and is_mask.sum() != 1:
        raise ActstoreError(
            f"A masked model reads answers at its mask, so text {text} needs one {tokenizer.mask_token}."
        )
    mask_counts = list(dict.fromkeys(len(answer.ids) for answer in answers)) if answers else [1]
    inputs: list[ModelInput] = []
    for n_masks in mask_counts:
        positions = np.repeat(np.arange(len(text_rows)), np.where(is_mask, n_masks, 1))
        rows = text_rows[positions]
        is_masked = is_mask[positions]
        sharing = [answer for answer in answers if len(answer.ids) == n_masks]
        answer_targets = _answer_targets(sharing, int(is_masked.argmax()))
        # Each position predicts its own token. Masks have none, and other special tokens are not counted at all.
        counted = np.flatnonzero(is_masked | ~tokens.special[rows])
        target_ids = np.where(is_masked, -1, tokens.ids[rows])[counted]
        text_targets: Any = [] if inputs else np.stack([counted, target_ids], axis=1)
        inputs.append(ModelInput(text, tokens.window(rows), positions, _as_targets(text_targets, 2), answer_targets))
    return inputs


def _answer_targets(answers: Sequence[Answer], first_position: int) -> np.ndarray:
    """Return a row of `answer_targets` for each token of these answers, which all start at `first_position`."""
    targets = []
    for answer in answers:
        for position, token_id in enumerate(answer.ids, start=first_position):
            targets.append((position, token_id, answer.sign))
    return _as_targets(targets, 3)


def _as_targets(rows: Any, n_columns: int) -> np.ndarray:
    """Turn a list of targets, which may be empty, into an array with a row for each."""
    return np.array(rows, int).reshape(-1, n_columns)
