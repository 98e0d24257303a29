"""A Zarr codec that lets Zarr, and so xarray, read a sparse component.

Zarr finds it through an entry point that names this module, so moving it would break existing installations.
"""

from dataclasses import dataclass
from typing import Any, Self

from zarr.abc.codec import ArrayBytesCodec

from actstore.store.activations.chunks import decode_sparse, encode_sparse

NAME = "actstore.csr"


@dataclass(frozen=True)
class SparseRows(ArrayBytesCodec):
    """Stores a `(1, rows, dim)` chunk in CSR format. Its methods are those that Zarr requires of a codec."""

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls()

    def to_dict(self) -> dict[str, Any]:
        return {"name": NAME}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError("A sparse chunk's size depends on its values.")

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        """Decode one chunk's bytes into a dense `(1, rows, dim)` array."""
        rows = decode_sparse(chunk_data.as_numpy_array(), *chunk_spec.shape[1:])
        return chunk_spec.prototype.nd_buffer.from_numpy_array(rows[None])

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        """Encode one dense `(1, rows, dim)` chunk as bytes."""
        data = encode_sparse(chunk_data.as_numpy_array()[0], chunk_spec.shape[1])
        return chunk_spec.prototype.buffer.from_bytes(data.tobytes())
