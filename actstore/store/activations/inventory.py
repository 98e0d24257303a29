"""Which of a model's shards a store has, from one listing and the completion records."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from actstore.compute.jobs import prefetched
from actstore.points import Point
from actstore.store.activations.plan import ModelPlan
from actstore.store.activations.records import PartitionRecord, read_record_or_nothing, record_path, with_rows
from actstore.store.activations.shards import fits
from actstore.store.io.files import Files

_RECORDS_AT_ONCE = 16


@dataclass(frozen=True)
class Inventory:
    """A shard counts if it is recorded and has the recorded size. Other damage is found by reading it."""

    plan: ModelPlan
    shards: dict[int, PartitionRecord]  # by partition
    sizes: dict[str, int]  # of every file of the model

    @classmethod
    def of(cls, files: Files, plan: ModelPlan) -> Inventory:
        sizes = files.sizes_under(plan.folder)
        recorded = [partition for partition in range(plan.n_partitions) if record_path(plan, partition) in sizes]
        records = prefetched(lambda number: read_record_or_nothing(files, plan, number), recorded, _RECORDS_AT_ONCE)
        shards = {
            partition: {
                point: shard
                for point, shard in record.items()
                if point[0] in plan.components
                and fits(shard, sizes.get(plan.shard_path(*point, partition), 0), plan.partition_rows)
            }
            for partition, record in zip(recorded, records, strict=True)
        }
        return cls(plan, shards, sizes)

    def is_current(self, files: Files) -> bool:
        """Whether no writer has been at work since this was taken. It lists the records alone."""
        folder = f"{self.plan.folder}/records"
        listed = {path: size for path, size in self.sizes.items() if path.startswith(folder + "/")}
        return files.sizes_under(folder) == listed

    def lacking(self, points: Collection[Point], rows: range) -> dict[int, list[Point]]:
        """For each partition that does not have its part of these rows at all these points, those it lacks."""
        size, lacking = self.plan.partition_rows, {}
        for partition in partitions_of(rows, size):
            held = with_rows(self.shards.get(partition, {}), min(rows.stop - partition * size, size))
            if missing := [point for point in points if point not in held]:
                lacking[partition] = missing
        return lacking


def partitions_of(rows: range, partition_rows: int) -> range:
    return range(rows.start // partition_rows, -(-rows.stop // partition_rows)) if rows else range(0)
