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
from actstore.corpus.formats.cells import is_missing, spell, string_column
from actstore.corpus.formats.chat_columns import (
    has_chat_prompts,
    name_unread_columns,
    whole_chats,
    with_instructions_as_chats,
)
from actstore.corpus.formats.chats import add_chat, holds_chats
from actstore.corpus.formats.rows import (
    INSTRUCTION,
    ROW_OPTIONS,
    SPAN_HEADINGS,
    WORD,
    UserTable,
    layout_heading,
    whole_numbers,
)
from actstore.corpus.formats.text_columns import with_a_text_per_row
from actstore.corpus.formats.word_rows import corpus_from_word_rows
from actstore.corpus.tables import (
    CHAT_COLUMNS,
    PAIRS,
    REPLY_ID,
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


def corpus_from_table(rows: UserTable, name: str, text_column: str | None, *, reads_completions: bool = True) -> Corpus:
    """Make a corpus with a text for each row and text column. The remaining columns label the texts or the targets.

    Repeated texts are all kept, and labels are all strings. `joining.py` deals with both later. `reads_completions`
    says whether a column of replies is read after the chats that it answers.
    """
    if not len(rows.table):
        return CorpusBuilder().build(name)
    layout = layout_heading(rows.table, text_column)
    if layout == WORD:
        corpus = corpus_from_word_rows(rows, name)
        labels = _label_columns(rows.table.drop(columns=WORD), rows.all_strings, is_chat=False)
        return replace(corpus, spans={TARGET_WORDS: with_columns(corpus.spans[TARGET_WORDS], labels)})
    reply_heading = "completion" if "completion" in rows.table and not text_column else None
    if layout == INSTRUCTION:
        rows, reply_heading = with_instructions_as_chats(rows)

    rows, text_headings = with_a_text_per_row(rows, text_column)
    table = rows.table
    heading = text_headings[0]
    index_headings = [heading for heading in _INDEX_HEADINGS if heading in table][:1]
    offset_headings = [] if index_headings else _offset_headings(table)
    is_chat = holds_chats(heading, table[heading].iloc[0]) or has_chat_prompts(table, heading)
    is_pair = len(text_headings) > 1
    if is_pair and (index_headings or offset_headings or is_chat):
        raise ActstoreError(f"{rows.source}: a pair of sentences is labelled as a whole, and cannot be a chat.")

    read_headings = set(text_headings)
    if is_chat:
        builder, joined_headings = _read_chats(rows, heading, reply_heading if reads_completions else None)
        read_headings |= joined_headings
    else:
        if not (is_pair or index_headings or offset_headings):
            rows = _with_subjects_filled_in(rows, heading)
        builder = _read_texts(rows, text_headings, strip=rows.all_strings and not offset_headings)
    if heading != REPLY_ID:  # such a table only labels replies, so no model reads it
        name_unread_columns(rows, read_headings, is_text_chosen=bool(text_column))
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


def _read_chats(rows: UserTable, heading: str, reply_heading: str | None) -> tuple[CorpusBuilder, set[str]]:
    """Return a builder that holds the chat of each row, and the other columns that a model reads with those chats."""
    builder = CorpusBuilder()
    table = rows.table
    try:
        chats, joined_headings = whole_chats(rows, heading, reply_heading)
    except RecursionError as error:
        raise ActstoreError(f"{rows.source}: a chat is nested too deeply.") from error
    nothing = [None] * len(table)
    cells = zip(table.index, chats, table.get("tools", nothing), table.get(ROW_OPTIONS, nothing), strict=True)
    for number, chat, tools, options in cells:
        add_chat(builder, rows, number, chat, tools, options)
    return builder, {*joined_headings, "tools", ROW_OPTIONS}


def _with_subjects_filled_in(rows: UserTable, heading: str) -> UserTable:
    """Put each row's `subject` in its text, if every text leaves a `{}` for it, as prompts about facts often do."""
    table = rows.table
    if "subject" not in table or not all(isinstance(text, str) and text.count("{}") == 1 for text in table[heading]):
        return rows
    notify(f"{rows.source}: the {{}} in each text is filled in with its row's subject.")
    texts = [text.replace("{}", spell(subject)) for text, subject in zip(table[heading], table["subject"], strict=True)]
    return replace(rows, table=table.assign(**{heading: pd.Series(texts, table.index, dtype=object)}))


def _read_texts(rows: UserTable, headings: list[str], strip: bool) -> CorpusBuilder:
    """Return a builder that holds each row's text. With two headings, that is a pair of sentences on two lines."""
    builder = CorpusBuilder()
    n_stripped = 0
    for number, *cells in rows.table[headings].itertuples(name=None):
        for heading, cell in zip(headings, cells, strict=True):
            if is_missing(cell) or (isinstance(cell, str) and not cell.strip()):
                advice = "Fill it in or delete the row."
                if headings == [INSTRUCTION, "input"]:
                    advice = "Without --text-column, an instruction and any input are read as a chat."
                raise rows.error(number, f"the {heading} is empty. {advice}")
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


def _target_words(rows: UserTable, corpus: Corpus, heading: str) -> pd.DataFrame:
    """Check the index of each row's target word, in the column `heading`. Return its `text`, `start` and `end`."""
    index = whole_numbers(rows, heading)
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
    offsets = [whole_numbers(rows, heading) for heading in headings]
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
