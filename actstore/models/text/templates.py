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
    messages: list[Message]
    tools: list[dict[str, Any]] | None


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def apply(self, chat: Chat) -> str:
        awaits_answer = chat.messages[-1]["role"] != "assistant"
        if not self._tokenizer.chat_template:
            paragraphs = list(map(_as_paragraph, chat.messages))
            return "\n\n".join([*paragraphs, "Assistant:"] if awaits_answer else paragraphs)
        return self._render(replace(chat, messages=list(map(self._as_it_takes, chat.messages))), awaits_answer)

    def region_of(self, chat: Chat, turn: int, part: str, string: str) -> tuple[int, int]:
        """What changes when only this part does. No search for its text, which the template's own words could match."""
        messages = [*chat.messages[:turn], _marked(chat.messages[turn], part), *chat.messages[turn + 1 :]]
        marked = self.apply(replace(chat, messages=messages))
        if _PLACEHOLDER not in marked:
            return 0, 0
        before, *_, after = marked.split(_PLACEHOLDER)
        start = len(before) if string.startswith(before) else _shared_length(string, before)
        rest = string[start:]
        return start, len(string) - (len(after) if rest.endswith(after) else _shared_length(rest[::-1], after[::-1]))

    def _render(self, chat: Chat, awaits_answer: bool) -> str:
        source = self._tokenizer.get_chat_template(tools=chat.tools)
        options = {"tools": chat.tools, "add_generation_prompt": awaits_answer, "tokenize": False}
        dated = _CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), source)
        return str(self._tokenizer.apply_chat_template(chat.messages, chat_template=dated, **options))

    def _as_it_takes(self, message: Message) -> Message:
        """Templates for text take a string, and would drop a list of parts or print it as Python. Others need one."""
        content = message["content"]
        if isinstance(content, list) and not self._takes_parts:
            return {**message, "content": _joined(content)}
        if isinstance(content, str) and not self._takes_strings and self._takes_parts:
            return {**message, "content": [{"type": "text", "text": content}]}
        return message

    @cached_property
    def _takes_parts(self) -> bool:
        return self._shows([{"type": "text", "text": _PLACEHOLDER}])

    @cached_property
    def _takes_strings(self) -> bool:
        return self._shows(_PLACEHOLDER)

    def _shows(self, content: Any) -> bool:
        messages = [{"role": role, "content": content} for role in ("user", "assistant")]
        try:
            string = self._render(Chat(messages, None), awaits_answer=False)
        except Exception:  # a template fails as any Python expression in it does
            return False
        return string.count(_PLACEHOLDER) >= len(messages) and not re.search("[\"']type[\"']: [\"']text", string)


def _marked(message: Message, part: str) -> Message:
    if part == "reasoning":
        return {**message, **{name: _PLACEHOLDER for name in REASONING_FIELDS if message.get(name)}}
    if part == "tool_call":
        return {**message, "tool_calls": list(map(_marked_call, message["tool_calls"]))}
    if isinstance(message["content"], list):
        return {**message, "content": [{**piece, "text": _PLACEHOLDER} for piece in message["content"]]}
    return {**message, "content": _PLACEHOLDER}


def _marked_call(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return {**call, "function": _marked_call(call["function"])}
    arguments = _PLACEHOLDER if isinstance(call.get("arguments"), str) else {_PLACEHOLDER: _PLACEHOLDER}
    return {**call, "name": _PLACEHOLDER, "arguments": arguments}


def _as_paragraph(message: Message) -> str:
    reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), "")
    functions = (call.get("function", call) for call in message.get("tool_calls", ()))
    calls = [
        json.dumps({name: function.get(name) for name in ("name", "arguments")}, ensure_ascii=False)
        for function in functions
    ]
    parts = filter(None, [str(reasoning), _joined(message["content"]), *calls])
    return f"{message['role'].capitalize()}: " + "\n".join(parts)


def _joined(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(piece["text"] for piece in content)


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
