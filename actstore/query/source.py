"""A store as queries and probes read it, on disk or over HTTP: its catalogue, its tables, and rows of its layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pandas as pd

from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import Corpus
from actstore.groups import Groups
from actstore.query.pooling import RowReader, read_pooled
from actstore.store.files import Files, Location
from actstore.store.plan import ModelPlan, read_plan, stored_labels
from actstore.store.reader import LayerReader
from actstore.store.records import Progress, progress_of, read_records, value_digests
from actstore.store.root import corpus_from, is_store, read_identity, read_manifest


class Layer(Protocol):
    """A finished layer. Small enough to send to a worker, and safe to share between threads."""

    @property
    def width(self) -> int: ...

    @property
    def dtype(self) -> np.dtype:
        """The type that its rows arrive in."""

    def read(self, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
        """One vector per group of stored rows, or NaN for an empty group.

        `out` is float32, or else of `dtype` where `pool` only picks rows.
        """


class Tables(ABC):
    """A corpus and how models read it: all that it takes to say which rows an example is made of."""

    location: str

    @abstractmethod
    def corpus(self) -> Corpus: ...

    @abstractmethod
    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame: ...

    def alignment(self, plan: ModelPlan) -> Alignment:
        return Alignment(self.table(plan, "tokens"), self.table(plan, "words"))


class Source(Tables):
    """Plans and progress are read anew, so that later extractions show. Tables are kept by checksum."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._corpus: tuple[dict[str, Any], Corpus] | None = None
        self._tables: dict[tuple[str, int], pd.DataFrame] = {}
        self.manifest()

    @abstractmethod
    def manifest(self) -> dict[str, Any]: ...

    @abstractmethod
    def labels(self) -> list[str]: ...

    @abstractmethod
    def plan(self, label: str) -> ModelPlan: ...

    @abstractmethod
    def progress(self, plan: ModelPlan) -> Progress: ...

    @abstractmethod
    def value_digests(self, plan: ModelPlan) -> dict[str, dict[str, str]]:
        """By component and layer, for those that are finished: it changes whenever a stored value does."""

    @abstractmethod
    def readers(self, plan: ModelPlan, component: str, layers: Sequence[int]) -> dict[int, Layer]:
        """Refuses a layer that is unfinished."""

    @abstractmethod
    def presence_check(self) -> Callable[[], bool]:
        """A function that tells, in any process, whether this store is there."""

    @abstractmethod
    def _read_table(self, path: str, checksum: int) -> pd.DataFrame: ...

    def corpus(self) -> Corpus:
        manifest = self.manifest()
        if self._corpus is None or self._corpus[0] != manifest:
            self._corpus = manifest, corpus_from(manifest, self._read_table)
        return self._corpus[1]

    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame:
        key = name, plan.tables[name]
        if key not in self._tables:
            self._tables[key] = self._read_table(plan.table_path(name), plan.tables[name])
        return self._tables[key]


class FileSource(Source):
    def __init__(self, location: Location) -> None:
        self.files = Files(location)
        super().__init__(self.files.location)

    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.files)

    def labels(self) -> list[str]:
        return stored_labels(self.files)

    def plan(self, label: str) -> ModelPlan:
        return read_plan(self.files, label)

    def progress(self, plan: ModelPlan) -> Progress:
        return progress_of(plan, read_records(self.files, plan))

    def value_digests(self, plan: ModelPlan) -> dict[str, dict[str, str]]:
        return value_digests(plan, read_records(self.files, plan))

    def readers(self, plan: ModelPlan, component: str, layers: Sequence[int]) -> dict[int, Layer]:
        records = read_records(self.files, plan)
        return {layer: PoolingLayer(LayerReader(self.files, plan, records, component, layer)) for layer in layers}

    def presence_check(self) -> Callable[[], bool]:
        return partial(_holds_corpus, self.files, read_identity(self.files))

    def _read_table(self, path: str, checksum: int) -> pd.DataFrame:
        return self.files.read_table(path, checksum)


@dataclass(frozen=True)
class PoolingLayer:
    reader: RowReader

    @property
    def width(self) -> int:
        return self.reader.width

    @property
    def dtype(self) -> np.dtype:
        return self.reader.dtype

    def read(self, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
        return read_pooled(self.reader, groups, pool, out)


def _holds_corpus(files: Files, identity: str) -> bool:
    return is_store(files) and read_identity(files) == identity
