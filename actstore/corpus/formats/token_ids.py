"""Tables with token ids, as inference servers give them: flat, or a response a row with its `choices` or `outputs`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from actstore.corpus.formats.cells import is_missing, spell
from actstore.corpus.formats.chats import as_list
from actstore.corpus.formats.layouts import corpus_of
from actstore.corpus.formats.rows import TEXT_HEADINGS, UserTable, plain_heading
from actstore.corpus.replies import GetVocabulary, Vocabulary, prompt_and_reply, stable_id, with_replies
from actstore.corpus.tables import GENERATED, PROMPT_ID, REPLY_ID, TOKEN_IDS, Corpus
from actstore.messages import ActstoreError

_PROMPT_IDS = "prompt_token_ids"
_NESTED = ("choices", "outputs")
_SPELLING_THE_REPLY = ("text", "reply", "response", "completion")
_NOT_LABELS = ("usage", "metrics", "logprobs", "prompt_logprobs", "kv_transfer_params", TOKEN_IDS, _PROMPT_IDS)


def holds_token_ids(table: pd.DataFrame) -> bool:
    replies = (reply for name in _NESTED if name in table for reply in as_list(table[name].iloc[0]))
    has_nested = len(table) and any(isinstance(reply, dict) and TOKEN_IDS in reply for reply in replies)
    return bool(has_nested or (len(table) and TOKEN_IDS in table))


def corpus_of_ids(rows: UserTable, name: str, text_column: str | None, get_vocabulary: GetVocabulary | None) -> Corpus:
    if get_vocabulary is None:
        raise ActstoreError(
            f"{rows.source} holds token ids, which only a model can read. Give it to `extract` or `score`, "
            f"or rename the column {TOKEN_IDS}."
        )
    numbered = [(number, reply) for number, row in _records(rows.table) for reply in _replies_in(row)]
    vocabulary, chosen = get_vocabulary(), plain_heading(text_column) if text_column else None
    read = [_read(rows, number, record, chosen, vocabulary) for number, record in numbered]
    records, prompt_ids, reply_ids, spellings = zip(*read, strict=True)
    table = pd.DataFrame(list(records), [number for number, _ in numbered], dtype=object)
    heading = "messages" if "messages" in table else "text"
    prompts = corpus_of(replace(rows, table=table, is_spelt=False), name, heading)
    corpus = with_replies(prompts, prompt_ids, reply_ids, vocabulary)
    decoded = zip(table.index, spellings, corpus.texts["text"], prompt_and_reply(corpus)["reply"], strict=True)
    checked = [(number, given, whole, reply) for number, given, whole, reply in decoded if given.strip()]
    # A few may differ, since servers clean their text in ways of their own.
    wrong = [entry for entry in checked if "".join(entry[1].split()) not in "".join(entry[2].split())]
    if 2 * len(wrong) > len(checked):
        number, given, _, reply = wrong[0]
        raise rows.error(number, f"this model reads the ids as {reply[:40]!r}, not {given[:40]!r}. They are another's.")
    return corpus


def _records(table: pd.DataFrame) -> Iterator[tuple[Any, dict[str, Any]]]:
    for number, row in zip(table.index, table.to_dict("records"), strict=True):
        yield number, {name: cell for name, cell in row.items() if not is_missing(cell)}


def _replies_in(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    nested = [reply for name in _NESTED for reply in as_list(row.get(name)) if isinstance(reply, dict)]
    if TOKEN_IDS in row or not nested:
        yield row
        return
    for reply in nested:
        content = reply["message"].get("content") if isinstance(reply.get("message"), dict) else reply.get("text")
        own = {name: reply.get(name) for name in (TOKEN_IDS, _PROMPT_IDS, "finish_reason")}
        own |= {"reply": content, "sample": reply.get("index")}
        shared = {name: cell for name, cell in row.items() if name not in _NESTED}
        yield shared | {name: cell for name, cell in own.items() if cell is not None}


def _read(
    rows: UserTable, number: int, record: dict[str, Any], chosen: str | None, vocabulary: Vocabulary
) -> tuple[dict[str, Any], list[int], list[int], str]:
    """The prompt with its labels, the ids of both, and the reply as the table spells it."""
    if TOKEN_IDS not in record:
        raise rows.error(number, f"there are no {TOKEN_IDS}. vLLM's server gives them with return_token_ids.")
    prompt_ids, reply_ids = (_ids(rows, number, record, name, vocabulary) for name in (_PROMPT_IDS, TOKEN_IDS))
    headings = [chosen] if chosen else [name for name in TEXT_HEADINGS if name != "text"]
    heading = next((name for name in headings if name in record), None)
    if chosen and not heading:
        raise rows.error(number, f"there is no {chosen}.")
    prompt = record.pop(heading) if heading else None
    spelling = next((spell(record[name]) for name in _SPELLING_THE_REPLY if name in record), "")
    if prompt is None and not prompt_ids:  # the ids are a whole text's
        prompt_ids, reply_ids = reply_ids, []
    messages = as_list(prompt) if heading != "prompt" or not isinstance(prompt, str) else []
    if messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant":
        content = messages.pop().get("content")
        spelling = spelling or (content if isinstance(content, str) else "")
    text = {"messages": messages} if messages else {"text": prompt or vocabulary.prompt_text(prompt_ids)}
    labels = {
        f"col_{name}" if name in (REPLY_ID, PROMPT_ID, GENERATED) else name: cell
        for name, cell in record.items()
        if name not in (*_NOT_LABELS, *_SPELLING_THE_REPLY, "messages")
    }
    if "finish_reason" in labels:
        labels["stop_reason"] = labels.pop("finish_reason")
    ids = {PROMPT_ID: stable_id("p", text), REPLY_ID: stable_id("r", text, prompt_ids, reply_ids)}
    return labels | text | ids, prompt_ids, reply_ids, spelling


def _ids(rows: UserTable, number: int, record: dict[str, Any], name: str, vocabulary: Vocabulary) -> list[int]:
    cell = record.get(name, [])
    try:
        ids = as_list(cell)
    except RecursionError:
        ids = []
    if not all(type(id) is int for id in ids) or (not ids and spell(cell).strip() not in ("", "[]")):
        raise rows.error(number, f"{name} must be a list of whole numbers, such as [464, 3797].")
    if outside := [id for id in ids if not 0 <= id < vocabulary.size]:
        raise rows.error(number, f"the id {outside[0]} is outside this model's vocabulary of {vocabulary.size:,}.")
    return ids
