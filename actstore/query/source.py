"""A store as queries and probes read it, on disk or over HTTP: its catalogue, its tables, and rows of its layers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from actstore.compute.recent import Recent
from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import Corpus, shifted, stack_tables
from actstore.groups import Groups
from actstore.messages import UnfinishedStoreError
from actstore.query.pooling import RowReader, read_pooled
from actstore.store.files import Files, Location, decode_table
from actstore.store.manifest import Manifest
from actstore.store.plan import ModelPlan, read_plan, stored_labels
from actstore.store.reader import LayerReader
from actstore.store.records import Progress, progress_of, read_records, value_digests
from actstore.store.root import is_store, read_identity, read_manifest, read_root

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
        self._pinned: Manifest | None = None
        self._kept = _Kept()
        self.manifest()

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
        return self._pinned or self._read_manifest()

    def plan(self, label: str) -> ModelPlan:
        manifest = self.manifest()  # first, since a plan is written before the manifest that needs it
        return self._read_plan(label).within(manifest)

    def read_table(self, path: str, checksum: int, columns: Collection[str] | None = None) -> pd.DataFrame:
        key = path, checksum, None if columns is None else frozenset(columns)
        return self._kept.recent.get(key, lambda: decode_table(self._read_checked(path, checksum), columns))

    def corpus(self) -> Corpus:
        """All of it, in memory."""
        manifest, kept = self.manifest(), self._kept.corpus
        if kept is None or kept[0] != manifest:
            kept = self._kept.corpus = manifest, manifest.read(self.read_table)
        return kept[1]

    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame:
        """Of all segments, in memory."""
        manifest, checksums = self.manifest(), [segment.tables[name] for segment in plan.segments]
        require_segment(plan, manifest, len(manifest.segments) - 1)
        if (name, *checksums) not in self._kept.tables:
            pieces = [self.read_table(plan.table_path(name, index), known) for index, known in enumerate(checksums)]
            if len(pieces) > 1:
                pieces = [stack_tables([_numbered(piece, plan, manifest, n) for n, piece in enumerate(pieces)])]
            self._kept.tables[name, *checksums] = pieces[0]
        return self._kept.tables[name, *checksums]


class _Kept:
    """Shared by a source and those that it has pinned. None of it is sent to a worker."""

    def __init__(self) -> None:
        self.corpus: tuple[Manifest, Corpus] | None = None
        self.tables: dict[tuple[Any, ...], pd.DataFrame] = {}
        self.recent = Recent(_MOST_RECENT_TABLES)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Kept, ()


class FileSource(Source):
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
        return {layer: PoolingLayer(LayerReader(self.files, plan, records, component, layer)) for layer in layers}

    def presence_check(self) -> Callable[[], bool]:
        return partial(_holds_corpus, self.files, read_identity(self.files))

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


def first_items(plan: ModelPlan, manifest: Manifest, unit: str) -> Sequence[int]:
    """For each segment, the number that its first subword, word or text has in the whole store."""
    return plan.first_tokens if unit == "subword" else getattr(manifest, f"first_{unit}s").tolist()


def _numbered(table: pd.DataFrame, plan: ModelPlan, manifest: Manifest, index: int) -> pd.DataFrame:
    """A segment's table, counting through the whole store."""
    text, token, item = (first_items(plan, manifest, unit)[index] for unit in ("text", "subword", plan.recipe.unit))
    if "token" in table:
        table = table.assign(token=table["token"].where(table["token"] < 0, table["token"] + token))
    return shifted(table, text=text, first_token=token, stop_token=token, item=item)
