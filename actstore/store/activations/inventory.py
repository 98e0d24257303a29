"""Finds which of a model's shards a store has, from one listing and the completion records.

Extraction and copying use this to do only the work that is missing, without opening any shard.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from actstore.compute.jobs import prefetched
from actstore.points import Point
from actstore.store.activations.plan import ModelPlan
from actstore.store.activations.records import PartitionRecord, read_record_or_nothing, record_path, with_rows
from actstore.store.activations.shards import matches_size
from actstore.store.io.files import Files

_RECORDS_AT_ONCE = 16


@dataclass(frozen=True)
class Inventory:
    """The shards that a stored model has.

    A shard counts if it is recorded and has the recorded size. Other damage is found only by reading it.
    """

    plan: ModelPlan
    shards: dict[int, PartitionRecord]  # by partition
    sizes: dict[str, int]  # by path, the size of every file of the model

    @classmethod
    def of(cls, files: Files, plan: ModelPlan) -> Inventory:
        """List a model's files, and read its completion records. A damaged record counts as empty."""
        sizes = files.sizes_under(plan.folder)
        recorded = [partition for partition in range(plan.n_partitions) if record_path(plan, partition) in sizes]
        records = prefetched(lambda number: read_record_or_nothing(files, plan, number), recorded, _RECORDS_AT_ONCE)
        shards: dict[int, PartitionRecord] = {}
        for partition, record in zip(recorded, records, strict=True):
            shards[partition] = {}
            for (component, layer), shard in record.items():
                if component not in plan.components:
                    continue
                size = sizes.get(plan.shard_path(component, layer, partition), 0)
                if matches_size(shard, size, plan.partition_rows):
                    shards[partition][component, layer] = shard
        return cls(plan, shards, sizes)

    def is_current(self, files: Files) -> bool:
        """Tell whether no writer has been at work since this inventory was taken. Only the records are listed again."""
        folder = f"{self.plan.folder}/records"
        listed = {path: size for path, size in self.sizes.items() if path.startswith(folder + "/")}
        return files.sizes_under(folder) == listed

    def lacking(self, points: Collection[Point], rows: range) -> dict[int, list[Point]]:
        """Return, by partition, the points that lack some of these rows. Complete partitions are left out."""
        partition_rows = self.plan.partition_rows
        lacking = {}
        for partition in partitions_of(rows, partition_rows):
            n_needed = min(rows.stop - partition * partition_rows, partition_rows)
            finished = with_rows(self.shards.get(partition, {}), n_needed)
            missing = [point for point in points if point not in finished]
            if missing:
                lacking[partition] = missing
        return lacking


def partitions_of(rows: range, partition_rows: int) -> range:
    """Return the numbers of the partitions that hold any of these rows."""
    if not rows:
        return range(0)
    last_partition = (rows.stop - 1) // partition_rows
    return range(rows.start // partition_rows, last_partition + 1)
