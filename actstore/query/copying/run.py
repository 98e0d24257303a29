"""Runs a copy: chooses the texts, checks that the destination can take them, and then writes each model's rows."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from actstore.compute.cluster import open_cluster
from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError, without_repeated_notices
from actstore.query.copying.models import ModelCopy
from actstore.query.copying.settings import CopySettings
from actstore.query.copying.texts import choose_excerpts, inherited_label_digests, stage_excerpts
from actstore.query.selecting.selection import choose_models
from actstore.query.sources.base import FileSource, StoreSource
from actstore.query.store import Store, open_store, source_of
from actstore.store.corpus.label_digests import COPY
from actstore.store.corpus.root import is_store, read_manifest
from actstore.store.corpus.staging import staging_for
from actstore.store.io.files import Files, Location
from actstore.store.io.locks import model_lock
from actstore.store.pending_corpus import PendingCorpus


def copy_store(stores: Store | Location | Iterable[Store | Location], out: Location, **settings: Any) -> Store:
    """Write a working store from part of one store, or from several that the same models read the same way.

    Args:
        stores: One or several, each a store or its path or URL. Joined texts get the column `source_store`.
        out: A path or fsspec URL. An interrupted copy there is resumed, and a copy of the same texts gains the models
            or layers that it lacks.
        **settings: Any of `model`, `component`, `layers`, `where`, `limit` and `dtype` as in `actstore copy`, and
            `workers` or `scheduler`.
    """
    options = CopySettings(**settings)
    files = Files(out)
    given = [stores] if isinstance(stores, Store | str | os.PathLike) else stores
    sources = [source_of(store) for store in given]
    _require_different_stores(sources, files)
    with without_repeated_notices(), staging_for(files) as staging:
        # Everything is checked before the destination changes.
        excerpts = choose_excerpts(sources, options.where, options.limit)
        copies = [ModelCopy(sources, plan, excerpts, options) for plan in choose_models(sources[0], options.model)]
        manifest = stage_excerpts(staging, sources, excerpts)
        with suppress(DamagedStoreError, UnfinishedStoreError):
            if is_store(files) and read_manifest(files).state != manifest.state:
                raise ActstoreError(f"{files.location} holds other texts. Choose another --out.")
        pending = PendingCorpus(staging, manifest)
        pending.merge_labels(COPY, inherited_label_digests(sources, excerpts))
        for copy in copies:
            copy.check_earlier_copy(files)
            copy.require_same_array_in(files)

        with open_cluster(options, None) as cluster:
            for source in sources:
                cluster.require_on_workers(source.presence_check(), source.location)
            pending.save()
            cluster.require_on_workers(FileSource(out).presence_check(), files.location)
            for copy in copies:
                with model_lock(files, copy.label) as locked:
                    copy.write(locked, pending.manifest, cluster)
        pending.commit()
    return open_store(out)


def _require_different_stores(sources: list[StoreSource], destination: Files) -> None:
    """Raise an error if there is no source, if one is given twice, or if one is the destination."""
    urls = [source.files.url if isinstance(source, FileSource) else source.location for source in sources]
    if not urls or len(set(urls)) < len(urls) or destination.url in urls:
        raise ActstoreError("Give one or more different stores to copy, and another place as --out.")
