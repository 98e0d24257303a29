"""Ridge over thousands of classes, where scoring costs more than solving.

With `G + alpha I = L L'`, a class's score is the dot product of the row and the class's sum, each multiplied by
`inv(L)`. Those whitened vectors are well scaled, so float32 is enough. And since a dot product is at most the product
of the norms, a row can skip every class whose norm is too small to beat its best score so far.
"""

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.groups import blocks
from actstore.probes.fitting.problem import Prediction
from actstore.probes.methods.linear import raw_weights

_CLASSES_AT_ONCE = 256
_ROUNDING_MARGIN = 1.001


class Whitener:
    def __init__(self, backend: ArrayBackend, factor: Array, columns: slice, mean: Array, intercept: bool) -> None:
        self._backend, xp = backend, backend.xp
        inverse = backend.solve_triangular(factor, xp.eye(len(factor)), lower=True, overwrite_b=True)
        self.columns, self.matrix = columns, inverse.T.astype(np.float32).copy()
        # Rows are always centred before the float32 product. Without an intercept, the mean is put back after it.
        self.origin = mean.astype(np.float32)
        self.whitened_mean = (xp.zeros(len(mean)) if intercept else inverse @ mean).astype(np.float32)
        self.offset = (inverse @ (self.origin - mean)).astype(np.float32) + self.whitened_mean

    def __call__(self, values: Array) -> Array:
        whitened = self._backend.times_upper(values[:, self.columns] - self.origin, self.matrix)
        whitened += self.offset
        return whitened


class WhitenedClasses:
    def __init__(self, backend: ArrayBackend, whiten: Whitener, sums: Array, counts: Array, bias: Array) -> None:
        """`sums` are each class's centred rows added up."""
        xp = backend.xp
        classes = xp.empty(sums.shape, np.float32)
        for block in blocks(len(sums), 4 * _CLASSES_AT_ONCE):
            classes[block] = backend.times_upper(sums[block].astype(np.float32), whiten.matrix)
            classes[block] += counts[block, None].astype(np.float32) * whiten.whitened_mean
        norms = backend.to_host(xp.sqrt(xp.einsum("ij,ij->i", classes, classes)))
        self._order = np.argsort(-norms, kind="stable").astype(np.int32)
        self._backend, self._whiten, self._norms = backend, whiten, norms[self._order]
        self._classes, self._bias = classes[xp.asarray(self._order)], bias[xp.asarray(self._order)].astype(np.float32)
        self._largest_later_bias = np.maximum.accumulate(backend.to_host(self._bias)[::-1])[::-1]

    def predict(self, values: Array, shared: dict[int, Array]) -> Prediction:
        xp = self._backend.xp
        if id(self._whiten) not in shared:
            shared[id(self._whiten)] = self._whiten(values)
        rows = shared[id(self._whiten)]
        reach = xp.sqrt(xp.einsum("ij,ij->i", rows, rows)) * _ROUNDING_MARGIN
        best, winner = xp.full(len(rows), -np.inf, np.float32), xp.zeros(len(rows), np.int64)
        undecided = xp.arange(len(rows))
        for block in blocks(len(self._order), _CLASSES_AT_ONCE * (16 if self._backend.on_gpu else 1)):
            bound = reach[undecided] * float(self._norms[block.start]) + float(self._largest_later_bias[block.start])
            beatable = best[undecided] <= bound
            if int(beatable.sum()) < 0.9 * len(rows):  # copying the rows that are left has its price too
                undecided, rows = undecided[beatable], rows[beatable]
            if not len(rows):
                break
            scores = rows @ self._classes[block].T
            scores += self._bias[block]
            top = scores.argmax(axis=1)
            top_score = scores[xp.arange(len(rows)), top]
            better = top_score > best[undecided]
            best[undecided[better]], winner[undecided[better]] = top_score[better], top[better] + block.start
        return Prediction(self._order[self._backend.to_host(winner)], self._backend.to_host(best).astype(np.float64))

    def weights(self) -> dict[str, np.ndarray]:
        to_host, whiten, original = self._backend.to_host, self._whiten, np.argsort(self._order)
        weight, bias = self._classes @ whiten.matrix.T, self._bias + self._classes @ whiten.offset
        return raw_weights(to_host(weight)[original], to_host(whiten.origin), to_host(bias)[original])
