"""Writes and reads the two kinds of file that hold an edit: safetensors, and llama.cpp's control vectors in GGUF.

In a safetensors file, the metadata `actstore` describes the edit in JSON, and the array `vector` of its first part is
named `0.vector`. A control vector has a tensor `direction.N` for each block N, counted from 0, to whose output
llama.cpp adds it. That output is our `resid` layer N + 1. llama.cpp takes no vector for block 0.
"""

import json
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from actstore.messages import ActstoreError, first_line

FORMAT_VERSION = 1
FIRST_CONTROL_LAYER = 2
_KEY = "actstore"
_GGUF_KEY = "actstore.edit"
_MAX_CONTROL_VECTOR_BYTES = 64 << 20  # a vector for each of 128 layers of width 16,384 takes 8 MB
_DIRECTION = re.compile(r"direction\.([1-9][0-9]{0,3})")


def write_safetensors(path: Path, record: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Write an edit's description and its arrays."""
    metadata = {_KEY: json.dumps({"format_version": FORMAT_VERSION, **record})}
    contiguous = {name: np.array(array, order="C") for name, array in arrays.items()}
    path.write_bytes(safetensors.numpy.save(contiguous, metadata))


def read_safetensors(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the description and the arrays that `write_safetensors` wrote."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            described = (file.metadata() or {}).get(_KEY)
            if described is None:
                raise ActstoreError(f"{path} is not an edit that actstore saved. For a plain vector, use Add.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ActstoreError(f"Cannot read {path} as safetensors: {first_line(error)}") from error
    record = json.loads(described)
    if record["format_version"] > FORMAT_VERSION:
        raise ActstoreError(f"{path} has format version {record['format_version']}, which needs a newer actstore.")
    return record, arrays


def write_control_vector(path: Path, record: Mapping[str, Any], vectors: Mapping[int, np.ndarray]) -> None:
    """Write the vectors to add, by our layer numbers, and a description that llama.cpp ignores."""
    writer = _gguf().GGUFWriter(path, "controlvector")
    writer.add_uint32("controlvector.layer_count", len(vectors))
    writer.add_string(_GGUF_KEY, json.dumps(record))
    for layer, vector in sorted(vectors.items()):
        writer.add_tensor(f"direction.{layer - 1}", vector.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_control_vector(path: Path) -> tuple[dict[str, Any], dict[int, np.ndarray]]:
    """Return a control vector's description, which is empty unless actstore wrote it, and its vectors by our layers."""
    not_one = f"{path} is not a control vector, which has only the float32 vectors direction.1, direction.2 and so on."
    if path.stat().st_size > _MAX_CONTROL_VECTOR_BYTES:
        raise ActstoreError(not_one)
    gguf = _gguf()
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ActstoreError(f"Cannot read {path} as GGUF: {first_line(error)}") from error
    vectors = {}
    for tensor in reader.tensors:
        direction = _DIRECTION.fullmatch(tensor.name)
        if not direction or tensor.data.dtype != np.float32 or tensor.data.squeeze().ndim != 1:
            raise ActstoreError(not_one)
        vectors[int(direction[1]) + 1] = np.array(tensor.data).ravel()
    if not vectors:
        raise ActstoreError(not_one)
    described = reader.get_field(_GGUF_KEY)
    return json.loads(described.contents()) if described else {}, vectors


def _gguf() -> Any:
    if find_spec("gguf") is None:
        raise ActstoreError("Control vectors need the gguf package: install actstore's gguf extra.")
    import gguf

    return gguf
