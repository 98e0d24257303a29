"""Reads and writes completion records, and sums them up into a model's progress.

Each partition has a record that lists its finished shards. It is the only evidence that a shard exists, since Zarr
reads a lost one as fill values.
"""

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
    """How much of a model has been extracted. Layers are keyed by `str(layer)`, as in JSON."""

    partitions: int  # how many have every planned shard
    bytes: int
    partitions_by_layer: dict[str, dict[str, int]]  # how many are finished, by component and layer
    errors: dict[str, dict[str, float]] = field(default_factory=dict)  # of int8 packing, by component and layer

    def as_json(self) -> dict[str, Any]:
        """Return the fields, without `errors` if it is empty, since a client of the first release does not know it."""
        content = asdict(self)
        if not self.errors:
            del content["errors"]
        return content


def progress_of(plan: ModelPlan, records: list[PartitionRecord]) -> Progress:
    """Sum up the completion records of all of a model's partitions."""
    points = planned_points(plan)
    n_finished = Counter(point for record in records for point in record)
    partitions_by_layer = {}
    errors = {}
    for name, component in plan.components.items():
        partitions_by_layer[name] = {str(layer): n_finished[name, layer] for layer in component.layers}
        if component.is_packed:
            errors[name] = {str(layer): _mean_error(records, (name, layer)) for layer in component.layers}
    complete = [record for record in records if all(point in record for point in points)]
    return Progress(
        partitions=len(complete),
        bytes=sum(shard.size for record in records for shard in record.values()),
        partitions_by_layer=partitions_by_layer,
        errors=errors,
    )


def packing_errors(plan: ModelPlan, progress: Progress) -> dict[str, dict[str, float]]:
    """Return the relative error of int8 packing by component and layer, plus any from before the model was copied."""
    earlier_errors = plan.provenance.earlier_errors or {}
    totals = {}
    for name, errors in progress.errors.items():
        earlier = earlier_errors.get(name, {})
        totals[name] = {layer: error + earlier.get(layer, 0.0) for layer, error in errors.items()}
    return totals


def _mean_error(records: list[PartitionRecord], point: Point) -> float:
    """Average the packing error of one point over all its recorded rows."""
    shards = [record[point] for record in records if point in record]
    n_rows = sum(shard.rows for shard in shards)
    return sum(shard.error * shard.rows for shard in shards) / max(n_rows, 1)


def value_digests(plan: ModelPlan, records: list[PartitionRecord]) -> dict[str, dict[str, str]]:
    """Return a digest of each finished layer's values, by component and `str(layer)`, from the records alone."""
    digests: dict[str, dict[str, str]] = {}
    for name, component in plan.components.items():
        digests[name] = {}
        for layer in component.layers:
            point = (name, layer)
            if all(point in record for record in records):
                shards = [(record[point].size, record[point].checksum) for record in records]
                digests[name][str(layer)] = hashlib.sha256(repr(shards).encode()).hexdigest()[:20]
    return digests


def require_finished(plan: ModelPlan, component: str, layer: int, partitions: int) -> None:
    """Raise unless `partitions`, the number that a layer has finished, is all that the plan has."""
    if partitions < plan.n_partitions:
        command = "encode" if plan.provenance.autoencoder else "extract"
        raise UnfinishedStoreError(
            f"The extraction of {plan.label} is unfinished: {component} layer {layer} has {partitions} of "
            f"{plan.n_partitions} partitions. Run the same {command} command again to finish it, "
            "or name the models and layers that are finished."
        )


def record_path(plan: ModelPlan, partition: int) -> str:
    return f"{plan.folder}/records/{partition}.json"


def planned_points(plan: ModelPlan) -> list[Point]:
    """List every component and layer that the plan asks for."""
    return [(name, layer) for name, component in plan.components.items() for layer in component.layers]


def read_record(files: Files, plan: ModelPlan, partition: int) -> PartitionRecord:
    """Read which shards of a partition are durable. None are before its record is written."""
    path = record_path(plan, partition)
    if not files.exists(path):
        return {}
    content = files.read_document(path)
    if (content["partition"], content["fingerprint"]) != (partition, plan.provenance.fingerprint):
        raise files.damaged(path, "belongs to another partition or model")
    # Format 1 does not record a shard's rows, which there are always those of the first segment.
    default_rows = len(plan.up_to(1).rows_of(partition))
    record = {}
    for shard in content["shards"]:
        point = (shard["component"], shard["layer"])
        rows = shard.get("rows", default_rows)
        record[point] = ShardRecord(shard["size"], shard["checksum"], rows, shard.get("error", 0.0))
    return record


def read_records(files: Files, plan: ModelPlan) -> list[PartitionRecord]:
    """Read every partition's record, keeping only the shards that have all their rows."""
    records = []
    for partition in range(plan.n_partitions):
        record = read_record(files, plan, partition)
        records.append(with_rows(record, len(plan.rows_of(partition))))
    return records


def with_rows(record: PartitionRecord, rows: int) -> PartitionRecord:
    """Keep the shards of a record that have at least this many rows."""
    return {point: shard for point, shard in record.items() if shard.rows >= rows}


def read_record_or_nothing(files: Files, plan: ModelPlan, partition: int) -> PartitionRecord:
    """Read a partition's record, taking a damaged one as empty."""
    with suppress(DamagedStoreError):
        return read_record(files, plan, partition)
    return {}


def write_record(files: Files, plan: ModelPlan, partition: int, record: PartitionRecord) -> None:
    """Replace a partition's record. The shards that it lists must already be durable."""
    shards = [{"component": name, "layer": layer, **shard._asdict()} for (name, layer), shard in sorted(record.items())]
    content = {"partition": partition, "fingerprint": plan.provenance.fingerprint, "shards": shards}
    files.write_document(record_path(plan, partition), content)
