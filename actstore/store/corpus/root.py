"""Reads and writes the files that make a folder a store: the root's `zarr.json`, and the corpus's manifest.

The root holds the format version and the corpus's identity. Call the functions that write only with the corpus lock.
"""

import json
from functools import lru_cache
from typing import Any

from actstore.corpus.tables import TOKEN_IDS
from actstore.messages import ActstoreError, UnfinishedStoreError
from actstore.store.corpus.manifest import SPANS, Manifest, Segment
from actstore.store.io.files import Files, content_of

FORMAT_VERSION = 2  # a store that needs no feature of format 2 stays at 1, which earlier releases read
CORPUS_MANIFEST = "corpus/manifest.json"
_NO_CHILDREN = {"kind": "inline", "must_understand": False, "metadata": {}}
REPLIES = ".replies"  # the folder of replies that have been generated, and are not yet in the corpus


def is_store(files: Files) -> bool:
    return files.exists("zarr.json")


def read_root(files: Files) -> tuple[int, str]:
    """Return the format version and the corpus's identity. Raise unless this is a store that can be read."""
    if not is_store(files):
        if files.local_path and files.local_path.is_file():
            raise ActstoreError(f"{files.location} is a file, and a store is a folder. If it is an archive, unpack it.")
        raise ActstoreError(f"There is no store at {files.location}. Check the path, or run `actstore extract`.")
    try:
        attributes = json.loads(files.read("zarr.json"))["attributes"]["actstore"]
        version = attributes["format_version"]
        identity = attributes["corpus"]
    except (ValueError, KeyError, TypeError) as error:
        raise ActstoreError(f"{files.location} is not an actstore store, or its zarr.json is damaged.") from error
    require_readable(files.location, version)
    return version, str(identity)


def read_identity(files: Files) -> str:
    """Return the identity of the store's corpus. Raise unless this is a store that can be read."""
    return read_root(files)[1]


def require_readable(location: str, version: object) -> None:
    """Raise unless this release can read a store of this format version."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise ActstoreError(
            f"{location} has format version {version}, but this actstore reads up to {FORMAT_VERSION}: upgrade it."
        )


def read_manifest(files: Files) -> Manifest:
    """Read the store's manifest, and check that it describes the corpus that the root names."""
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
    """Return the name and the segments in a manifest's file.

    This is cached because every query reads the manifest anew, and after hundreds of appends parsing it is most of a
    small query's time.
    """
    manifest = Manifest.of(content_of(document))
    return manifest.name, manifest.segments


def require_store_or_nothing(files: Files) -> None:
    """Raise if the location holds files but is not a store, so that nothing is written among a user's own files."""
    # The files are listed before the root is looked for, since another process may be creating the store.
    has_files = bool(set(files.names_in()) - {REPLIES})
    if has_files and not is_store(files):
        raise ActstoreError(f"{files.location} exists and is not a store. Choose another place for the store.")


def create_root(files: Files, identity: str) -> None:
    """Write the Zarr groups of a new store, unless they are there. The caller must hold the corpus lock."""
    if not is_store(files):
        _write_root(files, 1, identity)
    if not files.exists(CORPUS_MANIFEST):
        _write_group(files, "models/zarr.json", {})
        # Declared childless, so that Zarr does not take the tables for broken arrays.
        _write_group(files, "corpus/zarr.json", {}, consolidated_metadata=_NO_CHILDREN)


def raise_format(files: Files) -> None:
    """Raise the store's format version to the newest, before anything is written that an earlier release misreads."""
    version, identity = read_root(files)
    if version < FORMAT_VERSION:
        _write_root(files, FORMAT_VERSION, identity)


def write_manifest(files: Files, manifest: Manifest) -> None:
    """Replace the manifest, after raising the format version if the new one needs that."""
    if manifest.is_segmented or SPANS + TOKEN_IDS in manifest.kinds:
        raise_format(files)
    files.write_document(CORPUS_MANIFEST, manifest.as_json())


def _write_root(files: Files, version: int, identity: str) -> None:
    _write_group(files, "zarr.json", {"actstore": {"format_version": version, "corpus": identity}})


def _write_group(files: Files, path: str, attributes: dict[str, Any], **fields: Any) -> None:
    """Write the metadata file of a Zarr group, with `fields` as further keys at its top level."""
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes, **fields}
    files.write(path, json.dumps(metadata, indent=1).encode())
