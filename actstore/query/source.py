"""Everything that queries and probes know of a store: its catalogue, its tables and its layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from actstore.corpus.tables import Corpus
from actstore.query.units import Alignment
from actstore.store.files import Files, Location
from actstore.store.plan import ModelPlan, read_plan, stored_labels
from actstore.store.reader import LayerReader
from actstore.store.records import PartitionRecord, read_records
from actstore.store.root import is_store, read_corpus, read_identity, read_manifest


class Source:
    """Plans and records are read anew each time, so later extractions show. Tables are kept by checksum."""

    def __init__(self, location: Location) -> None:
        self._files = Files(location)
        self.location = self._files.location
        self._corpus: tuple[dict[str, Any], Corpus] | None = None
        self._tables: dict[tuple[str, int], pd.DataFrame] = {}
        read_manifest(self._files)

    def presence_check(self) -> Callable[[], bool]:
        """A function that tells, in any process, whether this store is there."""
        return partial(_holds_corpus, self._files, read_identity(self._files))

    def labels(self) -> list[str]:
        return stored_labels(self._files)

    def plan(self, label: str) -> ModelPlan:
        return read_plan(self._files, label)

    def records(self, plan: ModelPlan) -> list[PartitionRecord]:
        return read_records(self._files, plan)

    def corpus(self) -> Corpus:
        manifest = read_manifest(self._files)
        if self._corpus is None or self._corpus[0] != manifest:
            self._corpus = manifest, read_corpus(self._files, manifest)
        return self._corpus[1]

    def table(self, plan: ModelPlan, name: str) -> pd.DataFrame:
        key = name, plan.tables[name]
        if key not in self._tables:
            self._tables[key] = plan.read_table(self._files, name)
        return self._tables[key]

    def alignment(self, plan: ModelPlan) -> Alignment:
        return Alignment(self.table(plan, "tokens"), self.table(plan, "words"))

    def readers(self, plan: ModelPlan, component: str, layers: Sequence[int]) -> dict[int, LayerReader]:
        records = self.records(plan)
        return {layer: LayerReader(self._files, plan, records, component, layer) for layer in layers}


def _holds_corpus(files: Files, identity: str) -> bool:
    return is_store(files) and read_identity(files) == identity
