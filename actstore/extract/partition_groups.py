"""Cuts a model's partitions into groups. A worker extracts a whole group, and runs each of its texts only once.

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

_MAX_RERUN_SHARE = 0.08  # a text on both sides of a cut is run twice, so no cut may add more than this share
_ENOUGH_BATCHES = 8  # for a group's last batch, which is not full, to cost little
# A GPU's batches are so large that a small corpus would be only a few such groups, and leave workers idle.
_TARGET_GROUPS = 16
_MIN_TOKENS = 16_000


@dataclass(frozen=True)
class PartitionGroup:
    """Consecutive partitions that one worker extracts together."""

    requests: list[RowRequest]  # one for each partition that lacks something, numbered by its first row
    buckets: list[list[Window]]  # the windows to run. Only windows of the same bucket share a batch
    lookahead: int  # in tokens: how far windows may be taken out of order, to fill batches


class PartitionGroups:
    """The partition groups of one segment that still have something to extract. Iterate over it to get them.

    Args:
        missing: For each partition that is not complete, the points that it lacks.
        rows: The tokens that make each of the segment's rows.
        partition_rows: The number of rows in a full partition.
        windows: The segment's windows.
        batch_tokens: The size of a batch.
        first_row: The number, among all the model's rows, of the segment's first row.
    """

    def __init__(
        self,
        missing: Mapping[int, list[Point]],
        rows: Groups,
        partition_rows: int,
        windows: Windows,
        batch_tokens: int,
        first_row: int = 0,
    ) -> None:
        self._missing = missing
        self._rows = rows
        self._partition_rows = partition_rows
        self._windows = windows
        self._first_row = first_row

        windows_by_partition = {}
        for partition in partitions_of(range(first_row, first_row + len(rows)), partition_rows):
            tokens = self._rows_of(partition).members
            windows_by_partition[partition] = np.unique(windows.supplying(tokens))
        all_tokens = self._count_tokens(np.unique(np.concatenate(list(windows_by_partition.values()))))
        # Looking further ahead than a partition would keep more than two of them open.
        self._lookahead = all_tokens * partition_rows // len(rows)
        enough_tokens = min(_ENOUGH_BATCHES * batch_tokens, max(all_tokens // _TARGET_GROUPS, _MIN_TOKENS))

        # For each group with work to do: its incomplete partitions, and the window numbers of each bucket to run.
        self._groups: list[tuple[list[int], list[np.ndarray]]] = []
        self.n_tokens = 0  # that all these groups run through the model
        for partitions in self._cut(windows_by_partition, enough_tokens):
            incomplete = [partition for partition in partitions if partition in missing]
            if not incomplete:
                continue
            # Buckets are cut from all the group's windows, so that they do not depend on what is stored.
            all_windows = np.unique(np.concatenate([windows_by_partition[partition] for partition in partitions]))
            needed_windows = np.concatenate([windows_by_partition[partition] for partition in incomplete])
            is_needed = np.isin(all_windows, needed_windows)
            slices = cut_into_buckets(windows.lengths[all_windows].tolist(), batch_tokens, self._lookahead)
            buckets = [all_windows[bucket] for bucket in slices if is_needed[bucket].any()]
            self._groups.append((incomplete, buckets))
            self.n_tokens += sum(self._count_tokens(bucket) for bucket in buckets)

    def __iter__(self) -> Iterator[PartitionGroup]:
        for partitions, buckets in self._groups:
            requests = [
                RowRequest(self._first_row_of(partition), self._missing[partition], self._rows_of(partition))
                for partition in partitions
            ]
            window_buckets = []
            for bucket in buckets:
                window_buckets.append([self._windows.window(number) for number in bucket.tolist()])
            yield PartitionGroup(requests, window_buckets, self._lookahead)

    def _cut(self, windows_by_partition: dict[int, np.ndarray], enough_tokens: int) -> list[list[int]]:
        """Return the partition numbers of each group, given the window numbers that each partition needs.

        A new group starts once the current one has `enough_tokens`, at the first partition that shares few enough
        tokens with the earlier ones. Those shared tokens are run twice.
        """
        groups: list[list[int]] = [[]]
        is_taken = np.zeros(len(self._windows.lengths), bool)  # whether an earlier partition needs each window
        group_tokens = 0  # that the current group is the first to run
        for partition, numbers in windows_by_partition.items():
            shared_tokens = self._count_tokens(numbers[is_taken[numbers]])
            if group_tokens >= enough_tokens and shared_tokens <= _MAX_RERUN_SHARE * group_tokens:
                groups.append([])
                group_tokens = 0
            groups[-1].append(partition)
            group_tokens += self._count_tokens(numbers[~is_taken[numbers]])
            is_taken[numbers] = True
        return groups

    def _count_tokens(self, window_numbers: np.ndarray) -> int:
        return int(self._windows.lengths[window_numbers].sum())

    def _rows_of(self, partition: int) -> Groups:
        """Return the tokens of each row that this segment has in a partition."""
        start = self._first_row_of(partition) - self._first_row
        stop = min((partition + 1) * self._partition_rows - self._first_row, len(self._rows))
        return self._rows.take(np.arange(start, stop))

    def _first_row_of(self, partition: int) -> int:
        """Return the number, among all the model's rows, of the first row that this segment has in a partition."""
        return max(partition * self._partition_rows, self._first_row)


def split_into_phases(groups: Iterable[PartitionGroup], partition_rows: int) -> list[list[PartitionGroup]]:
    """Sort groups into phases that run one after another. The groups of one phase can run at the same time.

    A segment can start in the middle of a partition, and a partition's rows must be written in order. So a group that
    starts in the partition where the previous one ends goes into the phase after it. All others go into the first.
    """
    phases: list[list[PartitionGroup]] = []
    phase = 0
    previous_last_partition = -1
    for group in groups:
        first_partition = group.requests[0].number // partition_rows
        if first_partition == previous_last_partition:
            phase += 1
        else:
            phase = 0
        if phase == len(phases):
            phases.append([])
        phases[phase].append(group)
        previous_last_partition = group.requests[-1].number // partition_rows
    return phases
