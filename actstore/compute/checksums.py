"""Computes CRC-32C, the checksum that Zarr uses, for the store's chunks and tables."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from crc32c import crc32c


def checksum(*buffers: Any) -> int:
    """Return the checksum of contiguous buffers put end to end. Other threads run while a large one is summed."""
    total = 0
    for buffer in buffers:
        total = crc32c(buffer, total)
    return total


def joined_checksum(checksums: Sequence[int], size: int) -> int:
    """Return the checksum of pieces of `size` bytes put end to end, given only each piece's own checksum."""
    total = checksums[0]
    for following in checksums[1:]:
        first, second, third, fourth = _shift_tables(size)
        total = first[total & 255] ^ second[total >> 8 & 255] ^ third[total >> 16 & 255] ^ fourth[total >> 24]
        total ^= following
    return total


@lru_cache(maxsize=64)
def _shift_tables(size: int) -> list[list[int]]:
    """Return four lookup tables that advance a checksum over `size` further bytes, as zlib's `crc32_combine` does.

    Entry `b` of table `i` is what byte `i` of a checksum, if it has the value `b`, contributes to the checksum `size`
    bytes later. A CRC is linear, so every entry is an XOR of the contributions of single bits.
    """
    zeros = bytes(size)
    checksum_of_zeros = crc32c(zeros)
    tables = []
    for first_bit in range(0, 32, 8):
        table = [0]
        for bit in range(first_bit, first_bit + 8):
            contribution = crc32c(zeros, 1 << bit) ^ checksum_of_zeros
            table += [value ^ contribution for value in table]
        tables.append(table)
    return tables
