"""Writes the Zarr metadata and coordinates that let plain xarray open a model's arrays.

actstore's own readers need none of these files. They are all derived from the plan and the model's table of rows.
"""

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
_GROWING_CHUNK_ROWS = 1 << 17  # smaller for a store that grows, since each append writes the last chunk again


def write_tree(files: Files, plan: ModelPlan, manifest: Manifest) -> None:
    """Write missing or changed Zarr metadata. After an append, write coordinates only for the new rows.

    Plain xarray must not see the rows of an append before actstore does, so until it is committed nothing is written.
    """
    if len(plan.segments) > 1 and plan.within(read_manifest(files)) != plan:
        return
    declared = declared_rows(files, plan)
    first_row = min(declared, plan.n_rows) if len(plan.segments) > 1 else 0
    if declared != plan.n_rows:
        _undeclare_coordinates(files, plan)
    for path, data in render_tree(files, plan, manifest, first_row):
        if not has_file(files, path, data):
            files.write(path, data)


def _undeclare_coordinates(files: Files, plan: ModelPlan) -> None:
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
    """Tell whether the store has a Zarr file that says the same as `data`, even if its bytes differ."""
    return files.exists(path) and _decoded_content(path, files.read(path)) == _decoded_content(path, data)


def declared_rows(files: Files, plan: ModelPlan) -> int:
    """Return how many rows plain xarray sees in every component.

    The result is 0 if the metadata cannot be read, or if its coordinates are not chunked as the plan needs.
    """
    with suppress(DamagedStoreError, ValueError, KeyError, TypeError):
        arrays = json.loads(files.read(f"{plan.folder}/zarr.json"))["consolidated_metadata"]["metadata"]
        texts = [arrays[f"{name}/text"] for name in plan.components]
        if all(text["chunk_grid"]["configuration"]["chunk_shape"] == [_coordinate_chunk_rows(plan)] for text in texts):
            return int(min(text["shape"][0] for text in texts))
    return 0


def render_tree(files: Files, plan: ModelPlan, manifest: Manifest, first_row: int = 0) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each Zarr file of a model, other than its shards, in the order to write them.

    The chunks of coordinates come first, except those that end before `first_row`. Then the values are declared,
    then their coordinates, and groups last.
    """
    chunk_rows = _coordinate_chunk_rows(plan)
    read_coordinates = _coordinate_reader(files, plan, manifest)
    dtypes = {}
    for chunk, rows in enumerate(blocks(plan.n_rows, chunk_rows)):
        is_last = rows.stop == plan.n_rows  # always read, since the dtypes come from it
        if rows.stop > first_row or is_last:
            for name, column in read_coordinates(rows).items():
                dtypes[name] = column.dtype
                data = _encode_coordinate_chunk(np.pad(column, (0, chunk_rows - len(column))))
                for component in plan.components:
                    yield f"{plan.folder}/{component}/{name}/c/{chunk}", data
    declared = _declare(plan, dtypes)
    value_paths = {f"{name}/{component.array_name}/zarr.json" for name, component in plan.components.items()}
    for path in sorted(declared, key=lambda path: (path not in value_paths, -path.count("/"))):
        yield f"{plan.folder}/{path}", declared[path].to_bytes()


def _coordinate_chunk_rows(plan: ModelPlan) -> int:
    """Return the length of a chunk of the coordinates along the `token` dimension."""
    return _GROWING_CHUNK_ROWS if len(plan.segments) > 1 else min(plan.n_rows, _MOST_CHUNK_ROWS)


def _coordinate_reader(files: Files, plan: ModelPlan, manifest: Manifest) -> Callable[[slice], pd.DataFrame]:
    """Return a function that reads the coordinates of a slice of rows, as a table with a column for each.

    It keeps the groups of segments that the last slice touched, so slices in ascending order read each group once.
    """
    cached: dict[int, pd.DataFrame] = {}
    table = plan.table(manifest, "rows")
    groups = manifest.groups(range(len(plan.segments)))
    starts = [plan.first_rows[group.start] for group in groups]

    def read_rows(rows: slice) -> pd.DataFrame:
        nonlocal cached
        first, last = np.searchsorted(starts, [rows.start, rows.stop - 1], side="right") - 1
        touched = {}
        parts = []
        for index in range(first, last + 1):
            touched[index] = cached[index] if index in cached else read_group(groups[index])
            start = max(rows.start - starts[index], 0)
            parts.append(touched[index][start : rows.stop - starts[index]])
        cached = touched
        return pd.concat(parts)

    def read_group(group: range) -> pd.DataFrame:
        """Read the coordinates of a group of segments, with texts numbered through the whole store."""
        rows = table.read_merged(group, None, files.read_table, files.read).drop(columns=["item", "token"])
        return shifted(rows, text=int(manifest.first_texts[group.start]))

    return read_rows


def _declare(plan: ModelPlan, token_dtypes: Mapping[Any, np.dtype]) -> dict[str, Any]:
    """Have Zarr build a model's groups and arrays in memory, and return its files as Zarr buffers, by path.

    The coordinates of layers and dimensions get their values here. The activations and the coordinates of rows, whose
    dtypes are `token_dtypes`, get only their metadata.
    """
    import zarr

    buffers: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(buffers)
    model = zarr.create_group(store, zarr_format=3)
    codecs = [zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()]
    for name, component in plan.components.items():
        group = model.create_group(name)
        coordinates = _layer_and_dim_coordinates(component)
        for coordinate, (dimensions, values) in coordinates.items():
            options: Any = {
                "compressors": codecs,
                "dimension_names": dimensions,
                "config": {"write_empty_chunks": True},
            }
            group.create_array(coordinate, data=values, chunks=values.shape, **options)
        for coordinate, dtype in token_dtypes.items():
            shape = (plan.n_rows,)
            chunks = (_coordinate_chunk_rows(plan),)
            group.create_array(
                coordinate, shape=shape, dtype=dtype, chunks=chunks, compressors=codecs, dimension_names=["token"]
            )
        attached = list(token_dtypes)
        if "head" in coordinates and not component.is_packed:
            attached.append("head")
        _declare_values(group, plan, component, attached)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(store)
        for name in plan.components:
            zarr.consolidate_metadata(store, path=name)
    return buffers


def _layer_and_dim_coordinates(component: Component) -> dict[str, tuple[list[str], np.ndarray]]:
    """Return the coordinates that do not depend on the rows: by name, each one's dimensions and values.

    Those of an int8 component include all that a reader needs to unpack it.
    """
    layers = np.arange(component.first_layer, component.last_layer + 1)
    dims = np.arange(component.width)
    coordinates = {"layer": (["layer"], layers)}
    if component.heads:
        coordinates["head"] = (["dim"], dims // (component.width // component.heads))
    if component.is_packed:
        scalings = np.full((2, len(layers), component.width), np.nan, np.float32)
        for layer, text in component.scalings.items():
            scaling = packing.Scaling.parse(text)
            scalings[:, int(layer) - component.first_layer] = scaling.centre, scaling.spread
        coordinates["centre"] = (["layer", "dim"], scalings[0])
        coordinates["spread"] = (["layer", "dim"], scalings[1])
        coordinates["code_at"] = (["dim"], dims)
        coordinates["exponent_at"] = (["dim"], component.width + dims // packing.GROUP_SIZE)
    return coordinates


def _declare_values(group: Any, plan: ModelPlan, component: Component, coordinates: list[str]) -> None:
    """Declare a component's sharded array in a Zarr group. xarray will attach the named `coordinates` to it."""
    from zarr.codecs import BloscCodec, Crc32cCodec
    from zarr.registry import register_codec

    from actstore.store import sparse_codec

    register_codec(sparse_codec.NAME, sparse_codec.SparseRows)
    blosc = BloscCodec(**BLOSC, shuffle="shuffle", typesize=np.dtype(component.dtype).itemsize)
    width = component.row_bytes if component.is_packed else component.width
    attributes: dict[str, Any] = {"coordinates": " ".join(coordinates)}
    if component.is_packed:
        attributes["_FillValue"] = packing.MISSING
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
        attributes=attributes,
    )


def _encode_coordinate_chunk(values: np.ndarray) -> bytes:
    """Encode a chunk with the codecs that `_declare` names: Zstandard, and then a checksum."""
    from numcodecs import CRC32C, Zstd

    return bytes(CRC32C().encode(Zstd().encode(values.tobytes())))


def _decoded_content(path: str, data: bytes) -> Any:
    """Return what a Zarr file says, in a form that does not depend on library versions, or None if it is damaged."""
    from numcodecs import CRC32C, Zstd

    def layout_of(metadata: dict[str, Any]) -> Any:
        """Pick the shape, type, chunks and dimensions from a node's metadata, and from that of the arrays in it."""
        members = (metadata.get("consolidated_metadata") or {}).get("metadata", {})
        facts = [metadata.get(key) for key in ("node_type", "shape", "data_type", "chunk_grid", "dimension_names")]
        return facts, {name: layout_of(member) for name, member in members.items() if member["node_type"] == "array"}

    try:
        if path.endswith("zarr.json"):
            return layout_of(json.loads(data))
        return bytes(Zstd().decode(CRC32C().decode(data)))
    except (ValueError, RuntimeError, AttributeError, KeyError, TypeError):
        return None
