"""A store's root and its manifest."""

import json
from functools import lru_cache
from typing import Any

from actstore.corpus.tables import TOKEN_IDS
from actstore.messages import ActstoreError, UnfinishedStoreError
from actstore.store.corpus.manifest import SPANS, Manifest, Segment
from actstore.store.io.files import Files, content_of

FORMAT_VERSION = 2  # a store that uses nothing of it stays at 1, which earlier releases read
CORPUS_MANIFEST = "corpus/manifest.json"
_NO_CHILDREN = {"kind": "inline", "must_understand": False, "metadata": {}}


REPLIES = ".replies"  # generated, and not yet in the corpus


def is_store(files: Files) -> bool:
    return files.exists("zarr.json")


def read_root(files: Files) -> tuple[int, str]:
    """The format version and the identity of the corpus, once this is known to be a store that can be read."""
    if not is_store(files):
        raise ActstoreError(f"There is no store at {files.location}. Check the path, or run `actstore extract`.")
    try:
        attributes = json.loads(files.read("zarr.json"))["attributes"]["actstore"]
        version, identity = attributes["format_version"], attributes["corpus"]
    except (ValueError, KeyError, TypeError) as error:
        raise ActstoreError(f"{files.location} is not an actstore store, or its zarr.json is damaged.") from error
    require_readable(files.location, version)
    return version, str(identity)


def read_identity(files: Files) -> str:
    return read_root(files)[1]


def require_readable(location: str, version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ActstoreError(
            f"{location} has format version {version}, but this actstore reads up to {FORMAT_VERSION}: upgrade it."
        )


def read_manifest(files: Files) -> Manifest:
    identity = read_identity(files)
    if not files.exists(CORPUS_MANIFEST):
        raise UnfinishedStoreError(
            f"{files.location} has no {CORPUS_MANIFEST}. Run the extract command again, with its --data."
        )
    manifest = Manifest(*files.read_document(CORPUS_MANIFEST, _parse_manifest))
    if manifest.identity != identity:
        raise files.damaged(CORPUS_MANIFEST, "describes another corpus than zarr.json")
    return manifest


@lru_cache(maxsize=2)
def _parse_manifest(document: bytes) -> tuple[str, tuple[Segment, ...]]:
    """Every query reads the manifest anew, and after hundreds of appends parsing it is most of a small query's time."""
    manifest = Manifest.of(content_of(document))
    return manifest.name, manifest.segments


def require_store_or_nothing(files: Files) -> None:
    has_files = bool(set(files.names_in()) - {REPLIES})  # first, since another process may be creating the store
    if has_files and not is_store(files):
        raise ActstoreError(f"{files.location} exists and is not a store. Choose another place for the store.")


def create_root(files: Files, identity: str) -> None:
    """For whoever holds the corpus lock, as are the functions below."""
    if not is_store(files):
        _write_root(files, 1, identity)
    if not files.exists(CORPUS_MANIFEST):
        _write_group(files, "models/zarr.json", {})
        # Declared childless, so that Zarr does not take the tables for broken arrays.
        _write_group(files, "corpus/zarr.json", {}, consolidated_metadata=_NO_CHILDREN)


def raise_format(files: Files) -> None:
    """Before anything is written that an earlier release would misread."""
    version, identity = read_root(files)
    if version < FORMAT_VERSION:
        _write_root(files, FORMAT_VERSION, identity)


def write_manifest(files: Files, manifest: Manifest) -> None:
    if manifest.is_segmented or SPANS + TOKEN_IDS in manifest.kinds:
        raise_format(files)
    files.write_document(CORPUS_MANIFEST, manifest.as_json())


def _write_root(files: Files, version: int, identity: str) -> None:
    _write_group(files, "zarr.json", {"actstore": {"format_version": version, "corpus": identity}})


def _write_group(files: Files, path: str, attributes: dict[str, Any], **fields: Any) -> None:
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes, **fields}
    files.write(path, json.dumps(metadata, indent=1).encode())
