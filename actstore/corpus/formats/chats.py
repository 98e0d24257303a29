"""Reads a chat, in OpenAI's or ShareGPT's layout, from a cell of a user's table.

The chat becomes one text, with a blank line between the parts of its messages. Each part, which is a message's
reasoning, its content or its tool calls, gets a span in the table `TURNS`.
"""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.formats.cells import is_missing
from actstore.corpus.formats.rows import UserTable
from actstore.corpus.tables import REASONING_FIELDS, TURNS

MAX_MESSAGES = 1000
BETWEEN_MESSAGES = "\n\n"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
_NOT_TEXT_FIELDS = ("images", "image", "audio")


def holds_chats(name: str, first_cell: Any) -> bool:
    """Tell from a text column's name and first cell whether it holds chats."""
    if isinstance(first_cell, list | tuple | np.ndarray) or name == "messages":
        return True
    # `text_columns.py` gives the name "text from ..." to a column that it makes from several.
    return name.startswith(("conversation", "text from ")) and str(first_cell).startswith("[{")


def add_chat(builder: CorpusBuilder, rows: UserTable, number: int, cell: Any, tools: Any) -> None:
    """Add the chat in `cell` as a text with its spans. `number` is its row in `rows`, for errors.

    Every message has a span for its content. Its other fields are kept on that span as JSON, for a model's chat
    template. So are the chat's `tools`, on the first message.
    """
    try:
        messages = as_list(cell)
        tools = as_list(tools)
    except RecursionError as error:
        raise rows.error(number, "the chat is nested too deeply.") from error
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise rows.error(
            number,
            f'a chat must be a JSON list of 1 to {MAX_MESSAGES:,} messages, each {{"role": ..., "content": ...}}.',
        )
    parts = [part for message in messages for part in _message_parts(rows, number, message)]
    if tools and all(isinstance(tool, dict) for tool in tools):
        first_content_labels = next(labels for _, labels in parts if "part" not in labels)
        first_content_labels["tools"] = _as_json(tools)

    builder.add(BETWEEN_MESSAGES.join(text for text, _ in parts))
    start = 0
    for text, labels in parts:
        builder.add_span(TURNS, (start, start + len(text)), **labels)
        start += len(text) + len(BETWEEN_MESSAGES)


def _message_parts(rows: UserTable, number: int, message: Any) -> list[tuple[str, dict[str, str]]]:
    """Return the text and the span's labels for each part of a message: any reasoning, the content, any tool calls."""
    fields = {_field_name(name): value for name, value in message.items()} if isinstance(message, dict) else {}
    fields = {name: value for name, value in fields.items() if not is_missing(value) and value != []}
    role = fields.pop("role", None)
    # A message that has other fields, such as tool calls, needs no content.
    content = fields.pop("content", "" if fields else None)
    if _is_list_of_text_blocks(content):
        fields["content"] = content
        content = "".join(block["text"] for block in content)
    has_media = any(fields.get(name) for name in _NOT_TEXT_FIELDS)
    if not (isinstance(role, str) and role.strip() and isinstance(content, str)) or has_media:
        raise rows.error(number, "each message needs a role and text as its content. Images and audio cannot be read.")
    role = role.strip().lower()
    role = _SHAREGPT_ROLES.get(role, role)

    parts = []
    for name in REASONING_FIELDS:
        reasoning = fields.get(name)
        if reasoning and isinstance(reasoning, str):
            parts.append((reasoning, {"role": role, "part": "reasoning"}))
            break

    content_labels = {"role": role}
    if fields:
        content_labels["fields"] = _as_json(fields)
    parts.append((content, content_labels))

    calls = fields.get("tool_calls")
    if calls:
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise rows.error(number, "tool_calls must be a list of objects, each with a function's name and arguments.")
        parts.append(("\n".join(map(_format_tool_call, calls)), {"role": role, "part": "tool_call"}))
    return parts


def _is_list_of_text_blocks(content: Any) -> bool:
    """Tell whether a message's content has the form `[{"text": "..."}, ...]`."""
    if not isinstance(content, list):
        return False
    return all(isinstance(block, dict) and isinstance(block.get("text"), str) for block in content)


def _field_name(name: Any) -> str:
    """Return `role` or `content` for any usual name of those two fields. Other fields keep their names."""
    lower = str(name).lower()
    if lower in ("role", "content"):
        return lower
    return _SHAREGPT_FIELDS.get(lower, str(name))


def _format_tool_call(call: dict[str, Any]) -> str:
    """Write a tool call as its function's name, a space, and its arguments in JSON."""
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = function.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = _as_json(arguments)
    return f"{function.get('name', '')} {arguments}"


def as_list(cell: Any) -> list[Any]:
    """Return the list that a cell holds, as an array or as JSON, in plain Python values. It is empty for any other."""
    if isinstance(cell, str):
        with suppress(ValueError):
            cell = json.loads(cell)
    return _as_python(cell, from_arrow=False) if isinstance(cell, list | tuple | np.ndarray) else []


def _as_python(value: Any, from_arrow: bool) -> Any:
    """Convert nested NumPy arrays and scalars to Python's lists and numbers.

    An array comes from Arrow, which gives each object every key that any object in its column has, with None where
    it had no value. Such keys are dropped.
    """
    if isinstance(value, dict):
        kept = {name: member for name, member in value.items() if not (from_arrow and member is None)}
        return {name: _as_python(member, from_arrow) for name, member in kept.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_as_python(member, from_arrow or isinstance(value, np.ndarray)) for member in value]
    return value.item() if isinstance(value, np.generic) else value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
