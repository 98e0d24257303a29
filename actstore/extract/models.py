"""Holds the revisions of one command's model, and the workers that run them. Each is found and loaded only once."""

from __future__ import annotations

import uuid
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from actstore.compute.cluster import Cluster
from actstore.compute.hardware import Hardware
from actstore.corpus.replies import Vocabulary
from actstore.models.choosing import find_models
from actstore.models.memory.capacity import MemoryPlan, Workload
from actstore.models.settings import ModelSettings
from actstore.store.io.files import LOCKS, Files

if TYPE_CHECKING:
    from actstore.models.opening import OpenModel
    from actstore.models.sources import ModelSource


class Models(ExitStack):
    """The revisions of a model, of which one at a time is loaded. Leaving the block unloads it and stops the workers.

    PyTorch is imported on first use, so that a bad file is refused without waiting for it.
    """

    def __init__(self, model: Any, settings: ModelSettings, tokenizer: Any, *, dry_run: bool = False) -> None:
        super().__init__()
        self._model = model
        self._settings = settings
        self._tokenizer = tokenizer
        self.dry_run = dry_run  # true for an estimate, which may be for GPUs that this machine lacks
        self._clusters: dict[object, Cluster] = {}  # by `MemoryPlan.gpu_groups`
        self._loading = ExitStack()  # closing it unloads the open model
        self._open: OpenModel | None = None

    @cached_property
    def sources(self) -> list[ModelSource]:
        """Find the model's revisions, without loading their weights."""
        return find_models(self._model, self._settings, self._tokenizer)

    @cached_property
    def hardware(self) -> Hardware:
        """Measure the memory that is available. It is measured once, before any weights are loaded."""
        return self.sources[0].survey(assume_gpus=self.dry_run)

    def vocabulary(self) -> Vocabulary:
        """Return the first revision's vocabulary, for data that gives token ids."""
        return self.sources[0].vocabulary

    def open(self, source: ModelSource, workload: Workload, memory: MemoryPlan, files: Files) -> OpenModel:
        """Open a model, which stays loaded until another is opened. Workers are started once for all revisions."""
        from actstore.models.opening import open_model
        from actstore.models.running.engines import cluster_for

        if self._open is None or self._open.source is not source:
            self.unload()
            if memory.gpu_groups not in self._clusters:
                self._clusters[memory.gpu_groups] = self.enter_context(cluster_for(source, memory))
                _require_reachable_store(files, self._clusters[memory.gpu_groups])
                self.push(self._loading)  # so that it is closed before its cluster
            self._loading.callback(source.forget_tokenizer)
            cluster = self._clusters[memory.gpu_groups]
            self._open = self._loading.enter_context(open_model(source, workload, memory=memory, cluster=cluster))
        return replace(self._open, workload=workload, memory=memory)

    def unload(self) -> None:
        """Unload the open model, if there is one. The workers keep running."""
        self._open = None
        self._loading.close()


def _require_reachable_store(files: Files, cluster: Cluster) -> None:
    """Refuse a store that the workers cannot see, or a remote one that cannot be written, before a model is loaded."""
    marker = f"{LOCKS}/visible-{uuid.uuid4().hex}"
    if cluster.client or files.local_path is None:
        with files.temporary(marker):
            cluster.require_on_workers(partial(files.exists, marker), files.location)
