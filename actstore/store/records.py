"""Completion records: the only evidence that a shard exists, since Zarr reads a lost one as fill values."""

from contextlib import suppress

from actstore.messages import DamagedStoreError
from actstore.store.files import Files
from actstore.store.plan import ModelPlan
from actstore.store.shards import ShardRecord

Point = tuple[str, int]  # component, layer
PartitionRecord = dict[Point, ShardRecord]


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
    if (content["partition"], content["fingerprint"]) != (partition, plan.provenance["fingerprint"]):
        raise files.damaged(path, "belongs to another partition or model")
    return {(s["component"], s["layer"]): ShardRecord(s["size"], s["checksum"]) for s in content["shards"]}


def read_records(files: Files, plan: ModelPlan) -> list[PartitionRecord]:
    return [read_record(files, plan, partition) for partition in range(plan.n_partitions)]


def read_record_or_nothing(files: Files, plan: ModelPlan, partition: int) -> PartitionRecord:
    with suppress(DamagedStoreError):
        return read_record(files, plan, partition)
    return {}


def write_record(files: Files, plan: ModelPlan, partition: int, record: PartitionRecord) -> None:
    shards = [{"component": name, "layer": layer, **shard._asdict()} for (name, layer), shard in sorted(record.items())]
    content = {"partition": partition, "fingerprint": plan.provenance["fingerprint"], "shards": shards}
    files.write_document(record_path(plan, partition), content)
