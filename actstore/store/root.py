"""A store's root and its corpus."""

import json
from typing import Any

import pandas as pd

from actstore.corpus.tables import TEXT_COLUMNS, WORD_COLUMNS, Corpus
from actstore.messages import ActstoreError, UnfinishedStoreError, notify
from actstore.store.files import Files, checksum, encode_table

FORMAT_VERSION = 1
CORPUS_MANIFEST = "corpus/manifest.json"
_NO_CHILDREN = {"kind": "inline", "must_understand": False, "metadata": {}}


def is_store(files: Files) -> bool:
    return files.exists("zarr.json")


def read_identity(files: Files) -> str:
    """The identity of the store's corpus, once the root is known to be a store that this version can read."""
    if not is_store(files):
        raise ActstoreError(f"There is no store at {files.location}. Check the path, or run `actstore extract`.")
    try:
        attributes = json.loads(files.read("zarr.json"))["attributes"]["actstore"]
        version, identity = attributes["format_version"], attributes["corpus"]
    except (ValueError, KeyError, TypeError) as error:
        raise ActstoreError(f"{files.location} is not an actstore store, or its zarr.json is damaged.") from error
    if version != FORMAT_VERSION:
        raise ActstoreError(
            f"{files.location} has format version {version}, but this actstore reads {FORMAT_VERSION}: upgrade it."
        )
    return str(identity)


def read_manifest(files: Files) -> dict[str, Any]:
    identity = read_identity(files)
    if not files.exists(CORPUS_MANIFEST):
        raise UnfinishedStoreError(
            f"{files.location} has no {CORPUS_MANIFEST}. Run the extract command again, with its --data."
        )
    manifest: dict[str, Any] = files.read_document(CORPUS_MANIFEST)
    if manifest["identity"] != identity:
        raise files.damaged(CORPUS_MANIFEST, "describes another corpus than zarr.json")
    return manifest


def read_corpus(files: Files, manifest: dict[str, Any]) -> Corpus:
    tables = {name: files.read_table(entry["path"], entry["checksum"]) for name, entry in manifest["tables"].items()}
    texts, words = (
        pd.concat([tables[name] for name in (f"{unit}s", f"{unit}_labels") if name in tables], axis=1)
        for unit in ("text", "word")
    )
    return Corpus(manifest["name"], texts, words)


def check_fits(files: Files, corpus: Corpus) -> None:
    """Refuse a place that holds anything but this corpus's store."""
    if not is_store(files):
        if files.names_in():
            raise ActstoreError(f"{files.location} exists and is not a store. Choose another --store.")
    elif read_identity(files) != corpus.identity:
        raise ActstoreError(
            f"{files.location} holds another corpus, and a store has one. Give the same files in the same order "
            "with the same --limit, leave out --data to use the stored corpus, or choose another --store."
        )


def save_corpus(files: Files, corpus: Corpus) -> None:
    """Create the store, or bring its annotations up to date. Writes only what is missing or has changed."""
    check_fits(files, corpus)
    if not is_store(files):
        _write_group(files, "zarr.json", {"actstore": {"format_version": FORMAT_VERSION, "corpus": corpus.identity}})
    if files.exists(CORPUS_MANIFEST):
        stored = read_corpus(files, read_manifest(files))
        texts, words = _merge(stored.texts, corpus.texts), _merge(stored.words, corpus.words)
        if texts is stored.texts and words is stored.words:
            return
        name = stored.name
    else:
        name, texts, words = corpus.name, corpus.texts, corpus.words
        _write_group(files, "models/zarr.json", {})
        # Declared childless, so that Zarr does not take the tables for broken arrays.
        _write_group(files, "corpus/zarr.json", {}, consolidated_metadata=_NO_CHILDREN)
    tables = {
        "texts": texts[TEXT_COLUMNS],
        "words": words[WORD_COLUMNS],
        "text_labels": texts.drop(columns=TEXT_COLUMNS),
        "word_labels": words.drop(columns=WORD_COLUMNS),
    }
    entries = {key: _write_table(files, key, table) for key, table in tables.items() if len(table.columns)}
    files.write_document(CORPUS_MANIFEST, {"name": name, "identity": corpus.identity, "tables": entries})


def _merge(stored: pd.DataFrame, given: pd.DataFrame) -> pd.DataFrame:
    """The stored table with the given one's new and changed columns: the same object where there are none."""
    added = [name for name in given if name not in stored]
    changed = [
        name
        for name in given
        if name in stored
        and not stored[name].astype(object).equals(given[name].astype(object))
        and not given[name].eq("").all()
    ]
    if added:
        notify(f"Adding annotations to the stored corpus: {', '.join(added)}.")
    if changed:
        notify(f"Replacing stored annotations that differ in --data: {', '.join(changed)}.")
    return stored.assign(**{name: given[name] for name in added + changed}) if added or changed else stored


def _write_table(files: Files, name: str, table: pd.DataFrame) -> dict[str, Any]:
    # Named by content, so the tables of the previous manifest stay whole until the new one replaces it.
    data = encode_table(table)
    path = f"corpus/{name}-{checksum(data):08x}.parquet"
    files.write(path, data)
    return {"path": path, "checksum": checksum(data)}


def _write_group(files: Files, path: str, attributes: dict[str, Any], **fields: Any) -> None:
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes, **fields}
    files.write(path, json.dumps(metadata, indent=1).encode())
