"""CRC-32C, as Zarr uses it."""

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
    """Of pieces of `size` bytes put end to end, from each one's own."""
    total = checksums[0]
    for following in checksums[1:]:
        first, second, third, fourth = _moved_past(size)
        total = first[total & 255] ^ second[total >> 8 & 255] ^ third[total >> 16 & 255] ^ fourth[total >> 24]
        total ^= following
    return total


@lru_cache(maxsize=64)
def _moved_past(size: int) -> list[list[int]]:
    """What each byte of a checksum adds to the checksum `size` bytes later. A CRC is linear, so 32 bits tell all."""
    zeros, tables = bytes(size), []
    of_zeros = crc32c(zeros)
    for first_bit in range(0, 32, 8):
        table = [0]
        for bit in range(first_bit, first_bit + 8):
            moved = crc32c(zeros, 1 << bit) ^ of_zeros
            table += [value ^ moved for value in table]
        tables.append(table)
    return tables
