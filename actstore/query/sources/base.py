"""A store as queries and probes read it, on disk or over HTTP: its catalogue, its tables, and rows of its layers."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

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

_MOST_RECENT_TABLES = 12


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


class StoreSource(ABC):
    """Plans and progress are read anew, so that later extractions show. The latest few tables are kept."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._pinned: Manifest | None = None
        self._kept = _Kept()
        self._read_manifest()

    @abstractmethod
    def format_version(self) -> int: ...

    @abstractmethod
    def labels(self) -> list[str]: ...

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
    def read_file(self, path: str) -> bytes:
        """Read a file of the store without checking it. Raises `ActstoreError` if it is not there."""

    @abstractmethod
    def _read_manifest(self) -> Manifest: ...

    @abstractmethod
    def _read_plan(self, label: str) -> ModelPlan: ...

    @abstractmethod
    def _read_checked(self, path: str, checksum: int) -> bytes: ...

    def searched_elsewhere(self, question: dict[str, Any], queries: np.ndarray) -> pd.DataFrame | None:
        """None where the rows are to be read and searched here."""
        return None

    def now(self) -> Self:
        """The store with the texts that it has now, whatever is appended later. One piece of work uses one of these."""
        pinned = copy.copy(self)
        pinned._pinned = self.manifest()
        return pinned

    def manifest(self) -> Manifest:
        if self._pinned:
            return self._pinned
        latest = self._read_manifest()
        kept = self._kept.manifests
        if kept is None or kept[0] != latest:
            self._kept.tables = RecentCache(_MOST_RECENT_TABLES)
            kept = self._kept.manifests = latest, latest.described(self.read_table)
        return kept[1]

    def plan(self, label: str) -> ModelPlan:
        manifest = self.manifest()  # first, since a plan is written before the manifest that needs it
        return self._read_plan(label).within(manifest)

    def read_table(self, path: str, checksum: int, columns: Collection[str] | None = None) -> pd.DataFrame:
        """Read one file's table as it was written."""
        return decode_table(self._read_checked(path, checksum), columns)

    def read_segments(self, table: SegmentedTable, segments: range, columns: Collection[str] | None) -> pd.DataFrame:
        """Read a run of segments as one table, with those of `columns` that it has."""
        groups = self.manifest().groups(segments)
        return table.stacked({group.start: self._read_group(table, group, columns) for group in groups})

    def corpus(self, needed: Needed | None = None) -> Corpus:
        """Read these columns, by default all, of every segment into memory."""
        manifest = self.manifest()
        return manifest.corpus(range(len(manifest.segments)), self.read_segments, needed)

    def read_column(self, table: SegmentedTable, group: range, name: str, along_with: Collection[str] = ()) -> Any:
        """Read one column of one group of segments. `along_with` are columns that are likely to be wanted next."""
        return self._kept_table(table, group, [name, *along_with])[name].array

    def _read_group(self, table: SegmentedTable, group: range, columns: Collection[str] | None) -> pd.DataFrame:
        kept = self._kept_table(table, group, columns)
        wanted = [name for name in kept.columns.tolist() if columns is None or name in columns]
        return kept if len(wanted) == len(kept.columns) else kept[wanted]

    def _kept_table(self, table: SegmentedTable, group: range, columns: Collection[str] | None) -> pd.DataFrame:
        """Give a table with at least these columns."""
        kept = self._kept.tables.get(table.key(group), _KeptTable)
        return kept.read(columns, lambda names: table.read_merged(group, names, self.read_table, self.read_file))


class _KeptTable:
    """The columns of one table that have been read so far. Any thread may ask for more."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._table: pd.DataFrame | None = None
        self._asked: set[str] | None = set()  # None once every column has been read

    def read(self, columns: Collection[str] | None, read: Callable[[set[str] | None], pd.DataFrame]) -> pd.DataFrame:
        with self._lock:
            if self._asked is not None and (columns is None or not self._asked >= set(columns)):
                asked = None if columns is None else {*self._asked, *columns}
                self._table = read(asked)
                self._asked = asked
            return self._table


class _Kept:
    """Shared by a source and those that it has pinned. None of it is sent to a worker."""

    def __init__(self) -> None:
        self.manifests: tuple[Manifest, Manifest] | None = None  # the latest: as it is written, and described
        self.tables = RecentCache(_MOST_RECENT_TABLES)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Kept, ()


class FileSource(StoreSource):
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


def require_segment(plan: ModelPlan, manifest: Manifest, index: int) -> None:
    if index >= len(plan.segments):
        first, total = manifest.first_texts[[len(plan.segments), -1]]
        advice = (
            "Give add_activations its rows for every text"
            if plan.recipe.backend == "array"
            else ("Run its extract command again to catch up")
        )
        raise UnfinishedStoreError(
            f"{plan.label} lacks the last {total - first:,} of the store's {total:,} texts. {advice}, "
            f"name other models, or select only where text < {first}."
        )
