"""The Zarr metadata and coordinates that let plain xarray open a model's arrays."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import shifted
from actstore.groups import blocks
from actstore.messages import DamagedStoreError
from actstore.store.activations import packing
from actstore.store.activations.chunks import BLOSC
from actstore.store.activations.plan import Component, ModelPlan
from actstore.store.corpus.manifest import Manifest
from actstore.store.corpus.root import read_manifest
from actstore.store.io.files import Files

_MOST_CHUNK_ROWS = 1 << 22
_GROWING_CHUNK_ROWS = 1 << 17  # an append writes the last one again


def write_tree(files: Files, plan: ModelPlan, manifest: Manifest) -> None:
    """Write missing or changed Zarr metadata. After an append, write coordinates only for the new rows.

    Plain xarray must not see the rows of an append before actstore does, so until it is committed nothing is written.
    """
    if len(plan.segments) > 1 and plan.within(read_manifest(files)) != plan:
        return
    declared = declared_rows(files, plan)
    first_row = min(declared, plan.n_rows) if len(plan.segments) > 1 else 0
    if declared != plan.n_rows:
        _withdraw_coordinates(files, plan)
    for path, data in render_tree(files, plan, manifest, first_row):
        if not has_file(files, path, data):
            files.write(path, data)


def _withdraw_coordinates(files: Files, plan: ModelPlan) -> None:
    """Undeclare the coordinates that are about to change in length.

    Each array has a file of its own, and xarray refuses a group whose arrays disagree about the number of rows.
    """
    for component in plan.components:
        with suppress(DamagedStoreError, ValueError, KeyError, TypeError):
            group = json.loads(files.read(f"{plan.folder}/{component}/zarr.json"))
            for name, array in group["consolidated_metadata"]["metadata"].items():
                if array["dimension_names"] == ["token"] and array["shape"] != [plan.n_rows]:
                    files.delete(f"{plan.folder}/{component}/{name}/zarr.json")


def has_file(files: Files, path: str, data: bytes) -> bool:
    return files.exists(path) and _meaning(path, files.read(path)) == _meaning(path, data)


def declared_rows(files: Files, plan: ModelPlan) -> int:
    """How many rows plain xarray sees in every component, with their coordinates in the chunks that the plan needs."""
    with suppress(DamagedStoreError, ValueError, KeyError, TypeError):
        arrays = json.loads(files.read(f"{plan.folder}/zarr.json"))["consolidated_metadata"]["metadata"]
        texts = [arrays[f"{name}/text"] for name in plan.components]
        if all(text["chunk_grid"]["configuration"]["chunk_shape"] == [_chunk_rows(plan)] for text in texts):
            return int(min(text["shape"][0] for text in texts))
    return 0


def render_tree(files: Files, plan: ModelPlan, manifest: Manifest, first_row: int = 0) -> Iterator[tuple[str, bytes]]:
    """Yield every Zarr file of a model but its shards, and the coordinates before `first_row`.

    The values are declared before their coordinates, and groups last.
    """
    size, coordinates_of = _chunk_rows(plan), _coordinates(files, plan, manifest)
    dtypes = {}
    for chunk, rows in enumerate(blocks(plan.n_rows, size)):
        if rows.stop > first_row or rows.stop == plan.n_rows:
            for name, column in coordinates_of(rows).items():
                data, dtypes[name] = _encoded(np.pad(column, (0, size - len(column)))), column.dtype
                yield from ((f"{plan.folder}/{component}/{name}/c/{chunk}", data) for component in plan.components)
    declared = _declare(plan, dtypes)
    of_values = {f"{name}/{component.array_name}/zarr.json" for name, component in plan.components.items()}
    for path in sorted(declared, key=lambda path: (path not in of_values, -path.count("/"))):
        yield f"{plan.folder}/{path}", declared[path].to_bytes()


def _chunk_rows(plan: ModelPlan) -> int:
    return _GROWING_CHUNK_ROWS if len(plan.segments) > 1 else min(plan.n_rows, _MOST_CHUNK_ROWS)


def _coordinates(files: Files, plan: ModelPlan, manifest: Manifest) -> Callable[[slice], pd.DataFrame]:
    """For runs of rows that are asked for in order."""
    held: dict[int, pd.DataFrame] = {}
    table = plan.table(manifest, "rows")
    groups = manifest.groups(range(len(plan.segments)))
    starts = [plan.first_rows[group.start] for group in groups]

    def between(rows: slice) -> pd.DataFrame:
        nonlocal held
        first, last = np.searchsorted(starts, [rows.start, rows.stop - 1], side="right") - 1
        held = {index: held[index] if index in held else read(groups[index]) for index in range(first, last + 1)}
        return pd.concat(part[max(rows.start - starts[n], 0) : rows.stop - starts[n]] for n, part in held.items())

    def read(group: range) -> pd.DataFrame:
        rows = table.read_merged(group, None, files.read_table, files.read).drop(columns=["item", "token"])
        return shifted(rows, text=int(manifest.first_texts[group.start]))

    return between


def _declare(plan: ModelPlan, token_dtypes: Mapping[Any, np.dtype]) -> dict[str, Any]:
    import zarr

    buffers: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(buffers)
    model, codecs = zarr.create_group(store, zarr_format=3), [zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()]
    for name, component in plan.components.items():
        group, coordinates = model.create_group(name), _further_coordinates(component)
        for coordinate, (dimensions, values) in coordinates.items():
            options: Any = {
                "compressors": codecs,
                "dimension_names": dimensions,
                "config": {"write_empty_chunks": True},
            }
            group.create_array(coordinate, data=values, chunks=values.shape, **options)
        for coordinate, dtype in token_dtypes.items():
            shape, chunks = (plan.n_rows,), (_chunk_rows(plan),)
            group.create_array(
                coordinate, shape=shape, dtype=dtype, chunks=chunks, compressors=codecs, dimension_names=["token"]
            )
        is_labelled_by_head = "head" in coordinates and not component.is_packed
        _declare_values(group, plan, component, [*token_dtypes, *(["head"] if is_labelled_by_head else [])])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(store)
        for name in plan.components:
            zarr.consolidate_metadata(store, path=name)
    return buffers


def _further_coordinates(component: Component) -> dict[str, tuple[list[str], np.ndarray]]:
    layers, dims = np.arange(component.first_layer, component.last_layer + 1), np.arange(component.width)
    coordinates = {"layer": (["layer"], layers)}
    if component.heads:
        coordinates["head"] = (["dim"], dims // (component.width // component.heads))
    if component.is_packed:
        scalings = np.full((2, len(layers), component.width), np.nan, np.float32)
        for layer, text in component.scalings.items():
            scaling = packing.Scaling.parse(text)
            scalings[:, int(layer) - component.first_layer] = scaling.centre, scaling.spread
        coordinates |= {"centre": (["layer", "dim"], scalings[0]), "spread": (["layer", "dim"], scalings[1])}
        coordinates |= {"code_at": (["dim"], dims), "exponent_at": (["dim"], component.width + dims // packing.RUN)}
    return coordinates


def _declare_values(group: Any, plan: ModelPlan, component: Component, coordinates: list[str]) -> None:
    from zarr.codecs import BloscCodec, Crc32cCodec
    from zarr.registry import register_codec

    from actstore.store import sparse_codec

    register_codec(sparse_codec.NAME, sparse_codec.SparseRows)
    blosc = BloscCodec(**BLOSC, shuffle="shuffle", typesize=np.dtype(component.dtype).itemsize)
    width = component.row_bytes if component.is_packed else component.width
    attributes: dict[str, Any] = {"coordinates": " ".join(coordinates)}
    group.create_array(
        component.array_name,
        shape=(component.last_layer - component.first_layer + 1, plan.n_rows, width),
        shards=(1, plan.partition_rows, width),
        chunks=(1, component.chunk_rows, width),
        dtype=component.dtype,
        fill_value=packing.MISSING if component.is_packed else np.nan,
        serializer=sparse_codec.SparseRows() if component.sparse else "auto",
        compressors=[blosc, Crc32cCodec()] if component.compressed else [Crc32cCodec()],
        dimension_names=["layer", "token", "byte" if component.is_packed else "dim"],
        attributes=attributes | {"_FillValue": packing.MISSING} if component.is_packed else attributes,
    )


def _encoded(values: np.ndarray) -> bytes:
    from numcodecs import CRC32C, Zstd

    return bytes(CRC32C().encode(Zstd().encode(values.tobytes())))


def _meaning(path: str, data: bytes) -> Any:
    """What a Zarr file says, whichever library versions wrote it. None if it cannot be decoded."""
    from numcodecs import CRC32C, Zstd

    def of_node(metadata: dict[str, Any]) -> Any:
        members = (metadata.get("consolidated_metadata") or {}).get("metadata", {})
        facts = [metadata.get(key) for key in ("node_type", "shape", "data_type", "chunk_grid", "dimension_names")]
        return facts, {name: of_node(member) for name, member in members.items() if member["node_type"] == "array"}

    try:
        return of_node(json.loads(data)) if path.endswith("zarr.json") else bytes(Zstd().decode(CRC32C().decode(data)))
    except (ValueError, RuntimeError, AttributeError, KeyError, TypeError):
        return None
