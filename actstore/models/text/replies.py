"""Reads a corpus that gives its own token ids as exactly those, and finds the characters that each stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import pandas as pd
from tokenizers.decoders import DecodeStream

from actstore.corpus.alignment import Alignment
from actstore.corpus.replies import Ids, parse_ids, prompts_of
from actstore.corpus.tables import GENERATED, TOKEN_IDS, TURNS, Corpus, stack_tables
from actstore.messages import ActstoreError, notify
from actstore.models.text.chats import INLINE_REASONING, MESSAGE_PARTS
from actstore.models.text.rendering import string_starts
from actstore.models.text.tokenising import align_words, special_ids

_OUTSIDE_MESSAGES = {"start": 0, "end": 0, "role": "", "turn": -1, "message_part": ""}


@dataclass(frozen=True)
class TokenVocabulary:
    tokenizer: Any
    size: int
    sketch: str

    def prompt_text(self, ids: Ids) -> str:
        return _storable(self.tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens=False))

    def reply_pieces(self, ids: Ids, *, continues_text: bool) -> list[str | None]:
        stream, tokenizer = DecodeStream(skip_special_tokens=True), self.tokenizer.backend_tokenizer
        if continues_text:  # some decoders drop the space that a text starts with
            stream.step(tokenizer, tokenizer.encode("a", add_special_tokens=False).ids[-1])
        pieces = [stream.step(tokenizer, id) for id in ids]
        return [piece and _storable(piece) for piece in pieces]


def align_replies(
    corpus: Corpus, vocabulary: TokenVocabulary, tokenise: Callable[[Corpus], Alignment], leading: int | None
) -> Alignment:
    given = corpus.spans[TOKEN_IDS]
    if given["tokenizer"].ne(vocabulary.sketch).any():
        notify("The corpus has the token ids of another tokenizer, so this model reads their text.")
        alignment = tokenise(corpus)
        tokens = alignment.tokens
        in_reply = tokens["end"] > given["start"].to_numpy()[tokens["text"]]
        return Alignment(tokens.assign(**{GENERATED: in_reply}), alignment.words)
    specials = special_ids(vocabulary.tokenizer)
    prompts = _as_given(tokenise(prompts_of(corpus)).tokens, corpus, specials)
    if leading is not None and prompts.drop_duplicates("text")["token_id"].ne(leading).any():
        raise ActstoreError("Token ids are read as they are, and these do not start with a BOS. Leave out --bos.")
    replies = _reply_tokens(corpus, vocabulary, specials)
    if TURNS in corpus.spans:
        prompts, replies = prompts.assign(last_turn=False), _in_last_message(corpus, replies)
    tokens = stack_tables([prompts.assign(**{GENERATED: False}), replies.assign(**{GENERATED: True})])
    tokens = tokens.astype(prompts.dtypes[lambda kinds: kinds != "category"])
    tokens = tokens.sort_values("text", kind="stable", ignore_index=True)
    tokens["position"] = tokens.groupby("text").cumcount().astype(np.int32)
    starts, words = string_starts(corpus.texts["text"].tolist()), corpus.words
    of_tokens, of_words = ([starts[t["text"]] + t[end].to_numpy() for end in ("start", "end")] for t in (tokens, words))
    return Alignment(tokens, align_words(*of_tokens, *of_words))


def _as_given(usual: pd.DataFrame, corpus: Corpus, specials: list[int]) -> pd.DataFrame:
    """The prompts' tokens. Ids that are not the usual ones take the characters of those that they stand in for."""
    tables, n_changed = [], 0
    bounds = np.searchsorted(usual["text"], np.arange(len(corpus.texts) + 1))
    usual_ids, is_kept = usual["token_id"].to_numpy(), np.ones(len(usual), bool)
    for text, spelt in enumerate(corpus.spans[TOKEN_IDS]["prompt"]):
        rows, ids = slice(*bounds[text : text + 2]), parse_ids(spelt)
        if ids and ids != usual_ids[rows].tolist():
            tables.append(_matched(usual[rows], ids, specials, corpus.first_text + text).assign(text=text))
            is_kept[rows], n_changed = False, n_changed + 1
    if n_changed:
        notify(
            f"The ids of {n_changed:,} prompts are not those that this model would make of their text, and are kept."
        )
    return pd.concat([usual[is_kept], *(table.astype(usual.dtypes) for table in tables)], ignore_index=True)


def _matched(usual: pd.DataFrame, ids: list[int], specials: list[int], text: int) -> pd.DataFrame:
    rows, records, found = usual.to_dict("records"), [], 0
    blank = {**rows[0], **{name: value for name, value in _OUTSIDE_MESSAGES.items() if name in usual}}
    for kind, first, stop, start, end in SequenceMatcher(None, usual["token_id"].tolist(), ids, False).get_opcodes():
        covering = [row for row in rows[first:stop] if row["start"] < row["end"]]
        if kind == "equal":
            records += rows[first:stop]
            found += len(covering)
            continue
        spanning = {**covering[0], "end": covering[-1]["end"]} if covering else blank
        records += [
            {**(blank if id in specials else spanning), "token_id": id, "special": id in specials}
            for id in ids[start:end]
        ]
    if 2 * found < (usual["start"] < usual["end"]).sum() - 1:
        raise ActstoreError(f"The prompt ids of text {text} do not spell that prompt with this model's tokenizer.")
    return pd.DataFrame(records)


def _reply_tokens(corpus: Corpus, vocabulary: TokenVocabulary, specials: list[int]) -> pd.DataFrame:
    rows, given = [], corpus.spans[TOKEN_IDS]
    for text, (spelt, reached) in enumerate(zip(given["reply"], given["start"].tolist(), strict=True)):
        ids = parse_ids(spelt)
        waiting: list[list[int]] = []
        for id, piece in zip(ids, vocabulary.reply_pieces(ids, continues_text=TURNS not in corpus.spans), strict=True):
            rows.append([text, id, 0, 0])
            waiting += [] if id in specials else rows[-1:]
            if piece:  # the tokens that make one character share it
                for row in waiting:
                    row[2:] = reached, reached + len(piece)
                waiting, reached = [], reached + len(piece)
    tokens = pd.DataFrame(np.array(rows, np.int32).reshape(-1, 4), columns=["text", "token_id", "start", "end"])
    return tokens.assign(position=0, special=tokens["token_id"].isin(specials))


def _in_last_message(corpus: Corpus, replies: pd.DataFrame) -> pd.DataFrame:
    turns, starts = corpus.spans[TURNS], corpus.spans[TOKEN_IDS]["start"]
    n_messages = np.bincount(turns["text"][turns["part"] == ""] if "part" in turns else turns["text"])
    matches = (INLINE_REASONING.match(text, start) for text, start in zip(corpus.texts["text"], starts, strict=True))
    reasons_until = np.array([match.end() if match else 0 for match in matches])[replies["text"]]
    inside, is_reasoning = ~replies["special"], replies["end"].between(1, reasons_until)
    return replies.assign(
        role=pd.Categorical(np.where(inside, "assistant", ""), ["", "assistant"]),
        turn=np.where(inside, n_messages[replies["text"]] - 1, -1),
        last_turn=inside,
        message_part=pd.Categorical(np.select([~inside, is_reasoning], ["", "reasoning"], "content"), MESSAGE_PARTS),
    )


def _storable(text: str) -> str:
    return text.replace("\0", "\ufffd")
