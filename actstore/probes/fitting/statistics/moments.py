"""The first and second moments of a layer's rows, from which ridge, class means, LEACE and PCA are all computed.

`Accumulator` sums them block by block, and `Accumulator.finish` centres the sums into `Moments`.

Below, `X` is the `(rows, columns)` activations, and `Y` is one target's `(rows, outputs)` label matrix: one-hot
classes, a 0 or 1 for each property of a set, or one column of numbers. A view is one of several equal runs of columns,
such as one attention head's, that gets a scatter matrix of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.groups import blocks

_PANEL = 2048  # wide matrices are updated this many rows at a time, so that no temporary is as large as they are
_MAX_DENSE_CLASSES = 32  # more classes get a sparse one-hot matrix
_CACHED_VALUES = 1 << 14  # about as many as stay in a CPU's cache


class LabelEncoding(NamedTuple):
    """How one target's labels become the matrix `Y`."""

    kind: str  # "class", "set" or "number"
    n_outputs: int


@dataclass(frozen=True)
class Moments:
    """The centred moments of some rows, in float64."""

    count: int  # the number of rows
    mean: Array  # (columns,)
    scatters: list[Array]  # for each view, `(X - mean).T @ (X - mean)` over its columns
    cross_products: list[Array]  # for each target, the `(outputs, columns)` matrix `Y.T @ (X - mean)`
    label_sums: list[Array]  # for each target, the `(outputs,)` column sums of `Y`: for classes, their sizes
    # (columns,): float32 products leave a scatter's entry (i, j) off by about `sqrt(rounding[i] * rounding[j])`.
    rounding: Array

    def class_means(self, target: int) -> Array:
        """Return the `(classes, columns)` mean row of each class of the target with this index."""
        return self.mean + self.cross_products[target] / self.label_sums[target][:, None]


@dataclass
class Accumulator:
    """Running float64 sums over the shifted rows `S = X - origin`.

    `origin` should lie near the rows' mean, so that few digits cancel when `finish` centres the sums.
    """

    origin: Array  # (columns,)
    encodings: Sequence[LabelEncoding]  # one for each target
    count: int
    total: Array  # (columns,): the sum of the rows of `S`
    grams: list[Array]  # for each view, `S.T @ S` over its columns. Only the lower triangle is complete
    cross_products: list[Array]  # for each target, `Y.T @ S`
    label_sums: list[np.ndarray]  # for each target, the column sums of `Y`. These stay on the host
    rounding: Array  # as in `Moments`

    @classmethod
    def empty(
        cls, backend: ArrayBackend, origin: np.ndarray, views: int, encodings: Sequence[LabelEncoding] = ()
    ) -> Accumulator:
        """Return an accumulator of no rows, with a Gram matrix for each view. With `views=0` it keeps none."""
        xp = backend.xp
        width = len(origin)
        return cls(
            origin=xp.asarray(origin.astype(np.float64)),
            encodings=encodings,
            count=0,
            total=xp.zeros(width),
            grams=[xp.zeros((width // views, width // views)) for _ in range(views)],
            cross_products=[xp.zeros((encoding.n_outputs, width)) for encoding in encodings],
            label_sums=[np.zeros(encoding.n_outputs) for encoding in encodings],
            rounding=xp.zeros(width),
        )

    def update(
        self, backend: ArrayBackend, rows: Array, labels: Sequence[np.ndarray] = (), scratch: Array = None
    ) -> None:
        """Add a `(rows, columns)` block to the sums. `labels` has each target's labels for these rows.

        The shifted rows are written into `scratch`, if it is given, and the products are computed in its type.
        That is otherwise float64, and float32 is twice as fast on a CPU.
        """
        shifted = backend.xp.empty(rows.shape) if scratch is None else scratch[: len(rows)]
        backend.xp.subtract(rows, self.origin.astype(shifted.dtype), out=shifted)
        self.count += len(rows)
        self._update_grams(backend, shifted)
        self._update_cross_products(backend, shifted, labels)

    def merge(self, other: Accumulator) -> None:
        """Add the rows of another accumulator that has the same origin."""
        self.count += other.count
        self.rounding += other.rounding
        for ours, theirs in zip(self._additive_arrays(), other._additive_arrays(), strict=True):
            ours += theirs

    def remove(self, other: Accumulator) -> None:
        """Subtract the rows of another accumulator that has the same origin. Their rounding errors still add up."""
        self.count -= other.count
        self.rounding += other.rounding
        for ours, theirs in zip(self._additive_arrays(), other._additive_arrays(), strict=True):
            ours -= theirs

    def copied(self, copy: Callable[[Array], Array]) -> Accumulator:
        """Return an accumulator with `copy` applied to each backend array, as when moving it to or from a GPU."""
        return replace(
            self,
            origin=copy(self.origin),
            total=copy(self.total),
            rounding=copy(self.rounding),
            grams=[copy(gram) for gram in self.grams],
            cross_products=[copy(product) for product in self.cross_products],
            label_sums=[sums.copy() for sums in self.label_sums],
        )

    def finish(self, backend: ArrayBackend) -> Moments:
        """Centre the sums on the rows' mean, and return them.

        The arrays can take gigabytes, so they are centred in place. The accumulator cannot be used afterwards.
        """
        shifted_mean = self.total / self.count
        grams = self.grams
        cross_products = self.cross_products
        del self.grams, self.cross_products
        for view, gram in enumerate(grams):
            _mirror_lower_triangle(gram)
            view_mean = shifted_mean[view * len(gram) : (view + 1) * len(gram)]
            add_outer(gram, -self.count * view_mean, view_mean)
        label_sums = [backend.xp.asarray(sums) for sums in self.label_sums]
        for product, sums in zip(cross_products, label_sums, strict=True):
            add_outer(product, -sums, shifted_mean)
        return Moments(self.count, self.origin + shifted_mean, grams, cross_products, label_sums, self.rounding)

    def _update_grams(self, backend: ArrayBackend, shifted: Array) -> None:
        """Add a block to each view's Gram matrix, and record the likely error if the products are float32."""
        for view, gram in enumerate(self.grams):
            columns = slice(view * len(gram), (view + 1) * len(gram))
            diagonal_before = gram.diagonal().copy()
            _add_lower_gram(gram, shifted[:, columns])
            if shifted.dtype == np.float32:
                self.rounding[columns] += backend.float32_rounding * (gram.diagonal() - diagonal_before)

    def _update_cross_products(self, backend: ArrayBackend, shifted: Array, labels: Sequence[np.ndarray]) -> None:
        """Add a block to `total`, and to each target's cross-product and label sums."""
        dense_labels = {}
        for target, encoding in enumerate(self.encodings):
            if encoding.kind == "class" and encoding.n_outputs > _MAX_DENSE_CLASSES:
                add_class_sums(backend, self.cross_products[target], shifted, labels[target])
                self.label_sums[target] += np.bincount(labels[target], minlength=encoding.n_outputs)
            else:
                dense_labels[target] = encode_labels(encoding, labels[target])
                self.label_sums[target] += dense_labels[target].sum(axis=1)
        # One product serves the total and every dense target, since separate ones would each read the whole block.
        ones = np.ones((1, len(shifted)))
        stacked = np.concatenate([ones, *dense_labels.values()], dtype=shifted.dtype)
        products = backend.xp.asarray(stacked) @ shifted
        self.total += products[0]
        start = 1
        for target, encoded in dense_labels.items():
            stop = start + len(encoded)
            self.cross_products[target] += products[start:stop]
            start = stop

    def _additive_arrays(self) -> list[Array]:
        """List the arrays that are plain sums over rows."""
        return [self.total, *self.grams, *self.cross_products, *self.label_sums]


def add_outer(matrix: Array, left: Array, right: Array) -> None:
    """Add the outer product of two vectors to `matrix` in place, a few rows at a time to save memory."""
    for panel in blocks(len(matrix), _PANEL // 8):
        matrix[panel] += left[panel, None] * right[None, :]


def row_products(backend: ArrayBackend, rows: Array) -> Array:
    """Return `rows @ rows.T` in float64."""
    products = backend.xp.zeros((len(rows), len(rows)))
    _add_lower_gram(products, rows.T)
    _mirror_lower_triangle(products)
    return products


def encode_labels(encoding: LabelEncoding, labels: np.ndarray) -> np.ndarray:
    """Return `Y.T` for these labels, as a dense `(outputs, rows)` matrix."""
    if encoding.kind == "class":
        return (labels == np.arange(encoding.n_outputs)[:, None]).astype(np.float64)
    return labels.reshape(len(labels), -1).T.astype(np.float64)


def _add_lower_gram(gram: Array, values: Array) -> None:
    """Add `values.T @ values` to `gram`, but only in the square panels on and below the diagonal."""
    for rows in blocks(len(gram), _PANEL):
        for columns in blocks(rows.stop, _PANEL):
            gram[rows, columns] += values[:, rows].T @ values[:, columns]


def _mirror_lower_triangle(gram: Array) -> None:
    """Fill the panels that `_add_lower_gram` skipped, so that the matrix is symmetric."""
    for panel in blocks(len(gram), _PANEL):
        gram[: panel.start, panel] = gram[panel, : panel.start].T


def add_class_sums(backend: ArrayBackend, sums: Array, values: Array, labels: np.ndarray) -> None:
    """Add each row of `values` to its class's row of the `(classes, columns)` matrix `sums`.

    The one-hot matrix is sparse and has only the block's classes. A dense one would cost more than the Gram matrix.
    """
    xp = backend.xp
    rows_by_class = np.argsort(labels, kind="stable").astype(np.int32)
    classes, class_starts = np.unique(labels[rows_by_class], return_index=True)
    data = xp.asarray(np.ones(len(labels), values.dtype))
    indices = xp.asarray(rows_by_class)
    indptr = xp.asarray(np.append(class_starts, len(labels)).astype(np.int32))
    one_hot = backend.sparse.csr_matrix((data, indices, indptr), shape=(len(classes), len(labels)))
    block_sums = one_hot @ values
    classes_on_device = xp.asarray(classes)
    classes_at_once = len(classes) if backend.on_gpu else _CACHED_VALUES // values.shape[1]
    for part in blocks(len(classes), classes_at_once):
        sums[classes_on_device[part]] += block_sums[part]
