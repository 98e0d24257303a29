"""Turns a table with token ids, as inference servers give them, into a corpus of prompts and replies.

A row is either one reply, or a server's whole response with its replies nested in `choices` or `outputs`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from actstore.corpus.formats.cells import is_missing, spell
from actstore.corpus.formats.chats import as_list, role_of
from actstore.corpus.formats.layouts import corpus_from_table
from actstore.corpus.formats.rows import INPUT_IDS, TEXT_HEADINGS, UserTable, plain_heading
from actstore.corpus.replies import GetVocabulary, Vocabulary, prompt_and_reply, stable_id, with_replies
from actstore.corpus.tables import GENERATED, PROMPT_ID, REPLY_ID, TOKEN_IDS, Corpus
from actstore.messages import ActstoreError

_PROMPT_IDS = "prompt_token_ids"
_NESTED_HEADINGS = ("choices", "outputs")
_REPLY_HEADINGS = ("text", "reply", "response", "completion")  # may hold the reply as the server decoded it
_NOT_LABELS = ("usage", "metrics", "logprobs", "prompt_logprobs", "kv_transfer_params", TOKEN_IDS, _PROMPT_IDS)


class _ParsedReply(NamedTuple):
    """One reply of the table."""

    prompt_row: dict[str, Any]  # the prompt, as `text` or `messages`, and the labels
    prompt_ids: list[int]  # empty if the table has none
    reply_ids: list[int]
    given_text: str  # the reply as the table writes it, or ""


def holds_token_ids(table: pd.DataFrame) -> bool:
    """Tell whether a table has a column `token_ids`, or nested replies with that key in its first row."""
    if not len(table):
        return False
    for heading in _NESTED_HEADINGS:
        if heading in table:
            replies = as_list(table[heading].iloc[0])
            if any(isinstance(reply, dict) and TOKEN_IDS in reply for reply in replies):
                return True
    return TOKEN_IDS in table


def with_input_ids_as_token_ids(rows: UserTable) -> UserTable:
    """Turn a tokenised dataset's `input_ids` into `token_ids`, without the padding that its `attention_mask` hides."""
    table = rows.table
    all_ids = []
    for number, row in _rows_as_dicts(table):
        ids = as_list(row.get(INPUT_IDS))
        mask = as_list(row["attention_mask"]) if "attention_mask" in row else [1] * len(ids)
        if len(mask) != len(ids):
            raise rows.error(number, f"attention_mask must have a 0 or a 1 for each of the {INPUT_IDS}.")
        if any(as_list(row.get("token_type_ids"))):
            raise rows.error(number, "ids cannot be read as a pair of sentences. Give the two with --text-column a+b.")
        kept = [token_id for token_id, is_visible in zip(ids, mask, strict=True) if is_visible]
        if not kept:
            raise rows.error(number, f"{INPUT_IDS} must be a list of whole numbers, such as [464, 3797].")
        all_ids.append(kept)
    # The ids are the whole text. Any columns that spell it, or that have a number for each token, are not labels.
    unused = [INPUT_IDS, "attention_mask", "token_type_ids", _PROMPT_IDS, *TEXT_HEADINGS, *_REPLY_HEADINGS]
    if "labels" in table and as_list(table["labels"].iloc[0]):
        unused.append("labels")
    table = table.drop(columns=unused, errors="ignore")
    return replace(rows, table=table.assign(**{TOKEN_IDS: pd.Series(all_ids, table.index, dtype=object)}))


def corpus_from_token_ids(
    rows: UserTable, name: str, text_column: str | None, get_vocabulary: GetVocabulary | None
) -> Corpus:
    """Make a corpus with a text for each reply: its prompt, and then its ids as the model's vocabulary decodes them."""
    if get_vocabulary is None:
        raise ActstoreError(
            f"{rows.source} holds token ids, which only `extract` and `score` read. Give the texts instead, or rename "
            f"the column of ids if it is only a label."
        )
    numbered = [(number, record) for number, row in _rows_as_dicts(rows.table) for record in _flatten_replies(row)]
    vocabulary = get_vocabulary()
    prompt_heading = plain_heading(text_column) if text_column else None
    replies = [_parse_reply(rows, number, record, prompt_heading, vocabulary) for number, record in numbered]
    prompt_rows, prompt_ids, reply_ids, given_texts = zip(*replies, strict=True)

    table = pd.DataFrame(list(prompt_rows), index=[number for number, _ in numbered], dtype=object)
    rows = replace(rows, table=table, all_strings=False)
    prompts = corpus_from_table(rows, name, "messages" if "messages" in table else "text")
    corpus = with_replies(prompts, prompt_ids, reply_ids, vocabulary)
    _require_same_tokenizer(rows, corpus, given_texts)
    return corpus


def _require_same_tokenizer(rows: UserTable, corpus: Corpus, given_texts: tuple[str, ...]) -> None:
    """Refuse the ids if most of the replies that the table writes out are not found in the decoded texts.

    Whitespace is ignored. A few replies may still differ, since servers clean their text in ways of their own.
    """
    n_compared = 0
    mismatches = []
    replies = prompt_and_reply(corpus)["reply"]
    for number, given, text, reply in zip(rows.table.index, given_texts, corpus.texts["text"], replies, strict=True):
        if given.strip():
            n_compared += 1
            if "".join(given.split()) not in "".join(text.split()):
                mismatches.append((number, given, reply))
    if 2 * len(mismatches) > n_compared:
        number, given, reply = mismatches[0]
        raise rows.error(number, f"this model reads the ids as {reply[:40]!r}, not {given[:40]!r}. They are another's.")


def _rows_as_dicts(table: pd.DataFrame) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each row's number, and its cells that are not missing."""
    for number, row in zip(table.index, table.to_dict("records"), strict=True):
        yield number, {name: cell for name, cell in row.items() if not is_missing(cell)}


def _flatten_replies(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a flat record for each reply that is nested in a row, with the row's other cells, or else the row."""
    nested = []
    for heading in _NESTED_HEADINGS:
        nested += [reply for reply in as_list(row.get(heading)) if isinstance(reply, dict)]
    if TOKEN_IDS in row or not nested:
        yield row
        return
    shared = {name: cell for name, cell in row.items() if name not in _NESTED_HEADINGS}
    for reply in nested:
        content = reply["message"].get("content") if isinstance(reply.get("message"), dict) else reply.get("text")
        own = {name: reply.get(name) for name in (TOKEN_IDS, _PROMPT_IDS, "finish_reason")}
        own |= {"reply": content, "sample": reply.get("index")}
        yield shared | {name: cell for name, cell in own.items() if cell is not None}


def _parse_reply(
    rows: UserTable, number: int, record: dict[str, Any], prompt_heading: str | None, vocabulary: Vocabulary
) -> _ParsedReply:
    """Parse the flat record of one reply. `prompt_heading` is the column that `--text-column` names, if any."""
    if TOKEN_IDS not in record:
        raise rows.error(number, f"there are no {TOKEN_IDS}. vLLM's server gives them with return_token_ids.")
    prompt_ids = _checked_ids(rows, number, record, _PROMPT_IDS, vocabulary)
    reply_ids = _checked_ids(rows, number, record, TOKEN_IDS, vocabulary)

    if not prompt_heading:
        # Servers use `text` for the reply.
        prompt_heading = next((name for name in TEXT_HEADINGS if name != "text" and name in record), None)
    elif prompt_heading not in record:
        raise rows.error(number, f"there is no {prompt_heading}.")
    prompt = record.pop(prompt_heading) if prompt_heading else None
    given_text = next((spell(record[name]) for name in _REPLY_HEADINGS if name in record), "")
    if prompt is None and not prompt_ids:  # the ids are a whole text's, with no reply
        prompt_ids = reply_ids
        reply_ids = []

    is_plain_prompt = prompt_heading == "prompt" and isinstance(prompt, str)
    messages = [] if is_plain_prompt else as_list(prompt)
    if messages and role_of(messages[-1]) == "assistant":
        # The chat already ends with the reply, which is not a part of the prompt.
        content = messages.pop().get("content")
        if not given_text and isinstance(content, str):
            given_text = content
    prompt_cell = {"messages": messages} if messages else {"text": prompt or vocabulary.prompt_text(prompt_ids)}

    ids = {PROMPT_ID: stable_id("p", prompt_cell), REPLY_ID: stable_id("r", prompt_cell, prompt_ids, reply_ids)}
    return _ParsedReply(_labels_in(record) | prompt_cell | ids, prompt_ids, reply_ids, given_text)


def _labels_in(record: dict[str, Any]) -> dict[str, Any]:
    """Return the cells of a reply's record that become labels, under the names that the corpus gives them."""
    labels = {}
    for name, cell in record.items():
        if name in (REPLY_ID, PROMPT_ID, GENERATED):  # actstore makes columns of these names itself
            labels[f"col_{name}"] = cell
        elif name not in (*_NOT_LABELS, *_REPLY_HEADINGS, "messages"):
            labels[name] = cell
    if "finish_reason" in labels:
        labels["stop_reason"] = labels.pop("finish_reason")
    return labels


def _checked_ids(rows: UserTable, number: int, record: dict[str, Any], name: str, vocabulary: Vocabulary) -> list[int]:
    """Return the token ids in a record's cell, if it has that one. Refuse anything but ids of this vocabulary."""
    cell = record.get(name, [])
    try:
        ids = as_list(cell)
    except RecursionError:
        ids = []
    is_not_a_list = not ids and spell(cell).strip() not in ("", "[]")
    if is_not_a_list or not all(type(token_id) is int for token_id in ids):
        raise rows.error(number, f"{name} must be a list of whole numbers, such as [464, 3797].")
    outside = [token_id for token_id in ids if not 0 <= token_id < vocabulary.size]
    if outside:
        raise rows.error(number, f"the id {outside[0]} is outside this model's vocabulary of {vocabulary.size:,}.")
    return ids
