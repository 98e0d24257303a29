"""Adds annotations to a store's corpus without running a model. This is `actstore annotate`.

An extraction that repeats a store's texts with further labels updates them through `with_annotations_of`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.formats.rows import plain_heading
from actstore.corpus.load import Data, ParsedData, read_data
from actstore.corpus.settings import FileSettings
from actstore.corpus.tables import MODEL_INPUT_TABLES, REPLY_ID, TOKEN_IDS, TURNS, WORD_COLUMNS, Corpus, with_columns
from actstore.corpus.transfer import SentenceFinder, has_reply_id_of, transfer_by_id
from actstore.messages import notify
from actstore.options import Names
from actstore.store.corpus.manifest import SPANS, Manifest, Needed
from actstore.store.corpus.relabelling import AffectedTexts
from actstore.store.corpus.root import read_manifest, write_manifest
from actstore.store.corpus.staging import staging_for
from actstore.store.io.files import Files, Location
from actstore.store.io.locks import corpus_lock
from actstore.store.merging import merge_small_segments

_MATCHING_COLUMNS = ("split", "sent_id", "document", "sentence")  # the columns that sentences are matched by


def annotate(
    store: Location,
    data: Data,
    *,
    replace: bool = False,
    format: str | None = None,
    encoding: str = "utf-8",
    text_column: str | None = None,
    columns: Names | Mapping[str, str] | None = None,
    separator: str | None = None,
    header_line: int | None = None,
) -> None:
    """Add the labels in `data` to the sentences of a store that have the same words or the same text.

    Replies are matched by the column `reply_id`, unless `text_column` names another.

    Args:
        store: A path or fsspec URL.
        data: Anything that `load_corpus` takes, or stand-off annotations alone.
        replace: Where a word or text already has another value in a column, take the new one.
        format: As for `load_corpus`, like `encoding`, `text_column`, `columns`, `separator` and `header_line`.
    """
    files = Files(store)
    has_replies = SPANS + TOKEN_IDS in read_manifest(files).kinds
    if not text_column:
        text_column = REPLY_ID if has_replies else None
    settings = FileSettings(
        format=format,
        encoding=encoding,
        text_column=text_column,
        columns=columns,
        separator=separator,
        header_line=header_line,
    )
    parsed = read_data(data, settings)
    by_reply_id = has_replies and plain_heading(text_column) == REPLY_ID and parsed.corpus is not None
    with corpus_lock(files) as locked, staging_for(locked) as staging:
        manifest = read_manifest(locked).described(locked.read_table)
        affected = _read_affected_texts(locked, manifest, parsed, by_reply_id)
        stored = affected.corpus
        if by_reply_id and parsed.corpus is not None:
            labelled = transfer_by_id(stored, parsed.corpus, replace, with_splits=parsed.check_splits())
        else:
            labelled = parsed.merge_into(stored, replace)
        texts, words, spans = _all_changes(stored, labelled, announce=True)
        if texts or words or spans:
            changes = Corpus(stored.name, labelled.texts[list(texts)], labelled.words[list(words)], spans)
            segments = list(manifest.segments)
            for index, corpus in affected.segments_with(changes):
                staged = staging.stage(corpus, opens_addition=segments[index].opens_addition)
                segments[index] = staging.named_like(staged, segments[index])
            staging.publish(locked, segments)
            write_manifest(locked, Manifest(manifest.name, tuple(segments)))
    merge_small_segments(files)


def _read_affected_texts(files: Files, manifest: Manifest, parsed: ParsedData, by_reply_id: bool) -> AffectedTexts:
    """Read the stored texts that the data may be about, with the columns and tables of spans that it may change."""
    given = parsed.corpus
    span_names = {stand_off.task for stand_off in parsed.stand_offs}
    columns = set(_MATCHING_COLUMNS)
    if given is not None:
        span_names |= set(given.spans) - set(MODEL_INPUT_TABLES)
        columns |= {*given.texts, *given.words}
    for name in span_names:
        columns |= set(manifest.kinds.get(SPANS + name, ()))  # a target's columns are copied to its word
    if given is not None and TURNS in given.spans and TURNS in manifest.span_names:
        span_names.add(TURNS)  # by which chats are matched
    needed = Needed({"text", *columns}, {*WORD_COLUMNS, *columns}, span_names)
    if given is None or parsed.stand_offs:  # stand-off annotations count sentences through the whole corpus
        return AffectedTexts(files, manifest, lambda corpus: np.ones(len(corpus.texts), bool), Needed(), needed)
    if by_reply_id:
        return AffectedTexts(files, manifest, partial(has_reply_id_of, given), Needed([REPLY_ID]), needed)
    to_find = Needed(["text"], [*WORD_COLUMNS, "sentence"])
    return AffectedTexts(files, manifest, SentenceFinder(given).texts_in, to_find, needed)


def with_annotations_of(stored: Corpus, given: Corpus, *, announce: bool) -> Corpus:
    """Return `stored` with the annotations of `given`, which has the same texts.

    If no column or table of spans is new or differs, the result is `stored` itself. With `announce`, tell the user what
    changes.
    """
    texts, words, spans = _all_changes(stored, given, announce)
    if not (texts or words or spans):
        return stored
    spans = {**stored.spans, **spans}
    return Corpus(stored.name, with_columns(stored.texts, texts), with_columns(stored.words, words), spans)


def _all_changes(stored: Corpus, given: Corpus, announce: bool) -> tuple[dict[str, Any], ...]:
    """Return the columns of texts, the columns of words, and the tables of spans that are new or differ."""
    return (
        _changes(stored.texts, given.texts, announce),
        _changes(stored.words, given.words, announce),
        _changes(stored.spans, given.spans, announce),
    )


def _changes(stored: Any, given: Any, announce: bool) -> dict[str, Any]:
    """Return the entries of `given` that are new or differ, by name. One that is blank throughout replaces nothing.

    The arguments are either two tables, whose entries are columns, or two dictionaries of tables of spans.
    """
    added = []
    changed = []
    for name in given:
        if name not in stored:
            added.append(name)
        elif not _same(stored[name], given[name]) and not _is_blank(given[name]):
            changed.append(name)
    if announce:
        keeps_splits = "split" in given and "split" in stored and "split" not in changed
        if keeps_splits and not _same(stored["split"], given["split"]):
            notify("This data gives no splits, so the store keeps those that it has. --split-by text draws new ones.")
        if added:
            notify(f"Adding annotations to the stored corpus: {', '.join(added)}.")
        if changed:
            notify(f"Updating stored annotations: {', '.join(changed)}.")
        for name in changed:
            if _is_numeric_column(stored[name]) and not _is_numeric_column(given[name]):
                notify(f"Warning: {name} held numbers, and is now a column of text, since a new value is no number.")
    return {name: given[name] for name in added + changed}


def _is_numeric_column(values: Any) -> bool:
    """Tell whether this is a column of numbers, and neither another column nor a table."""
    return isinstance(values, pd.Series) and pd.api.types.is_numeric_dtype(values)


def _is_blank(values: Any) -> bool:
    """Tell whether a column or table holds nothing but empty strings."""
    return bool(values.eq("").to_numpy().all())


def _same(stored: Any, given: Any) -> bool:
    """Tell whether two columns or tables have the same values, whatever their dtypes."""
    return bool(stored.equals(given) or stored.astype(object).equals(given.astype(object)))
