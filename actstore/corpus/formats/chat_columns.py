"""Puts together the chats of a table that spreads each over several columns, and names the columns that stay unread.

A chat's messages may come from `system`, `prompt` and `completion`, or from Alpaca's `instruction`, `input` and
`output`. Those columns remain labels too. `chats.py` then reads each whole chat.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.formats.cells import is_missing, spell
from actstore.corpus.formats.chats import as_list, is_chat_cell, role_of
from actstore.corpus.formats.rows import INSTRUCTION, ROW_OPTIONS, SYSTEM_HEADINGS, UserTable
from actstore.messages import notify

Messages = list[Any]
_COMPLETION = "completion"
# Columns that a model is usually meant to read, and how to have each one read.
_AS_CHAT = "A model reads it only with chats."
_AS_REPLY = "To have it read as the reply to a chat, name it with --columns completion={name}."
_AS_PREFERENCE = "--text-column chosen,rejected reads each after a prompt that is a chat."
_ADVICE = {
    **dict.fromkeys(SYSTEM_HEADINGS, "It is read only with a chat that has no system message of its own."),
    "tools": _AS_CHAT,
    ROW_OPTIONS: _AS_CHAT,
    "documents": f"A template gets documents from the column {ROW_OPTIONS}.",
    "input_ids": "--text-column input_ids reads those ids.",
    _COMPLETION: "Only extract and score read a completion, after a chat or with --text-column prompt+completion.",
    "output": "Only extract and score read an output, after an instruction.",
    "response": _AS_REPLY,
    "chosen": _AS_PREFERENCE,
    "rejected": _AS_PREFERENCE,
    INSTRUCTION: "It is read only where there is no other column of text.",
}
_PROMPT_HEADINGS = ("prompt", "messages", "conversations", "conversation", "question", INSTRUCTION)
_BEFORE_REPLY = "To read it before each reply, write --text-column {name}+chosen,{name}+rejected or the like."
_ALTERNATIVE_TEXTS = ("input_ids", _COMPLETION, "output", "response", "chosen", "rejected", INSTRUCTION)


def with_instructions_as_chats(rows: UserTable) -> tuple[UserTable, str | None]:
    """Give a table in Alpaca's layout the column `messages`. Also return the heading of its replies, if it has any.

    The user's message is the `instruction`, followed by any `input` or `context` after a blank line. Earlier exchanges
    come from `history`, which is a list of pairs.
    """
    table = rows.table
    chats = []
    for number, row in zip(table.index, table.to_dict("records"), strict=True):
        messages = []
        for exchange in as_list(row.get("history")):
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise rows.error(number, "history must be a list of pairs, each an instruction and its reply.")
            messages += [_message("user", exchange[0]), _message("assistant", exchange[1])]
        parts = [spell(row.get(name)) for name in (INSTRUCTION, "input", "context") if _is_filled(row.get(name))]
        if not parts:
            raise rows.error(number, "the instruction is empty. Fill it in or delete the row.")
        chats.append([*messages, _message("user", "\n\n".join(parts))])
    table = table.drop(columns=[INSTRUCTION, "history"], errors="ignore")
    table = table.assign(messages=pd.Series(chats, table.index, dtype=object))
    reply_heading = next((name for name in ("output", "response", _COMPLETION) if name in table), None)
    return replace(rows, table=table), reply_heading


def has_chat_prompts(table: pd.DataFrame, heading: str) -> bool:
    """Tell whether the texts under `heading` are replies, such as `chosen`, to chats in another column."""
    prompt_heading = _prompt_heading(table, heading)
    return _holds_replies(heading) and prompt_heading is not None and is_chat_cell(table[prompt_heading].iloc[0])


def whole_chats(rows: UserTable, heading: str, reply_heading: str | None) -> tuple[list[Any], set[str]]:
    """Return the chat of each row, and the headings of the other columns that every chat has all of.

    That is the cell under `heading`, after any system prompt, and before any reply under `reply_heading`. If the cell
    is only a reply, the row's prompt comes before it. A cell that is no chat is returned as it is, to be refused.
    """
    table = rows.table
    system_heading = next((name for name in SYSTEM_HEADINGS if name in table), None)
    joins = {
        _prompt_heading(table, heading): _after_prompt,
        reply_heading: _before_reply,
        system_heading: _after_system,
    }
    are_replies = has_chat_prompts(table, heading)
    chats = []
    joined_headings: set[str] = set()
    unread_headings: set[str] = set()
    for row in table.to_dict("records"):
        messages = _as_messages(row[heading], "assistant") if are_replies else as_list(row[heading])
        for name, join in joins.items():
            if name is None or not messages or not _is_filled(row[name]):
                continue
            joined = join(messages, row[name])
            if joined is None:
                unread_headings.add(name)
            elif joined != messages:
                joined_headings.add(name)
                messages = joined
        chats.append(messages or row[heading])
    for name in sorted(joined_headings):
        notify(f"{rows.source}: the column {name} is read as a part of each chat.")
    return chats, {name for name in joins if name} - unread_headings


def _after_prompt(messages: Messages, prompt: Any) -> Messages:
    """Put a prompt before messages that start with the assistant's. Any others have their prompt already."""
    return [*_as_messages(prompt, "user"), *messages] if role_of(messages[0]) == "assistant" else messages


def _before_reply(messages: Messages, cell: Any) -> Messages | None:
    """Put a reply after some messages, or return None if they end with a reply of their own."""
    reply = _as_messages(cell, "assistant")
    has_own_reply = role_of(messages[-1]) == role_of(reply[0]) == "assistant"
    return None if has_own_reply else [*messages, *reply]


def _after_system(messages: Messages, cell: Any) -> Messages | None:
    """Put a system prompt before some messages, or return None if they start with another one."""
    system = _message("system", cell)
    if role_of(messages[0]) != "system":
        return [system, *messages]
    return messages if system["content"] in messages[0].values() else None


def _prompt_heading(table: pd.DataFrame, heading: str) -> str | None:
    """Find the column that may hold what the texts under `heading` reply to."""
    candidates = _PROMPT_HEADINGS if _holds_replies(heading) else ["prompt"]
    return next((name for name in candidates if name in table and name != heading), None)


def name_unread_columns(rows: UserTable, read: Collection[str], is_text_chosen: bool) -> None:
    """Tell the user of each column that looks meant for the model, and that is not among those `read`.

    A user who has chosen the text column is not told of the other texts that they could have chosen.
    """
    advice_by_name = {
        name: advice for name, advice in _ADVICE.items() if not (is_text_chosen and name in _ALTERNATIVE_TEXTS)
    }
    if is_text_chosen and any(map(_holds_replies, read)):
        advice_by_name |= dict.fromkeys(_PROMPT_HEADINGS, _BEFORE_REPLY)
    for name, advice in advice_by_name.items():
        if name in read or name not in rows.table:
            continue
        if any(map(_is_more_than_a_label, rows.table[name])):
            notify(f"{rows.source}: the model does not read the column {name}. {advice.format(name=name)}")


def _holds_replies(heading: str) -> bool:
    """Tell whether a text column is named as replies are. It may have been made from several columns."""
    return heading == _COMPLETION or "chosen" in heading or "rejected" in heading


def _is_more_than_a_label(cell: Any) -> bool:
    """Tell whether a cell has several words, or a list or an object that is not empty."""
    if isinstance(cell, list | tuple | dict | np.ndarray):
        return len(cell) > 0
    return isinstance(cell, str) and (" " in cell.strip() or cell.startswith(("[{", '{"')))


def _as_messages(cell: Any, role: str) -> Messages:
    """Return the messages in a cell. Text becomes one message of this role."""
    if isinstance(cell, dict):
        return [cell]
    if is_chat_cell(cell):
        return as_list(cell) or [cell]
    return [_message(role, cell)] if _is_filled(cell) else []


def _message(role: str, cell: Any) -> dict[str, Any]:
    """Make a message whose content is a cell's text, or its list of parts."""
    is_list = isinstance(cell, list | tuple | np.ndarray)
    return {"role": role, "content": as_list(cell) if is_list else spell(cell)}


def _is_filled(cell: Any) -> bool:
    if isinstance(cell, list | tuple | np.ndarray):
        return len(cell) > 0
    return not is_missing(cell) and bool(spell(cell).strip())
