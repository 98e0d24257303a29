"""Builds corpora in which each text is a prompt and a model's reply, and takes them apart again.

Such a corpus keeps the exact token ids that the model read and wrote, in the span table `TOKEN_IDS`, because
tokenising the decoded text might give others.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import pandas as pd

from actstore.corpus.builder import CorpusBuilder, span_table
from actstore.corpus.formats.chats import BETWEEN_MESSAGES
from actstore.corpus.tables import TOKEN_IDS, TURNS, Corpus, stack_tables, with_columns
from actstore.messages import ActstoreError

Ids = Sequence[int]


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


def with_replies(
    prompts: Corpus, prompt_ids: Sequence[Ids], reply_ids: Sequence[Ids], vocabulary: Vocabulary
) -> Corpus:
    """Append each decoded reply to its prompt, and record the token ids of both.

    A reply continues a plain text, or becomes the assistant's next message in a chat. A prompt whose ids are empty
    is later tokenised as usual.
    """
    require_whole_prompts(prompts)
    are_chats = TURNS in prompts.spans
    builder = CorpusBuilder()
    for prompt, ids_of_prompt, ids_of_reply in zip(prompts.texts["text"], prompt_ids, reply_ids, strict=True):
        before_reply = prompt + BETWEEN_MESSAGES if are_chats else prompt
        pieces = vocabulary.reply_pieces(ids_of_reply, continues_text=not are_chats)
        text = before_reply + "".join(piece for piece in pieces if piece)
        builder.add(text)
        builder.add_span(
            TOKEN_IDS,
            (len(before_reply), len(text)),
            prompt=_format_ids(ids_of_prompt),
            reply=_format_ids(ids_of_reply),
            tokenizer=vocabulary.sketch,
        )
    corpus = builder.build(prompts.name)

    spans = dict(corpus.spans)
    if are_chats:
        reply_turns = span_table(spans[TOKEN_IDS][["text", "start", "end"]].assign(role="assistant"))
        turns = stack_tables([prompts.spans[TURNS], reply_turns])
        spans[TURNS] = turns.sort_values("text", kind="stable", ignore_index=True)
    texts = with_columns(prompts.texts, {"text": corpus.texts["text"]})
    return Corpus(prompts.name, texts, corpus.words, spans)


def prompts_of(corpus: Corpus) -> Corpus:
    """Undo `with_replies`: return a corpus of the prompts alone, without words or labels."""
    spans = {}
    if TURNS in corpus.spans:
        turns = corpus.spans[TURNS]
        is_before_reply = turns["text"].duplicated(keep="last")
        spans[TURNS] = turns[is_before_reply]
    texts = pd.DataFrame({"text": prompt_and_reply(corpus)["prompt"]})
    return replace(corpus, texts=texts, words=corpus.words.iloc[:0], spans=spans)


def prompt_and_reply(corpus: Corpus) -> dict[str, list[str]]:
    """Cut each text where its reply starts, and return the two halves as the columns `prompt` and `reply`."""
    texts_and_starts = list(zip(corpus.texts["text"], corpus.spans[TOKEN_IDS]["start"], strict=True))
    gap = len(BETWEEN_MESSAGES) if TURNS in corpus.spans else 0
    return {
        "prompt": [text[: start - gap] for text, start in texts_and_starts],
        "reply": [text[start:] for text, start in texts_and_starts],
    }


def _format_ids(ids: Ids) -> str:
    """Write token ids as the table `TOKEN_IDS` keeps them, with spaces between."""
    return " ".join(map(str, ids))


def parse_ids(spelt: str) -> list[int]:
    """Read token ids from a cell of the table `TOKEN_IDS`."""
    return list(map(int, spelt.split()))


def stable_id(letter: str, *content: Any) -> str:
    """Return `letter` and 16 hex digits of the content's hash. The letter stops a spreadsheet from reading a number."""
    return letter + hashlib.sha256(repr(content).encode()).hexdigest()[:16]
