"""Wraps the array that a user gives to `add_activations`, whatever its kind, so that it can be read in blocks."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from actstore.compute.checksums import checksum
from actstore.groups import blocks
from actstore.messages import ActstoreError

_BLOCK_ROWS = 8192  # stored digests are made from blocks of this many rows, so it cannot change


class LayeredArray:
    """A user's `(layer, row, dim)` or `(row, dim)` values. Making one reads them all, to check and digest them.

    Args:
        values: Anything that `add_activations` takes.
        layers: The layer number of each slice, or None to count from 0.
        first_rows: The row at which each segment starts, followed by the total number of rows.
        unit: What a row stands for, for error messages.
        may_lack_rows: Whether a row that is NaN throughout is allowed, and means that there is no vector.

    Attributes:
        digests: For each segment, a digest of its values.
        present: For each segment, a boolean array that tells which rows have a vector.
    """

    def __init__(
        self, values: Any, layers: Sequence[int] | None, first_rows: Sequence[int], unit: str, *, may_lack_rows: bool
    ) -> None:
        self._matrices = _split_by_layer(values)
        self._may_lack_rows = may_lack_rows
        self.n_rows = first_rows[-1]

        shapes = {tuple(matrix.shape) for matrix in self._matrices}
        shape = min(shapes, default=())
        if len(shapes) != 1 or len(shape) != 2 or shape[0] != self.n_rows or not shape[1]:
            given = tuple(values.shape) if hasattr(values, "shape") else sorted(shapes)
            raise ActstoreError(
                f"The corpus has {self.n_rows:,} {unit}s, so values must be (layer, {self.n_rows}, dim), not {given}."
            )
        self.width = shape[1]

        n_layers = len(self._matrices)
        self.layers = list(range(n_layers)) if layers is None else [int(layer) for layer in layers]
        if len(set(self.layers)) != n_layers or len(self.layers) != n_layers or min(self.layers) < 0:
            raise ActstoreError(f"values has {n_layers} layers, so `layers` needs as many different numbers from 0.")

        self.is_sparse = sparse.issparse(self._matrices[0])
        is_half = str(self._matrices[0].dtype) in ("float16", "torch.float16")
        self.dtype = "float16" if is_half and not self.is_sparse else "float32"

        self.digests: list[str] = []
        self.present: list[np.ndarray] = []
        for start, stop in pairwise(first_rows):
            digest, present = self._scan(range(start, stop))
            self.digests.append(digest)
            self.present.append(present)

    @property
    def row_bytes(self) -> int:
        """Return the size of one row of one layer. For sparse values, it is the densest layer's mean, rounded up."""
        if self.is_sparse:
            entries_per_row = max(matrix.nnz // matrix.shape[0] + 1 for matrix in self._matrices)
            return 8 * entries_per_row  # an index and a value
        return self.width * np.dtype(self.dtype).itemsize

    def read(self, layer: int, rows: slice) -> Any:
        """Return some rows of a layer in `self.dtype`, as a contiguous NumPy array or a canonical CSR array."""
        matrix = self._matrices[self.layers.index(layer)]
        with np.errstate(over="ignore"):  # a value that overflows becomes infinite, which `_scan` refuses
            block = matrix[rows]
            if self.is_sparse:
                block = block.astype(np.float32)
                block.sum_duplicates()
                block.eliminate_zeros()
                return block
            if hasattr(block, "detach"):  # a PyTorch tensor
                block = block.detach()
                if self.dtype != "float16":
                    block = block.float()
                block = block.cpu()
            return np.ascontiguousarray(np.asarray(block), self.dtype)

    def _scan(self, segment_rows: range) -> tuple[str, np.ndarray]:
        """Read a segment's rows at every layer. Return their digest, and a mask of those that have a vector.

        The first layer decides which rows have no vector. Infinities, and NaN in any other row, are refused.
        """
        digest = hashlib.sha256(repr((self.layers, self.width)).encode())
        present = np.ones(len(segment_rows), bool)
        for rows in blocks(len(segment_rows), _BLOCK_ROWS):
            for layer in self.layers:
                block = self.read(layer, slice(segment_rows.start + rows.start, segment_rows.start + rows.stop))
                if self.is_sparse:
                    arrays = [block.indptr.astype("<i8"), block.indices.astype("<i8"), block.data]
                    is_valid = _all_finite(block.data)
                else:
                    arrays = [block]
                    if layer == self.layers[0] and self._may_lack_rows:
                        present[rows] = ~_is_nan_row(block)
                    is_valid = _is_valid_block(block, present[rows])
                if not is_valid:
                    raise ActstoreError(f"Layer {layer} holds infinities, or NaN in rows that must have a vector.")
                for array in arrays:
                    array_bytes = array.view(np.uint8).reshape(-1)
                    digest.update(checksum(array_bytes).to_bytes(4, "little"))
        return digest.hexdigest()[:32], present


def _split_by_layer(values: Any) -> list[Any]:
    """Return a `(row, dim)` matrix for each layer. Lazy arrays stay lazy, and sparse ones become CSR arrays."""
    if _is_sparse_tensor(values):
        values = list(values.to_sparse_coo()) if values.ndim == 3 else [values]
    elif sparse.issparse(values):
        values = [values]
    if isinstance(values, list | tuple):
        matrices = [_as_scipy(matrix) if _is_sparse_tensor(matrix) else matrix for matrix in values]
        if not all(sparse.issparse(matrix) and matrix.ndim == 2 for matrix in matrices):
            raise ActstoreError("values must be an array, a sparse matrix, or a list of sparse matrices.")
        return [sparse.csr_array(matrix) for matrix in matrices]
    if not hasattr(values, "shape"):
        raise ActstoreError(f"values must be an array or a sparse matrix, not a {type(values).__name__}.")
    while len(values.shape) > 3 and values.shape[0] == 1:  # such as one model's selection
        values = values[0]
    if len(values.shape) == 3:
        return [_LazyLayer(values, index) for index in range(values.shape[0])]
    return [values]


def _is_sparse_tensor(values: Any) -> bool:
    return str(getattr(values, "layout", "")).startswith("torch.sparse")


def _as_scipy(tensor: Any) -> Any:
    """Convert a sparse PyTorch tensor of any layout, without making it dense."""
    if tensor.ndim != 2 or tensor.dense_dim():
        raise ActstoreError("A sparse tensor must be (row, dim) or (layer, row, dim), and sparse in each of those.")
    entries = tensor.detach().cpu().to_sparse_coo().coalesce()
    values = entries.values().float().numpy()
    coordinates = tuple(entries.indices().numpy())
    return sparse.coo_array((values, coordinates), tuple(tensor.shape))


class _LazyLayer:
    """One layer of a `(layer, row, dim)` array. Indexing a Zarr array by its layer alone would read all of it."""

    def __init__(self, values: Any, index: int) -> None:
        self._values = values
        self._index = index
        self.shape = values.shape[1:]
        self.dtype = values.dtype

    def __getitem__(self, rows: slice) -> Any:
        return self._values[self._index, rows]


def _is_nan_row(block: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are NaN throughout. Only those that start with NaN are read in full."""
    is_nan = np.isnan(block[:, 0])
    is_nan[is_nan] = np.isnan(block[is_nan]).all(axis=1)
    return is_nan


def _is_valid_block(block: np.ndarray, present: np.ndarray) -> bool:
    """Tell whether the rows that are marked `present` are finite, and all the others are NaN throughout."""
    return _all_finite(block[present]) and bool(np.isnan(block[~present]).all())


def _all_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:
        # NumPy's own test converts every value first. Without its sign bit, infinity is 0x7C00, and NaN is above that.
        magnitudes = values.view(np.uint16) & 0x7FFF
        return bool(magnitudes.max(initial=0) < 0x7C00)
    return bool(np.isfinite(values).all())
