"""Keeps some of a layer's vectors in memory while several passes read it, so that each stored byte is read once.

A chunk of a shard holds the rows of several texts, which may train, validate and test. So when a pass over the training
rows reads a stretch of the store, the vectors that are wanted later are taken from that stretch too.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from actstore.compute.memory import free_memory
from actstore.compute.widening import copy_between
from actstore.groups import Groups, blocks
from actstore.query.reading.features import LayerFeatures, Pooling, Subset
from actstore.query.sources.base import Layer
from actstore.query.sources.pooling import only_picks

MOST_KEPT_BYTES = 512 << 20
_MOST_KEPT_BYTES_FOR_GPU = 8 << 30  # a GPU waits for the disk, where a CPU is busy with its products
_BYTES_AT_ONCE = 64 << 20
_INDEX_BYTES = 48  # for each kept vector, which counts where the vectors are narrow


class LayerReads(NamedTuple):
    """Which vectors of one layer a job reads."""

    features: LayerFeatures
    first: Sequence[Subset]  # those of its first pass over the layer
    later: Sequence[Subset] = ()  # those that it reads after that pass

    @property
    def reader(self) -> KeepingLayer:
        """Return the layer's reader in the analysed store."""
        reader = self.features.readers[0]
        assert isinstance(reader, KeepingLayer)
        return reader


class KeepingLayer:
    """A `Layer` that serves the vectors which `keeping` has asked for from memory, and any others from the store."""

    def __init__(self, layer: Layer, name: Hashable) -> None:
        """Wrap a reader. `name` is equal for all readers of the same stored layer."""
        self.layer = layer
        self.name = name
        self.width = layer.width
        self.dtype = layer.dtype
        self.kept: dict[str, _KeptVectors] = {}  # by pooling

    def read(self, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
        groups, pool = _simplified(Pooling(groups, pool))
        kept = self.kept.get(pool)
        if kept is None:
            return self.layer.read(groups, pool, out)
        return kept.read(groups, np.empty((len(groups), self.width), np.float32) if out is None else out)


@contextmanager
def keeping(reads: Sequence[LayerReads], on_gpu: bool = False) -> Iterator[None]:
    """Keep what these jobs, which run in turn on one layer, read after the first pass, as far as it fits."""
    layer = reads[0].reader.layer
    bytes_left = _budget(on_gpu)
    kept = {}
    for pool, groups in _wanted_later(reads, bytes_left).items():
        dtype = _dtype_for(layer, groups, pool)
        vector_bytes = layer.width * dtype.itemsize + _INDEX_BYTES
        n_kept = min(len(groups), bytes_left // vector_bytes)
        if n_kept and 2 * n_kept >= len(groups):  # a smaller share would save too little for its memory
            kept[pool] = _KeptVectors(layer, groups.take(np.arange(n_kept)), pool, dtype)
            bytes_left -= n_kept * vector_bytes
    try:
        for job_reads in reads:
            job_reads.reader.kept = kept
        yield
    finally:
        for job_reads in reads:
            job_reads.reader.kept = {}


def bytes_kept(reads: Sequence[LayerReads], on_gpu: bool) -> int:
    """Return the most memory that `keeping` takes for these jobs."""
    n_vectors = sum(len(subset) * len(subset.parts) for subset in _later_subsets(reads))
    return min(_budget(on_gpu), 4 * reads[0].reader.width * n_vectors)


class _KeptVectors:
    """The vectors to keep of one pooling, in stored order. Each is filled in when a read first comes near it.

    Threads may read at once. At worst two of them fetch the same vector, and write the same values.
    """

    def __init__(self, layer: Layer, groups: Groups, pool: str, dtype: np.dtype) -> None:
        self._layer = layer
        self._pool = pool
        self._groups = groups.take(np.argsort(groups.ends("first"), kind="stable"))
        self._first_rows = self._groups.ends("first")
        self._sorted_hashes, self._slot_of_sorted = np.unique(self._groups.hashes(), return_index=True)
        self._values = np.empty((len(groups), layer.width), dtype)
        self._is_filled = np.zeros(len(groups), bool)

    def read(self, groups: Groups, out: np.ndarray) -> np.ndarray:
        """Write each group's vector into `out`."""
        hashes = groups.hashes()
        nearest = self._sorted_hashes.searchsorted(hashes).clip(max=len(self._sorted_hashes) - 1)
        slots = self._slot_of_sorted[nearest]
        is_kept = self._sorted_hashes[nearest] == hashes
        is_missing = ~(is_kept & self._is_filled[slots])
        if is_missing.any():
            first_rows = groups.ends("first")[is_missing]
            start, stop = self._first_rows.searchsorted([first_rows.min(), first_rows.max() + 1])
            empty_slots = start + np.flatnonzero(~self._is_filled[start:stop])
            if not len(empty_slots) and not is_kept.any():
                return self._layer.read(groups, self._pool, out)
            self._fetch(groups, np.flatnonzero(~is_kept), empty_slots, out)
        copy_between(self._values, slots[is_kept], out, np.flatnonzero(is_kept))
        return out

    def _fetch(self, groups: Groups, positions: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
        """Read the groups at `positions` into `out`, and fill the `slots`, in one pass over the store."""
        wanted = Groups.joined([groups.take(positions), self._groups.take(slots)])
        stored_order = np.argsort(wanted.ends("first"), kind="stable")
        dtype = _dtype_for(self._layer, wanted, self._pool)
        for block in blocks(len(wanted), _BYTES_AT_ONCE // (self._layer.width * dtype.itemsize)):
            chosen = stored_order[block]
            values = np.empty((len(chosen), self._layer.width), dtype)
            self._layer.read(wanted.take(chosen), self._pool, values)
            is_for_out = chosen < len(positions)
            copy_between(values, np.flatnonzero(is_for_out), out, positions[chosen[is_for_out]])
            filled = slots[chosen[~is_for_out] - len(positions)]
            copy_between(values, np.flatnonzero(~is_for_out), self._values, filled)
            self._is_filled[filled] = True


def _budget(on_gpu: bool) -> int:
    """Return the bytes of host memory that one layer's vectors may take. Several layers may be in progress at once."""
    free = free_memory()
    usual = min(MOST_KEPT_BYTES, free // 8)
    return max(usual, min(_MOST_KEPT_BYTES_FOR_GPU, free // 32)) if on_gpu else usual


def _later_subsets(reads: Sequence[LayerReads]) -> list[Subset]:
    """List the analysed store's subsets that follow the first pass. Held-out ones lead, since they are read most."""
    subsets = [subset for job_reads in reads for subset in job_reads.later]
    subsets += [subset for job_reads in reads[1:] for subset in job_reads.first]
    return [subset for subset in subsets if subset.store == 0]


def _wanted_later(reads: Sequence[LayerReads], most_bytes: int) -> dict[str, Groups]:
    """Return, by pooling, the distinct groups of rows that follow the first pass, in the order of their subsets."""
    wanted: dict[str, Groups] = {}
    most_vectors = 2 * most_bytes // (reads[0].reader.width + _INDEX_BYTES)  # of more, not even half can fit
    for subset in _later_subsets(reads):
        for groups, pool in map(_simplified, subset.parts):
            if pool in wanted:
                if len(wanted[pool]) >= most_vectors:
                    continue
                groups = Groups.joined([wanted[pool], groups])
            _, firsts = np.unique(groups.hashes(), return_index=True)
            wanted[pool] = groups.take(np.sort(firsts))
    return wanted


def _simplified(pooling: Pooling) -> Pooling:
    """Reduce `first` and `last` to the rows that they pick, so that both find the same vectors."""
    if pooling.pool in ("first", "last"):
        return Pooling(pooling.rows.needed_for(pooling.pool), "last")
    return pooling


def _dtype_for(layer: Layer, groups: Groups, pool: str) -> np.dtype:
    """Return the narrowest type that holds these vectors exactly."""
    return layer.dtype if only_picks(groups, pool) else np.dtype(np.float32)
