"""Texts that are a prompt and a model's reply, with the very token ids that it read and wrote."""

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
    """A model's, since a corpus knows none."""

    @property
    def size(self) -> int: ...

    @property
    def sketch(self) -> str: ...

    def prompt_text(self, ids: Ids) -> str: ...

    def reply_pieces(self, ids: Ids, *, continues_text: bool) -> list[str | None]:
        """What each token adds to the text. None for a part of a character, and nothing for a special token."""


GetVocabulary = Callable[[], Vocabulary]  # called only for data with token ids


def require_whole_prompts(prompts: Corpus) -> None:
    if others := sorted(set(prompts.spans) - {TURNS}):
        raise ActstoreError(f"Prompts must be whole texts or chats, without {others[0].replace('_', ' ')}.")


def with_replies(
    prompts: Corpus, prompt_ids: Sequence[Ids], reply_ids: Sequence[Ids], vocabulary: Vocabulary
) -> Corpus:
    """A reply continues a text, or is a chat's further message. A prompt without ids is tokenised as usual."""
    require_whole_prompts(prompts)
    are_chats, builder = TURNS in prompts.spans, CorpusBuilder()
    for text, of_prompt, of_reply in zip(prompts.texts["text"], prompt_ids, reply_ids, strict=True):
        opening = text + BETWEEN_MESSAGES if are_chats else text
        whole = opening + "".join(filter(None, vocabulary.reply_pieces(of_reply, continues_text=not are_chats)))
        builder.add(whole)
        ids = {"prompt": spell_ids(of_prompt), "reply": spell_ids(of_reply), "tokenizer": vocabulary.sketch}
        builder.add_span(TOKEN_IDS, (len(opening), len(whole)), **ids)
    corpus = builder.build(prompts.name)
    spans = dict(corpus.spans)
    if are_chats:
        answers = span_table(spans[TOKEN_IDS][["text", "start", "end"]].assign(role="assistant"))
        turns = stack_tables([prompts.spans[TURNS], answers])
        spans[TURNS] = turns.sort_values("text", kind="stable", ignore_index=True)
    return Corpus(prompts.name, with_columns(prompts.texts, {"text": corpus.texts["text"]}), corpus.words, spans)


def prompts_of(corpus: Corpus) -> Corpus:
    """As they were before `with_replies`, but without words."""
    spans = {}
    if TURNS in corpus.spans:
        spans[TURNS] = corpus.spans[TURNS][corpus.spans[TURNS]["text"].duplicated(keep="last")]
    texts = pd.DataFrame({"text": prompt_and_reply(corpus)["prompt"]})
    return replace(corpus, texts=texts, words=corpus.words.iloc[:0], spans=spans)


def prompt_and_reply(corpus: Corpus) -> dict[str, list[str]]:
    places = list(zip(corpus.texts["text"], corpus.spans[TOKEN_IDS]["start"], strict=True))
    between = len(BETWEEN_MESSAGES) if TURNS in corpus.spans else 0
    return {"prompt": [text[: n - between] for text, n in places], "reply": [text[n:] for text, n in places]}


def spell_ids(ids: Ids) -> str:
    return " ".join(map(str, ids))


def parse_ids(spelt: str) -> list[int]:
    return list(map(int, spelt.split()))


def stable_id(letter: str, *content: Any) -> str:
    """It starts with a letter, so that no spreadsheet takes it for a number."""
    return letter + hashlib.sha256(repr(content).encode()).hexdigest()[:16]
