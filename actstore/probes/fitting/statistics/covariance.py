"""Sums the covariance of any number of rows for PCA, and finds the outliers among them in the same pass.

The rows come in pieces that each fit in memory. An outlier is a row whose norm is over `OUTLIER_FACTOR` times the
median of all rows. That median is known only at the end, so the pass keeps each piece's largest rows as candidates.
"""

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

_CANDIDATE_FACTOR = 4  # times the median norm of the row's own piece


@dataclass(frozen=True)
class _OutlierCandidates:
    """The rows of one piece whose norm is above `min_norm`."""

    piece: Piece
    min_norm: float
    subset: Subset
    example_ids: np.ndarray  # as `Piece.load` numbers the examples
    norms: np.ndarray


@dataclass(frozen=True)
class CovarianceSums:
    """What a `CovariancePass` has learnt from some pieces."""

    accumulator: Accumulator
    norms: NormCounts  # a histogram of the rows' norms
    candidates: list[_OutlierCandidates]

    def merge(self, other: CovarianceSums) -> None:
        """Add the rows of `other` to these sums, in place."""
        self.accumulator.merge(other.accumulator)
        self.norms.merge(other.norms)
        self.candidates.extend(other.candidates)


@dataclass(frozen=True)
class CovariancePass:
    """A pass over pieces of one layer. All pieces are shifted by the same `origin`, so that their sums can be added."""

    features: LayerFeatures
    origin: np.ndarray
    allow_float32: bool = True

    def sum_pieces(self, backend: ArrayBackend, pieces: Sequence[Piece]) -> CovarianceSums:
        """Read each piece in turn, and return the sums of them all."""
        total = None
        for piece in pieces:
            subset, example_ids = piece.load()
            if not len(subset):
                continue
            accumulator, norms = self.moment_pass(subset).sum_rows(backend)
            min_norm = _CANDIDATE_FACTOR * float(np.median(norms))
            large = np.flatnonzero(norms > min_norm)
            candidates = _OutlierCandidates(piece, min_norm, subset.take(large), example_ids[large], norms[large])
            if total is None:
                total = CovarianceSums(accumulator, NormCounts(norms), [candidates])
            else:
                total.merge(CovarianceSums(accumulator, NormCounts(norms), [candidates]))
        return self._empty_sums(backend) if total is None else total

    def on_host(self, gpu: int | None, pieces: Sequence[Piece]) -> CovarianceSums:
        """Sum one worker's pieces, and return the sums as NumPy arrays, which Dask can send to another worker."""
        with array_backend(gpu) as backend:
            sums = self.sum_pieces(backend, pieces)
            return replace(sums, accumulator=sums.accumulator.copied(backend.to_host))

    def merge_shares(self, backend: ArrayBackend, shares: Sequence[CovarianceSums]) -> CovarianceSums:
        """Add up the workers' sums on the backend. They are left unchanged, since Dask may need them again."""
        total = self._empty_sums(backend)
        for share in shares:
            total.merge(replace(share, accumulator=share.accumulator.copied(backend.xp.asarray)))
        return total

    def outliers(self, backend: ArrayBackend, sums: CovarianceSums) -> Iterator[tuple[Subset, np.ndarray]]:
        """Yield the rows and the example ids of the outliers, for each piece that has any."""
        threshold = OUTLIER_FACTOR * sums.norms.median
        if not threshold:
            return
        for candidates in sums.candidates:
            if candidates.min_norm > threshold:
                # This piece's usual rows are large beside those of the others, so its candidates may lack outliers.
                subset, example_ids = candidates.piece.load()
                row_blocks = self.features.blocks(subset, backend)
                norms = np.concatenate([backend.to_host(block.norms) for block in row_blocks])
            else:
                subset = candidates.subset
                example_ids = candidates.example_ids
                norms = candidates.norms
            outliers = np.flatnonzero(norms > threshold)
            if len(outliers):
                yield subset.take(outliers), example_ids[outliers]

    def moment_pass(self, subset: Subset) -> MomentPass:
        """Return the pass that sums these rows about the shared origin."""
        return MomentPass(self.features, subset, origin=self.origin, allow_float32=self.allow_float32)

    def _empty_sums(self, backend: ArrayBackend) -> CovarianceSums:
        accumulator = Accumulator.empty(backend, self.origin, self.features.views)
        return CovarianceSums(accumulator, NormCounts(np.zeros(0)), [])
