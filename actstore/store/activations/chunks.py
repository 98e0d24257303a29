"""Encodes and decodes one chunk of a shard.

A chunk holds whole rows: as they lie in memory, compressed with Blosc, packed into int8, or as a sparse matrix.
"""

from typing import Any, NamedTuple

import numpy as np

from actstore.store.activations import bfloat16
from actstore.store.activations.packing import MISSING
from actstore.store.activations.plan import Component

BLOSC: dict[str, Any] = {"cname": "lz4", "clevel": 1}  # zstd saves a fifth more, at many times the cost


class EncodedRows(NamedTuple):
    """Rows that are already the bytes that a chunk holds: packed int8, or the blocks of `bfloat16.py`."""

    rows: np.ndarray
    error: float = 0.0  # how far packing moved a row on average, as a share of its length


def takes_bfloat16_blocks(component: Component) -> bool:
    """Tell whether a component's rows can be handed to a writer as the ready-made Blosc blocks of `bfloat16.py`."""
    return component.compressed and component.width >= bfloat16.FEWEST_VALUES


def encode_chunk(rows: Any, component: Component) -> np.ndarray:
    """Encode at most `chunk_rows` rows as the bytes of one chunk, padding it with missing values if they are fewer.

    The rows of an int8 component must already be packed. Those of a sparse one may be a SciPy matrix.
    """
    if component.sparse:
        return encode_sparse(rows, component.chunk_rows)
    if len(rows) < component.chunk_rows:
        filler = MISSING if component.is_packed else np.nan
        rows = np.pad(rows, ((0, component.chunk_rows - len(rows)), (0, 0)), constant_values=filler)
    rows = np.ascontiguousarray(rows, component.dtype)
    if component.compressed:
        from numcodecs import Blosc

        return np.frombuffer(Blosc(**BLOSC, shuffle=Blosc.SHUFFLE).encode(rows), np.uint8)
    return rows.reshape(-1).view(np.uint8)


def decode_chunks(data: np.ndarray, component: Component) -> np.ndarray:
    """Decode bytes into rows of the stored type, which for int8 are still packed.

    `data` is one chunk. If the component is neither compressed nor sparse, it may be several chunks end to end.
    """
    if component.sparse:
        return decode_sparse(data, component.chunk_rows, component.width)
    if component.compressed:
        from numcodecs import Blosc

        data = np.frombuffer(Blosc().decode(data), np.uint8)
    return data.reshape(-1, component.row_bytes).view(component.dtype)


def encode_sparse(rows: Any, chunk_rows: int) -> np.ndarray:
    """Encode rows in CSR format: where each row starts and the column indices as int32, then the values as float32."""
    from scipy.sparse import csr_array

    matrix = csr_array(rows)
    starts = np.pad(matrix.indptr, (0, chunk_rows - matrix.shape[0]), "edge")
    parts = [starts.astype("<i4"), matrix.indices.astype("<i4"), matrix.data.astype("<f4")]
    return np.concatenate([part.view(np.uint8) for part in parts])


def decode_sparse(data: np.ndarray, chunk_rows: int, width: int) -> np.ndarray:
    """Decode what `encode_sparse` wrote into a dense `(chunk_rows, width)` float32 array."""
    numbers = np.frombuffer(data.tobytes(), "<i4")
    n_values = numbers[chunk_rows]
    starts, columns, values = np.split(numbers, [chunk_rows + 1, chunk_rows + 1 + n_values])
    row_of_value = np.repeat(np.arange(chunk_rows), np.diff(starts))
    rows = np.zeros((chunk_rows, width), np.float32)
    rows[row_of_value, columns] = values.view("<f4")
    return rows
