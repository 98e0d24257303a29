"""Cuts a model's partitions into stretches. A worker takes one whole, and runs each of its texts once.

The cuts, and the batches between them, depend neither on the workers nor on what is already stored. So a resumed
extraction rounds exactly as one that was never cut short.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from actstore.groups import Groups
from actstore.models.running.gathering import RowRequest
from actstore.models.text.batching import cut_into_buckets
from actstore.models.text.windows import Window, Windows
from actstore.points import Point
from actstore.store.activations.inventory import partitions_of

_MOST_RERUN = 0.08  # a text on both sides of a cut is run twice, so no cut may add more than this share
_ENOUGH_BATCHES = 8  # for a stretch's last batch, which is not full, to cost little
# A GPU's batches are so large that a small corpus would be only a few such stretches, and leave workers idle.
_WANTED_STRETCHES = 16
_FEWEST_TOKENS = 16_000


@dataclass(frozen=True)
class PartitionGroup:
    parcels: list[RowRequest]  # a missing partition each
    lots: list[list[Window]]
    lookahead: int


class PartitionGroups:
    """Of one segment, whose `rows` start at `first_row`. A parcel is numbered by its first row."""

    def __init__(
        self,
        missing: Mapping[int, list[Point]],
        rows: Groups,
        partition_rows: int,
        windows: Windows,
        batch_tokens: int,
        first_row: int = 0,
    ) -> None:
        self._missing, self._rows, self._partition_rows, self._windows = missing, rows, partition_rows, windows
        self._first_row = first_row
        partitions = partitions_of(range(first_row, first_row + len(rows)), partition_rows)
        needed = {partition: np.unique(windows.supplying(self._rows_of(partition).members)) for partition in partitions}
        # Looking further ahead than a partition would keep more than two of them open.
        all_tokens = self._tokens_in(np.unique(np.concatenate([*needed.values()])))
        self._lookahead = all_tokens * partition_rows // len(rows)
        enough_tokens = min(_ENOUGH_BATCHES * batch_tokens, max(all_tokens // _WANTED_STRETCHES, _FEWEST_TOKENS))
        self._work: list[tuple[list[int], list[np.ndarray]]] = []
        for together in self._cut(needed, enough_tokens):
            if lacking := [partition for partition in together if partition in missing]:
                numbers = np.unique(np.concatenate([needed[partition] for partition in together]))
                is_wanted = np.isin(numbers, np.concatenate([needed[partition] for partition in lacking]))
                lots = cut_into_buckets(windows.lengths[numbers].tolist(), batch_tokens, self._lookahead)
                self._work.append((lacking, [numbers[lot] for lot in lots if is_wanted[lot].any()]))
        self.n_tokens = sum(self._tokens_in(lot) for _, lots in self._work for lot in lots)

    def __iter__(self) -> Iterator[PartitionGroup]:
        for partitions, lots in self._work:
            parcels = [RowRequest(self._start_of(n), self._missing[n], self._rows_of(n)) for n in partitions]
            windows = [[self._windows.window(number) for number in lot.tolist()] for lot in lots]
            yield PartitionGroup(parcels, windows, self._lookahead)

    def _cut(self, needed: dict[int, np.ndarray], enough_tokens: int) -> list[list[int]]:
        """`needed` are each partition's windows."""
        stretches: list[list[int]] = [[]]
        is_taken = np.zeros(len(self._windows.lengths), bool)
        tokens = 0  # that the last stretch is the first to run
        for partition, numbers in needed.items():
            if tokens >= enough_tokens and self._tokens_in(numbers[is_taken[numbers]]) <= _MOST_RERUN * tokens:
                stretches.append([])
                tokens = 0
            stretches[-1].append(partition)
            tokens += self._tokens_in(numbers[~is_taken[numbers]])
            is_taken[numbers] = True
        return stretches

    def _tokens_in(self, windows: np.ndarray) -> int:
        return int(self._windows.lengths[windows].sum())

    def _rows_of(self, partition: int) -> Groups:
        stop = min((partition + 1) * self._partition_rows - self._first_row, len(self._rows))
        return self._rows.take(np.arange(self._start_of(partition) - self._first_row, stop))

    def _start_of(self, partition: int) -> int:
        return max(partition * self._partition_rows, self._first_row)


def in_turns(stretches: Iterable[PartitionGroup], partition_rows: int) -> list[list[PartitionGroup]]:
    """Those of one turn can run at once. One that goes on in the partition where another ends must wait for it."""
    turns: list[list[PartitionGroup]] = []
    last_partition, turn = -1, 0
    for stretch in stretches:
        turn = turn + 1 if stretch.parcels[0].number // partition_rows == last_partition else 0
        if turn == len(turns):
            turns.append([])
        turns[turn].append(stretch)
        last_partition = stretch.parcels[-1].number // partition_rows
    return turns
