"""A chat as a text: its messages with a blank line between, and a span for each."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.formats.rows import UserTable
from actstore.corpus.tables import TURNS

MAX_MESSAGES = 1000
_BETWEEN = "\n\n"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def holds_chats(name: str, first_cell: Any) -> bool:
    is_list = isinstance(first_cell, list | tuple | np.ndarray)
    return is_list or name == "messages" or (name.startswith("conversation") and str(first_cell).startswith("[{"))


def add_chat(builder: CorpusBuilder, rows: UserTable, number: int, cell: Any) -> None:
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if not isinstance(cell, list | tuple | np.ndarray) or not 0 < len(cell) <= MAX_MESSAGES:
        raise rows.error(
            number,
            f'a chat must be a JSON list of 1 to {MAX_MESSAGES:,} messages, each {{"role": ..., "content": ...}}.',
        )
    messages = [_message(rows, number, message) for message in cell]
    builder.add(_BETWEEN.join(content for _, content in messages))
    start = 0
    for role, content in messages:
        builder.add_span(TURNS, (start, start + len(content)), role=role)
        start += len(content) + len(_BETWEEN)


def _message(rows: UserTable, number: int, message: Any) -> tuple[str, str]:
    fields = {str(name).lower(): value for name, value in message.items()} if isinstance(message, dict) else {}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if isinstance(content, list | np.ndarray) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if (
        not (isinstance(role, str) and role.strip() and isinstance(content, str))
        or fields.get("tool_calls") is not None
    ):
        raise rows.error(
            number, "each message needs a role and text as its content. Images and tool calls cannot be read."
        )
    return _SHAREGPT_ROLES.get(role.strip().lower(), role.strip().lower()), content
