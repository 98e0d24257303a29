"""Gives a chat to a model's own template, and finds where each part of each message went."""

import json
import os
import re
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

from actstore.corpus.tables import REASONING_FIELDS

_PLACEHOLDER = "\U000f0000\U000f0001"  # private use, so that no template or message has it
_TODAY = date(2024, 7, 26)  # templates that print the date would otherwise give other tokens every day
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation, and the tools on offer in it, as `apply_chat_template` takes them."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None


class Template:
    """A tokenizer's chat template. Without one, chats are written as `User: ...` and `Assistant: ...` paragraphs."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def apply(self, chat: Chat) -> str:
        """Render a chat. Unless the assistant spoke last, it ends with the prompt for the assistant's answer."""
        awaits_answer = chat.messages[-1]["role"] != "assistant"
        if not self._tokenizer.chat_template:
            paragraphs = [_as_paragraph(message) for message in chat.messages]
            if awaits_answer:
                paragraphs.append("Assistant:")
            return "\n\n".join(paragraphs)
        messages = [self._adapt_content(message) for message in chat.messages]
        return self._render(replace(chat, messages=messages), awaits_answer)

    def locate_part(self, chat: Chat, turn: int, part: str, string: str) -> tuple[int, int]:
        """Return the range of `string`, the rendered chat, that shows one part of message `turn`, or (0, 0) if none.

        The chat is rendered again with a placeholder for that part, and the range is what differs between the two.
        Searching for the part's text would not do, since the template's own words could match it.
        """
        messages = list(chat.messages)
        messages[turn] = _with_placeholder(messages[turn], part)
        marked = self.apply(replace(chat, messages=messages))
        if _PLACEHOLDER not in marked:
            return 0, 0
        before, *_, after = marked.split(_PLACEHOLDER)
        start = len(before) if string.startswith(before) else _common_prefix_length(string, before)
        rest = string[start:]
        suffix_length = len(after) if rest.endswith(after) else _common_prefix_length(rest[::-1], after[::-1])
        return start, len(string) - suffix_length

    def _render(self, chat: Chat, awaits_answer: bool) -> str:
        """Apply the tokenizer's template, with any call of its clock replaced by a fixed date."""
        source = self._tokenizer.get_chat_template(tools=chat.tools)
        options = {"tools": chat.tools, "add_generation_prompt": awaits_answer, "tokenize": False}
        dated = _CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), source)
        return str(self._tokenizer.apply_chat_template(chat.messages, chat_template=dated, **options))

    def _adapt_content(self, message: Message) -> Message:
        """Return a message with its content in a form that the template takes: a string, or a list of typed parts.

        Templates for text take a string, and would drop a list or print it as Python. Some others need the list.
        """
        content = message["content"]
        if isinstance(content, list) and not self._takes_lists:
            return {**message, "content": _content_text(content)}
        if isinstance(content, str) and not self._takes_strings and self._takes_lists:
            return {**message, "content": [{"type": "text", "text": content}]}
        return message

    @cached_property
    def _takes_lists(self) -> bool:
        return self._shows([{"type": "text", "text": _PLACEHOLDER}])

    @cached_property
    def _takes_strings(self) -> bool:
        return self._shows(_PLACEHOLDER)

    def _shows(self, content: Any) -> bool:
        """Tell whether a test chat with this content in each message is rendered with it as plain text."""
        messages = [{"role": role, "content": content} for role in ("user", "assistant")]
        try:
            string = self._render(Chat(messages, None), awaits_answer=False)
        except Exception:  # a template fails as any Python expression in it does
            return False
        prints_structure = re.search("[\"']type[\"']: [\"']text", string)
        return string.count(_PLACEHOLDER) >= len(messages) and not prints_structure


def _with_placeholder(message: Message, part: str) -> Message:
    """Return a copy of a message with the placeholder in place of its `reasoning`, `tool_call` or `content`."""
    if part == "reasoning":
        return {**message, **{name: _PLACEHOLDER for name in REASONING_FIELDS if message.get(name)}}
    if part == "tool_call":
        return {**message, "tool_calls": list(map(_call_with_placeholder, message["tool_calls"]))}
    if isinstance(message["content"], list):
        return {**message, "content": [{**piece, "text": _PLACEHOLDER} for piece in message["content"]]}
    return {**message, "content": _PLACEHOLDER}


def _call_with_placeholder(call: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a tool call with the placeholder as its function's name and arguments."""
    if isinstance(call.get("function"), dict):
        return {**call, "function": _call_with_placeholder(call["function"])}
    arguments = _PLACEHOLDER if isinstance(call.get("arguments"), str) else {_PLACEHOLDER: _PLACEHOLDER}
    return {**call, "name": _PLACEHOLDER, "arguments": arguments}


def _as_paragraph(message: Message) -> str:
    """Write a message as `Role: ` and then its reasoning, its content and its tool calls in JSON, on a line each."""
    reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), "")
    functions = (call.get("function", call) for call in message.get("tool_calls", ()))
    calls = [
        json.dumps({name: function.get(name) for name in ("name", "arguments")}, ensure_ascii=False)
        for function in functions
    ]
    parts = filter(None, [str(reasoning), _content_text(message["content"]), *calls])
    return f"{message['role'].capitalize()}: " + "\n".join(parts)


def _content_text(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(piece["text"] for piece in content)


def _common_prefix_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
