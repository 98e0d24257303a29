"""Adds annotations to a store's corpus, without running a model."""

from typing import Any

from actstore.corpus.formats.rows import plain_heading
from actstore.corpus.load import Data, read_data
from actstore.corpus.segments import in_segments
from actstore.corpus.settings import FileSettings
from actstore.corpus.tables import REPLY_ID, TOKEN_IDS, Corpus
from actstore.corpus.transfer import transfer_by_id
from actstore.messages import notify
from actstore.store.files import Files, Location
from actstore.store.incoming import staging_for
from actstore.store.locks import corpus_lock
from actstore.store.manifest import SPANS, Manifest
from actstore.store.root import read_manifest, write_manifest


def annotate(
    store: Location,
    data: Data,
    *,
    replace: bool = False,
    format: str | None = None,
    encoding: str = "utf-8",
    text_column: str | None = None,
    separator: str | None = None,
    header_line: int | None = None,
) -> None:
    """Add the labels in `data` to the sentences of a store that have the same words or the same text.

    Replies are matched by the column `reply_id`, unless `text_column` names another.

    Args:
        store: A path or fsspec URL.
        data: Anything that `load_corpus` takes, or stand-off annotations alone.
        replace: Where a word or text already has another value in a column, take the new one.
        format: As for `load_corpus`, like `encoding`, `text_column`, `separator` and `header_line`.
    """
    files = Files(store)
    has_replies = SPANS + TOKEN_IDS in read_manifest(files).kinds
    text_column = text_column or (REPLY_ID if has_replies else None)
    settings = FileSettings(
        format=format, encoding=encoding, text_column=text_column, separator=separator, header_line=header_line
    )
    reading = read_data(data, settings)
    with corpus_lock(files) as files, staging_for(files) as staging:
        manifest = read_manifest(files).described(files.read_table)
        stored = manifest.read(files.read_table)
        if has_replies and plain_heading(text_column) == REPLY_ID and reading.corpus is not None:
            labelled = transfer_by_id(stored, reading.corpus, replace, with_splits=not reading.has_named_splits)
        else:
            labelled = reading.added_to(stored, replace)
        updated = with_annotations_of(stored, labelled, announce=True)
        if updated is not stored:
            pieces = zip(in_segments([updated], [s.texts for s in manifest.segments]), manifest.segments, strict=True)
            segments = tuple(staging.stage(piece, opens_addition=old.opens_addition) for piece, old in pieces)
            staging.publish(files, segments)
            write_manifest(files, Manifest(manifest.name, segments))


def with_annotations_of(stored: Corpus, given: Corpus, *, announce: bool) -> Corpus:
    """`stored` itself where the same texts bring no column or table of spans that is new or differs."""
    texts, words, spans = (
        _changes(getattr(stored, part), getattr(given, part), announce) for part in ("texts", "words", "spans")
    )
    if not (texts or words or spans):
        return stored
    return Corpus(stored.name, stored.texts.assign(**texts), stored.words.assign(**words), {**stored.spans, **spans})


def _changes(stored: Any, given: Any, announce: bool) -> dict[str, Any]:
    """One that holds no value replaces nothing."""
    added = [name for name in given if name not in stored]
    changed = [
        name
        for name in given
        if name in stored and not _same(stored[name], given[name]) and not given[name].eq("").to_numpy().all()
    ]
    is_unchanged = "split" in given and "split" in stored and "split" not in changed
    if announce and is_unchanged and not _same(stored["split"], given["split"]):
        notify("This data gives no splits, so the store keeps those that it has. --split-by text draws new ones.")
    if added and announce:
        notify(f"Adding annotations to the stored corpus: {', '.join(added)}.")
    if changed and announce:
        notify(f"Updating stored annotations: {', '.join(changed)}.")
    return {name: given[name] for name in added + changed}


def _same(stored: Any, given: Any) -> bool:
    return bool(stored.equals(given) or stored.astype(object).equals(given.astype(object)))
