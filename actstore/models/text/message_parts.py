"""Tells an assistant's reasoning and tool calls from its content, by the tags or channels that models write.

A message may be cut off anywhere, so a part that is never closed runs to the message's end. The strings here have
their special tokens spelt out, since some tokenizers count the tags among those.
"""

import re
from typing import NamedTuple

MESSAGE_PARTS = ["", "content", "reasoning", "tool_call"]
CONTEXT_CHARACTERS = 200  # how much of what precedes a message can say how the message starts

# Each opening tag, with its closing tag.
_REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
_TOOL_CALL = re.compile(
    r"<tool_call>.*?(?:</tool_call>|\Z)|(?:\[TOOL_CALLS\]|<\|python_tag\|>|<\uff5ctool▁calls▁begin\uff5c>).*", re.DOTALL
)
# In the format of GPT-OSS, a reply is several messages, each with a header that names its channel.
_START = "<|start|>"
_CHANNEL = "<|channel|>"
_BODY = "<|message|>"
_OPEN_HEADER = re.compile(r"<\|start\|>assistant(?:(?!<\|start\|>|<\|end\|>).)*\Z", re.DOTALL)


class MessagePart(NamedTuple):
    """A range of a message's characters."""

    start: int
    end: int
    kind: str  # one of `MESSAGE_PARTS`. It is empty for the header of a channel


def split_message(before: str, message: str) -> list[MessagePart]:
    """Cut an assistant's message into consecutive parts. `before` is what the model read just before it."""
    before = before[-CONTEXT_CHARACTERS:]
    open_header = _OPEN_HEADER.search(before)
    if open_header:
        parts = _split_channels(open_header[0], message)
    elif message.lstrip().startswith((_START, _CHANNEL)):
        parts = _split_channels("", message)
    else:
        parts = _split_at_tags(before, message)
    return [part for part in parts if part.start < part.end]


def opens_reasoning(text: str) -> bool:
    """Tell whether a text ends with a tag that opens a model's reasoning."""
    return text.rstrip().endswith(tuple(_REASONING_TAGS))


def _split_at_tags(before: str, message: str) -> list[MessagePart]:
    """Cut a message into the reasoning at its start, and then its content and tool calls. Tags belong to their part."""
    position = _reasoning_end(before, message)
    parts = [MessagePart(0, position, "reasoning")]
    for call in _TOOL_CALL.finditer(message, position):
        parts.append(MessagePart(position, call.start(), "content"))
        parts.append(MessagePart(call.start(), call.end(), "tool_call"))
        position = call.end()
    parts.append(MessagePart(position, len(message), "content"))
    return parts


def _reasoning_end(before: str, message: str) -> int:
    """Return where the reasoning at the start of a message ends, or 0 if there is none."""
    for opening, closing in _REASONING_TAGS.items():
        is_opened = message.lstrip().startswith(opening) or before.rstrip().endswith(opening)
        # A log may lack the opening tag, if it was the template that wrote it.
        is_closed_only = closing in message and opening not in message.partition(closing)[0]
        if is_opened or is_closed_only:
            return message.index(closing) + len(closing) if closing in message else len(message)
    return 0


def _split_channels(header_so_far: str, message: str) -> list[MessagePart]:
    """Cut a message into the headers and bodies of its channels. Its first header may have begun before it."""
    parts = []
    start = 0
    for piece in re.split(f"(?={re.escape(_START)})", header_so_far + message):
        header, marker, _ = piece.partition(_BODY)
        recipient = re.search(r"\bto=", header)
        if recipient:
            body_start = start + recipient.end()  # the function's name is a part of the call
            kind = "tool_call"
        else:
            body_start = start + len(header) + len(marker)
            kind = "reasoning" if f"{_CHANNEL}analysis" in header else "content"
        end = start + len(piece)
        parts += [MessagePart(start, body_start, ""), MessagePart(body_start, end, kind)]
        start = end
    # So far the ranges count from the start of the header, and they must count from that of the message.
    shift = len(header_so_far)
    return [MessagePart(max(start - shift, 0), max(end - shift, 0), kind) for start, end, kind in parts]
