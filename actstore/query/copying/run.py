"""A copy from start to end."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from actstore.compute.cluster import open_cluster
from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError, without_repeated_notices
from actstore.query.copying.models import ModelCopy
from actstore.query.copying.settings import CopySettings
from actstore.query.copying.texts import choose_excerpts, inherited_offers, stage_excerpts
from actstore.query.selecting.selection import choose_models
from actstore.query.sources.base import FileSource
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
        out: A path or fsspec URL. A copy that was cut short goes on, and one of the same texts gains models or layers.
        **settings: Any of `model`, `component`, `layers`, `where`, `limit` and `dtype` as in `actstore copy`, and
            `workers` or `scheduler`.
    """
    options, files = CopySettings(**settings), Files(out)
    sources = list(map(source_of, [stores] if isinstance(stores, Store | str | os.PathLike) else stores))
    places = [source.files.url if isinstance(source, FileSource) else source.location for source in sources]
    if not sources or len({files.url, *places}) <= len(sources):
        raise ActstoreError("Give one or more different stores to copy, and another place as --out.")
    with without_repeated_notices(), staging_for(files) as staging:
        excerpts = choose_excerpts(sources, options.where, options.limit)
        copies = [ModelCopy(sources, plan, excerpts, options) for plan in choose_models(sources[0], options.model)]
        manifest = stage_excerpts(staging, sources, excerpts)
        with suppress(DamagedStoreError, UnfinishedStoreError):
            if is_store(files) and read_manifest(files).state != manifest.state:
                raise ActstoreError(f"{files.location} holds other texts. Choose another --out.")
        draft = PendingCorpus(staging, manifest)
        draft.merge_labels(COPY, inherited_offers(sources, excerpts))
        for copy in copies:
            copy.require_room_in(files)
            copy.require_same_array_in(files)
        with open_cluster(options, None) as cluster:
            for source in sources:
                cluster.require_on_workers(source.presence_check(), source.location)
            draft.save()
            cluster.require_on_workers(FileSource(out).presence_check(), files.location)
            for copy in copies:
                with model_lock(files, copy.label) as locked:
                    copy.write(locked, draft.manifest, cluster)
        draft.commit()
    return open_store(out)
