"""Sums the moments of several overlapping training sets, such as those of folds, seeds or tasks, in one pass.

The examples of all the sets are divided into parts, by the first set that lacks them. A part that is mostly in several
sets is summed once. Each of those sets adds that sum, and subtracts the sum of the part's examples that it lacks. With
five folds, each row thus goes into about one Gram matrix instead of four.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.compute.memory import free_memory
from actstore.probes.fitting.problem import Target
from actstore.probes.fitting.statistics.moments import Accumulator, LabelEncoding
from actstore.probes.fitting.statistics.passes import MomentPass, PartialSums, RowSummer, estimate_centre
from actstore.query.reading.features import BLOCK_ROWS, FeatureBlock, Subset, block_rows

MOST_SHARED_BYTES = 3 << 30  # for the sums of the training sets that share a pass


class _Terms(NamedTuple):
    """One training set as a sum, in masks over the examples of all the sets."""

    parts: list[int]  # the shared parts that it adds
    added: np.ndarray  # its examples outside those parts
    removed: np.ndarray  # the examples of those parts that it lacks


def group_passes(passes: Sequence[MomentPass]) -> list[list[int]]:
    """Divide passes over one layer into groups that `sum_together` can take within its memory. Return their indices."""
    most_bytes = min(MOST_SHARED_BYTES, free_memory() // 4)
    groups = []
    open_groups: dict[tuple[str, ...], list[int]] = {}  # by the poolings of an example's vectors
    for index, moment_pass in enumerate(passes):
        poolings = tuple(part.pool for part in moment_pass.subset.parts)
        group = open_groups.get(poolings)
        if group is None or memory_together([passes[member] for member in (*group, index)]) > most_bytes:
            group = []
            groups.append(group)
            open_groups[poolings] = group
        group.append(index)
    return groups


def memory_together(passes: Sequence[MomentPass]) -> int:
    """Estimate the most bytes that `sum_together` holds. A pass brings up to three Gram matrices, and their rows."""
    width = passes[0].features.width(passes[0].subset)
    n_outputs = sum(target.n_outputs for moment_pass in passes for target in moment_pass.targets)
    return 8 * passes[0].features.views * width * (3 * len(passes) * (width + BLOCK_ROWS // 2) + n_outputs)


def sum_together(backend: ArrayBackend, passes: Sequence[MomentPass]) -> Iterator[PartialSums]:
    """Read the rows of all these passes once, and then yield what each one's `sum_rows` would return."""
    features = passes[0].features
    union, positions_by_pass = _union([moment_pass.subset for moment_pass in passes])
    is_member = np.zeros((len(passes), len(union)), bool)
    for members, positions in zip(is_member, positions_by_pass, strict=True):
        members[positions] = True
    parts, terms_by_pass = _plan_terms(is_member)

    origin = estimate_centre(features, union)
    dtype = replace(passes[0], subset=union).product_type(backend)
    scratch = backend.xp.empty((2 * block_rows(backend), len(origin)), dtype)

    def gram_of(mask: np.ndarray) -> _MaskedSum:
        return _MaskedSum(
            backend, mask, Accumulator.empty(backend, origin, features.views if mask.any() else 0), scratch
        )

    part_sums = [gram_of(part) for part in parts]
    corrections = [(gram_of(terms.added), gram_of(terms.removed)) for terms in terms_by_pass]
    # Each set numbers its classes in its own way, so the labels' sums are not shared. They cost little.
    encodings = []
    labels = []
    for moment_pass, positions in zip(passes, positions_by_pass, strict=True):
        for target in moment_pass.targets:
            encodings.append(LabelEncoding(target.kind, target.n_outputs + (target.kind == "class")))
            labels.append(_padded_labels(target, positions, len(union)))
    label_sums = RowSummer(backend, Accumulator.empty(backend, origin, 0, encodings), labels, scratch)

    gram_sums = [*part_sums, *(masked for pair in corrections for masked in pair)]
    norms = np.empty(len(union), np.float32)
    for block in features.blocks(union, backend):
        norms[block.rows] = backend.to_host(block.norms)
        label_sums.add(np.arange(block.rows.start, block.rows.stop), block.values, norms[block.rows])
        for masked in gram_sums:
            masked.add(block, norms)
    part_totals = [masked.finish(norms) for masked in part_sums]
    of_labels = label_sums.finish()

    for moment_pass, positions, terms in zip(passes, positions_by_pass, terms_by_pass, strict=True):
        added, removed = (masked.finish(norms) for masked in corrections.pop(0))
        total = Accumulator.empty(backend, origin, features.views)
        for term in (*(part_totals[part] for part in terms.parts), added):
            if term.count:
                total.merge(term)
        if removed.count:
            total.remove(removed)
        total.encodings = moment_pass.encodings()
        for target in moment_pass.targets:
            total.cross_products.append(of_labels.cross_products.pop(0)[: target.n_outputs])
            total.label_sums.append(of_labels.label_sums.pop(0)[: target.n_outputs])
        yield PartialSums(total, norms[positions])


def _union(subsets: Sequence[Subset]) -> tuple[Subset, list[np.ndarray]]:
    """Return the examples that are in any of the subsets, in stored order, and each subset's positions among them."""
    keys = []
    for subset in subsets:
        hashes = np.zeros(len(subset), np.uint64)
        for part in subset.parts:
            hashes = hashes * np.uint64(1_000_003) + part.rows.needed_for(part.pool).hashes()
        keys.append(hashes + _earlier_copies(hashes))  # a set may have the same rows twice, as a word in two spans
    _, firsts, distinct_of_example = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
    distinct = Subset.joined(subsets).take(firsts)
    stored_order = np.argsort(distinct.parts[0].rows.ends("first"), kind="stable")
    positions = np.argsort(stored_order)[distinct_of_example]
    return distinct.take(stored_order), np.split(positions, np.cumsum([len(subset) for subset in subsets[:-1]]))


def _earlier_copies(values: np.ndarray) -> np.ndarray:
    """Count, for each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.uint64)
    counts[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return counts


def _plan_terms(is_member: np.ndarray) -> tuple[list[np.ndarray], list[_Terms]]:
    """Choose the parts to share, from a `(sets, examples)` mask. Return their masks, and the terms of each set."""
    n_sets = len(is_member)
    first_lacking = np.where(is_member.all(axis=0), n_sets, is_member.argmin(axis=0))
    parts: list[np.ndarray] = []
    terms = [_Terms([], members.copy(), np.zeros_like(members)) for members in is_member]
    for number in range(n_sets + 1):
        part = first_lacking == number
        size = np.count_nonzero(part)
        n_members = np.count_nonzero(is_member[:, part], axis=1)
        rows_if_shared = size + np.minimum(n_members, size - n_members).sum()
        if rows_if_shared >= n_members.sum():
            continue
        for index in np.flatnonzero(2 * n_members > size):
            terms[index].parts.append(len(parts))
            terms[index].added[part] = False
            terms[index].removed[part & ~is_member[index]] = True
        parts.append(part)
    return parts, terms


def _padded_labels(target: Target, positions: np.ndarray, n_examples: int) -> np.ndarray:
    """Give a target's labels to the examples at `positions`. All others get zeros, or a further class of their own."""
    filler = target.n_outputs if target.kind == "class" else 0
    labels = np.full((n_examples, *target.train.shape[1:]), filler, target.train.dtype)
    labels[positions] = target.train
    return labels


class _MaskedSum:
    """Sums the rows that a mask chooses. It gathers a block's worth first, since small products are slow."""

    def __init__(self, backend: ArrayBackend, mask: np.ndarray, accumulator: Accumulator, scratch: Array) -> None:
        self._backend = backend
        self._mask = mask
        self._summer = RowSummer(backend, accumulator, [], scratch)
        self._positions: list[np.ndarray] = []
        self._values: list[Array] = []

    def add(self, block: FeatureBlock, norms: np.ndarray) -> None:
        """Take a block's chosen rows. `norms` has those of all rows so far."""
        rows = np.flatnonzero(self._mask[block.rows])
        if len(rows):
            self._positions.append(block.rows.start + rows)
            self._values.append(block.values[self._backend.xp.asarray(rows)])
        if sum(map(len, self._positions)) >= block_rows(self._backend) * 3 // 4:
            self._flush(norms)

    def finish(self, norms: np.ndarray) -> Accumulator:
        self._flush(norms)
        return self._summer.finish()

    def _flush(self, norms: np.ndarray) -> None:
        if self._positions:
            positions = np.concatenate(self._positions)
            self._summer.add(positions, self._backend.xp.concatenate(self._values), norms[positions])
            self._positions.clear()
            self._values.clear()
