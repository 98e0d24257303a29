"""Lets Zarr, and so xarray, read a sparse component. Zarr finds it through actstore's entry point."""

from dataclasses import dataclass
from typing import Any, Self

from zarr.abc.codec import ArrayBytesCodec

from actstore.store.activations.chunks import decode_sparse, encode_sparse

NAME = "actstore.csr"


@dataclass(frozen=True)
class SparseRows(ArrayBytesCodec):
    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls()

    def to_dict(self) -> dict[str, Any]:
        return {"name": NAME}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError("A sparse chunk's size depends on its values.")

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        rows = decode_sparse(chunk_data.as_numpy_array(), *chunk_spec.shape[1:])
        return chunk_spec.prototype.nd_buffer.from_numpy_array(rows[None])

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = encode_sparse(chunk_data.as_numpy_array()[0], chunk_spec.shape[1])
        return chunk_spec.prototype.buffer.from_bytes(data.tobytes())
