"""Builds corpora in which each text is a prompt and a model's reply, and takes them apart again.

Such a corpus keeps the exact token ids that the model read and wrote, in the span table `TOKEN_IDS`, because
tokenising the decoded text might give others.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import pandas as pd

from actstore.corpus.builder import CorpusBuilder, span_table
from actstore.corpus.formats.chats import BETWEEN_MESSAGES
from actstore.corpus.tables import TOKEN_IDS, TURNS, Corpus, stack_tables, with_columns
from actstore.messages import ActstoreError, notify

Ids = Sequence[int]
_BEGUN = "begun"  # a column of `TOKEN_IDS` that marks the replies whose message the prompt had begun


class Vocabulary(Protocol):
    """What is needed of a model's tokenizer to decode token ids. This package knows no model, so callers supply it."""

    @property
    def size(self) -> int:
        """Return the number of token ids."""

    @property
    def sketch(self) -> str:
        """Return a short digest that identifies the tokenizer."""

    def prompt_text(self, ids: Ids) -> str:
        """Decode a prompt's ids."""

    def reply_pieces(self, ids: Ids, *, continues_text: bool) -> list[str | None]:
        """Return the text that each token of a reply adds: None for a part of a character, "" for a special token."""


GetVocabulary = Callable[[], Vocabulary]  # called only for data with token ids


def require_whole_prompts(prompts: Corpus) -> None:
    """Refuse prompts that have any spans other than the messages of chats."""
    other_tables = sorted(set(prompts.spans) - {TURNS})
    if other_tables:
        raise ActstoreError(f"Prompts must be whole texts or chats, without {other_tables[0].replace('_', ' ')}.")


def announce_begun_replies(prompts: Corpus) -> None:
    """Say how many chats end with the assistant's message, which a reply or an answer will then continue.

    A chat that ends with a tool call is refused, since it is the tool that speaks next.
    """
    if TURNS not in prompts.spans:
        return
    last_turns = _last_turns(prompts)
    if "part" in last_turns and last_turns["part"].eq("tool_call").any():
        text = last_turns["text"][last_turns["part"] == "tool_call"].iloc[0]
        raise ActstoreError(f"Chat {text} ends with a tool call, so it awaits that tool's result and not a reply.")
    n_begun = last_turns["role"].eq("assistant").sum()
    if n_begun:
        notify(f"{n_begun:,} chats end with the assistant's message, which is taken as begun, and is continued.")


def with_replies(
    prompts: Corpus, prompt_ids: Sequence[Ids], reply_ids: Sequence[Ids], vocabulary: Vocabulary
) -> Corpus:
    """Append each decoded reply to its prompt, and record the token ids of both.

    A reply continues a plain text, or a chat's last message if that is the assistant's. Otherwise it becomes the
    assistant's next message. A prompt whose ids are empty is later tokenised as usual.
    """
    require_whole_prompts(prompts)
    opens_message = np.zeros(len(prompts.texts), bool)
    if TURNS in prompts.spans:
        opens_message = _last_turns(prompts)["role"].ne("assistant").to_numpy()
    builder = CorpusBuilder()
    for prompt, opens, ids_of_prompt, ids_of_reply in zip(
        prompts.texts["text"], opens_message, prompt_ids, reply_ids, strict=True
    ):
        before_reply = prompt + BETWEEN_MESSAGES if opens else prompt
        pieces = vocabulary.reply_pieces(ids_of_reply, continues_text=not opens)
        text = before_reply + "".join(piece for piece in pieces if piece)
        builder.add(text)
        marks = {_BEGUN: "yes"} if TURNS in prompts.spans and not opens else {}
        builder.add_span(
            TOKEN_IDS,
            (len(before_reply), len(text)),
            prompt=_format_ids(ids_of_prompt),
            reply=_format_ids(ids_of_reply),
            tokenizer=vocabulary.sketch,
            **marks,
        )
    corpus = builder.build(prompts.name)

    spans = dict(corpus.spans)
    if TURNS in prompts.spans:
        replies = spans[TOKEN_IDS]
        earlier_turns = _with_last_turns_ending_at(prompts.spans[TURNS], replies["end"].to_numpy(), ~opens_message)
        new_turns = span_table(replies.loc[opens_message, ["text", "start", "end"]].assign(role="assistant"))
        spans[TURNS] = stack_tables([earlier_turns, new_turns]).sort_values("text", kind="stable", ignore_index=True)
    texts = with_columns(prompts.texts, {"text": corpus.texts["text"]})
    return Corpus(prompts.name, texts, corpus.words, spans)


def numbers_of_reply_turns(chats: Corpus) -> np.ndarray:
    """Return, for each chat, the number of the assistant's message that ends it, or else that would follow it."""
    turns = chats.spans[TURNS]
    # A message has one row with an empty `part`, and further rows for its reasoning and tool calls.
    text_of_message = turns["text"][turns["part"] == ""] if "part" in turns else turns["text"]
    n_messages = np.bincount(text_of_message)
    return np.where(_last_turns(chats)["role"] == "assistant", n_messages - 1, n_messages)


def replies_open_messages(corpus: Corpus) -> np.ndarray:
    """Tell for each reply whether it is a message of its own, and does not go on from a text or a begun message."""
    replies = corpus.spans[TOKEN_IDS]
    if _BEGUN in replies:
        return replies[_BEGUN].eq("").to_numpy()
    return np.full(len(replies), TURNS in corpus.spans)


def prompts_of(corpus: Corpus) -> Corpus:
    """Undo `with_replies`: return a corpus of the prompts alone, without words or labels."""
    spans = {}
    if TURNS in corpus.spans:
        opens_message = replies_open_messages(corpus)
        reply_starts = corpus.spans[TOKEN_IDS]["start"].to_numpy()
        turns = _with_last_turns_ending_at(corpus.spans[TURNS], reply_starts, ~opens_message)
        is_last = ~turns["text"].duplicated(keep="last")
        spans[TURNS] = turns[~(is_last & opens_message[turns["text"]])]
    texts = pd.DataFrame({"text": prompt_and_reply(corpus)["prompt"]})
    return replace(corpus, texts=texts, words=corpus.words.iloc[:0], spans=spans)


def prompt_and_reply(corpus: Corpus) -> dict[str, list[str]]:
    """Cut each text where its reply starts, and return the two halves as the columns `prompt` and `reply`."""
    texts = corpus.texts["text"].tolist()
    reply_starts = corpus.spans[TOKEN_IDS]["start"].to_numpy()
    prompt_ends = reply_starts - np.where(replies_open_messages(corpus), len(BETWEEN_MESSAGES), 0)
    return {
        "prompt": [text[:end] for text, end in zip(texts, prompt_ends, strict=True)],
        "reply": [text[start:] for text, start in zip(texts, reply_starts, strict=True)],
    }


def _last_turns(corpus: Corpus) -> pd.DataFrame:
    """Return the last row of `TURNS` of each chat."""
    return corpus.spans[TURNS].drop_duplicates("text", keep="last")


def _with_last_turns_ending_at(turns: pd.DataFrame, ends: np.ndarray, chosen: np.ndarray) -> pd.DataFrame:
    """Move the end of the last row of each `chosen` chat. `ends` and `chosen` have an entry for each chat."""
    texts = turns["text"].to_numpy()
    is_moved = chosen[texts] & ~turns["text"].duplicated(keep="last").to_numpy()
    return turns.assign(end=np.where(is_moved, ends[texts], turns["end"]).astype(np.int32))


def _format_ids(ids: Ids) -> str:
    """Write token ids as the table `TOKEN_IDS` keeps them, with spaces between."""
    return " ".join(map(str, ids))


def parse_ids(spelt: str) -> list[int]:
    """Read token ids from a cell of the table `TOKEN_IDS`."""
    return list(map(int, spelt.split()))


def stable_id(letter: str, *content: Any) -> str:
    """Return `letter` and 16 hex digits of the content's hash. The letter stops a spreadsheet from reading a number."""
    return letter + hashlib.sha256(repr(content).encode()).hexdigest()[:16]
