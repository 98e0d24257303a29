"""Reads a chat, in OpenAI's or ShareGPT's layout, from a cell of a user's table.

The chat becomes one text, with a blank line between the parts of its messages. Each part, which is a message's
reasoning, its content or its tool calls, gets a span in the table `TURNS`.
"""

import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.formats.cells import is_missing
from actstore.corpus.formats.rows import ROW_OPTIONS, UserTable
from actstore.corpus.tables import REASONING_FIELDS, TEMPLATE_OPTIONS, TURNS
from actstore.messages import notify

MAX_MESSAGES = 1000
BETWEEN_MESSAGES = "\n\n"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
_NOT_TEXT_FIELDS = ("images", "image", "audio")
_REASONING_BLOCKS = ("reasoning", "thinking", "reasoning_text", "redacted_thinking")
_START_OF_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", re.IGNORECASE)


def holds_chats(name: str, first_cell: Any) -> bool:
    """Tell from a text column's name and first cell whether it holds chats."""
    if is_chat_cell(first_cell) or name == "messages":
        return True
    # `text_columns.py` gives the name "text from ..." to a column that it makes from several.
    return name.startswith(("conversation", "text from ")) and str(first_cell).startswith("[{")


def is_chat_cell(cell: Any) -> bool:
    """Tell whether a cell is a list, or text that starts as a list of messages does."""
    if isinstance(cell, str):
        return bool(_START_OF_CHAT.match(cell))
    return isinstance(cell, list | tuple | np.ndarray)


def role_of(message: Any) -> str:
    """Return a message's role in lower case and by OpenAI's name for it, or "" if it has none."""
    role = _fields_of(message).get("role")
    if not isinstance(role, str):
        return ""
    role = role.strip().lower()
    return _SHAREGPT_ROLES.get(role, role)


def add_chat(builder: CorpusBuilder, rows: UserTable, number: int, cell: Any, tools: Any, options: Any) -> None:
    """Add the chat in `cell` as a text with its spans. `number` is its row in `rows`, for errors.

    Every message has a span for its content. Its other fields are kept on that span as JSON, for a model's chat
    template. So are the chat's `tools` and its `options` for the template, on the first message.
    """
    try:
        messages = [plain for message in as_list(cell) for plain in _without_typed_blocks(message)]
        tools = as_list(tools)
        options = _as_options(rows, number, options)
    except RecursionError as error:
        raise rows.error(number, "the chat is nested too deeply.") from error
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise rows.error(
            number,
            f'a chat must be a JSON list of 1 to {MAX_MESSAGES:,} messages, each {{"role": ..., "content": ...}}.',
        )
    parts = [part for message in messages for part in _message_parts(rows, number, message)]
    first_content_labels = next(labels for _, labels in parts if "part" not in labels)
    if tools and all(isinstance(tool, dict) for tool in tools):
        first_content_labels["tools"] = _as_json(tools)
    elif tools:
        notify(f"{rows.source}: the model does not read the column tools, since it is not a list of JSON schemas.")
    if options:
        first_content_labels[TEMPLATE_OPTIONS] = _as_json(dict(sorted(options.items())))

    builder.add(BETWEEN_MESSAGES.join(text for text, _ in parts))
    start = 0
    for text, labels in parts:
        builder.add_span(TURNS, (start, start + len(text)), **labels)
        start += len(text) + len(BETWEEN_MESSAGES)


def _message_parts(rows: UserTable, number: int, message: Any) -> list[tuple[str, dict[str, str]]]:
    """Return the text and the span's labels for each part of a message: any reasoning, the content, any tool calls."""
    fields = _fields_of(message)
    role = role_of(message)
    fields.pop("role", None)
    # A message that has other fields, such as tool calls, needs no content.
    content = fields.pop("content", "" if fields else None)
    if _is_list_of_text_blocks(content):
        fields["content"] = content
        content = "".join(block["text"] for block in content)
    has_media = any(fields.get(name) for name in _NOT_TEXT_FIELDS)
    if not role or not isinstance(content, str) or has_media:
        raise rows.error(number, "each message needs a role and text as its content. Images and audio cannot be read.")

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


def _fields_of(message: Any) -> dict[str, Any]:
    """Return the fields of a message that have a value, with `role` and `content` under those names."""
    if not isinstance(message, dict):
        return {}
    return {_field_name(name): value for name, value in message.items() if not is_missing(value) and value != []}


def _without_typed_blocks(message: Any) -> list[Any]:
    """Turn the blocks of a message's content that are reasoning or tool calls into the fields that templates read.

    A block that is a tool's result becomes a message of its own, before whatever is left of this one.
    """
    fields = _fields_of(message)
    if isinstance(fields.get("function_call"), dict) and "tool_calls" not in fields:  # OpenAI's earlier layout
        fields["tool_calls"] = [{"type": "function", "function": fields.pop("function_call")}]
        message = fields
    blocks = fields.get("content")
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        return [message]
    messages = []
    reasoning = []
    calls = []
    others = []
    for block in blocks:
        kind = block.get("type")
        if kind in _REASONING_BLOCKS:
            reasoning.append(_reasoning_text(block))
        elif kind == "tool_use":
            function = {"name": block.get("name"), "arguments": block.get("input", {})}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
        elif kind == "tool_result":
            messages.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": block.get("content")})
        else:
            others.append(block)
    if len(others) == len(blocks):
        return [message]
    fields["content"] = others or ""
    if any(reasoning):
        fields["reasoning_content"] = "\n".join(filter(None, reasoning))
    if calls:
        fields["tool_calls"] = calls
    if others or reasoning or calls:
        messages.append(fields)
    return messages


def _reasoning_text(block: dict[str, Any]) -> str:
    """Return the text of a block of reasoning. That is empty, with a notice, if its provider has encrypted it."""
    text = block.get("reasoning") or block.get("thinking") or block.get("text")
    if _is_list_of_text_blocks(text):
        text = "".join(piece["text"] for piece in text or ())
    if block.get("redacted") or block["type"] == "redacted_thinking":
        notify("Some reasoning is redacted, so the model reads those messages without it.")
        return ""
    return text if isinstance(text, str) else ""


def _as_options(rows: UserTable, number: int, cell: Any) -> dict[str, Any]:
    """Return the options for the template that a cell holds, as an object or as JSON. An empty cell has none."""
    if is_missing(cell) or (isinstance(cell, str) and not cell.strip()):
        return {}
    if isinstance(cell, str):
        with suppress(ValueError):
            cell = json.loads(cell)
    if cell is not None and not isinstance(cell, dict):
        raise rows.error(number, f'{ROW_OPTIONS} must be a JSON object, such as {{"enable_thinking": false}}.')
    # Arrow gives a row every option that any row has, with None for those that it did not set.
    return _as_python(cell or {}, from_arrow=True)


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
