"""Turns a user's table into a corpus. The table's headings show its layout.

A row labels a whole text or chat, unless it also points at a target in the text. A target is a word, given by a column
such as `target_index`, or a span of characters, given by columns such as `start` and `end`.
"""

import re
import unicodedata
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.formats.cells import is_missing, string_column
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
_TARGET_HEADINGS = ("word_form", "target_word", "word", "target", "form", "span")  # may hold a target's own text


def corpus_from_table(rows: UserTable, name: str, text_column: str | None) -> Corpus:
    """Make a corpus with a text for each row and text column. The remaining columns label the texts or the targets.

    Repeated texts are all kept, and labels are all strings. `joining.py` deals with both later.
    """
    if not len(rows.table):
        return CorpusBuilder().build(name)
    rows, text_headings = with_a_text_per_row(rows, text_column)
    table = rows.table
    index_headings = [heading for heading in _INDEX_HEADINGS if heading in table][:1]
    offset_headings = [] if index_headings else _offset_headings(table)
    is_chat = holds_chats(text_headings[0], table[text_headings[0]].iloc[0])
    is_pair = len(text_headings) > 1
    if is_pair and (index_headings or offset_headings or is_chat):
        raise ActstoreError(f"{rows.source}: a pair of sentences is labelled as a whole, and cannot be a chat.")

    if is_chat:
        builder = _read_chats(rows, text_headings[0])
    else:
        builder = _read_texts(rows, text_headings, strip=rows.all_strings and not offset_headings)
    corpus = builder.build(name)
    other_columns = table.drop(columns=[*text_headings, *index_headings, *offset_headings])
    labels = _label_columns(other_columns, rows.all_strings, is_chat)

    if index_headings:
        targets = with_columns(_target_words(rows, corpus, index_headings[0]), labels)
        return replace(corpus, spans={**corpus.spans, TARGET_WORDS: targets})
    if offset_headings:
        targets = with_columns(_target_spans(rows, corpus, offset_headings), labels)
        return replace(corpus, spans={**corpus.spans, TARGET_SPANS: targets})
    return replace(corpus, texts=with_columns(corpus.texts, labels))


def _offset_headings(table: pd.DataFrame) -> list[str]:
    """Return the headings of a span's start and end, followed by any second span's. It is empty without spans."""
    for pair in SPAN_HEADINGS:
        if set(pair) <= set(table):
            return [*pair, *_SECOND_SPAN] if set(_SECOND_SPAN) <= set(table) else list(pair)
    return []


def _label_columns(table: pd.DataFrame, all_strings: bool, is_chat: bool) -> dict[str, pd.Categorical]:
    """Convert each column that has any value to strings, under a name that no built-in column has."""
    # One array of all cells is quicker for a wide table, but would change the types of cells that have them.
    columns = table.to_numpy(object).T if all_strings else (table[heading] for heading in table)
    labels = {}
    for heading, cells in zip(table, columns, strict=True):
        values = string_column(cells, all_strings)
        if any(values.categories):
            name = f"col_{heading}" if is_chat and heading in CHAT_COLUMNS else column_name(heading)
            labels[name] = values
    return labels


def _read_chats(rows: UserTable, heading: str) -> CorpusBuilder:
    """Return a builder that holds the chat in each row of a column, with the row's `tools` if the table has those."""
    builder = CorpusBuilder()
    tools_column = rows.table.get("tools", [None] * len(rows.table))
    for (number, cell), tools in zip(rows.table[heading].items(), tools_column, strict=True):
        add_chat(builder, rows, number, cell, tools)
    return builder


def _read_texts(rows: UserTable, headings: list[str], strip: bool) -> CorpusBuilder:
    """Return a builder that holds each row's text. With two headings, that is a pair of sentences on two lines."""
    builder = CorpusBuilder()
    n_stripped = 0
    for number, *cells in rows.table[headings].itertuples(name=None):
        for heading, cell in zip(headings, cells, strict=True):
            if is_missing(cell) or (isinstance(cell, str) and not cell.strip()):
                raise rows.error(number, f"the {heading} is empty. Fill it in or delete the row.")
            if not isinstance(cell, str) or re.search("[\0\ud800-\udfff]", cell):
                raise rows.error(number, f"the {heading} must be text, not {str(cell)[:60]!a}.")
        sentences = [cell.strip() for cell in cells] if strip else cells
        if sentences != cells:
            n_stripped += 1
        text = "\n".join(sentences)
        builder.add(text)
        if len(sentences) > 1:
            builder.add_span(PAIRS, (0, len(sentences[0])), (len(sentences[0]) + 1, len(text)))
    # The last row may be a spreadsheet's line of totals.
    if text.strip().lower().rstrip(":") in _FOOTERS:
        notify(f"Warning: {rows.source}, {rows.row_noun} {number}: {text!r} is read as a text, not as a footer.")
    if n_stripped:
        notify(f"{rows.source}: dropped the spaces around {n_stripped:,} texts. JSON lines and Parquet keep them.")
    return builder


def _whole_numbers(rows: UserTable, heading: str) -> np.ndarray:
    """Return a column of positions as int32, and refuse any cell that is not such a number."""
    cells = rows.table[heading]
    numbers = pd.to_numeric(cells.astype(str).str.strip(), errors="coerce")
    wrong = cells[~(numbers % 1 == 0) | (numbers.abs() >= 2**31)]
    if len(wrong):
        advice = f"Rename the column {heading} if it is no position in the text."
        raise rows.error(wrong.index[0], f"{heading} must be a whole number, not {wrong.iloc[0]!r}. {advice}")
    return numbers.to_numpy(np.int32)


def _target_words(rows: UserTable, corpus: Corpus, heading: str) -> pd.DataFrame:
    """Check the index of each row's target word, in the column `heading`. Return its `text`, `start` and `end`."""
    index = _whole_numbers(rows, heading)
    n_words = np.bincount(corpus.words["text"], minlength=len(corpus.texts))
    out_of_range = np.flatnonzero((index < 0) | (index >= n_words))
    if len(out_of_range):
        row = out_of_range[0]
        cause = f"{heading} is {index[row]}, but the text has {n_words[row]} words between spaces, counted from 0."
        raise rows.error(rows.table.index[row], cause)

    words = np.cumsum(n_words) - n_words + index
    forms = corpus.words["form"].array
    previous_words = (words - 1).clip(0)
    _check_off_by_one(rows, forms[words], forms[previous_words], f"{heading} counts words between spaces from 0")
    n_punctuated = sum(unicodedata.category(form[-1])[0] == "P" and form[0].isalnum() for form in forms[words])
    if n_punctuated:
        notify(
            f"{rows.source}: {n_punctuated:,} target words end in punctuation, which is then their last subword. "
            "Put a space before it, or give start and end columns instead."
        )
    return corpus.span_of_words(words, words)


def _target_spans(rows: UserTable, corpus: Corpus, headings: list[str]) -> pd.DataFrame:
    """Check the offsets in the columns `headings`. Return each row's `text`, `start`, `end` and any second span."""
    texts = corpus.texts["text"]
    lengths = texts.str.len().to_numpy()
    offsets = [_whole_numbers(rows, heading) for heading in headings]
    rule = "spans count characters from 0, and leave out the end"
    for start, end in zip(offsets[::2], offsets[1::2], strict=True):
        out_of_range = np.flatnonzero((start < 0) | (start >= end) | (end > lengths))
        if len(out_of_range):
            row = out_of_range[0]
            cause = f"{start[row]} to {end[row]} is no span of this text's {len(texts[row]):,} characters: {rule}."
            raise rows.error(rows.table.index[row], cause)

    def span_texts(start_shift: int, end_shift: int) -> list[str]:
        """Return the characters of each row's first span, after shifting its start and its end."""
        spans = zip(texts, offsets[0] + start_shift, offsets[1] + end_shift, strict=True)
        return [text[max(start, 0) : end] for text, start, end in spans]

    # These are the usual mistakes: an inclusive end, counting from 1 with an inclusive end, and counting from 1.
    for start_shift, end_shift in ((0, 1), (-1, 0), (-1, -1)):
        _check_off_by_one(rows, span_texts(0, 0), span_texts(start_shift, end_shift), rule)
    columns = dict(zip(("start", "end", *_SECOND_SPAN), offsets, strict=False))
    return pd.DataFrame({"text": np.arange(len(texts), dtype=np.int32), **columns})


def _check_off_by_one(rows: UserTable, found: Any, found_if_shifted: Any, rule: str) -> None:
    """Compare the targets that the positions point at with any column that also writes them out.

    `found` has the string at each row's position, and `found_if_shifted` that at a position which is off by one. If the
    column mostly agrees with the shifted strings, the table is refused with `rule` as advice. If it agrees with most
    of `found` but not all, there is a warning.
    """

    def letters(strings: Any) -> np.ndarray:
        return np.array([re.sub(r"\W", "", string.lower()) for string in strings], object)

    for heading in _TARGET_HEADINGS:
        if heading not in rows.table:
            continue
        written = letters(string_column(rows.table[heading], rows.all_strings))
        agrees = written == letters(found)
        agrees_if_shifted = written == letters(found_if_shifted)
        if agrees_if_shifted.sum() > max(agrees.sum(), len(written) / 2):
            row = np.flatnonzero(agrees_if_shifted & ~agrees)[0]
            cause = f"the target is {found[row]!r}, but {heading} says {found_if_shifted[row]!r}: {rule}."
            raise rows.error(rows.table.index[row], cause)
        if len(written) / 2 < agrees.sum() < len(written):
            first = rows.table.index[~agrees][0]
            notify(
                f"Warning: in {rows.source}, {np.sum(~agrees):,} targets differ from {heading}, "
                f"first in {rows.row_noun} {first}."
            )
