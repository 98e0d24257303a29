"""One pass over any number of rows, piece by piece, that also finds the massive ones among them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from actstore.compute.arrays import ArrayBackend, array_backend
from actstore.probes.data.pieces import Piece
from actstore.probes.fitting.statistics.moments import Accumulator
from actstore.probes.fitting.statistics.passes import MomentPass
from actstore.query.reading.features import LayerFeatures, Subset
from actstore.query.reading.outliers import OUTLIER_FACTOR, NormCounts

_SUSPECT_FACTOR = 4  # of a piece's own median, since that of all rows is known only at the end


@dataclass(frozen=True)
class _Suspects:
    """A piece's rows with a norm over `least`."""

    piece: Piece
    least: float
    subset: Subset
    numbers: np.ndarray
    norms: np.ndarray


@dataclass(frozen=True)
class Swept:
    accumulator: Accumulator
    norms: NormCounts
    suspects: list[_Suspects]


@dataclass(frozen=True)
class CovariancePass:
    features: LayerFeatures
    origin: np.ndarray
    may_round: bool = True

    def over(self, backend: ArrayBackend, pieces: Sequence[Piece]) -> Swept:
        total = None
        for piece in pieces:
            subset, numbers = piece.load()
            if len(subset):
                accumulator, norms = self.moment_pass(subset).over(backend, slice(None))
                least = _SUSPECT_FACTOR * float(np.median(norms))
                large = np.flatnonzero(norms > least)
                suspects = _Suspects(piece, least, subset.take(large), numbers[large], norms[large])
                total = _joined(total, Swept(accumulator, NormCounts(norms), [suspects]))
        return total or Swept(Accumulator.empty(backend, self.origin, self.features.views), NormCounts(np.zeros(0)), [])

    def on_host(self, gpu: int | None, pieces: Sequence[Piece]) -> Swept:
        with array_backend(gpu) as backend:
            swept = self.over(backend, pieces)
            return replace(swept, accumulator=swept.accumulator.copied(backend.to_host))

    def gathered(self, backend: ArrayBackend, shares: Sequence[Swept]) -> Swept:
        total = self.over(backend, [])  # and not the first share, which Dask may need again
        for share in shares:
            total = _joined(total, replace(share, accumulator=share.accumulator.copied(backend.xp.asarray)))
        return total

    def outliers(self, backend: ArrayBackend, swept: Swept) -> Iterator[tuple[Subset, np.ndarray]]:
        """Piece by piece, with their numbers."""
        threshold = OUTLIER_FACTOR * swept.norms.median
        for suspects in swept.suspects if threshold else ():
            subset, numbers, norms = suspects.subset, suspects.numbers, suspects.norms
            if suspects.least > threshold:  # a piece whose usual rows are large beside the others'
                subset, numbers = suspects.piece.load()
                norms = np.concatenate(
                    [backend.to_host(block.norms) for block in self.features.blocks(subset, backend)]
                )
            if len(massive := np.flatnonzero(norms > threshold)):
                yield subset.take(massive), numbers[massive]

    def moment_pass(self, subset: Subset) -> MomentPass:
        return MomentPass(self.features, subset, origin=self.origin, may_round=self.may_round)


def _joined(total: Swept | None, further: Swept) -> Swept:
    """Changes `total`."""
    if total is None:
        return further
    total.accumulator.merge(further.accumulator)
    total.norms.merge(further.norms)
    total.suspects.extend(further.suspects)
    return total
