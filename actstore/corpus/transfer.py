"""Copies annotations from one corpus to the same sentences in another, as `actstore annotate` does.

Throughout, `base` is the corpus that gains annotations, usually a store's, and `given` is the one that has them.
Sentences are matched by their words or their text, and replies by their `reply_id`.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import (
    MODEL_INPUT_TABLES,
    NUMBER,
    RANGE_COLUMNS,
    REPLY_ID,
    SOURCE_COLUMN,
    SOURCE_FILE,
    SOURCE_FOLDER,
    SOURCE_ROW,
    SOURCE_STORE,
    TEMPLATE_OPTIONS,
    TURNS,
    WORD_COLUMNS,
    Corpus,
    as_strings,
    map_categories,
    repeated,
    spell_number,
    stack_tables,
    with_columns,
)
from actstore.corpus.targets import TARGET_TABLES, with_targets_on_words
from actstore.groups import Groups
from actstore.messages import ActstoreError, notify

# The keys that sentences are matched by, strictest first, so that a repeated sentence finds its own copy.
_MATCH_KEYS = (["document", "forms"], ["split", "forms"], ["forms"], ["string"])
_NOT_COPIED = {
    *WORD_COLUMNS,
    "sent_id",
    "document",
    SOURCE_FILE,
    SOURCE_FOLDER,
    SOURCE_ROW,
    SOURCE_COLUMN,
    SOURCE_STORE,
}


def transfer_annotations(base: Corpus, given: Corpus, overwrite: bool, *, with_splits: bool = True) -> Corpus:
    """Return `base` with the word labels, text labels and spans that `given` has for the sentences that they share.

    Where both have a label and they differ, the given one is taken only with `overwrite`. Spans, other than targets,
    always replace those of the same task and sentence. Without `with_splits`, the given splits are ignored.
    """
    matches = _match_sentences(base, given)
    if not len(matches):
        raise ActstoreError(f"None of the {len(given.texts):,} texts of {given.name} is in the store's corpus.")
    n_unmatched = len(given.texts) - matches["text_given"].nunique()
    if n_unmatched:
        notify(f"{n_unmatched:,} of {len(given.texts):,} texts are not in the store word for word, and are left out.")
    if not with_splits:
        given = _without_splits(base, given)

    base_word_of = _match_words(matches, len(given.words))
    matched_words = np.flatnonzero(base_word_of >= 0)
    words = _merge_columns(base.words, given.words.iloc[matched_words], base_word_of[matched_words], overwrite)
    result = replace(base, words=words)

    if "sentence" not in base.words:
        texts = _merge_columns(base.texts, given.texts.iloc[matches["text_given"]], matches["text"], overwrite)
        result = replace(result, texts=texts)
    else:
        left_out = ", ".join(sorted(set(given.texts) - _NOT_COPIED - {"split"}))
        if left_out:
            notify(f"The store's texts are whole documents, so labels of single sentences are left out: {left_out}.")

    for name, table in given.spans.items():
        if name in MODEL_INPUT_TABLES:
            continue
        spans = _locate_spans(base, given, table, matches, base_word_of)
        if not len(spans):
            continue
        if name in TARGET_TABLES:
            result = _merge_targets(result, name, spans, overwrite)
        else:
            result = result.with_spans(name, spans)
    return with_targets_on_words(result)


class SentenceFinder:
    """Finds the texts of a store that `transfer_annotations` could match with `given`, so that no others are held."""

    def __init__(self, given: Corpus) -> None:
        sentences = _sentences_with_keys(given)
        self._given_keys = {key: set(sentences[key].tolist()) for key in ("forms", "string")}

    def texts_in(self, base: Corpus) -> np.ndarray:
        """Return a mask of the texts of `base` in which some sentence has the words or the text of a given one."""
        sentences = _sentences_with_keys(base)
        found = np.zeros(len(base.texts), bool)
        for key, given_values in self._given_keys.items():
            is_given = np.array([value in given_values for value in sentences[key].tolist()], bool)
            found[sentences["text"].to_numpy()[is_given]] = True
        return found


def _without_splits(base: Corpus, given: Corpus) -> Corpus:
    """Return `given` with every split blanked. If `base` has no splits either, tell the user how to give some."""
    if not any(base.texts["split"].unique()):
        notify("The names of files give the store no splits. For that, write SPLIT=FILE or add a split column.")

    def blanked(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(split=repeated("", len(table))) if "split" in table else table

    spans = {name: blanked(table) for name, table in given.spans.items()}
    return replace(given, texts=blanked(given.texts), spans=spans)


def _merge_targets(corpus: Corpus, name: str, given: pd.DataFrame, overwrite: bool) -> Corpus:
    """Merge target words or spans into the corpus's table `name`, so that none of either is lost.

    A target that the corpus already has gains the given columns, and any other is added as a new row.
    """
    range_columns = [column for column in RANGE_COLUMNS if column in given]
    stored = corpus.spans.get(name, given[range_columns].iloc[:0])
    if range_columns != [column for column in RANGE_COLUMNS if column in stored]:
        raise ActstoreError("The store's targets and these cannot be joined: only one table has start2 and end2.")

    given, stored_rows = _match_targets(stored, given, range_columns)
    is_new = np.isnan(stored_rows)

    # A new target without a split takes that of its text.
    added = given[is_new]
    text_splits = np.asarray(corpus.texts["split"], object)[added["text"]]
    added = added.assign(split=pd.Categorical(np.where(added["split"] == "", text_splits, added["split"])))

    labels = given.drop(columns=range_columns)
    updated = _merge_columns(stored, labels[~is_new], stored_rows[~is_new].astype(int), overwrite)
    # Even an empty table that lacks a column would turn that column's integers and booleans into floats.
    table = stack_tables([updated, added] if len(added) else [updated]).sort_values(
        "text", kind="stable", ignore_index=True
    )
    return replace(corpus, spans={**corpus.spans, name: table})


def _match_targets(stored: pd.DataFrame, given: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the given targets, and the row of the stored one that each matches by its range, or NaN if it is new.

    Targets with the same range, such as several readers' rows for a word, are told apart by a column that both tables
    have. Without one, a single given target is repeated for all of them, and several are matched in order.
    """
    stored_keys = stored[keys].reset_index(drop=True)
    given_keys = given[keys].reset_index(drop=True)
    if stored.duplicated(keys).any() or given.duplicated(keys).any():
        shared = [name for name in given if name in stored and name not in (*keys, "split")]
        telling = [
            name for name in shared if not any(table.duplicated([*keys, name]).any() for table in (stored, given))
        ]
        if telling:
            # A reader's id has fewer values than a measurement, which may also differ from row to row.
            name = min(telling, key=lambda name: stored[name].nunique())
            notify(f"Targets at the same place are told apart by their {name}.")
            stored_keys["repeat"] = np.asarray(as_strings(stored[name].array), object)
            given_keys["repeat"] = np.asarray(as_strings(given[name].array), object)
        elif given.duplicated(keys).any():
            if len(stored):
                notify("Warning: no shared column tells targets at the same place apart, so they are matched in order.")
            stored_keys["repeat"] = stored_keys.groupby(keys).cumcount()
            given_keys["repeat"] = given_keys.groupby(keys).cumcount()
    pairs = given_keys.reset_index(names="given").merge(stored_keys.reset_index(names="stored"), how="left")
    return given.iloc[pairs["given"]], pairs["stored"].to_numpy(float)


def _match_sentences(base: Corpus, given: Corpus) -> pd.DataFrame:
    """Pair the sentences of two corpora one to one, by each of `_MATCH_KEYS` in turn.

    Return a row for each pair. It has the columns of `_sentences_with_keys` for the sentence of `base`, and the same
    columns with `_given` at the end for the other.
    """
    base_left = _sentences_with_keys(base)
    given_left = _sentences_with_keys(given).add_suffix("_given")
    always = []
    if TURNS in base.spans and TURNS in given.spans:  # chats with the same words may differ in who says them
        columns = ["role", *base.spans[TURNS].filter([TEMPLATE_OPTIONS])]
        base_left["chat"] = _chat_keys(base, columns)[base_left["text"]]
        given_left["chat_given"] = _chat_keys(given, columns)[given_left["text_given"]]
        always = ["chat"]
    matches_by_key = []
    for own_keys in _MATCH_KEYS:
        keys = [*always, *own_keys]
        given_keys = [f"{key}_given" for key in keys]
        # Among copies of a sentence, the first is matched with the first, and so on.
        base_left["repeat"] = base_left.groupby(keys).cumcount()
        given_left["repeat"] = given_left.groupby(given_keys).cumcount()
        found = base_left.merge(given_left, left_on=[*keys, "repeat"], right_on=[*given_keys, "repeat"])
        matches_by_key.append(found)
        base_left = base_left[~base_left["first"].isin(found["first"])]
        given_left = given_left[~given_left["first_given"].isin(found["first_given"])]
    matches = pd.concat(matches_by_key, ignore_index=True)
    copies = base_left["forms"].isin(matches["forms"]).sum()
    if copies:
        notify(f"{copies:,} stored sentences repeat one that is annotated, and get nothing. Give a row for each copy.")
    return matches


def _chat_keys(corpus: Corpus, columns: list[str]) -> np.ndarray:
    """Return a string for each chat that joins its messages' values in these columns of `TURNS`."""
    turns = corpus.spans[TURNS]
    values = turns.reindex(columns=columns, fill_value="").astype(str).sum(axis=1)
    return values.groupby(turns["text"]).agg("\0".join).to_numpy(object)


def _match_words(matches: pd.DataFrame, n_given_words: int) -> np.ndarray:
    """Return the number in `base` of each given word, or -1 unless its sentence was matched word for word."""
    same_words = matches[matches["forms"] == matches["forms_given"]]
    first, stop, first_given = (same_words[name].to_numpy() for name in ("first", "stop", "first_given"))
    base_words = Groups.of_ranges(first, stop)
    given_words = base_words.members + (first_given - first)[base_words.owners]
    base_word_of = np.full(n_given_words, -1)
    base_word_of[given_words] = base_words.members
    return base_word_of


def _sentences_with_keys(corpus: Corpus) -> pd.DataFrame:
    """Return `corpus.sentences()` with two keys to match by: `forms`, its words joined, and `string`, its text.

    Where texts are whole documents, a sentence has no text of its own, and `string` is the same as `forms`.
    """
    table = corpus.sentences()
    forms = np.asarray(corpus.words["form"], object).tolist()  # many times quicker than the column's own `tolist`
    table["forms"] = ["\0".join(forms[first:stop]) for first, stop in zip(table["first"], table["stop"], strict=True)]
    if "sentence" in corpus.words:
        return table.assign(string=table["forms"])
    return table.assign(string=corpus.texts["text"].to_numpy(object)[table["text"]])


def _merge_columns(table: pd.DataFrame, given: pd.DataFrame, rows: Any, overwrite: bool) -> pd.DataFrame:
    """Return `table` with the values of `given`, whose row `i` goes to row `rows[i]`.

    A missing value replaces nothing. A value that differs from a stored one replaces it only with `overwrite`.
    """
    rows = np.asarray(rows)
    columns = {}
    n_refused = {}
    for name in given:
        if name in _NOT_COPIED:
            continue
        values = _match_number_format(table[name], given[name]) if name in table else given[name]
        given_column = pd.DataFrame({name: values})
        # The stored values and the given ones are stacked, which gives them one type. `picks` then indexes the stack.
        picks = np.arange(len(table))
        if name not in table and len(rows) == len(table):
            # A new column that fills every row needs no missing values, which would turn integers into floats.
            stacked = stack_tables([given_column])[name].array
            picks[rows] = np.arange(len(given))
        else:
            stacked = stack_tables([table.filter([name]), given_column])[name].array
            given_rows = len(table) + np.arange(len(given))
            strings = np.asarray(as_strings(stacked), object)
            old = strings[rows]
            new = strings[given_rows]
            is_taken = new != ""
            if not overwrite:
                is_refused = is_taken & (old != "") & (old != new)
                n_refused[name] = np.count_nonzero(is_refused)
                is_taken &= ~is_refused
            if name in table and not is_taken.any():  # values that are all turned down must not change its type
                continue
            picks[rows[is_taken]] = given_rows[is_taken]
        columns[name] = stacked[picks]
    if any(n_refused.values()):
        listed = ", ".join(f"{name} ({count:,})" for name, count in n_refused.items() if count)
        notify(f"Kept the stored values where the new ones differ: {listed}. --replace takes the new ones.")
    return with_columns(table, columns)


def _match_number_format(stored: pd.Series, given: pd.Series) -> Any:
    """Write the numbers of the given column as the stored one does, if either of them is a column of strings.

    One stray word makes a column of numbers one of strings, in which 2.50 would be another value than 2.5.
    """
    if stored.dtype != "category":
        only_given_is_text = given.dtype == "category" and stored.dtype != bool
        return map_categories(given.array, _plain_number) if only_given_is_text else given
    stored_values = stored.array.categories.tolist()
    stored_format = {_plain_number(value): value for value in stored_values if NUMBER.fullmatch(value)}
    if not stored_format:
        return given
    strings = as_strings(given.array)
    for values in (stored_values, strings.categories.tolist()):
        if len(set(map(_plain_number, values))) < len(values):
            return given  # the format has a meaning, as where 1.1 and 1.10 are the numbers of two sections
    return map_categories(strings, lambda value: stored_format.get(_plain_number(value), value))


def with_plain_numbers(table: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Rewrite the numbers in these columns of strings as `as_strings` would write them, so 2.50 becomes 2.5."""
    string_columns = [name for name in table.select_dtypes("category") if name in names]
    return with_columns(table, {name: map_categories(table[name].array, _plain_number) for name in string_columns})


def _plain_number(value: str) -> str:
    """Rewrite a number in its shortest form. Any other string is returned as it is."""
    return spell_number(float(value)) if NUMBER.fullmatch(value) else value


def _locate_spans(
    base: Corpus, given: Corpus, spans: pd.DataFrame, matches: pd.DataFrame, base_word_of: np.ndarray
) -> pd.DataFrame:
    """Return those spans of `given` that lie in matched sentences, with their texts and offsets in `base`.

    A span keeps its offsets if the two texts are equal. Otherwise it gets those of the same words in `base`.
    """
    match_of_text = matches.drop_duplicates("text_given").set_index("text_given")
    spans = spans[spans["text"].isin(match_of_text.index)].reset_index(drop=True)
    match_of_span = match_of_text.loc[spans["text"]]
    texts_differ = (match_of_span["string"] != match_of_span["string_given"]).to_numpy()
    goes_by_words = texts_differ | ("sentence" in base.words)
    located = spans.assign(text=match_of_span["text"].to_numpy(np.int32))
    for start, end in (("start", "end"), ("start2", "end2")):
        if start not in spans:
            continue
        first, stop = given.words_in(spans["text"], spans[start], spans[end])
        first = first.clip(max=len(base_word_of) - 1)
        in_base = base.span_of_words(base_word_of[first], base_word_of[stop - 1])
        located[start] = np.where(goes_by_words, in_base["start"], spans[start])
        located[end] = np.where(goes_by_words, in_base["end"], spans[end])
    return located


def has_reply_id_of(given: Corpus, base: Corpus) -> np.ndarray:
    """Return a mask of the texts of `base` that `transfer_by_id` would find labels for in `given`."""
    return base.texts[REPLY_ID].isin(_reply_ids(given)).to_numpy()


def _reply_ids(given: Corpus) -> pd.Series:
    """Return the ids in a corpus that was read with `reply_id` as its text column."""
    return given.texts["text"].str.strip().str.lower()


def transfer_by_id(base: Corpus, given: Corpus, overwrite: bool, *, with_splits: bool) -> Corpus:
    """Return `base` with the labels that `given` has for its replies, which are matched by their ids.

    `given` was read with `reply_id` as its text column. The other arguments are as for `transfer_annotations`.
    """
    ignored = ["text", "prompt", "reply"]
    if not with_splits:
        ignored.append("split")
    labels = given.texts.drop(columns=ignored, errors="ignore")
    labels = with_columns(labels, {REPLY_ID: _reply_ids(given)}).drop_duplicates()
    ids = labels[REPLY_ID]
    repeats = ids[ids.duplicated()]
    if len(repeats):
        raise ActstoreError(f"The reply {repeats.iloc[0]} is in several rows, with different labels. Keep one.")

    row_of_text = pd.Index(ids).get_indexer(np.asarray(base.texts[REPLY_ID], object))
    matched_texts = np.flatnonzero(row_of_text >= 0)
    if not len(matched_texts):
        raise ActstoreError(f"No {REPLY_ID} of {given.name} is in the store.")
    rows = row_of_text[matched_texts]
    n_unknown = len(labels) - len(np.unique(rows))
    if n_unknown:
        notify(f"{n_unknown:,} of {len(labels):,} replies are not in the store, and are left out.")
    texts = _merge_columns(base.texts, labels.drop(columns=REPLY_ID).iloc[rows], matched_texts, overwrite)
    return replace(base, texts=texts)
