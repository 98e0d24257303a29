"""The statistics from which ridge, class means and PCA all follow, and an accumulator for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.groups import blocks

_PANEL = 2048  # wide matrices are updated in pieces, so that no temporary is as large as they are
_FEW_CLASSES, _CACHED_VALUES = 32, 1 << 14


class Outputs(NamedTuple):
    """What rows are weighted by, for one target: their one-hot class, their set or their number."""

    kind: str
    size: int


@dataclass(frozen=True)
class Moments:
    """In float64, about the mean."""

    count: int
    mean: Array
    scatters: list[Array]  # per view
    sums: list[Array]  # per target, (outputs, columns): the centred rows, weighted
    weights: list[Array]  # per target, (outputs,): the sums of those weights
    rounding: Array  # per column: a scatter's entry is off by about the root of its two columns' product

    def class_means(self, target: int) -> Array:
        return self.mean + self.sums[target] / self.weights[target][:, None]


@dataclass
class Accumulator:
    """Sums in float64 over rows less `origin`, which should lie near their mean so that little cancels."""

    origin: Array
    outputs: Sequence[Outputs]
    count: int
    total: Array
    grams: list[Array]  # per view; only the lower triangle is filled
    sums: list[Array]
    weights: list[np.ndarray]
    rounding: Array

    @classmethod
    def empty(
        cls, backend: ArrayBackend, origin: np.ndarray, views: int, outputs: Sequence[Outputs] = ()
    ) -> Accumulator:
        """`views` equal runs of columns get a Gram matrix each. With 0, none is made."""
        xp, width = backend.xp, len(origin)
        return cls(
            origin=xp.asarray(origin.astype(np.float64)),
            outputs=outputs,
            count=0,
            total=xp.zeros(width),
            grams=[xp.zeros((width // views, width // views)) for _ in range(views)],
            sums=[xp.zeros((target.size, width)) for target in outputs],
            weights=[np.zeros(target.size) for target in outputs],
            rounding=xp.zeros(width),
        )

    def update(
        self, backend: ArrayBackend, rows: Array, labels: Sequence[np.ndarray] = (), scratch: Array = None
    ) -> None:
        """Add rows, with each target's labels for them.

        `scratch` is room for them. Its type is that of the products, and float32 is twice as fast on a CPU.
        """
        values = backend.xp.empty(rows.shape) if scratch is None else scratch[: len(rows)]
        backend.xp.subtract(rows, self.origin.astype(values.dtype), out=values)
        self.count += len(rows)
        for view, gram in enumerate(self.grams):
            columns, before = slice(view * len(gram), (view + 1) * len(gram)), gram.diagonal().copy()
            _add_gram(gram, values[:, columns])
            if values.dtype == np.float32:
                self.rounding[columns] += backend.float32_rounding * (gram.diagonal() - before)
        dense = {}
        for index, target in enumerate(self.outputs):
            if target.kind == "class" and target.size > _FEW_CLASSES:
                _add_class_sums(backend, self.sums[index], values, labels[index])
                self.weights[index] += np.bincount(labels[index], minlength=target.size)
            else:
                dense[index] = dense_weights(target, labels[index])
                self.weights[index] += dense[index].sum(axis=1)
        # One product for the total and every target with few outputs, since each would read the whole block.
        products = (
            backend.xp.asarray(np.concatenate([np.ones((1, len(values))), *dense.values()], dtype=values.dtype))
            @ values
        )
        self.total += products[0]
        bounds = pairwise(np.cumsum([1, *map(len, dense.values())]).tolist())
        for index, (first, stop) in zip(dense, bounds, strict=True):
            self.sums[index] += products[first:stop]

    def merge(self, other: Accumulator) -> None:
        """Add the rows of another with the same origin."""
        self.count += other.count
        self.rounding += other.rounding
        for ours, theirs in zip(self._sums(), other._sums(), strict=True):
            ours += theirs

    def remove(self, other: Accumulator) -> None:
        self.count -= other.count
        self.rounding += other.rounding
        for ours, theirs in zip(self._sums(), other._sums(), strict=True):
            ours -= theirs

    def copied(self, copy: Callable[[Array], Array]) -> Accumulator:
        """With `copy` applied to each array that lives on the backend."""
        return replace(
            self,
            origin=copy(self.origin),
            total=copy(self.total),
            rounding=copy(self.rounding),
            grams=[copy(gram) for gram in self.grams],
            sums=[copy(sums) for sums in self.sums],
            weights=[weights.copy() for weights in self.weights],
        )

    def finish(self, backend: ArrayBackend) -> Moments:
        """The result takes over the arrays, which can be gigabytes, so nothing can be added afterwards."""
        offset, grams, sums = self.total / self.count, self.grams, self.sums
        del self.grams, self.sums
        for view, gram in enumerate(grams):
            _mirror(gram)
            of_view = offset[view * len(gram) : (view + 1) * len(gram)]
            add_outer(gram, -self.count * of_view, of_view)
        weights = [backend.xp.asarray(weights) for weights in self.weights]
        for target_sums, target_weights in zip(sums, weights, strict=True):
            add_outer(target_sums, -target_weights, offset)
        return Moments(self.count, self.origin + offset, grams, sums, weights, self.rounding)

    def _sums(self) -> list[Array]:
        return [self.total, *self.grams, *self.sums, *self.weights]


def add_outer(matrix: Array, left: Array, right: Array) -> None:
    for panel in blocks(len(matrix), _PANEL // 8):
        matrix[panel] += left[panel, None] * right[None, :]


def row_products(backend: ArrayBackend, rows: Array) -> Array:
    """`rows @ rows.T`."""
    products = backend.xp.zeros((len(rows), len(rows)))
    _add_gram(products, rows.T)
    _mirror(products)
    return products


def _mirror(lower: Array) -> None:
    for panel in blocks(len(lower), _PANEL):
        lower[: panel.start, panel] = lower[panel, : panel.start].T


def _add_gram(gram: Array, values: Array) -> None:
    for rows in blocks(len(gram), _PANEL):
        for columns in blocks(rows.stop, _PANEL):
            gram[rows, columns] += values[:, rows].T @ values[:, columns]


def dense_weights(target: Outputs, labels: np.ndarray) -> np.ndarray:
    """`(outputs, rows)`."""
    if target.kind == "class":
        return (labels == np.arange(target.size)[:, None]).astype(np.float64)
    return labels.reshape(len(labels), -1).T.astype(np.float64)


def _add_class_sums(backend: ArrayBackend, sums: Array, values: Array, labels: np.ndarray) -> None:
    """With a sparse row for each class in the block: a dense one-hot would cost more than the Gram matrix."""
    xp = backend.xp
    order = np.argsort(labels, kind="stable").astype(np.int32)
    present, starts = np.unique(labels[order], return_index=True)
    arrays = np.ones(len(order), values.dtype), order, np.append(starts, len(order)).astype(np.int32)
    one_hot = backend.sparse.csr_matrix(tuple(map(xp.asarray, arrays)), shape=(len(present), len(order)))
    of_block, places = one_hot @ values, xp.asarray(present)
    for some in blocks(len(present), len(present) if backend.on_gpu else _CACHED_VALUES // values.shape[1]):
        sums[places[some]] += of_block[some]
