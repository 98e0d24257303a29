"""Tokenises a corpus, and aligns tokens with words by character offsets."""

from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import PAIRS, TURNS, Corpus
from actstore.groups import blocks
from actstore.messages import ActstoreError, notify
from actstore.models.text.chats import label_tokens, render_chats
from actstore.models.text.rendering import Rendering, render, string_starts

_TEXTS_AT_ONCE = 2000


def leading_token(tokenizer: Any, config: Any, bos: bool) -> int | None:
    """The token that every text must start with, if any."""
    if config.model_type == "gpt2" and tokenizer.cls_token == "[CLS]":
        return int(tokenizer.cls_token_id)  # Goldfish was trained on sequences that start with it
    if not bos:
        return None
    first = tokenizer("a")["input_ids"][0]
    candidates = [
        first if first in tokenizer.all_special_ids and first != tokenizer.unk_token_id else None,
        tokenizer.bos_token_id,
        getattr(config, "bos_token_id", None),
        tokenizer.eos_token_id,
    ]
    if all(candidate is None for candidate in candidates):
        raise ActstoreError("This tokenizer has no beginning- or end-of-sequence token for --bos to add.")
    return int(next(candidate for candidate in candidates if candidate is not None))


def tokenise(corpus: Corpus, tokenizer: Any, spacing: str, leading: int | None) -> Alignment:
    if not getattr(tokenizer, "is_fast", False):
        raise ActstoreError("This tokenizer gives no character offsets. Use a model that has a tokenizer.json.")
    specials, turns = special_ids(tokenizer), corpus.spans.get(TURNS)
    templated = turns is not None and bool(tokenizer.chat_template)
    if {TURNS, PAIRS} & set(corpus.spans) and spacing != "natural":
        raise ActstoreError("Chats and pairs of sentences are read as they are written. Leave out --spacing words.")
    if turns is not None and not templated:
        notify(
            "This tokenizer has no chat template, so chats are written as `User: ...` and `Assistant: ...` paragraphs."
        )
    token_tables, word_tables, n_tokens = [], [], 0
    for block in blocks(len(corpus.texts), _TEXTS_AT_ONCE):
        texts, words = corpus.texts["text"].iloc[block].tolist(), _rows_in(corpus.words, block)
        if turns is None:
            rendering = render(texts, words, spacing)
        else:
            rendering = render_chats(tokenizer, texts, words, _rows_in(turns, block), corpus.first_text + block.start)
        pairs = _rows_in(corpus.spans[PAIRS], block) if PAIRS in corpus.spans else None
        tokens = _encode(tokenizer, rendering, pairs, leading, specials, add_special_tokens=not templated)
        tokens["text"] += block.start
        _check_offsets(tokenizer, tokens, corpus)
        ranges = tokens["start"].to_numpy(), tokens["end"].to_numpy()
        word_tables.append(align_words(*ranges, rendering.word_start, rendering.word_end) + n_tokens)
        if turns is not None:
            tokens = label_tokens(tokens, rendering.messages, sorted(turns["role"].unique()))
        start, end = rendering.pieces.to_corpus(*ranges)
        token_tables.append(tokens.assign(start=start.astype(np.int32), end=end.astype(np.int32)))
        n_tokens += len(tokens)
    return Alignment(pd.concat(token_tables, ignore_index=True), pd.concat(word_tables, ignore_index=True))


def _rows_in(table: pd.DataFrame, texts: slice) -> pd.DataFrame:
    """The rows of some texts, with `text` counting from the first of those."""
    rows = table.iloc[slice(*np.searchsorted(table["text"].to_numpy(), np.array([texts.start, texts.stop], np.int32)))]
    return rows.assign(text=rows["text"] - texts.start)


def special_ids(tokenizer: Any) -> list[int]:
    """Special by what they are, wherever they stand. An unknown token stands for real text, so it is not."""
    ids = {*tokenizer.all_special_ids, *(id for id, token in tokenizer.added_tokens_decoder.items() if token.special)}
    if tokenizer.unk_token_id not in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        ids.discard(tokenizer.unk_token_id)
    return sorted(ids)


def _encode(
    tokenizer: Any,
    rendering: Rendering,
    pairs: pd.DataFrame | None,
    leading: int | None,
    specials: list[int],
    add_special_tokens: bool,
) -> pd.DataFrame:
    """A row per token, with `start` and `end` in the rendering's offsets. Special tokens cover nothing."""
    sentences = [rendering.strings]
    if pairs is not None:
        sentences = [
            [
                string[first:stop]
                for string, first, stop in zip(rendering.strings, pairs[start], pairs[end], strict=True)
            ]
            for start, end in (("start", "end"), ("start2", "end2"))
        ]
    encoded = tokenizer(
        *sentences,
        add_special_tokens=add_special_tokens,
        return_offsets_mapping=True,
        return_attention_mask=False,
        return_token_type_ids=pairs is not None,
        padding=False,
        truncation=False,
        verbose=False,
    )
    all_ids, all_offsets = encoded["input_ids"], encoded["offset_mapping"]
    if pairs is not None:
        _join_offsets(encoded, pairs["start2"].tolist())
    for ids, offsets in zip(all_ids, all_offsets, strict=True):
        if len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id and offsets[0] == (0, 0):
            del ids[0], offsets[0]  # the text already spells the BOS that the tokenizer adds
        if leading is not None and ids[:1] != [leading]:
            ids.insert(0, leading)
            offsets.insert(0, (0, 0))

    lengths = np.array([len(ids) for ids in all_ids])
    text = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    token_id = np.fromiter(chain.from_iterable(all_ids), np.int32, len(text))
    special = np.isin(token_id, specials if leading is None else [*specials, leading])
    ranges = np.fromiter(chain.from_iterable(chain.from_iterable(all_offsets)), np.int64, 2 * len(text)).reshape(-1, 2)
    ranges[special] = 0
    ranges += string_starts(rendering.strings)[text, None]
    position = (np.arange(len(text)) - (np.cumsum(lengths) - lengths)[text]).astype(np.int32)
    columns = {"text": text, "position": position, "token_id": token_id, "special": special}
    columns |= {"start": ranges[:, 0], "end": ranges[:, 1]}
    if pairs is not None:  # counted from the end, since only a first token is ever added or dropped
        types = ([0, *of_pair][-length:] for of_pair, length in zip(encoded["token_type_ids"], lengths, strict=True))
        columns["token_type_id"] = np.fromiter(chain.from_iterable(types), np.int32, len(text))
    return pd.DataFrame(columns)


def _join_offsets(encoded: Any, second_starts: list[int]) -> None:
    """A tokenizer counts each sentence of a pair from its own start."""
    for index, (offsets, shift) in enumerate(zip(encoded["offset_mapping"], second_starts, strict=True)):
        sentences = encoded.sequence_ids(index)
        if None not in sentences:
            notify("This tokenizer puts nothing between the sentences of a pair, so the model reads them run together.")
        offsets[:] = [
            (start + shift, end + shift) if sentence == 1 else (start, end)
            for (start, end), sentence in zip(offsets, sentences, strict=True)
        ]


def _check_offsets(tokenizer: Any, tokens: pd.DataFrame, corpus: Corpus) -> None:
    """Wrong offsets would give words their neighbours' vectors."""
    ordinary = tokens[~tokens["special"]]
    empty = ordinary["start"] >= ordinary["end"]
    visible = [id for id in ordinary.loc[empty, "token_id"].unique() if tokenizer.decode([id]).strip()]
    covering = ordinary[~empty]
    backwards = (covering["start"].diff() < 0) | (covering["end"].diff() < 0)
    wrong = pd.concat([ordinary[empty & ordinary["token_id"].isin(visible)], covering[backwards]])
    if len(wrong):
        text, token_id = wrong["text"].iloc[0], wrong["token_id"].iloc[0]
        raise ActstoreError(
            f"The tokenizer gives impossible character offsets for {tokenizer.decode([token_id])!r} in text "
            f"{corpus.first_text + text} ({corpus.texts['text'].iloc[text][:60]!r}), so words cannot be aligned. "
            "Upgrade the tokenizers package, or use a repaired tokenizer.json."
        )


def align_words(start: np.ndarray, end: np.ndarray, word_start: np.ndarray, word_end: np.ndarray) -> pd.DataFrame:
    """Each word's run of overlapping tokens: an empty run where the tokenizer dropped the word."""
    covering = np.flatnonzero(start < end)
    first = np.searchsorted(end[covering], word_start, side="right")
    stop = np.searchsorted(start[covering], word_end, side="left")
    found = first < stop
    runs = np.zeros((len(first), 2), np.int64)
    runs[found, 0], runs[found, 1] = covering[first[found]], covering[stop[found] - 1] + 1
    return pd.DataFrame(runs, columns=["first_token", "stop_token"])
