"""Reads a table with a word on each row, as corpora of reading times have it.

The words of each text are joined with spaces, and each row labels its word. Several rows may label the same word, as
when each reader has a row.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.formats.cells import spell
from actstore.corpus.formats.rows import WORD, UserTable, whole_numbers
from actstore.corpus.tables import TARGET_WORDS, Corpus
from actstore.messages import ActstoreError, notify

_TEXT_ID = "text_id"
_TEXT_ID_HEADINGS = ("item", "story", "story_id", "sent_id", "sentence_id", "document")
_POSITION_HEADINGS = ("word_index", "word_id", "word_number", "word_position", "zone", "position")


def corpus_from_word_rows(rows: UserTable, name: str) -> Corpus:
    """Make the texts, in the order of their first rows, with a target for each row. The caller adds the labels."""
    table = rows.table
    forms = _filled_strings(rows, WORD)
    text_of_row, _ = pd.factorize(_filled_strings(rows, _text_id_heading(rows)))
    position_heading = next((heading for heading in _POSITION_HEADINGS if heading in table), None)
    if position_heading:
        positions = whole_numbers(rows, position_heading)
    else:
        _require_one_row_each(rows, text_of_row, forms)
        positions = pd.Series(text_of_row).groupby(text_of_row).cumcount().to_numpy()

    words, first_rows, word_of_row = np.unique(
        np.stack([text_of_row, positions], axis=1), axis=0, return_index=True, return_inverse=True
    )
    differing = np.flatnonzero(forms != forms[first_rows][word_of_row])
    if len(differing):
        row = differing[0]
        earlier = forms[first_rows[word_of_row[row]]]
        cause = f"{forms[row]!r} and {earlier!r} have the same {position_heading} in one text."
        raise rows.error(table.index[row], f"{cause} Name the column of texts with --columns {_TEXT_ID}=NAME.")
    is_in_same_text = np.diff(words[:, 0]) == 0
    n_gaps = np.count_nonzero(is_in_same_text & (np.diff(words[:, 1]) > 1))
    if n_gaps:
        notify(
            f"Warning: in {rows.source}, {position_heading} skips a number in {n_gaps:,} places. "
            "The model reads the texts without any words that are missing."
        )

    builder = CorpusBuilder()
    for text_forms in np.split(forms[first_rows], np.flatnonzero(~is_in_same_text) + 1):
        builder.add_words(text_forms.tolist(), {})
    corpus = builder.build(name)
    return replace(corpus, spans={TARGET_WORDS: corpus.span_of_words(word_of_row, word_of_row)})


def _require_one_row_each(rows: UserTable, text_of_row: np.ndarray, forms: np.ndarray) -> None:
    """Say that the words are read in the order of their rows. Refuse a table in which every word has several rows."""
    advice = "Name a column of the words' positions with --columns word_index=NAME."
    counts = pd.DataFrame({"text": text_of_row, "form": forms}).value_counts()
    if counts.min() > 1:
        raise ActstoreError(f"In {rows.source}, every word has several rows, as if for several readers. {advice}")
    notify(f"{rows.source}: each text's words are read in the order of their rows. If that is wrong: {advice}")


def _text_id_heading(rows: UserTable) -> str:
    """Find the column that says which text each word belongs to."""
    if _TEXT_ID in rows.table:
        return _TEXT_ID
    found = [heading for heading in _TEXT_ID_HEADINGS if heading in rows.table]
    if len(found) != 1:
        candidates = f"It could be {' or '.join(found)}. " if found else ""
        raise ActstoreError(
            f"{rows.source} has a word on each row, so one column must say which text that word belongs to. "
            f"{candidates}Name it with --columns {_TEXT_ID}=NAME, or make each word a text with --text-column {WORD}."
        )
    return found[0]


def _filled_strings(rows: UserTable, heading: str) -> np.ndarray:
    """Return a column's cells as strings without outer spaces, and refuse an empty one."""
    strings = np.array([spell(cell).strip() for cell in rows.table[heading]], object)
    for number, string in zip(rows.table.index, strings, strict=True):
        if not string or "\0" in string:
            raise rows.error(number, f"the {heading} is empty, or is not text. Fill it in or delete the row.")
    return strings
