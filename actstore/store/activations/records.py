"""Completion records: the only evidence that a shard exists, since Zarr reads a lost one as fill values."""

import hashlib
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from actstore.messages import DamagedStoreError, UnfinishedStoreError
from actstore.points import Point
from actstore.store.activations.plan import ModelPlan
from actstore.store.activations.shards import ShardRecord
from actstore.store.io.files import Files

PartitionRecord = dict[Point, ShardRecord]


@dataclass(frozen=True)
class Progress:
    partitions: int  # those that have every planned shard
    bytes: int
    partitions_by_layer: dict[str, dict[str, int]]  # by component and layer, keyed as in JSON
    errors: dict[str, dict[str, float]] = field(default_factory=dict)  # likewise, of packed components

    def as_json(self) -> dict[str, Any]:
        """A client of the first release knows no `errors`."""
        return {name: value for name, value in asdict(self).items() if value or name != "errors"}


def progress_of(plan: ModelPlan, records: list[PartitionRecord]) -> Progress:
    points, done = planned_points(plan), Counter(point for record in records for point in record)
    return Progress(
        partitions=sum(all(point in record for point in points) for record in records),
        bytes=sum(shard.size for record in records for shard in record.values()),
        partitions_by_layer={
            name: {str(n): done[name, n] for n in component.layers} for name, component in plan.components.items()
        },
        errors={
            name: {str(n): _mean_error([r[name, n] for r in records if (name, n) in r]) for n in component.layers}
            for name, component in plan.components.items()
            if component.is_packed
        },
    )


def packing_errors(plan: ModelPlan, progress: Progress) -> dict[str, dict[str, float]]:
    """With any that the values had before they were copied."""
    earlier = plan.provenance.earlier_errors or {}
    return {
        name: {layer: error + earlier.get(name, {}).get(layer, 0.0) for layer, error in errors.items()}
        for name, errors in progress.errors.items()
    }


def _mean_error(shards: list[ShardRecord]) -> float:
    return sum(shard.error * shard.rows for shard in shards) / max(sum(shard.rows for shard in shards), 1)


def value_digests(plan: ModelPlan, records: list[PartitionRecord]) -> dict[str, dict[str, str]]:
    """By component and layer, keyed as in JSON, a digest of every value of each finished layer."""

    def digest(point: Point) -> str:
        return hashlib.sha256(repr([record[point][:2] for record in records]).encode()).hexdigest()[:20]

    return {
        name: {str(n): digest((name, n)) for n in component.layers if all((name, n) in record for record in records)}
        for name, component in plan.components.items()
    }


def require_finished(plan: ModelPlan, component: str, layer: int, partitions: int) -> None:
    if partitions < plan.n_partitions:
        raise UnfinishedStoreError(
            f"The extraction of {plan.label} is unfinished: {component} layer {layer} has {partitions} of "
            f"{plan.n_partitions} partitions. Run the same extract command again to finish it, "
            "or name the models and layers that are finished."
        )


def record_path(plan: ModelPlan, partition: int) -> str:
    return f"{plan.folder}/records/{partition}.json"


def planned_points(plan: ModelPlan) -> list[Point]:
    return [(name, layer) for name, component in plan.components.items() for layer in component.layers]


def read_record(files: Files, plan: ModelPlan, partition: int) -> PartitionRecord:
    """The shards of a partition that are durable: none before its record is written."""
    path = record_path(plan, partition)
    if not files.exists(path):
        return {}
    content = files.read_document(path)
    if (content["partition"], content["fingerprint"]) != (partition, plan.provenance.fingerprint):
        raise files.damaged(path, "belongs to another partition or model")
    rows = len(plan.up_to(1).rows_of(partition))  # which format 1 does not record
    return {
        (s["component"], s["layer"]): ShardRecord(s["size"], s["checksum"], s.get("rows", rows), s.get("error", 0.0))
        for s in content["shards"]
    }


def read_records(files: Files, plan: ModelPlan) -> list[PartitionRecord]:
    """Of the shards that have all their rows."""
    return [
        with_rows(read_record(files, plan, number), len(plan.rows_of(number))) for number in range(plan.n_partitions)
    ]


def with_rows(record: PartitionRecord, rows: int) -> PartitionRecord:
    return {point: shard for point, shard in record.items() if shard.rows >= rows}


def read_record_or_nothing(files: Files, plan: ModelPlan, partition: int) -> PartitionRecord:
    with suppress(DamagedStoreError):
        return read_record(files, plan, partition)
    return {}


def write_record(files: Files, plan: ModelPlan, partition: int, record: PartitionRecord) -> None:
    shards = [{"component": name, "layer": layer, **shard._asdict()} for (name, layer), shard in sorted(record.items())]
    content = {"partition": partition, "fingerprint": plan.provenance.fingerprint, "shards": shards}
    files.write_document(record_path(plan, partition), content)
