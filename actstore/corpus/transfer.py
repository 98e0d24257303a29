"""Carries annotations from one corpus over to the same sentences in another."""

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

_KEYS = (["document", "forms"], ["split", "forms"], ["forms"], ["string"])  # a repeated sentence finds its own first
_NOT_CARRIED = {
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
    """`base` with what `given` says of the sentences that both have: the same words, or the same text."""
    pairs = _match_sentences(base, given)
    if not len(pairs):
        raise ActstoreError(f"None of the {len(given.texts):,} texts of {given.name} is in the store's corpus.")
    if unmatched := len(given.texts) - pairs["text_given"].nunique():
        notify(f"{unmatched:,} of {len(given.texts):,} texts are not in the store word for word, and are left out.")
    if not with_splits:
        given = _without_splits(base, given)
    same_words = pairs[pairs["forms"] == pairs["forms_given"]]
    first, stop, first_given = (same_words[name].to_numpy() for name in ("first", "stop", "first_given"))
    stored = Groups.of_ranges(first, stop)
    word_of = np.full(len(given.words), -1)
    word_of[stored.members + (first_given - first)[stored.owners]] = stored.members
    carried = np.flatnonzero(word_of >= 0)
    result = replace(base, words=_filled(base.words, given.words.iloc[carried], word_of[carried], overwrite))
    if "sentence" not in base.words:
        result = replace(
            result, texts=_filled(base.texts, given.texts.iloc[pairs["text_given"]], pairs["text"], overwrite)
        )
    elif labels := sorted(set(given.texts) - _NOT_CARRIED - {"split"}):
        notify(
            f"The store's texts are whole documents, so labels of single sentences are left out: {', '.join(labels)}."
        )
    for name, table in given.spans.items():
        if name not in MODEL_INPUT_TABLES and len(moved := _moved_spans(base, given, table, pairs, word_of)):
            result = (
                _with_targets(result, name, moved, overwrite)
                if name in TARGET_TABLES
                else result.with_spans(name, moved)
            )
    return with_targets_on_words(result)


class SentenceFinder:
    """Tells which texts of a store `transfer_annotations` could match with a corpus, so that no others need be held."""

    def __init__(self, given: Corpus) -> None:
        sentences = _sentences(given)
        self._known = {key: set(sentences[key].tolist()) for key in ("forms", "string")}

    def texts_in(self, base: Corpus) -> np.ndarray:
        sentences = _sentences(base)
        found = np.zeros(len(base.texts), bool)
        for key, known in self._known.items():
            is_known = np.array([sentence in known for sentence in sentences[key].tolist()], bool)
            found[sentences["text"].to_numpy()[is_known]] = True
        return found


def _without_splits(base: Corpus, given: Corpus) -> Corpus:
    if not any(base.texts["split"].unique()):
        notify("The names of files give the store no splits. For that, write SPLIT=FILE or add a split column.")

    def blanked(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(split=repeated("", len(table))) if "split" in table else table

    return replace(
        given, texts=blanked(given.texts), spans={name: blanked(table) for name, table in given.spans.items()}
    )


def _with_targets(corpus: Corpus, name: str, given: pd.DataFrame, overwrite: bool) -> Corpus:
    """A target that the store has gains columns, and any other is added. None is lost."""
    places = [column for column in RANGE_COLUMNS if column in given]
    stored = corpus.spans.get(name, given[places].iloc[:0])
    if places != [column for column in RANGE_COLUMNS if column in stored]:
        raise ActstoreError("The store's targets and these cannot be joined: only one table has start2 and end2.")
    ours, theirs = (table[places].assign(repeat=table.groupby(places).cumcount()) for table in (stored, given))
    rows = theirs.merge(ours.reset_index(), how="left")["index"].to_numpy()
    is_new, labels = np.isnan(rows), given.drop(columns=places)
    added = given[is_new]
    of_texts = np.asarray(corpus.texts["split"], object)[added["text"]]
    added = added.assign(split=pd.Categorical(np.where(added["split"] == "", of_texts, added["split"])))
    table = stack_tables([_filled(stored, labels[~is_new], rows[~is_new].astype(int), overwrite), added])
    return replace(corpus, spans={**corpus.spans, name: table.sort_values("text", kind="stable", ignore_index=True)})


def _match_sentences(base: Corpus, given: Corpus) -> pd.DataFrame:
    ours, theirs = _sentences(base), _sentences(given).add_suffix("_given")
    matched = []
    for keys in _KEYS:
        given_keys = [f"{key}_given" for key in keys]
        ours["repeat"], theirs["repeat"] = ours.groupby(keys).cumcount(), theirs.groupby(given_keys).cumcount()
        matched.append(ours.merge(theirs, left_on=[*keys, "repeat"], right_on=[*given_keys, "repeat"]))
        ours, theirs = (
            ours[~ours["first"].isin(matched[-1]["first"])],
            theirs[~theirs["first_given"].isin(matched[-1]["first_given"])],
        )
    pairs = pd.concat(matched, ignore_index=True)
    if copies := ours["forms"].isin(pairs["forms"]).sum():
        notify(f"{copies:,} stored sentences repeat one that is annotated, and get nothing. Give a row for each copy.")
    return pairs


def _sentences(corpus: Corpus) -> pd.DataFrame:
    table = corpus.sentences()
    forms = np.asarray(corpus.words["form"], object).tolist()  # many times quicker than the column's own `tolist`
    table["forms"] = ["\0".join(forms[first:stop]) for first, stop in zip(table["first"], table["stop"], strict=True)]
    whole = corpus.texts["text"].to_numpy(object)[table["text"]]
    return table.assign(string=table["forms"] if "sentence" in corpus.words else whole)


def _filled(table: pd.DataFrame, given: pd.DataFrame, rows: Any, overwrite: bool) -> pd.DataFrame:
    """The table with the values of `given` at `rows`."""
    rows, columns, kept = np.asarray(rows), {}, {}
    for name in (name for name in given if name not in _NOT_CARRIED):
        covers_all = len(rows) == len(table) and name not in table
        values = pd.DataFrame({name: _spelt_like(table[name], given[name]) if name in table else given[name]})
        pieces = [values] if covers_all else [table.filter([name]), values]
        both = stack_tables(pieces)[name].array
        new = np.arange(len(given)) + len(both) - len(given)
        spelt = np.asarray(as_strings(both), object)
        differs = np.zeros(len(rows), bool) if covers_all else (spelt[rows] != "") & (spelt[rows] != spelt[new])
        taken = covers_all | ((spelt[new] != "") & (overwrite | ~differs))
        kept[name] = 0 if overwrite else np.count_nonzero(differs & (spelt[new] != ""))
        sources = np.arange(len(table))
        sources[rows[taken]] = new[taken]
        columns[name] = both[sources]
    if any(kept.values()):
        listed = ", ".join(f"{name} ({count:,})" for name, count in kept.items() if count)
        notify(f"Kept the stored values where the new ones differ: {listed}. --replace takes the new ones.")
    return with_columns(table, columns)


def _spelt_like(stored: pd.Series, given: pd.Series) -> Any:
    """Spell the numbers of a column as the store does, where one stray word makes either of them a column of text.

    Otherwise 2.50 would become another value than 2.5.
    """
    if stored.dtype != "category":
        is_mixed = given.dtype == "category" and stored.dtype != bool
        return map_categories(given.array, _plain_number) if is_mixed else given
    known = stored.array.categories.tolist()
    spellings = {_plain_number(value): value for value in known if NUMBER.fullmatch(value)}
    strings = as_strings(given.array)
    distinct = strings.categories.tolist()
    if not spellings or any(len(set(map(_plain_number, values))) < len(values) for values in (known, distinct)):
        return given  # as where 1.1 and 1.10 are the numbers of two sections
    return map_categories(strings, lambda value: spellings.get(_plain_number(value), value))


def with_plain_numbers(table: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Spell the numbers in these columns of text as a column of numbers is spelt when it is read as text."""
    of_text = [name for name in table.select_dtypes("category") if name in names]
    return with_columns(table, {name: map_categories(table[name].array, _plain_number) for name in of_text})


def _plain_number(value: str) -> str:
    return spell_number(float(value)) if NUMBER.fullmatch(value) else value


def _moved_spans(
    base: Corpus, given: Corpus, table: pd.DataFrame, pairs: pd.DataFrame, word_of: np.ndarray
) -> pd.DataFrame:
    """By characters where the texts are equal, and by words where only those are."""
    matches = pairs.drop_duplicates("text_given").set_index("text_given")
    table = table[table["text"].isin(matches.index)].reset_index(drop=True)
    match = matches.loc[table["text"]]
    by_words = (match["string"] != match["string_given"]).to_numpy() | ("sentence" in base.words)
    moved = table.assign(text=match["text"].to_numpy(np.int32))
    for start, end in (pair for pair in (("start", "end"), ("start2", "end2")) if pair[0] in table):
        first, stop = given.words_in(table["text"], table[start], table[end])
        words = base.span_of_words(word_of[first.clip(max=len(word_of) - 1)], word_of[stop - 1])
        moved[start], moved[end] = (
            np.where(by_words, words[side], table[name]) for side, name in (("start", start), ("end", end))
        )
    return moved


def has_reply_id_of(given: Corpus, base: Corpus) -> np.ndarray:
    """Tell which texts of `base` have one of the ids that `transfer_by_id` is given."""
    return base.texts[REPLY_ID].isin(_reply_ids(given)).to_numpy()


def _reply_ids(given: Corpus) -> pd.Series:
    return given.texts["text"].str.strip().str.lower()


def transfer_by_id(base: Corpus, given: Corpus, overwrite: bool, *, with_splits: bool) -> Corpus:
    """`given` was read with the column `reply_id` as its texts."""
    ids = _reply_ids(given)
    labels = given.texts.drop(columns=["text", "prompt", "reply", *([] if with_splits else ["split"])], errors="ignore")
    distinct = with_columns(labels, {REPLY_ID: ids}).drop_duplicates()
    if len(repeats := distinct[REPLY_ID][distinct[REPLY_ID].duplicated()]):
        raise ActstoreError(f"The reply {repeats.iloc[0]} is in several rows, with different labels. Keep one.")
    rows = pd.Index(distinct[REPLY_ID]).get_indexer(np.asarray(base.texts[REPLY_ID], object))
    if not len(texts := np.flatnonzero(rows >= 0)):
        raise ActstoreError(f"No {REPLY_ID} of {given.name} is in the store.")
    if unknown := len(distinct) - len(np.unique(rows[texts])):
        notify(f"{unknown:,} of {len(distinct):,} replies are not in the store, and are left out.")
    return replace(base, texts=_filled(base.texts, distinct.drop(columns=REPLY_ID).iloc[rows[texts]], texts, overwrite))
