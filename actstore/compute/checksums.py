"""CRC-32C, as Zarr uses it."""

from typing import Any

from crc32c import crc32c


def checksum(data: Any) -> int:
    """Of any contiguous buffer. Other threads run while a large one is summed."""
    return crc32c(data)
