"""A store's root and its corpus."""

import json
from collections.abc import Callable
from typing import Any

import pandas as pd

from actstore.compute.checksums import checksum
from actstore.corpus.tables import TEXT_COLUMNS, WORD_COLUMNS, Corpus
from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError, notify
from actstore.store.files import Files, encode_table

FORMAT_VERSION = 1
CORPUS_MANIFEST = "corpus/manifest.json"
SPANS = "spans_"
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
    require_readable(files.location, version)
    return str(identity)


def require_readable(location: str, version: object) -> None:
    if version != FORMAT_VERSION:
        raise ActstoreError(
            f"{location} has format version {version}, but this actstore reads {FORMAT_VERSION}: upgrade it."
        )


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
    return corpus_from(manifest, files.read_table)


def corpus_from(manifest: dict[str, Any], read_table: Callable[[str, int], pd.DataFrame]) -> Corpus:
    tables = {name: read_table(entry["path"], entry["checksum"]) for name, entry in manifest["tables"].items()}
    texts, words = (
        pd.concat([tables[name] for name in (f"{unit}s", f"{unit}_labels") if name in tables], axis=1)
        for unit in ("text", "word")
    )
    spans = {name.removeprefix(SPANS): table for name, table in tables.items() if name.startswith(SPANS)}
    return Corpus(manifest["name"], texts, words, spans)


def check_fits(files: Files, corpus: Corpus) -> None:
    """Refuse a place that holds anything but this corpus's store."""
    has_files = bool(files.names_in())  # first, since another process may be creating the store
    if not is_store(files):
        if has_files:
            raise ActstoreError(f"{files.location} exists and is not a store. Choose another --store.")
    elif read_identity(files) != corpus.identity:
        raise ActstoreError(
            f"{files.location} holds another corpus, and a store has one. Give the same files in the same order "
            "with the same --limit and --context, leave out --data to use the stored corpus, or choose another "
            "--store. `actstore annotate` adds labels for texts that it has."
        )


def write_corpus(files: Files, corpus: Corpus) -> None:
    """For whoever holds the corpus lock."""
    check_fits(files, corpus)
    if not is_store(files):
        _write_group(files, "zarr.json", {"actstore": {"format_version": FORMAT_VERSION, "corpus": corpus.identity}})
    if stored := _stored_corpus(files):
        changes = [
            _changes(stored.texts, corpus.texts),
            _changes(stored.words, corpus.words),
            _changes(stored.spans, corpus.spans),
        ]
        if not any(changes):
            return
        name, spans = stored.name, {**stored.spans, **changes[2]}
        texts, words = stored.texts.assign(**changes[0]), stored.words.assign(**changes[1])
    else:
        name, texts, words, spans = corpus.name, corpus.texts, corpus.words, dict(corpus.spans)
        _write_group(files, "models/zarr.json", {})
        # Declared childless, so that Zarr does not take the tables for broken arrays.
        _write_group(files, "corpus/zarr.json", {}, consolidated_metadata=_NO_CHILDREN)
    tables = {
        "texts": texts[TEXT_COLUMNS],
        "words": words[WORD_COLUMNS],
        "text_labels": texts.drop(columns=TEXT_COLUMNS),
        "word_labels": words.drop(columns=WORD_COLUMNS),
        **{SPANS + key: table for key, table in spans.items()},
    }
    entries = {key: _write_table(files, key, table) for key, table in tables.items() if len(table.columns)}
    files.write_document(CORPUS_MANIFEST, {"name": name, "identity": corpus.identity, "tables": entries})


def _stored_corpus(files: Files) -> Corpus | None:
    try:
        return read_corpus(files, read_manifest(files)) if files.exists(CORPUS_MANIFEST) else None
    except DamagedStoreError as error:
        notify(f"{str(error).splitlines()[0]} Writing the corpus anew: repeat any `actstore annotate` afterwards.")
        return None


def _changes(stored: Any, given: Any) -> dict[str, Any]:
    """The given columns, or tables of spans, that are new or differ. One that holds no value replaces nothing."""
    added = [name for name in given if name not in stored]
    changed = [
        name
        for name in given
        if name in stored and not _same(stored[name], given[name]) and not given[name].eq("").to_numpy().all()
    ]
    if added:
        notify(f"Adding annotations to the stored corpus: {', '.join(added)}.")
    if changed:
        notify(f"Updating stored annotations: {', '.join(changed)}.")
    return {name: given[name] for name in added + changed}


def _same(stored: Any, given: Any) -> bool:
    return bool(stored.equals(given) or stored.astype(object).equals(given.astype(object)))


def _write_table(files: Files, name: str, table: pd.DataFrame) -> dict[str, Any]:
    # Named by content, so the tables of the previous manifest stay whole until the new one replaces it.
    data = encode_table(table)
    path = f"corpus/{name}-{checksum(data):08x}.parquet"
    files.write(path, data)
    return {"path": path, "checksum": checksum(data)}


def _write_group(files: Files, path: str, attributes: dict[str, Any], **fields: Any) -> None:
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes, **fields}
    files.write(path, json.dumps(metadata, indent=1).encode())
