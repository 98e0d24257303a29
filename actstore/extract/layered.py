"""A user's array of any kind, read a few rows at a time, checked, and known by its values."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from actstore.compute.checksums import checksum
from actstore.groups import blocks
from actstore.messages import ActstoreError

_ROWS_AT_ONCE = 8192  # a digest is of blocks of so many, so this cannot change


class LayeredArray:
    """`firsts` are where each segment's rows start, and last the number of all."""

    def __init__(
        self, values: Any, layers: Sequence[int] | None, firsts: Sequence[int], unit: str, *, may_lack_rows: bool
    ) -> None:
        self._slices = _by_layer(values)
        self.n_rows = n_rows = firsts[-1]
        shapes = {tuple(of_layer.shape) for of_layer in self._slices}
        if len(shapes) != 1 or len(shape := min(shapes)) != 2 or shape[0] != n_rows or not shape[1]:
            given = tuple(values.shape) if hasattr(values, "shape") else sorted(shapes)
            raise ActstoreError(
                f"The corpus has {n_rows:,} {unit}s, so values must be (layer, {n_rows}, dim), not {given}."
            )
        n_layers = len(self._slices)
        self.layers = list(range(n_layers)) if layers is None else [int(layer) for layer in layers]
        if len(set(self.layers)) != n_layers or len(self.layers) != n_layers or min(self.layers) < 0:
            raise ActstoreError(f"values has {n_layers} layers, so `layers` needs as many different numbers from 0.")
        self.width, self.is_sparse = shape[1], sparse.issparse(self._slices[0])
        is_half = str(self._slices[0].dtype) in ("float16", "torch.float16") and not self.is_sparse
        self.dtype, self._may_lack_rows = "float16" if is_half else "float32", may_lack_rows
        scans = [self._scan(range(*bounds)) for bounds in pairwise(firsts)]
        self.digests, self.present = [digest for digest, _ in scans], [present for _, present in scans]

    @property
    def row_bytes(self) -> int:
        if self.is_sparse:
            return 8 * max(matrix.nnz // matrix.shape[0] + 1 for matrix in self._slices)
        return self.width * np.dtype(self.dtype).itemsize

    def read(self, layer: int, rows: slice) -> Any:
        """A NumPy array, or a sparse one."""
        values = self._slices[self.layers.index(layer)]
        with np.errstate(over="ignore"):
            if self.is_sparse:
                block = values[rows].astype(np.float32)
                block.sum_duplicates()
                block.eliminate_zeros()
                return block
            block = values[rows]
            if hasattr(block, "detach"):
                block = (block.detach() if self.dtype == "float16" else block.detach().float()).cpu()
            return np.ascontiguousarray(np.asarray(block), self.dtype)

    def _scan(self, segment: range) -> tuple[str, np.ndarray]:
        """A digest, and which rows have a vector. Refuses infinities and stray NaN."""
        digest = hashlib.sha256(repr((self.layers, self.width)).encode())
        present = np.ones(len(segment), bool)
        for rows in blocks(len(segment), _ROWS_AT_ONCE):
            for layer in self.layers:
                block = self.read(layer, slice(segment.start + rows.start, segment.start + rows.stop))
                parts = (
                    [block.indptr.astype("<i8"), block.indices.astype("<i8"), block.data] if self.is_sparse else [block]
                )
                for part in parts:
                    digest.update(checksum(part.view(np.uint8).reshape(-1)).to_bytes(4, "little"))
                if layer == self.layers[0] and self._may_lack_rows and not self.is_sparse:
                    absent = np.isnan(block[:, 0])
                    absent[absent] = np.isnan(block[absent]).all(axis=1)
                    present[rows] = ~absent
                if not (_are_finite(block.data) if self.is_sparse else _are_sound(block, present[rows])):
                    raise ActstoreError(f"Layer {layer} holds infinities, or NaN in rows that must have a vector.")
        return digest.hexdigest()[:32], present


def _by_layer(values: Any) -> list[Any]:
    """Each a `(row, dim)` array, still lazy where it was."""
    if _is_sparse_tensor(values):
        values = [values] if values.ndim != 3 else list(values.to_sparse_coo())
    if isinstance(values, list | tuple) or sparse.issparse(values):
        matrices = [values] if sparse.issparse(values) else values
        matrices = [_as_scipy(matrix) if _is_sparse_tensor(matrix) else matrix for matrix in matrices]
        if not all(sparse.issparse(matrix) and matrix.ndim == 2 for matrix in matrices):
            raise ActstoreError("values must be an array, a sparse matrix, or a list of sparse matrices.")
        return list(map(sparse.csr_array, matrices))
    if not hasattr(values, "shape"):
        raise ActstoreError(f"values must be an array or a sparse matrix, not a {type(values).__name__}.")
    while len(values.shape) > 3 and values.shape[0] == 1:  # such as one model's selection
        values = values[0]
    return [_Layer(values, index) for index in range(values.shape[0])] if len(values.shape) == 3 else [values]


def _is_sparse_tensor(values: Any) -> bool:
    return str(getattr(values, "layout", "")).startswith("torch.sparse")


def _as_scipy(tensor: Any) -> Any:
    """Convert a sparse PyTorch tensor of any layout, without making it dense."""
    if tensor.ndim != 2 or tensor.dense_dim():
        raise ActstoreError("A sparse tensor must be (row, dim) or (layer, row, dim), and sparse in each of those.")
    entries = tensor.detach().cpu().to_sparse_coo().coalesce()
    return sparse.coo_array((entries.values().float().numpy(), tuple(entries.indices().numpy())), tuple(tensor.shape))


class _Layer:
    """Since indexing a Zarr array by layer alone would read all of it."""

    def __init__(self, values: Any, index: int) -> None:
        self._values, self._index, self.shape, self.dtype = values, index, values.shape[1:], values.dtype

    def __getitem__(self, rows: slice) -> Any:
        return self._values[self._index, rows]


def _are_sound(block: np.ndarray, present: np.ndarray) -> bool:
    return _are_finite(block[present]) and bool(np.isnan(block[~present]).all())


def _are_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:  # NumPy's own test converts every value first
        return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(values).all())
