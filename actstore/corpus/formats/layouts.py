"""A user's table as a corpus. A row labels a text, a chat, a target word, or a span of characters."""

import re
import unicodedata
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.formats.cells import is_missing, spelt_column
from actstore.corpus.formats.chats import add_chat, holds_chats
from actstore.corpus.formats.rows import SPAN_HEADINGS, UserTable
from actstore.corpus.formats.text_columns import with_a_text_per_row
from actstore.corpus.tables import (
    CHAT_COLUMNS,
    PAIRS,
    TARGET_SPANS,
    TARGET_WORDS,
    Corpus,
    column_name,
    with_columns,
)
from actstore.messages import ActstoreError, notify

_INDEX_HEADINGS = ("target_index", "word_index")
_FOOTERS = ("total", "totals", "grand total", "sum", "average", "mean")
_SECOND_SPAN = ("start2", "end2")
_TARGET_HEADINGS = ("word_form", "target_word", "word", "target", "form", "span")


def corpus_of(rows: UserTable, name: str, text_column: str | None) -> Corpus:
    """A text per row and text column, even where they repeat. Its labels are still as they were spelt."""
    if not len(rows.table):
        return CorpusBuilder().build(name)
    rows, text_names = with_a_text_per_row(rows, text_column)
    table = rows.table
    index = [heading for heading in _INDEX_HEADINGS if heading in table][:1]
    offsets = [] if index else list(next((pair for pair in SPAN_HEADINGS if set(pair) <= set(table)), ()))
    offsets += _SECOND_SPAN if offsets and set(_SECOND_SPAN) <= set(table) else ()
    is_chat = holds_chats(text_names[0], table[text_names[0]].iloc[0])
    if len(text_names) > 1 and (index or offsets or is_chat):
        raise ActstoreError(f"{rows.source}: a pair of sentences is labelled as a whole, and cannot be a chat.")
    builder = (
        _read_chats(rows, text_names[0]) if is_chat else _read_texts(rows, text_names, rows.is_spelt and not offsets)
    )
    corpus, columns = builder.build(name), {}
    labels = table.drop(columns=[*text_names, *index, *offsets])
    for heading, cells in zip(
        labels, labels.to_numpy(object).T if rows.is_spelt else (labels[n] for n in labels), strict=True
    ):
        values = spelt_column(cells, rows.is_spelt)
        if any(values.categories):
            columns[f"col_{heading}" if is_chat and heading in CHAT_COLUMNS else column_name(heading)] = values
    if not index and not offsets:
        return replace(corpus, texts=with_columns(corpus.texts, columns))
    places = _target_words(rows, corpus, index[0]) if index else _target_spans(rows, corpus, offsets)
    return replace(
        corpus, spans={**corpus.spans, TARGET_WORDS if index else TARGET_SPANS: with_columns(places, columns)}
    )


def _read_chats(rows: UserTable, heading: str) -> CorpusBuilder:
    builder, tools = CorpusBuilder(), rows.table.get("tools", [None] * len(rows.table))
    for (number, cell), of_chat in zip(rows.table[heading].items(), tools, strict=True):
        add_chat(builder, rows, number, cell, of_chat)
    return builder


def _read_texts(rows: UserTable, headings: list[str], trim: bool) -> CorpusBuilder:
    """With two headings, each text is a pair of sentences."""
    builder, trimmed = CorpusBuilder(), 0
    for number, *cells in rows.table[headings].itertuples(name=None):
        for heading, cell in zip(headings, cells, strict=True):
            if is_missing(cell) or (isinstance(cell, str) and not cell.strip()):
                raise rows.error(number, f"the {heading} is empty. Fill it in or delete the row.")
            if not isinstance(cell, str) or re.search("[\0\ud800-\udfff]", cell):
                raise rows.error(number, f"the {heading} must be text, not {str(cell)[:60]!a}.")
        sentences = [cell.strip() for cell in cells] if trim else cells
        if sentences != cells:
            trimmed += 1
        builder.add(text := "\n".join(sentences))
        if len(sentences) > 1:
            builder.add_span(PAIRS, (0, len(sentences[0])), (len(sentences[0]) + 1, len(text)))
    if text.strip().lower().rstrip(":") in _FOOTERS:
        notify(f"Warning: {rows.source}, {rows.counted_in} {number}: {text!r} is read as a text, not as a footer.")
    if trimmed:
        notify(f"{rows.source}: dropped the spaces around {trimmed:,} texts. JSON lines and Parquet keep them.")
    return builder


def _whole_numbers(rows: UserTable, heading: str) -> np.ndarray:
    numbers = pd.to_numeric(rows.table[heading].astype(str).str.strip(), errors="coerce")
    if len(wrong := rows.table[heading][~(numbers % 1 == 0) | (numbers.abs() >= 2**31)]):
        advice = f"Rename the column {heading} if it is no position in the text."
        raise rows.error(wrong.index[0], f"{heading} must be a whole number, not {wrong.iloc[0]!r}. {advice}")
    return numbers.to_numpy(np.int32)


def _target_words(rows: UserTable, corpus: Corpus, heading: str) -> pd.DataFrame:
    index, counts = _whole_numbers(rows, heading), np.bincount(corpus.words["text"], minlength=len(corpus.texts))
    if len(wrong := np.flatnonzero((index < 0) | (index >= counts))):
        cause = (
            f"{heading} is {index[wrong[0]]}, but the text has {counts[wrong[0]]} words between spaces, counted from 0."
        )
        raise rows.error(rows.table.index[wrong[0]], cause)
    words, forms = np.cumsum(counts) - counts + index, corpus.words["form"].array
    _check_spelling(rows, forms[words], forms[(words - 1).clip(0)], f"{heading} counts words between spaces from 0")
    if punctuated := sum(unicodedata.category(form[-1])[0] == "P" and form[0].isalnum() for form in forms[words]):
        notify(
            f"{rows.source}: {punctuated:,} target words end in punctuation, which is then their last subword. "
            "Put a space before it, or give start and end columns instead."
        )
    return corpus.span_of_words(words, words)


def _target_spans(rows: UserTable, corpus: Corpus, headings: list[str]) -> pd.DataFrame:
    texts, offsets = corpus.texts["text"], [_whole_numbers(rows, heading) for heading in headings]
    rule = "spans count characters from 0, and leave out the end"
    for start, end in zip(offsets[::2], offsets[1::2], strict=True):
        if len(wrong := np.flatnonzero((start < 0) | (start >= end) | (end > texts.str.len().to_numpy()))):
            row = wrong[0]
            cause = f"{start[row]} to {end[row]} is no span of this text's {len(texts[row]):,} characters: {rule}."
            raise rows.error(rows.table.index[row], cause)

    def spelt(start_shift: int, end_shift: int) -> list[str]:
        places = zip(texts, offsets[0] + start_shift, offsets[1] + end_shift, strict=True)
        return [text[max(start, 0) : end] for text, start, end in places]

    for shifted in (spelt(0, 1), spelt(-1, 0), spelt(-1, -1)):
        _check_spelling(rows, spelt(0, 0), shifted, rule)
    names = ("start", "end", *_SECOND_SPAN)
    return pd.DataFrame({"text": np.arange(len(texts), dtype=np.int32), **dict(zip(names, offsets, strict=False))})


def _check_spelling(rows: UserTable, found: Any, found_if_shifted: Any, rule: str) -> None:
    """Where the table also spells its targets, positions that are off by one show."""

    def letters(strings: Any) -> np.ndarray:
        return np.array([re.sub(r"\W", "", string.lower()) for string in strings], object)

    for heading in (name for name in _TARGET_HEADINGS if name in rows.table):
        spelt = letters(spelt_column(rows.table[heading], rows.is_spelt))
        agrees, agrees_if_shifted = spelt == letters(found), spelt == letters(found_if_shifted)
        if agrees_if_shifted.sum() > max(agrees.sum(), len(spelt) / 2):
            row = np.flatnonzero(agrees_if_shifted & ~agrees)[0]
            raise rows.error(
                rows.table.index[row],
                f"the target is {found[row]!r}, but {heading} says {found_if_shifted[row]!r}: {rule}.",
            )
        if len(spelt) / 2 < agrees.sum() < len(spelt):
            first = rows.table.index[~agrees][0]
            notify(
                f"Warning: in {rows.source}, {np.sum(~agrees):,} targets differ from {heading}, "
                f"first in {rows.counted_in} {first}."
            )
