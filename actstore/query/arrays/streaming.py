"""Streams a selection to a file or a reply, a block at a time."""

import io
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr

from actstore.compute.jobs import prefetched
from actstore.groups import blocks
from actstore.messages import ActstoreError, format_bytes, require_choice
from actstore.query.arrays.labelled import DIMS
from actstore.query.arrays.lazy import slab_behind
from actstore.store.io.durable import durable_stream, write_durably
from actstore.store.io.files import Location

_BLOCK_BYTES = 8 << 20
_EXPORT_MARK = "actstore_export"
_Place = tuple[int, int, slice]


def write_selection(selection: xr.DataArray, out: Location) -> list[Path]:
    path = Path(out).expanduser()
    write = _WRITERS[require_choice("file ending", path.suffix.lower(), _WRITERS)]
    if selection.dims != DIMS:
        raise ActstoreError(f"Only an array with the dims {DIMS} can be exported, not {selection.dims}.")
    if not selection.size:
        raise ActstoreError("The selection is empty, so nothing was written.")
    if path.is_dir() and not _is_export(path):
        raise ActstoreError(f"{path} is a folder that an export did not write. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if selection.nbytes > (free := shutil.disk_usage(path.parent).free):
        raise ActstoreError(
            f"{path} needs {format_bytes(selection.nbytes)}, and its disk has {format_bytes(free)} free."
        )
    write(selection, path)
    if path.suffix.lower() in (".parquet", ".zarr"):
        return [path]
    with durable_stream(path.with_suffix(".tokens.parquet")) as stream:
        pq.write_table(
            pa.table(token_columns(selection), metadata={"actstore": json.dumps(describe_axes(selection))}), stream
        )
    return [path, path.with_suffix(".tokens.parquet")]


def npy_header(shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return header.getvalue()


def value_bytes(selection: xr.DataArray, block_bytes: int = _BLOCK_BYTES, ahead: int = 1) -> Iterator[memoryview]:
    """The values in C order."""
    return (values.data.cast("B") for _, values in _value_blocks(selection, block_bytes, ahead))


def arrow_stream(selection: xr.DataArray, block_bytes: int) -> Iterator[bytes]:
    """Arrow's IPC stream: the schema, each batch, and the end marker."""
    for index, batch in enumerate(_record_batches(selection, block_bytes, 0)):
        yield (b"" if index else batch.schema.serialize().to_pybytes()) + batch.serialize().to_pybytes()
    yield b"\xff\xff\xff\xff\0\0\0\0"


def _record_batches(selection: xr.DataArray, block_bytes: int, ahead: int) -> Iterator[pa.RecordBatch]:
    """A row per model, layer and token, with its coordinates and its vector."""
    for (model, layer, rows), values in _value_blocks(selection, block_bytes, ahead):
        place = {
            name: pa.repeat(selection[name].values[index].item(), len(values))
            for name, index in (("model", model), ("layer", layer))
        }
        vectors = pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
        columns = token_columns(selection, rows)
        columns = {"col_activations" if name == "activations" else name: column for name, column in columns.items()}
        yield pa.record_batch(
            {**place, **columns, "activations": vectors}, metadata={"actstore": json.dumps(describe_axes(selection))}
        )


def token_columns(selection: xr.DataArray, rows: slice | np.ndarray = slice(None)) -> dict[str, pa.Array]:
    coordinates = {
        str(name): coordinate[rows].values
        for name, coordinate in selection.coords.variables.items()
        if coordinate.dims == ("token",)
    }
    return {
        name: pa.array(values, pa.string() if values.dtype == object else None) for name, values in coordinates.items()
    }


def describe_axes(selection: xr.DataArray) -> dict[str, object]:
    axes = {name: selection[name].values.tolist() for name in ("model", "layer")}
    return {"dims": list(DIMS), "shape": list(selection.shape), **axes, **selection.attrs}


def _value_blocks(selection: xr.DataArray, block_bytes: int, ahead: int) -> Iterator[tuple[_Place, np.ndarray]]:
    models, layers, tokens, width = selection.shape
    data = selection.data
    slab = slab_behind(data)

    def read(place: _Place) -> tuple[_Place, np.ndarray]:
        return place, np.ascontiguousarray(data[place] if slab is None else slab[place], "<f4")

    places = product(range(models), range(layers), blocks(tokens, block_bytes // (4 * width)))
    return prefetched(read, places, ahead) if ahead else map(read, places)


def _write_raw(selection: xr.DataArray, path: Path, header: bytes) -> None:
    write_durably(path, chain([header], value_bytes(selection)))


def _write_safetensors(selection: xr.DataArray, path: Path) -> None:
    # By hand, since the library needs the whole tensor in memory.
    tensor = {"dtype": "F32", "shape": list(selection.shape), "data_offsets": [0, selection.nbytes]}
    header = json.dumps(
        {"__metadata__": {"actstore": json.dumps(describe_axes(selection))}, "activations": tensor}
    ).encode()
    header += b" " * (-len(header) % 8)
    _write_raw(selection, path, len(header).to_bytes(8, "little") + header)


def _write_parquet(selection: xr.DataArray, path: Path) -> None:
    batches = _record_batches(selection, _BLOCK_BYTES, 1)
    first = next(batches)
    with (
        durable_stream(path) as stream,
        pq.ParquetWriter(stream, first.schema, use_dictionary=first.schema.names[:-1]) as writer,
    ):
        for batch in chain([first], batches):
            writer.write_batch(batch)


def _write_zarr(selection: xr.DataArray, path: Path) -> None:
    dataset = (
        selection.assign_coords(model=selection["model"].astype(object)).to_dataset().assign_attrs({_EXPORT_MARK: 1})
    )
    with tempfile.TemporaryDirectory(dir=path.parent, suffix=".partial") as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        dataset.to_zarr(Path(scratch, "new"), zarr_format=3, encoding={"activations": {"compressors": None}})
        if path.exists():
            path.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(path)


def _is_export(folder: Path) -> bool:
    return (folder / "zarr.json").is_file() and f'"{_EXPORT_MARK}"'.encode() in (folder / "zarr.json").read_bytes()


_WRITERS: dict[str, Callable[[xr.DataArray, Path], None]] = {
    ".npy": lambda selection, path: _write_raw(selection, path, npy_header(selection.shape)),
    ".safetensors": _write_safetensors,
    ".parquet": _write_parquet,
    ".zarr": _write_zarr,
}
