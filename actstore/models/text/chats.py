"""Renders a corpus's chats, and labels each token with the message and the part of it that it belongs to."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, first_line, notify
from actstore.models.text.rendering import Pieces, Rendering, string_starts
from actstore.models.text.templates import Chat, Template

MESSAGE_PARTS = ["", "content", "reasoning", "tool_call"]
INLINE_REASONING = re.compile(r"\s*(?:<think>)?.*?</think>", re.DOTALL)
_REGION_COLUMNS = ["start", "end", "role", "turn", "last_turn", "message_part"]


class _Span(NamedTuple):
    """One part of one message, in the corpus's text."""

    turn: int
    part: str
    start: int
    end: int


def render_chats(
    tokenizer: Any, texts: list[str], words: pd.DataFrame, turns: pd.DataFrame, first_text: int
) -> Rendering:
    """`words.text` and `turns.text` count from the first of `texts`, which is `first_text` in the corpus."""
    template, left_out = Template(tokenizer), Counter[str]()
    regions: list[tuple[Any, ...]] = []
    strings, pieces, offset = [], [], 0
    for text, of_chat in turns.groupby("text"):
        chat, spans = _chat_of(texts[text], of_chat)
        try:
            string = template.apply(chat)
            found = [template.region_of(chat, span.turn, span.part, string) for span in spans]
        except Exception as error:  # a template fails as any Python expression in it does
            cause = first_line(error)
            raise ActstoreError(f"The model's chat template refuses chat {first_text + text}: {cause}") from error
        reached = 0
        for span, (start, end) in zip(spans, found, strict=True):
            if start >= end:
                left_out[span.part] += 1
                continue
            if start < reached and span.part == "content" == regions[-1][-1]:
                raise ActstoreError(
                    "The model's chat template puts messages in another order, so they cannot be aligned."
                )
            written, role = texts[text][span.start : span.end], chat.messages[span.turn]["role"]
            labels = role, span.turn, span.turn == len(chat.messages) - 1
            inline = (
                INLINE_REASONING.match(string, start, end) if (span.part, role) == ("content", "assistant") else None
            )
            if inline:
                regions.append((offset + start, offset + inline.end(), *labels, "reasoning"))
            regions.append((offset + (inline.end() if inline else start), offset + end, *labels, span.part))
            if start >= reached:  # the words of a part that the template has moved forward get no tokens
                matches = _matches(string[start:end], written, span.part)
                pieces += [(offset + start + at, size, text, span.start + source) for at, source, size in matches]
                reached = end
        strings.append(string)
        offset += len(string)
    for part in left_out.keys() - {"content"}:
        notify(f"The model's chat template leaves out the {part.replace('_', ' ')} of some messages.")
    place, size, piece_text, source = np.array(pieces, np.int64).reshape(-1, 4).T
    text_starts = string_starts(texts)
    backwards = Pieces(text_starts[piece_text] + source, text_starts[piece_text] + source + size, place, place + size)
    word_start, word_end = backwards.to_corpus(
        *(text_starts[words["text"]] + words[name].to_numpy() for name in ("start", "end"))
    )
    messages = pd.DataFrame(sorted(region for region in regions if region[0] < region[1]), columns=_REGION_COLUMNS)
    return Rendering(strings, word_start, word_end, Pieces(place, place + size, source, source + size), messages)


def _chat_of(text: str, rows: pd.DataFrame) -> tuple[Chat, list[_Span]]:
    """The chat as it was given, and its parts that have any text."""
    messages, spans, tools = [], [], None
    for row in rows.to_dict("records"):
        part = row.get("part") or "content"
        if part == "content":
            content = {"role": row["role"], "content": text[row["start"] : row["end"]]}
            messages.append(content | json.loads(row.get("fields") or "{}"))
            tools = json.loads(row["tools"]) if row.get("tools") else tools
        if row["start"] < row["end"]:  # reasoning comes before its message's content
            spans.append(
                _Span(len(messages) if part == "reasoning" else len(messages) - 1, part, row["start"], row["end"])
            )
    return Chat(messages, tools), spans


def _matches(region: str, content: str, part: str) -> Iterator[tuple[int, int, int]]:
    """Where stretches of a part are in its region and in itself, and how long. Templates trim, drop and respell."""
    if content.endswith(region) or region in (content.strip(), content.rstrip()):
        yield 0, content.rindex(region), len(region)
        return
    shown, written = (
        list(re.finditer(r"\w+" if part == "tool_call" else r"\S+", string)) for string in (region, content)
    )
    matcher = SequenceMatcher(None, [word[0] for word in shown], [word[0] for word in written], autojunk=False)
    for first, source, count in matcher.get_matching_blocks():
        for word, original in zip(shown[first : first + count], written[source:], strict=False):
            yield word.start(), original.start(), len(word[0])


def label_tokens(tokens: pd.DataFrame, messages: pd.DataFrame, roles: list[str]) -> pd.DataFrame:
    """With `role`, `turn`, `last_turn` and `message_part`. The template's own tokens have no role, and turn -1."""
    start, end, nowhere = tokens["start"].to_numpy(), tokens["end"].to_numpy(), np.iinfo(np.int64).max
    blank = pd.DataFrame([(nowhere, nowhere, "", -1, False, "")], columns=messages.columns)
    table = pd.concat([messages, blank], ignore_index=True) if len(messages) else blank
    rows = np.searchsorted(table["end"], start, side="right")
    # Some tokenizers give a space no width. Inside a message it still belongs to it.
    rows[(table["start"].to_numpy()[rows] >= end) | tokens["special"].to_numpy()] = len(table) - 1
    of_token = table.iloc[rows]
    return tokens.assign(
        role=pd.Categorical(of_token["role"], ["", *roles]),
        turn=of_token["turn"].to_numpy(np.int32),
        last_turn=of_token["last_turn"].to_numpy(bool),
        message_part=pd.Categorical(of_token["message_part"], MESSAGE_PARTS),
    )
