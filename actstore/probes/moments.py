"""One pass of statistics, from which ridge, class means and PCA all follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend, array_backend
from actstore.probes.features import BLOCK_ROWS, LayerFeatures, Subset, block_rows
from actstore.probes.problem import Target
from actstore.query.groups import blocks

_PANEL = 1024  # wide matrices are updated in pieces, so that no temporary is as large as they are
_SHIFT_ROWS, _FEW_CLASSES = 64, 32


@dataclass
class Moments:
    """Sums in float64 over rows less `origin`, which lies near their mean so that little cancels."""

    count: int
    origin: Array
    total: Array
    grams: list[Array]  # per view; only the lower triangle is filled until `centre`
    sums: list[Array]  # per target, (outputs, columns): rows weighted by their one-hot class, set or number
    weights: list[Array]  # per target, (outputs,): the sums of those weights
    norms: np.ndarray

    def moved(self, move: Callable[[Array], Array]) -> Moments:
        lists: dict[str, Any] = {
            name: [move(array) for array in getattr(self, name)] for name in ("grams", "sums", "weights")
        }
        return replace(self, origin=move(self.origin), total=move(self.total), **lists)

    def absorb(self, other: Moments, sign: int = 1) -> None:
        """Add the rows of `other`, which has the same origin, or with `sign=-1` take them out."""
        self.count += sign * other.count
        self.norms = np.concatenate([self.norms, other.norms])
        pairs = [(self.total, other.total), *zip(self._lists(), other._lists(), strict=True)]
        for own, theirs in pairs:
            own += theirs if sign > 0 else -theirs

    def centre(self) -> None:
        """Move the origin to the mean, which makes each Gram matrix a scatter matrix."""
        offset = self.total / self.count
        for view, gram in enumerate(self.grams):
            for panel in blocks(len(gram), _PANEL):
                gram[: panel.start, panel] = gram[panel, : panel.start].T
            own = offset[view * len(gram) : (view + 1) * len(gram)]
            add_outer(gram, -self.count * own, own)
        for sums, weights in zip(self.sums, self.weights, strict=True):
            add_outer(sums, -weights, offset)
        self.origin, self.total = self.origin + offset, self.total * 0

    def _lists(self) -> list[Array]:
        return [*self.grams, *self.sums, *self.weights]


@dataclass(frozen=True)
class MomentPass:
    """The statistics of a subset at one layer. Its rows can be shared out among workers."""

    features: LayerFeatures
    subset: Subset
    targets: Sequence[Target] = ()
    gram: bool = True

    @property
    def memory(self) -> int:
        width, views = self.features.width(self.subset), self.features.views
        outputs = sum(target.n_outputs for target in self.targets)
        return 8 * views * width * (3 * width * self.gram + 2 * outputs + 3 * BLOCK_ROWS)

    def parts(self, gpu: int | None, spread: int) -> list[Callable[[], Moments]]:
        """Functions whose results `gather` takes. None where the rows are not worth sharing out."""
        shares = min(spread, len(self.subset) // BLOCK_ROWS)
        ranges = blocks(len(self.subset), -(-len(self.subset) // shares)) if shares > 1 else []
        return [partial(self._on_host, gpu, rows) for rows in ranges]

    def gather(self, backend: ArrayBackend, parts: Sequence[Moments]) -> Moments:
        """The moments of all rows: summed from `parts`, or read now if there are none."""
        if not parts:
            return self.over(backend, slice(None))
        moments = parts[0].moved(backend.xp.array)  # a copy, since Dask may need its own again
        for part in parts[1:]:
            moments.absorb(part.moved(backend.xp.asarray))
        return moments

    def over(self, backend: ArrayBackend, rows: slice | np.ndarray) -> Moments:
        xp, subset = backend.xp, self.subset.take(rows)
        width, views = self.features.width(subset), self.features.views
        origin = np.median(self.features.read(self.subset.take(slice(_SHIFT_ROWS))), axis=0)
        moments = Moments(
            count=len(subset),
            origin=xp.asarray(origin.astype(np.float64)),
            total=xp.zeros(views * width),
            grams=[xp.zeros((width, width)) for _ in range(views * self.gram)],
            sums=[xp.zeros((target.n_outputs, views * width)) for target in self.targets],
            weights=[xp.asarray(_total_weights(target, rows)) for target in self.targets],
            norms=np.empty(len(subset), np.float32),
        )
        labels = [target.train[rows] for target in self.targets]
        few = [n for n, target in enumerate(self.targets) if target.kind != "class" or target.n_outputs <= _FEW_CLASSES]
        buffer = xp.empty((min(len(subset), block_rows(backend)), views * width))
        for block in self.features.blocks(subset, backend):
            values = buffer[: len(block.values)]
            values[:] = block.values
            values -= moments.origin
            moments.norms[block.rows] = block.norms
            for view, gram in enumerate(moments.grams):
                _add_gram(gram, values[:, self.features.columns(subset, view)])
            # One product for the total and every target with few outputs, since each would read the whole block.
            weights = [_dense_weights(self.targets[index], labels[index][block.rows]) for index in few]
            products = xp.asarray(np.concatenate([np.ones((1, len(values))), *weights])) @ values
            moments.total += products[0]
            for index, (first, stop) in zip(few, pairwise(np.cumsum([1, *map(len, weights)]).tolist()), strict=True):
                moments.sums[index] += products[first:stop]
            for index in set(range(len(self.targets))) - set(few):
                _add_class_sums(backend, moments.sums[index], values, labels[index][block.rows])
        return moments

    def _on_host(self, gpu: int | None, rows: slice) -> Moments:
        with array_backend(gpu) as backend:
            return self.over(backend, rows).moved(backend.to_host)


def add_outer(matrix: Array, left: Array, right: Array) -> None:
    for panel in blocks(len(matrix), _PANEL // 4):
        matrix[panel] += left[panel, None] * right[None, :]


def _add_gram(gram: Array, values: Array) -> None:
    for rows in blocks(len(gram), _PANEL):
        for columns in blocks(rows.stop, _PANEL):
            gram[rows, columns] += values[:, rows].T @ values[:, columns]


def _total_weights(target: Target, rows: Any) -> np.ndarray:
    labels = target.train[rows]
    if target.kind == "class":
        return np.bincount(labels, minlength=target.n_outputs).astype(np.float64)
    return labels.reshape(len(labels), -1).sum(axis=0, dtype=np.float64)


def _dense_weights(target: Target, labels: np.ndarray) -> np.ndarray:
    """`(outputs, rows)`."""
    if target.kind == "class":
        return (labels == np.arange(target.n_outputs)[:, None]).astype(np.float64)
    return labels.reshape(len(labels), -1).T.astype(np.float64)


def _add_class_sums(backend: ArrayBackend, sums: Array, values: Array, labels: np.ndarray) -> None:
    """With a sparse row for each class in the block: a dense one-hot would cost more than the Gram matrix."""
    xp = backend.xp
    order = np.argsort(labels, kind="stable").astype(np.int32)
    present, starts = np.unique(labels[order], return_index=True)
    arrays = np.ones(len(order)), order, np.append(starts, len(order)).astype(np.int32)
    one_hot = backend.sparse.csr_matrix(tuple(map(xp.asarray, arrays)), shape=(len(present), len(order)))
    sums[xp.asarray(present)] += one_hot @ values
