"""The Zarr metadata and coordinates that let plain xarray open a model's arrays."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from actstore.store.plan import Component, ModelPlan
from actstore.store.shards import BLOSC

_COORDINATE_CHUNK_ROWS = 1 << 22


def render_tree(plan: ModelPlan, rows: pd.DataFrame) -> dict[str, bytes]:
    """Every Zarr file of a model except its shards, by path. `rows` labels the token axis."""
    import zarr

    buffers: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(buffers)
    model = zarr.create_group(store, zarr_format=3)
    for name, component in plan.components.items():
        coordinates = {
            "layer": ("layer", np.arange(component.first_layer, component.last_layer + 1)),
            **{column: ("token", rows[column].to_numpy()) for column in rows if column not in ("item", "token")},
        }
        if component.heads:
            coordinates["head"] = ("dim", np.repeat(np.arange(component.heads), component.width // component.heads))
        group = model.create_group(name)
        for coordinate, (dimension, values) in coordinates.items():
            group.create_array(
                coordinate,
                data=values,
                chunks=(min(len(values), _COORDINATE_CHUNK_ROWS),),
                compressors=[zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()],
                dimension_names=[dimension],
                config={"write_empty_chunks": True},
            )
        _declare_activations(group, plan, component, [name for name in coordinates if name != "layer"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(store)
        for name in plan.components:
            zarr.consolidate_metadata(store, path=name)
    return {f"{plan.folder}/{path}": buffer.to_bytes() for path, buffer in sorted(buffers.items())}


def _declare_activations(group: Any, plan: ModelPlan, component: Component, coordinates: list[str]) -> None:
    from zarr.codecs import BloscCodec, Crc32cCodec

    blosc = BloscCodec(**BLOSC, shuffle="shuffle", typesize=np.dtype(component.dtype).itemsize)
    group.create_array(
        "activations",
        shape=(component.last_layer - component.first_layer + 1, plan.n_rows, component.width),
        shards=(1, plan.partition_rows, component.width),
        chunks=(1, component.chunk_rows, component.width),
        dtype=component.dtype,
        fill_value=np.nan,
        compressors=[blosc, Crc32cCodec()] if component.compressed else [Crc32cCodec()],
        dimension_names=["layer", "token", "dim"],
        attributes={"coordinates": " ".join(coordinates)},
    )
