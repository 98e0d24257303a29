"""A chat as a text: its messages with a blank line between, and a span for each of their parts."""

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
    if isinstance(first_cell, list | tuple | np.ndarray) or name == "messages":
        return True
    return name.startswith(("conversation", "text from ")) and str(first_cell).startswith("[{")


def add_chat(builder: CorpusBuilder, rows: UserTable, number: int, cell: Any, tools: Any) -> None:
    """Every message has a span for its content. What else it has is kept there as JSON, for a model's template."""
    try:
        messages, tools = as_list(cell), as_list(tools)
    except RecursionError as error:
        raise rows.error(number, "the chat is nested too deeply.") from error
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise rows.error(
            number,
            f'a chat must be a JSON list of 1 to {MAX_MESSAGES:,} messages, each {{"role": ..., "content": ...}}.',
        )
    parts = [part for message in messages for part in _parts(rows, number, message)]
    if tools and all(isinstance(tool, dict) for tool in tools):
        next(labels for _, labels in parts if "part" not in labels)["tools"] = _as_json(tools)
    builder.add(BETWEEN_MESSAGES.join(text for text, _ in parts))
    start = 0
    for text, labels in parts:
        builder.add_span(TURNS, (start, start + len(text)), **labels)
        start += len(text) + len(BETWEEN_MESSAGES)


def _parts(rows: UserTable, number: int, message: Any) -> list[tuple[str, dict[str, str]]]:
    """Any reasoning, the content, and any tool calls: each as text, with its labels."""
    fields = {_field_name(name): value for name, value in message.items()} if isinstance(message, dict) else {}
    fields = {name: value for name, value in fields.items() if not is_missing(value) and value != []}
    role, content = fields.pop("role", None), fields.pop("content", "" if fields else None)
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        fields["content"], content = content, "".join(part["text"] for part in content)
    if not (isinstance(role, str) and role.strip() and isinstance(content, str)) or any(
        map(fields.get, _NOT_TEXT_FIELDS)
    ):
        raise rows.error(number, "each message needs a role and text as its content. Images and audio cannot be read.")
    role = _SHAREGPT_ROLES.get(role.strip().lower(), role.strip().lower())
    parts = [(content, {"role": role, **({"fields": _as_json(fields)} if fields else {})})]
    if reasoning := next(
        (fields[name] for name in REASONING_FIELDS if fields.get(name) and isinstance(fields[name], str)), ""
    ):
        parts.insert(0, (reasoning, {"role": role, "part": "reasoning"}))
    if calls := fields.get("tool_calls"):
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise rows.error(number, "tool_calls must be a list of objects, each with a function's name and arguments.")
        parts.append(("\n".join(map(_spell_call, calls)), {"role": role, "part": "tool_call"}))
    return parts


def _field_name(name: Any) -> str:
    lower = str(name).lower()
    return _SHAREGPT_FIELDS.get(lower, lower) if lower in ("role", "content", *_SHAREGPT_FIELDS) else str(name)


def _spell_call(call: dict[str, Any]) -> str:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = function.get("arguments", {})
    return f"{function.get('name', '')} {arguments if isinstance(arguments, str) else _as_json(arguments)}"


def as_list(cell: Any) -> list[Any]:
    """Empty where it is none."""
    if isinstance(cell, str):
        with suppress(ValueError):
            cell = json.loads(cell)
    return _as_python(cell, from_arrow=False) if isinstance(cell, list | tuple | np.ndarray) else []


def _as_python(value: Any, from_arrow: bool) -> Any:
    """Arrow gives each object every key that any of its kind has, with None where it had no value."""
    if isinstance(value, dict):
        kept = {name: member for name, member in value.items() if not (from_arrow and member is None)}
        return {name: _as_python(member, from_arrow) for name, member in kept.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_as_python(member, from_arrow or isinstance(value, np.ndarray)) for member in value]
    return value.item() if isinstance(value, np.generic) else value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
