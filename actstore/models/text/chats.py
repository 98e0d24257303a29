"""Renders a corpus's chats, and labels each token with the message and the part of it that it belongs to.

The corpus keeps a chat as one text, and its `turns` table gives the range of each part of each message: its content,
reasoning or tool calls. The model's template may trim, drop, move or respell those parts. So each is first found in
the rendered string, by `templates.py`, and then matched with the corpus's text here.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np
import pandas as pd

from actstore.corpus.tables import TEMPLATE_OPTIONS
from actstore.messages import ActstoreError, first_line, notify
from actstore.models.text.message_parts import CONTEXT_CHARACTERS, MESSAGE_PARTS, MessagePart, split_message
from actstore.models.text.rendering import OffsetMap, Rendering, string_starts
from actstore.models.text.templates import Chat, Template


class _Part(NamedTuple):
    """One part of one message, and its range in the corpus's text."""

    turn: int  # the message's number in its chat
    kind: str  # one of `MESSAGE_PARTS`
    start: int
    end: int


class _Region(NamedTuple):
    """A range of the rendered strings, and the labels that its tokens get."""

    start: int
    end: int
    role: str
    turn: int
    last_turn: bool
    message_part: str


def render_chats(
    template: Template, texts: list[str], words: pd.DataFrame, turns: pd.DataFrame, first_text: int
) -> Rendering:
    """Render chats with a template, and find their messages and words in the result.

    The `text` columns of `words` and `turns` count from the first of `texts`, which is `first_text` in the corpus.
    """
    strings = []
    regions: list[_Region] = []
    # Runs of characters that were rendered unchanged: (rendered start, length, text, start within that text).
    matches = []
    left_out = set()
    offset = 0  # of this chat's string, when all are laid end to end
    for text, chat_rows in turns.groupby("text"):
        chat, parts = rebuild_chat(texts[text], chat_rows)
        with explaining_refusals(first_text + text):
            chat = template.adapt(chat)
            string = template.apply(chat)
            ranges = [template.locate_part(chat, part.turn, part.kind, string) for part in parts]
        if chat.tools and not template.shows_tools(chat, string):
            left_out.add("the tools of some chats")
        matched_until = 0
        for part, (start, end) in zip(parts, ranges, strict=True):
            if start >= end:
                if texts[text][part.start : part.end].strip():
                    left_out.add(_name_of_part(chat, part))
                continue
            is_moved_forward = start < matched_until
            if is_moved_forward and part.kind == "content" and regions[-1].message_part == "content":
                raise ActstoreError(
                    "The model's chat template puts messages in another order, so they cannot be aligned."
                )
            regions += _regions_of(chat, part, string, start, end, offset)
            if is_moved_forward:  # the words of such a part get no tokens
                continue
            original = texts[text][part.start : part.end]
            if "</think>" in original and "</think>" not in string[start:end]:
                left_out.add("the reasoning of some messages")
            for rendered_at, original_at, length in _matching_runs(string[start:end], original, part.kind):
                matches.append((offset + start + rendered_at, length, text, part.start + original_at))
            matched_until = end
        strings.append(string)
        offset += len(string)
    for name in sorted(left_out):
        notify(f"The model's chat template leaves out {name}.")

    rendered_start, lengths, match_text, corpus_start = np.array(matches, np.int64).reshape(-1, 4).T
    rendered_end = rendered_start + lengths
    to_corpus = OffsetMap(rendered_start, rendered_end, corpus_start, corpus_start + lengths)
    # Words are mapped the other way, which needs corpus offsets that count through all the texts.
    text_starts = string_starts(texts)
    joined_start = text_starts[match_text] + corpus_start
    to_rendered = OffsetMap(joined_start, joined_start + lengths, rendered_start, rendered_end)
    word_shift = text_starts[words["text"]]
    word_start, word_end = to_rendered.map_ranges(
        word_shift + words["start"].to_numpy(), word_shift + words["end"].to_numpy()
    )
    ordered_regions = sorted(region for region in regions if region.start < region.end)
    messages = pd.DataFrame(ordered_regions, columns=list(_Region._fields))
    return Rendering(strings, word_start, word_end, to_corpus, messages)


@contextmanager
def explaining_refusals(text: int) -> Iterator[None]:
    """Turn a template's failure within the block into an error that names the chat's number."""
    try:
        yield
    except ActstoreError:
        raise
    except Exception as error:  # a template fails as any Python expression in it does
        raise ActstoreError(f"The model's chat template refuses chat {text}: {first_line(error)}") from error


def rebuild_chat(text: str, rows: pd.DataFrame) -> tuple[Chat, list[_Part]]:
    """Rebuild a chat as the user gave it, from its text and its rows of `turns`. Also list its non-empty parts."""
    messages = []
    parts = []
    tools = None
    options = {}
    for row in rows.to_dict("records"):
        kind = row.get("part") or "content"
        if kind == "content":
            message = {"role": row["role"], "content": text[row["start"] : row["end"]]}
            further_fields = json.loads(row.get("fields") or "{}")
            blocks = further_fields.get("content", ())
            if "".join(block["text"] for block in blocks) != message["content"]:  # a reply has continued them
                further_fields.pop("content", None)
            messages.append(message | further_fields)
            if row.get(TEMPLATE_OPTIONS):
                options = json.loads(row[TEMPLATE_OPTIONS])
            if row.get("tools"):
                tools = json.loads(row["tools"])
        if row["start"] < row["end"]:
            # Reasoning comes before its message's content, so that message has not been added yet.
            turn = len(messages) if kind == "reasoning" else len(messages) - 1
            parts.append(_Part(turn, kind, row["start"], row["end"]))
    return Chat(messages, tools, options), parts


def _name_of_part(chat: Chat, part: _Part) -> str:
    """Name a kind of part for a notice, such as "the reasoning of some messages"."""
    if part.kind == "content":
        return f"some messages of the role {chat.messages[part.turn]['role']}"
    return f"the {part.kind.replace('_', ' ')} of some messages"


def _regions_of(chat: Chat, part: _Part, string: str, start: int, end: int, offset: int) -> list[_Region]:
    """Label a part that was rendered as `string[start:end]`, where the string itself begins at `offset`.

    That is one region, or several if an assistant's content has reasoning or tool calls within it.
    """
    role = chat.messages[part.turn]["role"]
    is_last = part.turn == len(chat.messages) - 1
    pieces = [MessagePart(0, end - start, part.kind)]
    if part.kind == "content" and role == "assistant":
        pieces = split_message(string[max(start - CONTEXT_CHARACTERS, 0) : start], string[start:end])
    shift = offset + start
    return [_Region(shift + piece.start, shift + piece.end, role, part.turn, is_last, piece.kind) for piece in pieces]


def _matching_runs(rendered: str, original: str, kind: str) -> Iterator[tuple[int, int, int]]:
    """Yield (start in `rendered`, start in `original`, length) for each run of characters that the template kept.

    If it only trimmed the part, or dropped its beginning, that is one run. Otherwise words are matched one by one.
    """
    if original.endswith(rendered) or rendered in (original.strip(), original.rstrip()):
        yield 0, original.rindex(rendered), len(rendered)
        return
    word_pattern = r"\w+" if kind == "tool_call" else r"\S+"  # templates punctuate a call in their own ways
    rendered_words = list(re.finditer(word_pattern, rendered))
    original_words = list(re.finditer(word_pattern, original))
    matcher = SequenceMatcher(
        None, [word[0] for word in rendered_words], [word[0] for word in original_words], autojunk=False
    )
    for first_rendered, first_original, n_words in matcher.get_matching_blocks():
        for step in range(n_words):
            word = rendered_words[first_rendered + step]
            yield word.start(), original_words[first_original + step].start(), len(word[0])


def label_tokens(tokens: pd.DataFrame, messages: pd.DataFrame, roles: list[str]) -> pd.DataFrame:
    """Add `role`, `turn`, `last_turn` and `message_part` to tokens, from the region of `messages` that each overlaps.

    Both tables are in a rendering's offsets. Special tokens and the template's own words get no role, and turn -1.
    """
    nowhere = np.iinfo(np.int64).max
    outside = pd.DataFrame([(nowhere, nowhere, "", -1, False, "")], columns=messages.columns)
    regions = pd.concat([messages, outside], ignore_index=True) if len(messages) else outside
    region_numbers = np.searchsorted(regions["end"], tokens["start"].to_numpy(), side="right")
    # Some tokenizers give a space no width. Inside a message it still belongs to it.
    ends_before_region = regions["start"].to_numpy()[region_numbers] >= tokens["end"].to_numpy()
    region_numbers[ends_before_region | tokens["special"].to_numpy()] = len(regions) - 1
    labels = regions.iloc[region_numbers]
    return tokens.assign(
        role=pd.Categorical(labels["role"], ["", *roles]),
        turn=labels["turn"].to_numpy(np.int32),
        last_turn=labels["last_turn"].to_numpy(bool),
        message_part=pd.Categorical(labels["message_part"], MESSAGE_PARTS),
    )
