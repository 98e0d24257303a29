"""Adds annotations to a store's corpus, without running a model."""

from actstore.corpus.load import Data, read_data
from actstore.corpus.settings import FileSettings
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
    separator: str | None = None,
    header_line: int | None = None,
) -> None:
    """Add the labels in `data` to the sentences of a store that have the same words or the same text.

    Args:
        store: A path or fsspec URL.
        data: Anything that `load_corpus` takes, or stand-off annotations alone.
        replace: Where a word or text already has another value in a column, take the new one.
        format: As for `load_corpus`, like `encoding`, `text_column`, `separator` and `header_line`.
    """
    files = Files(store)
    read_manifest(files)
    settings = FileSettings(
        format=format, encoding=encoding, text_column=text_column, separator=separator, header_line=header_line
    )
    reading = read_data(data, settings)
    with corpus_lock(files) as files:
        write_corpus(files, reading.added_to(read_corpus(files, read_manifest(files)), replace))
