"""Adds annotations to a store's corpus, without running a model."""

from actstore.corpus.load import Data, read_data
from actstore.corpus.transfer import transfer_annotations
from actstore.store.files import Files, Location
from actstore.store.locks import corpus_lock
from actstore.store.root import read_corpus, read_manifest, write_corpus


def annotate(
    store: Location,
    data: Data,
    *,
    replace: bool = False,
    format: str | None = None,
    encoding: str = "utf-8",
    text_column: str | None = None,
) -> None:
    """Add the labels in `data` to the sentences of a store that have the same words or the same text.

    Args:
        store: A path or fsspec URL.
        data: Anything that `load_corpus` takes, or stand-off annotations alone.
        replace: Where a word or text already has another value in a column, take the new one.
        format: As for `load_corpus`, like `encoding` and `text_column`.
    """
    files = Files(store)
    read_manifest(files)
    reading = read_data(data, format, encoding, text_column)
    with corpus_lock(files) as files:
        corpus = read_corpus(files, read_manifest(files))
        if reading.corpus is not None:
            corpus = transfer_annotations(corpus, reading.corpus, replace)
        write_corpus(files, reading.annotating(corpus))
