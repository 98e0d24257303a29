"""Finds the tokens of each prompt's answer and distractor, as the model would write them after that prompt."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from actstore.causal.prompts import ANSWER_SIGNS, Prompts
from actstore.corpus.tables import TURNS
from actstore.messages import ActstoreError, notify
from actstore.models.text.chats import explaining_refusals, rebuild_chat
from actstore.models.text.continuations import tokenise_continuations, with_spaces
from actstore.models.text.message_parts import opens_reasoning
from actstore.models.text.rendering import render
from actstore.models.text.templates import Template

if TYPE_CHECKING:
    from actstore.models.sources import ModelSource


class Answer(NamedTuple):
    """One text's answer or distractor."""

    string: str  # with any space that was put before it
    ids: list[int]
    ranges: list[tuple[int, int]]  # each token's characters in `string`
    sign: int  # in `logit_diff`


class TextAnswers(NamedTuple):
    """The answers of one text."""

    n_merged: int  # how many of the text's last tokens are replaced by the answers' own first tokens
    answers: list[Answer]


class _Rendered(NamedTuple):
    """A prompt as the string that is tokenised."""

    text: str
    awaits_reply: bool = False  # it is a chat that ends with its template's prompt for a reply
    reply_takes_space: bool = False  # that template puts a space between its prompt and a reply


def tokenise_answers(prompts: Prompts, source: ModelSource) -> list[TextAnswers]:
    """Return the answers of each text, and say where a space was added or a text's last token had to be replaced."""
    names = [name for name in ANSWER_SIGNS if name in prompts.cells]
    if not names:
        return [TextAnswers(0, [])] * len(prompts.cells)
    written = prompts.cells[names].to_numpy(object).tolist()
    if source.architecture.causal:
        continued = list(_texts_to_continue(prompts, source, written))
    else:
        continued = list(_texts_before_masks(prompts, source, written))

    all_answers = []
    for number, (text, strings) in enumerate(continued):
        n_merged, each = tokenise_continuations(source.tokenizer, text, strings)
        if not all(continuation.ids for continuation in each) or (n_merged and not source.architecture.causal):
            raise ActstoreError(
                f"The answers {strings} of text {number} have no tokens of their own after that text. "
                "End the text at a word, and start each answer with a space."
            )
        answers = [
            Answer(string, ids, ranges, ANSWER_SIGNS[name])
            for name, string, (ids, ranges) in zip(names, strings, each, strict=True)
        ]
        all_answers.append(TextAnswers(n_merged, answers))

    spaced = [number for number, (_, strings) in enumerate(continued) if strings != written[number]]
    if spaced and source.architecture.causal:
        notify(
            f"A space is put before the answers of {len(spaced):,} of {len(written):,} texts, such as text "
            f"{spaced[0]}. --exact-answers turns that off."
        )
    merged = [number for number, text_answers in enumerate(all_answers) if text_answers.n_merged]
    if merged:
        notify(
            f"The tokenizer joins the end of {len(merged):,} texts, such as text {merged[0]}, with their answers. "
            "Those answers are read from the token before, and include that end of the text."
        )
    return all_answers


def _texts_to_continue(
    prompts: Prompts, source: ModelSource, written: list[list[str]]
) -> Iterator[tuple[str, list[str]]]:
    """Yield each text as a causal model reads it, and its answers with any spaces that they need."""
    for prompt, answers in zip(_rendered(prompts, source, continued=True), written, strict=True):
        has_own_space = any(answer[0].isspace() for answer in answers)
        if prompts.exact_answers or has_own_space:
            yield prompt.text, answers
        elif prompt.awaits_reply:
            yield prompt.text, [f" {answer}" if prompt.reply_takes_space else answer for answer in answers]
        else:
            yield prompt.text, with_spaces(prompt.text, answers)


def _texts_before_masks(
    prompts: Prompts, source: ModelSource, written: list[list[str]]
) -> Iterator[tuple[str, list[str]]]:
    """Yield what precedes each text's mask, and its answers. A space before the mask belongs to their first token."""
    for prompt, answers in zip(_rendered(prompts, source, continued=False), written, strict=True):
        before_mask = prompt.text.partition(source.tokenizer.mask_token or "\0")[0]
        space = " " if before_mask.endswith(" ") else ""
        yield before_mask.rstrip(" "), [space + answer.strip() for answer in answers]


def _rendered(prompts: Prompts, source: ModelSource, continued: bool) -> Iterator[_Rendered]:
    """Render each prompt, and warn of chats that do not end where the content of a reply would start."""
    corpus = prompts.corpus
    texts = corpus.texts["text"].tolist()
    if TURNS not in corpus.spans:
        for string in render(texts, corpus.words, source.settings.spacing).strings:
            yield _Rendered(string)
        return
    template = Template(source.tokenizer, source.settings.options_for_template, continued)
    for number, turns in corpus.spans[TURNS].groupby("text"):
        with explaining_refusals(number):
            chat = template.adapt(rebuild_chat(texts[number], turns)[0])
            string = template.apply(chat)
            before_reply = template.text_before_reply(chat) if continued and chat.awaits_reply else ""
        if before_reply not in ("", " "):
            notify(
                f"Warning: this model's replies start with {before_reply!r}, and the answers are read before that. "
                "To read them after it, end each chat with an assistant's message whose content is empty."
            )
        elif opens_reasoning(string) and continued:
            notify(
                "Warning: these chats end where the model's reasoning starts, so that is where the answers are read. "
                "Turn it off with --template-options, or end each chat with the start of the assistant's reply."
            )
        yield _Rendered(string, chat.awaits_reply, before_reply == " ")
