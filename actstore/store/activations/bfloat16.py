"""Writes bfloat16 values as Blosc-compressed float32, without compressing anything.

Zarr has no bfloat16, and float16 is too narrow for some models. But a bfloat16 is a float32 whose two low bytes are
zero. Blosc's shuffle puts the first bytes of a block's values together, then the second bytes, and so on, and it may
store each of those four streams either compressed or as it is. With one row to a block, a row is therefore:

    size, zeros in LZ4 | size, zeros in LZ4 | size, the values' low bytes | size, the values' high bytes

Only the last two parts differ between rows, and a GPU can fill them in. Any Blosc decoder reads the result.
"""

import struct
from functools import cache
from typing import Any

import numpy as np

FEWEST_VALUES = 128  # the least width of a row, since Blosc does not split a smaller block into streams
_HEADER_BYTES = 16
_FORMAT_VERSION = 2
_LZ4_VERSION = 1
_FLOAT32_BYTES = 4
_FLAGS = 0b0010_0001  # LZ4, byte shuffle, and split blocks
_SIZE_BYTES = 4


@cache
def empty_block(width: int) -> np.ndarray:
    """Return the Blosc block, as a uint8 array, of a row of `width` zeros."""
    from numcodecs import LZ4

    zeros = bytes(LZ4().encode(bytes(width)))[_SIZE_BYTES:]  # numcodecs puts the decoded size first
    streams = [zeros, zeros, bytes(width), bytes(width)]
    return np.frombuffer(b"".join(struct.pack("<i", len(stream)) + stream for stream in streams), np.uint8)


def fill_blocks(value_bytes: Any, blocks: Any) -> None:
    """Copy the `(rows, width, 2)` bytes of bfloat16 values into empty blocks. Both may be tensors on any device."""
    low, high = _byte_slices(value_bytes.shape[1])
    blocks[:, low] = value_bytes[:, :, 0]
    blocks[:, high] = value_bytes[:, :, 1]


def values_in(blocks: np.ndarray, width: int) -> np.ndarray:
    """Decode `(rows, block bytes)` blocks into their `(rows, width)` float32 values."""
    low, high = _byte_slices(width)
    value_bytes = np.zeros((len(blocks), width, _FLOAT32_BYTES), np.uint8)
    value_bytes[:, :, 2] = blocks[:, low]
    value_bytes[:, :, 3] = blocks[:, high]
    return value_bytes.view("<f4")[:, :, 0]


@cache
def chunk_header(n_rows: int, width: int) -> bytes:
    """Return the header that makes `n_rows` blocks a Blosc chunk: its sizes, and where each block starts."""
    block_bytes = len(empty_block(width))
    starts = _HEADER_BYTES + _SIZE_BYTES * n_rows + block_bytes * np.arange(n_rows + 1)
    row_bytes = _FLOAT32_BYTES * width
    sizes = struct.pack("<iii", n_rows * row_bytes, row_bytes, starts[-1])
    versions_and_flags = bytes([_FORMAT_VERSION, _LZ4_VERSION, _FLAGS, _FLOAT32_BYTES])
    return versions_and_flags + sizes + starts[:-1].astype("<i4").tobytes()


def _byte_slices(width: int) -> tuple[slice, slice]:
    """Return where a block has the low bytes of its values, and where the high ones."""
    high_start = len(empty_block(width)) - width
    low_start = high_start - _SIZE_BYTES - width
    return slice(low_start, low_start + width), slice(high_start, high_start + width)
