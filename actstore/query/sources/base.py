"""Defines `StoreSource`, through which queries and probes read a store, and implements it for files.

A source gives the store's manifest, its models' plans, its tables, and readers of its layers. `remote.py` implements
the same interface over HTTP.
"""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from actstore.compute.recent import RecentCache
from actstore.corpus.tables import Corpus
from actstore.groups import Groups
from actstore.messages import UnfinishedStoreError
from actstore.query.sources.pooling import RowReader, read_pooled
from actstore.store.activations.plan import ModelPlan, read_plan, stored_labels
from actstore.store.activations.reader import LayerReader
from actstore.store.activations.records import Progress, progress_of, read_records, value_digests
from actstore.store.corpus.manifest import Manifest, Needed
from actstore.store.corpus.root import is_store, read_identity, read_manifest, read_root
from actstore.store.corpus.tables import SegmentedTable
from actstore.store.io.files import Files, Location, decode_table

_MAX_CACHED_TABLES = 12


class Layer(Protocol):
    """A reader of one finished layer. It is small enough to send to a worker, and safe to share between threads."""

    @property
    def width(self) -> int: ...

    @property
    def dtype(self) -> np.dtype:
        """Return the type in which this reader receives its rows."""

    def read(self, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
        """Pool each group of stored rows into one vector, and return `(groups, width)`. An empty group gives NaN.

        `out` must be float32. If `pool` only picks a row, as `last` does, it may also have the type `self.dtype`.
        """


class StoreSource(ABC):
    """Read access to one store, wherever it is.

    Plans and progress are read afresh on each call, so that later extractions show. The tables that were read last are
    cached. Small segments are read in groups, which `Manifest.groups` lists as ranges of segment numbers.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self._pinned_manifest: Manifest | None = None
        self._cache = _Cache()
        self._read_manifest()  # fails at once if there is no store here

    @abstractmethod
    def format_version(self) -> int: ...

    @abstractmethod
    def labels(self) -> list[str]:
        """List the labels of the stored models."""

    @abstractmethod
    def progress(self, plan: ModelPlan) -> Progress:
        """Return how much of a model's plan has been written."""

    @abstractmethod
    def value_digests(self, plan: ModelPlan) -> dict[str, dict[str, str]]:
        """Return a digest of each finished layer, by component and layer. It changes whenever a stored value does."""

    @abstractmethod
    def readers(self, plan: ModelPlan, component: str, layers: Sequence[int]) -> dict[int, Layer]:
        """Return a reader for each of the layers, by layer number. Raise an error if one is unfinished."""

    @abstractmethod
    def presence_check(self) -> Callable[[], bool]:
        """Return a function that tells whether the process that calls it, such as a worker, can reach this store."""

    @abstractmethod
    def read_file(self, path: str) -> bytes:
        """Read a file of the store without checking it. Raise `ActstoreError` if it is not there."""

    @abstractmethod
    def _read_manifest(self) -> Manifest: ...

    @abstractmethod
    def _read_plan(self, label: str) -> ModelPlan: ...

    @abstractmethod
    def _read_checked(self, path: str, checksum: int) -> bytes:
        """Read a file of the store, and raise `DamagedStoreError` if it does not have this checksum."""

    def search_on_server(self, options: dict[str, Any], directions: np.ndarray) -> pd.DataFrame | None:
        """Ask the store's server to run a search. Return None if no server can, so that the caller runs it instead."""
        return None

    def now(self) -> Self:
        """Return a snapshot of this source, which ignores any texts that are appended later.

        Each piece of work uses one snapshot throughout, so that all its reads agree on what the store holds.
        """
        snapshot = copy.copy(self)
        snapshot._pinned_manifest = self.manifest()
        return snapshot

    def manifest(self) -> Manifest:
        """Return the snapshot's manifest, or else the latest. If that has changed, forget the cached tables."""
        if self._pinned_manifest:
            return self._pinned_manifest
        written = self._read_manifest()
        cached = self._cache.manifest
        if cached is None or cached.written != written:
            self._cache.tables = RecentCache(_MAX_CACHED_TABLES)
            cached = _CachedManifest(written, written.described(self.read_table))
            self._cache.manifest = cached
        return cached.completed

    def plan(self, label: str) -> ModelPlan:
        """Read a model's plan, without any segments that this source's manifest does not have."""
        manifest = self.manifest()  # first, since a plan is written before the manifest that needs it
        return self._read_plan(label).within(manifest)

    def read_table(self, path: str, checksum: int, columns: Collection[str] | None = None) -> pd.DataFrame:
        """Read one file's table as it was written."""
        return decode_table(self._read_checked(path, checksum), columns)

    def read_segments(self, table: SegmentedTable, segments: range, columns: Collection[str] | None) -> pd.DataFrame:
        """Read a run of segments as one table, with those of `columns` that it has. None means every column."""
        groups = self.manifest().groups(segments)
        return table.stacked({group.start: self._read_group(table, group, columns) for group in groups})

    def corpus(self, needed: Needed | None = None) -> Corpus:
        """Read the needed columns, by default all, of every segment into memory."""
        manifest = self.manifest()
        return manifest.corpus(range(len(manifest.segments)), self.read_segments, needed)

    def read_column(self, table: SegmentedTable, group: range, name: str, along_with: Collection[str] = ()) -> Any:
        """Read one column of one group of segments, and also cache the columns `along_with`, which may be used next."""
        return self._cached_table(table, group, [name, *along_with])[name].array

    def _read_group(self, table: SegmentedTable, group: range, columns: Collection[str] | None) -> pd.DataFrame:
        """Return one group of segments' table, with only those of `columns` that it has."""
        cached = self._cached_table(table, group, columns)
        names = [name for name in cached.columns.tolist() if columns is None or name in columns]
        return cached if len(names) == len(cached.columns) else cached[names]

    def _cached_table(self, table: SegmentedTable, group: range, columns: Collection[str] | None) -> pd.DataFrame:
        """Return one group of segments' table from the cache. It has these columns, and any that were read before."""
        entry = self._cache.tables.get(table.key(group), _CachedTable)
        return entry.read(columns, lambda names: table.read_merged(group, names, self.read_table, self.read_file))


class _CachedTable:
    """The columns of one table that have been read so far. Any thread may ask for more."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._table: pd.DataFrame | None = None
        self._columns: set[str] | None = set()  # None once every column has been read

    def read(self, columns: Collection[str] | None, read: Callable[[set[str] | None], pd.DataFrame]) -> pd.DataFrame:
        """Return the table. If it lacks any of `columns`, first call `read` for both those and the earlier ones."""
        with self._lock:
            if self._columns is None:
                return self._table
            if columns is None or not self._columns.issuperset(columns):
                names = None if columns is None else {*self._columns, *columns}
                self._table = read(names)
                self._columns = names
            return self._table


class _CachedManifest(NamedTuple):
    written: Manifest  # as it is in the store
    completed: Manifest  # with the sizes and column types that the first release did not record


class _Cache:
    """What a source and its snapshots have read lately. It is pickled empty, so that none of it is sent to a worker."""

    def __init__(self) -> None:
        self.manifest: _CachedManifest | None = None
        self.tables = RecentCache(_MAX_CACHED_TABLES)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Cache, ()


class FileSource(StoreSource):
    """A store that is read from its own files, at a path or an fsspec URL."""

    def __init__(self, location: Location) -> None:
        self.files = Files(location)
        super().__init__(self.files.location)

    def format_version(self) -> int:
        return read_root(self.files)[0]

    def labels(self) -> list[str]:
        return stored_labels(self.files)

    def progress(self, plan: ModelPlan) -> Progress:
        return progress_of(plan, read_records(self.files, plan))

    def value_digests(self, plan: ModelPlan) -> dict[str, dict[str, str]]:
        return value_digests(plan, read_records(self.files, plan))

    def readers(self, plan: ModelPlan, component: str, layers: Sequence[int]) -> dict[int, Layer]:
        records = read_records(self.files, plan)
        return {
            layer: PoolingLayer(LayerReader.of_finished(self.files, plan, records, component, layer))
            for layer in layers
        }

    def presence_check(self) -> Callable[[], bool]:
        return partial(_holds_corpus, self.files, read_identity(self.files))

    def read_file(self, path: str) -> bytes:
        return self.files.read(path)

    def _read_manifest(self) -> Manifest:
        return read_manifest(self.files)

    def _read_plan(self, label: str) -> ModelPlan:
        return read_plan(self.files, label)

    def _read_checked(self, path: str, checksum: int) -> bytes:
        return self.files.read_checked(path, checksum)


@dataclass(frozen=True)
class PoolingLayer:
    """A `Layer` that gets single rows from a `RowReader`, and pools them in this process."""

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
    """Tell whether these files are a store whose corpus has this identity."""
    return is_store(files) and read_identity(files) == identity


def require_segment(plan: ModelPlan, manifest: Manifest, index: int) -> None:
    """Raise `UnfinishedStoreError` if the segment `index` was appended to the store without this model."""
    if index < len(plan.segments):
        return
    n_extracted = manifest.first_texts[len(plan.segments)]
    n_texts = manifest.first_texts[-1]
    if plan.is_imported:
        advice = "Give add_activations its rows for every text"
    elif plan.provenance.autoencoder:
        advice = "Run its encode command again to catch up"
    else:
        advice = "Run its extract command again to catch up"
    raise UnfinishedStoreError(
        f"{plan.label} lacks the last {n_texts - n_extracted:,} of the store's {n_texts:,} texts. {advice}, "
        f"name other models, or select only where text < {n_extracted}."
    )
