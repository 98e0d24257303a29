"""Streams a `(model, layer, token, dim)` selection a block at a time, to a file for `export` or to an HTTP reply."""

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
from actstore.query.arrays.lazy import lazy_behind
from actstore.store.io.durable import durable_stream, write_durably
from actstore.store.io.files import Location

_BLOCK_BYTES = 8 << 20
_EXPORT_MARK = "actstore_export"  # an attribute of exported Zarr folders, which a later export may replace
_ARROW_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BlockIndex = tuple[int, int, slice]  # positions on the model, layer and token axes


def write_selection(selection: xr.DataArray, out: Location) -> list[Path]:
    """Write a selection in the format that the ending of `out` names, and return the files written."""
    path = Path(out).expanduser()
    ending = require_choice("file ending", path.suffix.lower(), _WRITERS)
    if selection.dims != DIMS:
        raise ActstoreError(f"Only an array with the dims {DIMS} can be exported, not {selection.dims}.")
    if not selection.size:
        raise ActstoreError("The selection is empty, so nothing was written.")
    if path.is_dir() and not _is_export(path):
        raise ActstoreError(f"{path} is a folder that an export did not write. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(path.parent).free
    if selection.nbytes > free_bytes:
        raise ActstoreError(
            f"{path} needs {format_bytes(selection.nbytes)}, and its disk has {format_bytes(free_bytes)} free."
        )
    _WRITERS[ending](selection, path)
    if ending in (".parquet", ".zarr"):
        return [path]

    # The other formats cannot hold coordinates, so those get a file of their own.
    tokens_path = path.with_suffix(".tokens.parquet")
    with durable_stream(tokens_path) as stream:
        pq.write_table(pa.table(token_columns(selection), metadata=_file_metadata(selection)), stream)
    return [path, tokens_path]


def npy_header(shape: tuple[int, ...]) -> bytes:
    """Return the header of a `.npy` file that holds a float32 array of this shape."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return header.getvalue()


def value_bytes(selection: xr.DataArray, block_bytes: int = _BLOCK_BYTES, ahead: int = 1) -> Iterator[memoryview]:
    """Iterate over the values as little-endian float32 bytes in C order, reading `ahead` blocks in advance."""
    return (values.data.cast("B") for _, values in _value_blocks(selection, block_bytes, ahead))


def arrow_stream(selection: xr.DataArray, block_bytes: int) -> Iterator[bytes]:
    """Yield the selection in Arrow's IPC stream format: the schema, each record batch, and the end marker."""
    for index, batch in enumerate(_record_batches(selection, block_bytes, ahead=0)):
        schema = batch.schema.serialize().to_pybytes() if index == 0 else b""
        yield schema + batch.serialize().to_pybytes()
    yield _ARROW_END_OF_STREAM


def _record_batches(selection: xr.DataArray, block_bytes: int, ahead: int) -> Iterator[pa.RecordBatch]:
    """Yield Arrow batches that have a row for each model, layer and token, with its coordinates and its vector."""
    for (model, layer, rows), values in _value_blocks(selection, block_bytes, ahead):
        columns = {
            "model": pa.repeat(selection["model"].values[model].item(), len(values)),
            "layer": pa.repeat(selection["layer"].values[layer].item(), len(values)),
        }
        for name, column in token_columns(selection, rows).items():
            # A user's column must not take the name of the vectors.
            columns["col_activations" if name == "activations" else name] = column
        columns["activations"] = pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
        yield pa.record_batch(columns, metadata=_file_metadata(selection))


def token_columns(selection: xr.DataArray, rows: slice | np.ndarray = slice(None)) -> dict[str, pa.Array]:
    """Return the coordinates of the token axis as Arrow arrays, for these positions on it."""
    columns = {}
    for name, coordinate in selection.coords.variables.items():
        if coordinate.dims == ("token",):
            values = coordinate[rows].values
            columns[str(name)] = pa.array(values, pa.string() if values.dtype == object else None)
    return columns


def _file_metadata(selection: xr.DataArray) -> dict[str, str]:
    """Return the metadata of an exported file: the selection's shape, models, layers and attributes, as JSON."""
    axes = {name: selection[name].values.tolist() for name in ("model", "layer")}
    description = {"dims": list(DIMS), "shape": list(selection.shape), **axes, **selection.attrs}
    return {"actstore": json.dumps(description)}


def _value_blocks(selection: xr.DataArray, block_bytes: int, ahead: int) -> Iterator[tuple[_BlockIndex, np.ndarray]]:
    """Iterate in C order over blocks of one model and layer, each as its index and its `(tokens, dim)` values."""
    n_models, n_layers, n_tokens, width = selection.shape
    data = selection.data
    lazy = lazy_behind(data)

    def read(index: _BlockIndex) -> tuple[_BlockIndex, np.ndarray]:
        values = data[index] if lazy is None else lazy[index]
        return index, np.ascontiguousarray(values, "<f4")

    indexes = product(range(n_models), range(n_layers), blocks(n_tokens, block_bytes // (4 * width)))
    return prefetched(read, indexes, ahead) if ahead else map(read, indexes)


def _write_npy(selection: xr.DataArray, path: Path) -> None:
    write_durably(path, chain([npy_header(selection.shape)], value_bytes(selection)))


def _write_safetensors(selection: xr.DataArray, path: Path) -> None:
    """Write the safetensors format by hand, since its library needs the whole tensor in memory."""
    tensor = {"dtype": "F32", "shape": list(selection.shape), "data_offsets": [0, selection.nbytes]}
    header = json.dumps({"__metadata__": _file_metadata(selection), "activations": tensor}).encode()
    header += b" " * (-len(header) % 8)  # so that the values start at a multiple of 8 bytes
    header_size = len(header).to_bytes(8, "little")
    write_durably(path, chain([header_size + header], value_bytes(selection)))


def _write_parquet(selection: xr.DataArray, path: Path) -> None:
    batches = _record_batches(selection, _BLOCK_BYTES, ahead=1)
    first = next(batches)
    coordinate_names = first.schema.names[:-1]
    with (
        durable_stream(path) as stream,
        pq.ParquetWriter(stream, first.schema, use_dictionary=coordinate_names) as writer,
    ):
        for batch in chain([first], batches):
            writer.write_batch(batch)


def _write_zarr(selection: xr.DataArray, path: Path) -> None:
    """Write an uncompressed Zarr dataset in a scratch folder, and then move it into the place of any earlier export."""
    selection = selection.assign_coords(model=selection["model"].astype(object))
    dataset = selection.to_dataset().assign_attrs({_EXPORT_MARK: 1})
    with tempfile.TemporaryDirectory(dir=path.parent, suffix=".partial") as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        dataset.to_zarr(Path(scratch, "new"), zarr_format=3, encoding={"activations": {"compressors": None}})
        if path.exists():
            path.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(path)


def _is_export(folder: Path) -> bool:
    """Tell whether `_write_zarr` wrote this folder."""
    metadata = folder / "zarr.json"
    return metadata.is_file() and f'"{_EXPORT_MARK}"'.encode() in metadata.read_bytes()


_WRITERS: dict[str, Callable[[xr.DataArray, Path], None]] = {
    ".npy": _write_npy,
    ".safetensors": _write_safetensors,
    ".parquet": _write_parquet,
    ".zarr": _write_zarr,
}
