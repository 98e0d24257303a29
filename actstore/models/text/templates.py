"""Gives a chat to a model's own template, and finds where each part of each message went."""

import inspect
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any

from actstore.corpus.tables import REASONING_FIELDS
from actstore.messages import ActstoreError, notify

_PLACEHOLDER = "\U000f0000\U000f0001"  # private use, so that no template or message has it
_TODAY = date(2024, 7, 26)  # templates that print the date would otherwise give other tokens every day
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_CLOSING_MARKS = ('"', "}", "]", ")")  # which end the arguments of a tool call, and also those of its placeholder

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation, the tools on offer in it, and its options, as `apply_chat_template` takes them."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def awaits_reply(self) -> bool:
        return self.messages[-1]["role"] != "assistant"


class Template:
    """A tokenizer's chat template. Without one, chats are written as `User: ...` and `Assistant: ...` paragraphs.

    A chat that awaits a reply ends with the prompt for that reply. One that ends with the assistant's message is closed
    there, unless it is `continued`: it then stops in the middle of that message. `options` are for every chat.
    """

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], continued: bool) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._continued = continued
        self._checked_options: set[str] = set()

    def adapt(self, chat: Chat) -> Chat:
        """Return a chat as a server would pass it to this template. The other methods take only such chats."""
        self._check_options(chat)
        chat = replace(chat, options={**self._options, **chat.options})
        chat = replace(chat, messages=[self._adapt_content(message) for message in chat.messages])
        parsed = replace(chat, messages=list(map(_with_parsed_arguments, chat.messages)))
        if parsed != chat:
            with suppress(TypeError):  # a few templates join the arguments to other text, and so need them as JSON
                self.apply(parsed)
                return parsed
        return chat

    def apply(self, chat: Chat) -> str:
        """Render a chat."""
        *earlier, last = chat.messages
        if not self._continued or chat.awaits_reply or _content_text(last["content"]):
            return self._render(chat, self._continued)
        # For an empty message, transformers would trim the line breaks that end the template's own header.
        marked = self._adapt_content({**last, "content": _PLACEHOLDER})
        return self._render(replace(chat, messages=[*earlier, marked]), True).removesuffix(_PLACEHOLDER).rstrip(" ")

    def text_before_reply(self, chat: Chat) -> str:
        """Return what the template writes between its prompt for a reply and that reply's content, such as a space."""
        prompt = self.apply(chat)
        reply = self._adapt_content({"role": "assistant", "content": _PLACEHOLDER})
        answered = self._render(replace(chat, messages=[*chat.messages, reply]), continued=False)
        before_content = answered.partition(_PLACEHOLDER)[0]
        return before_content.removeprefix(prompt) if before_content.startswith(prompt) else ""

    def locate_part(self, chat: Chat, turn: int, part: str, string: str) -> tuple[int, int]:
        """Return the range of `string`, the rendered chat, that shows one part of message `turn`, or (0, 0) if none.

        The chat is rendered again with a placeholder for that part, and the range is what differs between the two.
        Searching for the part's text would not do, since the template's own words could match it.
        """
        start, end = self._changed_range(chat, turn, part, string)
        if part != "tool_call" or start >= end:
            return start, end
        # A function's name may come again in the header of its result, so the arguments alone say where the call ends.
        _, arguments_end = self._changed_range(chat, turn, "arguments", string)
        if arguments_end > start:
            end = arguments_end
        while string[end : end + 1] in _CLOSING_MARKS:
            end += 1
        return start, end

    def shows_tools(self, chat: Chat, string: str) -> bool:
        """Tell whether `string`, the rendered chat, would be another without the chat's tools."""
        try:
            return self.apply(replace(chat, tools=None)) != string
        except Exception:  # a template fails as any Python expression in it does
            return True

    def _changed_range(self, chat: Chat, turn: int, part: str, string: str) -> tuple[int, int]:
        """Return the range of `string` that changes when a placeholder stands for a part, or (0, 0) if none does."""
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

    def _render(self, chat: Chat, continued: bool) -> str:
        """Apply the tokenizer's template, with any call of its clock replaced by a fixed date."""
        if not self._tokenizer.chat_template:
            paragraphs = [_as_paragraph(message) for message in chat.messages]
            if chat.awaits_reply:
                paragraphs.append("Assistant:")
            return "\n\n".join(paragraphs)
        options = dict(chat.options)
        tools = options.pop("tools", None)
        tools = chat.tools or tools
        source = self._tokenizer.get_chat_template(tools=tools)
        rendered = self._tokenizer.apply_chat_template(
            chat.messages,
            chat_template=_CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), source),
            tools=tools,
            add_generation_prompt=chat.awaits_reply,
            continue_final_message=continued and not chat.awaits_reply,
            tokenize=False,
            **options,
        )
        return str(rendered)

    def _check_options(self, chat: Chat) -> None:
        """Refuse an option that is an argument of transformers and not of the template. Warn of one that is unused."""
        for name in sorted(self._options.keys() & chat.options.keys()):
            if self._options[name] != chat.options[name]:
                notify(f"Some chats set {name} in their own chat_template_kwargs, which wins over --template-options.")
        for name in sorted({*self._options, *chat.options} - self._checked_options):
            self._checked_options.add(name)
            arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
            if name in (*arguments, "messages") and name not in ("tools", "documents"):
                raise ActstoreError(f"{name} cannot be an option of the template, since actstore decides it itself.")
            if not re.search(rf"\b{re.escape(name)}\b", str(self._tokenizer.chat_template)):
                notify(f"Warning: the model's chat template has no option {name}, so that changes nothing.")

    def _adapt_content(self, message: Message) -> Message:
        """Return a message with its content in a form that the template takes: a string, or a list of typed parts.

        Templates for text take a string, and would drop a list or print it as Python. Some others need the list.
        """
        content = message["content"]
        if not self._tokenizer.chat_template:
            return message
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
            string = self._render(Chat(messages, None, self._options), continued=False)
        except Exception:  # a template fails as any Python expression in it does
            return False
        prints_structure = re.search("[\"']type[\"']: [\"']text", string)
        return string.count(_PLACEHOLDER) >= len(messages) and not prints_structure


def _with_parsed_arguments(message: Message) -> Message:
    """Return a message whose tool calls have their arguments as objects, though a log may have them as JSON.

    Servers do the same, since most templates write the arguments as JSON themselves.
    """
    if not message.get("tool_calls"):
        return message
    return {**message, "tool_calls": list(map(_call_with_parsed_arguments, message["tool_calls"]))}


def _call_with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call in OpenAI's layout, or in the flat one that it has, with its arguments parsed."""
    function = call.get("function")
    if isinstance(function, str):  # Inspect's logs have only the name there
        function = {"name": function, "arguments": call.get("arguments", {})}
    if isinstance(function, dict):
        return {**call, "function": _call_with_parsed_arguments(function)}
    if isinstance(call.get("arguments"), str):
        with suppress(ValueError, RecursionError):  # a model may well have written broken JSON
            return {**call, "arguments": json.loads(call["arguments"] or "{}")}
    return call


def _with_placeholder(message: Message, part: str) -> Message:
    """Return a copy of a message with the placeholder for its `reasoning`, `tool_call`, `arguments` or `content`."""
    if part == "reasoning":
        return {**message, **{name: _PLACEHOLDER for name in REASONING_FIELDS if message.get(name)}}
    if part in ("tool_call", "arguments"):
        calls = [_call_with_placeholder(call, keeps_name=part == "arguments") for call in message["tool_calls"]]
        return {**message, "tool_calls": calls}
    if isinstance(message["content"], list):
        return {**message, "content": [{**piece, "text": _PLACEHOLDER} for piece in message["content"]]}
    return {**message, "content": _PLACEHOLDER}


def _call_with_placeholder(call: dict[str, Any], keeps_name: bool) -> dict[str, Any]:
    """Return a copy of a tool call with the placeholder as its function's arguments, and perhaps as its name."""
    if isinstance(call.get("function"), dict):
        return {**call, "function": _call_with_placeholder(call["function"], keeps_name)}
    arguments = _PLACEHOLDER if isinstance(call.get("arguments"), str) else {_PLACEHOLDER: _PLACEHOLDER}
    name = call.get("name") if keeps_name else _PLACEHOLDER
    return {**call, "name": name, "arguments": arguments}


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
