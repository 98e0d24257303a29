"""Tokenises a corpus, and aligns its tokens with its words by their character offsets."""

from collections.abc import Mapping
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
from actstore.models.text.templates import Template

_TEXTS_AT_ONCE = 2000


def leading_token(tokenizer: Any, config: Any, bos: bool) -> int | None:
    """Return the id of the token that every text must start with, or None. `bos` is the `--bos` setting."""
    if config.model_type == "gpt2" and tokenizer.cls_token == "[CLS]":
        return int(tokenizer.cls_token_id)  # Goldfish was trained on sequences that start with it
    if not bos:
        return None
    first = tokenizer("a")["input_ids"][0]
    if first in tokenizer.all_special_ids and first != tokenizer.unk_token_id:
        return int(first)  # the tokenizer already starts every text with it
    for candidate in (tokenizer.bos_token_id, getattr(config, "bos_token_id", None), tokenizer.eos_token_id):
        if candidate is not None:
            return int(candidate)
    raise ActstoreError("This tokenizer has no beginning- or end-of-sequence token for --bos to add.")


def tokenise(
    corpus: Corpus,
    tokenizer: Any,
    spacing: str,
    leading: int | None,
    *,
    template_options: Mapping[str, Any] | None = None,
    continued: bool = False,
) -> Alignment:
    """Return a corpus's tokens, with their character ranges in its texts, and the run of tokens of each word.

    Chats go through the tokenizer's template first. `leading` is a token id to start every text with, if any.
    `continued` says that a reply or an answer will follow each text. A text then gets no end token, and a chat that
    ends with the assistant's message stops in the middle of that message.
    """
    if not getattr(tokenizer, "is_fast", False):
        raise ActstoreError("This tokenizer gives no character offsets. Use a model that has a tokenizer.json.")
    specials = special_ids(tokenizer)
    turns = corpus.spans.get(TURNS)
    uses_template = turns is not None and bool(tokenizer.chat_template)
    if (TURNS in corpus.spans or PAIRS in corpus.spans) and spacing != "natural":
        raise ActstoreError("Chats and pairs of sentences are read as they are written. Leave out --spacing words.")
    if turns is not None and not uses_template:
        notify(
            "This tokenizer has no chat template, so chats are written as `User: ...` and `Assistant: ...` paragraphs."
        )
    if template_options and turns is None:
        notify("Warning: these texts are not chats, so --template-options changes nothing.")
    template = Template(tokenizer, template_options or {}, continued)
    token_tables = []
    word_tables = []
    n_tokens = 0
    for block in blocks(len(corpus.texts), _TEXTS_AT_ONCE):
        texts = corpus.texts["text"].iloc[block].tolist()
        words = _rows_in(corpus.words, block)
        if turns is None:
            rendering = render(texts, words, spacing)
        else:
            rendering = render_chats(template, texts, words, _rows_in(turns, block), corpus.first_text + block.start)
        pairs = _rows_in(corpus.spans[PAIRS], block) if PAIRS in corpus.spans else None
        tokens = _encode(tokenizer, rendering, pairs, leading, specials, not uses_template, continued)
        tokens["text"] += block.start
        _check_offsets(tokenizer, tokens, corpus)

        rendered_start = tokens["start"].to_numpy()
        rendered_end = tokens["end"].to_numpy()
        word_runs = align_words(rendered_start, rendered_end, rendering.word_start, rendering.word_end)
        word_tables.append(word_runs + n_tokens)
        if turns is not None:
            tokens = label_tokens(tokens, rendering.messages, sorted(turns["role"].unique()))
        start, end = rendering.to_corpus.map_ranges(rendered_start, rendered_end)
        token_tables.append(tokens.assign(start=start.astype(np.int32), end=end.astype(np.int32)))
        n_tokens += len(tokens)
    return Alignment(pd.concat(token_tables, ignore_index=True), pd.concat(word_tables, ignore_index=True))


def _rows_in(table: pd.DataFrame, texts: slice) -> pd.DataFrame:
    """Return the rows that belong to some texts, from a table sorted by `text`, renumbering those texts from 0."""
    first, stop = np.searchsorted(table["text"].to_numpy(), np.array([texts.start, texts.stop], np.int32))
    rows = table.iloc[first:stop]
    return rows.assign(text=rows["text"] - texts.start)


def special_ids(tokenizer: Any) -> list[int]:
    """List the ids that count as special tokens, wherever they stand in a text.

    The unknown token is left out because it stands for real text, unless it is also the BOS or EOS token.
    """
    ids = set(tokenizer.all_special_ids)
    ids.update(token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special)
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
    continued: bool,
) -> pd.DataFrame:
    """Run the tokenizer, and return a row for each token, with `start` and `end` in the rendering's offsets.

    Special tokens get an empty range. If each text is a pair of sentences, `pairs` gives their two ranges.
    """
    if pairs is None:
        sentences = [rendering.strings]
    else:
        sentences = [
            _substrings(rendering.strings, pairs["start"], pairs["end"]),
            _substrings(rendering.strings, pairs["start2"], pairs["end2"]),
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
    if pairs is not None:
        _shift_second_sentences(encoded, pairs["start2"].tolist())
    if continued:
        _drop_end_tokens(encoded)
    all_ids = encoded["input_ids"]
    all_offsets = encoded["offset_mapping"]
    for ids, offsets in zip(all_ids, all_offsets, strict=True):
        if len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id and offsets[0] == (0, 0):
            del ids[0], offsets[0]  # the text already spells the BOS that the tokenizer adds
        if leading is not None and ids[:1] != [leading]:
            ids.insert(0, leading)
            offsets.insert(0, (0, 0))

    lengths = np.array([len(ids) for ids in all_ids])
    text = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    n_tokens = len(text)
    token_id = np.fromiter(chain.from_iterable(all_ids), np.int32, n_tokens)
    special = np.isin(token_id, specials if leading is None else [*specials, leading])
    flat_offsets = chain.from_iterable(chain.from_iterable(all_offsets))
    ranges = np.fromiter(flat_offsets, np.int64, 2 * n_tokens).reshape(-1, 2)
    ranges[special] = 0
    ranges += string_starts(rendering.strings)[text, None]
    first_tokens = np.cumsum(lengths) - lengths
    columns = {
        "text": text,
        "position": (np.arange(n_tokens) - first_tokens[text]).astype(np.int32),
        "token_id": token_id,
        "special": special,
        "start": ranges[:, 0],
        "end": ranges[:, 1],
    }
    if pairs is not None:
        # Types are counted from the end, since only a first token was added or dropped above. An added one gets 0.
        all_types = ([0, *types][-length:] for types, length in zip(encoded["token_type_ids"], lengths, strict=True))
        columns["token_type_id"] = np.fromiter(chain.from_iterable(all_types), np.int32, n_tokens)
    return pd.DataFrame(columns)


def _drop_end_tokens(encoded: Any) -> None:
    """Delete, in place, the special tokens that the tokenizer has put after each text."""
    for index in range(len(encoded["input_ids"])):
        is_from_text = [sentence is not None for sentence in encoded.sequence_ids(index)]
        if any(is_from_text):
            n_kept = len(is_from_text) - is_from_text[::-1].index(True)
            for values in encoded.values():
                del values[index][n_kept:]


def _substrings(strings: list[str], starts: pd.Series, ends: pd.Series) -> list[str]:
    return [string[start:end] for string, start, end in zip(strings, starts, ends, strict=True)]


def _shift_second_sentences(encoded: Any, second_starts: list[int]) -> None:
    """Make the offsets of each pair's second sentence count from the start of the whole text, in place.

    A tokenizer counts each sentence of a pair from its own start.
    """
    for index, (offsets, shift) in enumerate(zip(encoded["offset_mapping"], second_starts, strict=True)):
        sentences = encoded.sequence_ids(index)  # for each token 0 or 1, or None if the tokenizer added it
        if None not in sentences:
            notify("This tokenizer puts nothing between the sentences of a pair, so the model reads them run together.")
        offsets[:] = [
            (start + shift, end + shift) if sentence == 1 else (start, end)
            for (start, end), sentence in zip(offsets, sentences, strict=True)
        ]


def _check_offsets(tokenizer: Any, tokens: pd.DataFrame, corpus: Corpus) -> None:
    """Refuse offsets that run backwards, or that are empty for a token with visible characters.

    Such offsets would give words their neighbours' vectors.
    """
    ordinary = tokens[~tokens["special"]]
    is_empty = ordinary["start"] >= ordinary["end"]
    empty_ids = ordinary.loc[is_empty, "token_id"].unique()
    visible_ids = [token_id for token_id in empty_ids if tokenizer.decode([token_id]).strip()]
    wrongly_empty = ordinary[is_empty & ordinary["token_id"].isin(visible_ids)]
    covering = ordinary[~is_empty]
    runs_backwards = (covering["start"].diff() < 0) | (covering["end"].diff() < 0)
    wrong = pd.concat([wrongly_empty, covering[runs_backwards]])
    if len(wrong):
        text = wrong["text"].iloc[0]
        token_id = wrong["token_id"].iloc[0]
        raise ActstoreError(
            f"The tokenizer gives impossible character offsets for {tokenizer.decode([token_id])!r} in text "
            f"{corpus.first_text + text} ({corpus.texts['text'].iloc[text][:60]!r}), so words cannot be aligned. "
            "Upgrade the tokenizers package, or use a repaired tokenizer.json."
        )


def align_words(start: np.ndarray, end: np.ndarray, word_start: np.ndarray, word_end: np.ndarray) -> pd.DataFrame:
    """Return the run `first_token:stop_token` of tokens that overlap each word, given both their character ranges.

    `start` and `end` are the tokens'. A word that the tokenizer dropped gets the empty run 0:0.
    """
    covering = np.flatnonzero(start < end)  # the tokens that cover any characters
    first = np.searchsorted(end[covering], word_start, side="right")
    stop = np.searchsorted(start[covering], word_end, side="left")
    has_tokens = first < stop
    runs = np.zeros((len(first), 2), np.int64)
    runs[has_tokens, 0] = covering[first[has_tokens]]
    runs[has_tokens, 1] = covering[stop[has_tokens] - 1] + 1
    return pd.DataFrame(runs, columns=["first_token", "stop_token"])
