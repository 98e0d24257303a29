"""Predicts with ridge over thousands of classes, where scoring the rows costs more than solving for the weights.

With `G + alpha I = L L'` for the Gram matrix `G`, a class's score is the dot product of the row and the class's sum,
each multiplied by `inv(L)`. Those whitened vectors are well scaled, so float32 is enough. And since a dot product is at
most the product of the norms, a row can skip every class whose norm is too small to beat its best score so far.
"""

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.groups import blocks
from actstore.probes.fitting.problem import ProbeOutput
from actstore.probes.methods.linear import uncentred_weights

_CLASSES_AT_ONCE = 256
_ROUNDING_MARGIN = 1.001  # keeps the upper bound on a score true in float32


class Whitener:
    """Maps a row `x` to `inv(L) @ (x - mean)` in float32 or, for ridge without an intercept, to `inv(L) @ x`."""

    def __init__(self, backend: ArrayBackend, factor: Array, columns: slice, mean: Array, intercept: bool) -> None:
        """Invert the Cholesky factor `L` of the view that has these `columns` and this `mean`."""
        xp = backend.xp
        inverse = backend.solve_triangular(factor, xp.eye(len(factor)), lower=True, overwrite_b=True)
        self._backend = backend
        self.columns = columns
        self.matrix = inverse.T.astype(np.float32).copy()  # upper triangular
        # Rows are always centred before the float32 product. Without an intercept, the mean is put back after it.
        self.origin = mean.astype(np.float32)
        self.whitened_mean = (xp.zeros(len(mean)) if intercept else inverse @ mean).astype(np.float32)
        origin_rounding = (inverse @ (self.origin - mean)).astype(np.float32)
        self.offset = origin_rounding + self.whitened_mean

    def __call__(self, values: Array) -> Array:
        whitened = self._backend.times_upper(values[:, self.columns] - self.origin, self.matrix)
        whitened += self.offset
        return whitened


class WhitenedClasses:
    """A `linear.Predictor` that finds each row's best class without computing every class's score."""

    def __init__(self, backend: ArrayBackend, whiten: Whitener, sums: Array, counts: Array, bias: Array) -> None:
        """Whiten the classes, and sort them by falling norm.

        `sums` is the `(classes, width)` sum of each class's centred rows, and `counts` is its number of rows.
        """
        xp = backend.xp
        classes = xp.empty(sums.shape, np.float32)
        for block in blocks(len(sums), 4 * _CLASSES_AT_ONCE):
            classes[block] = backend.times_upper(sums[block].astype(np.float32), whiten.matrix)
            classes[block] += counts[block, None].astype(np.float32) * whiten.whitened_mean
        norms = backend.to_host(xp.sqrt(xp.einsum("ij,ij->i", classes, classes)))
        self._backend = backend
        self._whiten = whiten
        self._order = np.argsort(-norms, kind="stable").astype(np.int32)  # the arrays below are in this order
        self._norms = norms[self._order]
        self._classes = classes[xp.asarray(self._order)]
        self._bias = bias[xp.asarray(self._order)].astype(np.float32)
        self._max_bias_from_here = np.maximum.accumulate(backend.to_host(self._bias)[::-1])[::-1]

    def predict(self, values: Array, cache: dict[int, Array]) -> ProbeOutput:
        """Return each row's best class and its score. A row drops out once no later class can beat its best."""
        xp = self._backend.xp
        if id(self._whiten) not in cache:
            cache[id(self._whiten)] = self._whiten(values)
        rows = cache[id(self._whiten)]
        row_norms = xp.sqrt(xp.einsum("ij,ij->i", rows, rows)) * _ROUNDING_MARGIN
        best_score = xp.full(len(rows), -np.inf, np.float32)
        best_class = xp.zeros(len(rows), np.int64)
        undecided = xp.arange(len(rows))  # which of the original rows are still in `rows`
        classes_at_once = 16 * _CLASSES_AT_ONCE if self._backend.on_gpu else _CLASSES_AT_ONCE
        for block in blocks(len(self._order), classes_at_once):
            max_norm = float(self._norms[block.start])
            max_bias = float(self._max_bias_from_here[block.start])
            is_beatable = best_score[undecided] <= row_norms[undecided] * max_norm + max_bias
            if int(is_beatable.sum()) < 0.9 * len(rows):  # copying the rows that are left has its price too
                undecided = undecided[is_beatable]
                rows = rows[is_beatable]
            if not len(rows):
                break
            scores = rows @ self._classes[block].T
            scores += self._bias[block]
            top_class = scores.argmax(axis=1)
            top_score = scores[xp.arange(len(rows)), top_class]
            is_better = top_score > best_score[undecided]
            improved = undecided[is_better]
            best_score[improved] = top_score[is_better]
            best_class[improved] = top_class[is_better] + block.start
        to_host = self._backend.to_host
        return ProbeOutput(self._order[to_host(best_class)], to_host(best_score).astype(np.float64))

    def weights(self) -> dict[str, np.ndarray]:
        """Multiply out the whitening, and return the plain `weight` and `bias` with the classes in their own order."""
        to_host = self._backend.to_host
        weight = self._classes @ self._whiten.matrix.T
        bias = self._bias + self._classes @ self._whiten.offset
        class_order = np.argsort(self._order)
        return uncentred_weights(to_host(weight)[class_order], to_host(self._whiten.origin), to_host(bias)[class_order])
