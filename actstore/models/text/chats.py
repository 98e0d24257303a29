"""Renders chats with a model's own template, and finds each message in the result."""

import os
import re
from collections.abc import Iterator
from datetime import date
from difflib import SequenceMatcher
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from actstore.messages import ActstoreError
from actstore.models.text.rendering import Pieces, Rendering, string_starts

_PLACEHOLDER = "\U000f0000\U000f0001"  # private use, so that no template or message has it
_TODAY = date(2024, 7, 26)  # templates that print the date would otherwise give other tokens every day
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_Messages = list[dict[str, str]]


def render_chats(
    tokenizer: Any, texts: list[str], words: pd.DataFrame, turns: pd.DataFrame, first_text: int
) -> Rendering:
    """`words.text` and `turns.text` count from the first of `texts`, which is `first_text` in the corpus."""
    strings, regions, pieces, offset = [], [], [], 0
    for text, of_chat in turns.groupby("text"):
        ranges = list(zip(of_chat["start"].tolist(), of_chat["end"].tolist(), strict=True))
        messages = [
            {"role": role, "content": texts[text][start:end]}
            for role, (start, end) in zip(of_chat["role"], ranges, strict=True)
        ]
        try:
            string = _apply(tokenizer, messages)
            found = [_region_of(tokenizer, messages, turn, string) for turn in range(len(messages))]
        except jinja2.TemplateError as error:
            raise ActstoreError(f"The model's chat template refuses chat {first_text + text}: {error}") from error
        for turn, (message, (start, end)) in enumerate(zip(messages, found, strict=True)):
            if start < end:
                regions.append((offset + start, offset + end, message["role"], turn, turn == len(messages) - 1))
                matches = _matches(string[start:end], message["content"])
                pieces += [(offset + start + at, size, text, ranges[turn][0] + source) for at, source, size in matches]
        strings.append(string)
        offset += len(string)
    place, size, piece_text, source = np.array(pieces, np.int64).reshape(-1, 4).T
    if np.any(np.diff(place) <= 0):
        raise ActstoreError("The model's chat template puts messages in another order, so they cannot be aligned.")
    text_starts = string_starts(texts)
    backwards = Pieces(text_starts[piece_text] + source, text_starts[piece_text] + source + size, place, place + size)
    word_start, word_end = backwards.to_corpus(
        *(text_starts[words["text"]] + words[name].to_numpy() for name in ("start", "end"))
    )
    messages_table = pd.DataFrame(regions, columns=["start", "end", "role", "turn", "last_turn"])
    return Rendering(strings, word_start, word_end, Pieces(place, place + size, source, source + size), messages_table)


def _apply(tokenizer: Any, messages: _Messages) -> str:
    awaits_answer = messages[-1]["role"] != "assistant"
    if tokenizer.chat_template:
        template = _CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template())
        options = {"chat_template": template, "add_generation_prompt": awaits_answer}
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    lines = [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
    return "\n\n".join([*lines, "Assistant:"] if awaits_answer else lines)


def _region_of(tokenizer: Any, messages: _Messages, turn: int, string: str) -> tuple[int, int]:
    """What changes when only this message does. No search for its text, which the template's own words could match."""
    other = _apply(tokenizer, [*messages[:turn], {**messages[turn], "content": _PLACEHOLDER}, *messages[turn + 1 :]])
    before, _, after = other.partition(_PLACEHOLDER)
    start = len(before) if string.startswith(before) else _shared_length(string, before)
    rest = string[start:]
    return start, len(string) - (len(after) if rest.endswith(after) else _shared_length(rest[::-1], after[::-1]))


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _matches(region: str, content: str) -> Iterator[tuple[int, int, int]]:
    """Where stretches of a message are in its region and in itself, and how long. Templates trim and drop parts."""
    if content.endswith(region) or region in (content.strip(), content.rstrip()):
        yield 0, content.rindex(region), len(region)
        return
    shown, written = (list(re.finditer(r"\S+", string)) for string in (region, content))
    matcher = SequenceMatcher(None, [word[0] for word in shown], [word[0] for word in written], autojunk=False)
    for first, source, count in matcher.get_matching_blocks():
        for word, original in zip(shown[first : first + count], written[source:], strict=False):
            yield word.start(), original.start(), len(word[0])


def label_tokens(tokens: pd.DataFrame, messages: pd.DataFrame, roles: list[str]) -> pd.DataFrame:
    """With `role`, `turn` and `last_turn`. The template's own tokens have no role, and turn -1."""
    start, end = tokens["start"].to_numpy(), tokens["end"].to_numpy()
    blank = pd.DataFrame([(np.iinfo(np.int64).max, np.iinfo(np.int64).max, "", -1, False)], columns=messages.columns)
    table = pd.concat([messages, blank], ignore_index=True) if len(messages) else blank
    rows = np.searchsorted(table["end"], start, side="right")
    # Some tokenizers give a space no width. Inside a message it still belongs to it.
    rows[(table["start"].to_numpy()[rows] >= end) | tokens["special"].to_numpy()] = len(table) - 1
    of_token = table.iloc[rows]
    role = pd.Categorical(of_token["role"], ["", *roles])
    return tokens.assign(
        role=role, turn=of_token["turn"].to_numpy(np.int32), last_turn=of_token["last_turn"].to_numpy(bool)
    )
