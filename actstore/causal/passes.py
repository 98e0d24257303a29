"""One batch, run plainly and then again under changes. The layers below a change run only in the plain pass."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from actstore.causal.prompts import Line
from actstore.compute.memory import is_out_of_memory
from actstore.groups import blocks
from actstore.models.backends.hooks import HookRunner
from actstore.models.backends.replay import Replay
from actstore.models.backends.runner import HEAD_INPUT
from actstore.models.text.batching import Batch, Change
from actstore.points import Point

_replays: WeakKeyDictionary[HookRunner, bool] = WeakKeyDictionary()


class Reading(NamedTuple):
    """Places in a batch where tokens are predicted."""

    lines: torch.Tensor
    places: np.ndarray
    ids: torch.Tensor
    signs: torch.Tensor


class Passes:
    def __init__(self, runner: HookRunner, batch: Batch, lines: Sequence[Line]) -> None:
        self.runner, self.batch, self.lines = runner, batch, lines
        self._head_input = HEAD_INPUT, runner.architecture.n_layers
        self._replay = Replay(runner.blocks, ())
        numbers, starts = np.unique(batch.tokens, return_index=True)
        self.starts = starts[numbers >= 0]
        self.own, self.answers = self._reading([line.own for line in lines]), self._reading([n.answers for n in lines])

    def plain(
        self, to_be_changed: Collection[Point], kept: Collection[Point] = ()
    ) -> tuple[torch.Tensor, dict[Point, Any]]:
        """The head's input for every place, and the values at `kept`."""
        depths = set(map(_depth_below, to_be_changed)) if to_be_changed and _can_replay(self.runner) else set()
        self._replay = Replay(self.runner.blocks, depths)
        with self._replay.recording():
            values = take(self.runner, self.batch, [*kept, self._head_input])
        return values.pop(self._head_input).flatten(0, 1), values

    def changed(self, changes: Sequence[Change]) -> torch.Tensor:
        with self._replay.skipping(min(_depth_below(point) for change in changes for point in change.points)):
            batch = replace(self.batch, changes=changes)
            return take(self.runner, batch, [self._head_input])[self._head_input].flatten(0, 1)

    def each_changed(self, changes: Sequence[Change], batch_tokens: int) -> Iterator[torch.Tensor]:
        """As `changed` for each alone. Copies of a small batch run together, each under its own change."""
        for depth, alike in groupby(changes, lambda change: min(map(_depth_below, change.points))):
            listed = list(alike)
            for some in blocks(len(listed), batch_tokens // self.batch.ids.size):
                copies = [_OnCopy(change, number, self.batch) for number, change in enumerate(listed[some])]
                with self._replay.skipping(depth, len(copies)):
                    batch = replace(self.batch.repeated(len(copies)), changes=copies)
                    rows = take(self.runner, batch, [self._head_input])[self._head_input]
                yield from rows.flatten(0, 1).chunk(len(copies))

    def logit_diffs(self, rows: torch.Tensor) -> torch.Tensor:
        """`(..., lines)`, from the head's `(..., places, dim)` input at the answers' places."""
        head, answers, flat = self.runner.head, self.answers, rows.flatten(0, -2)
        ids = answers.ids.expand(rows.shape[:-1]).reshape(-1, 1)
        logprobs = [
            head.logits(flat[some]).log_softmax(-1).to(ids.device).gather(1, ids[some]) for some in head.pieces(flat)
        ]
        totals = torch.zeros((*rows.shape[:-2], len(self.lines)), device=ids.device)
        return (
            totals.index_add(-1, answers.lines, torch.cat(logprobs).view(rows.shape[:-1]) * answers.signs)
            if logprobs
            else totals
        )

    def _reading(self, by_line: Sequence[np.ndarray]) -> Reading:
        lines, rows = np.repeat(np.arange(len(by_line)), list(map(len, by_line))), np.concatenate(by_line)
        on_device = (torch.as_tensor(values, device=self.runner.device) for values in (lines, rows[:, 1], rows[:, -1]))
        return Reading(next(on_device), self.starts[lines] + rows[:, 0], *on_device)


@dataclass(frozen=True)
class _OnCopy:
    change: Change
    number: int
    batch: Batch

    @property
    def points(self) -> Sequence[Point]:
        return self.change.points

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        rows = slice(self.number * len(self.batch.ids), (self.number + 1) * len(self.batch.ids))
        return values.slice_scatter(self.change.applied(point, values[rows], self.batch), 0, rows.start, rows.stop)


def take(runner: HookRunner, batch: Batch, points: Collection[Point]) -> dict[Point, torch.Tensor]:
    values: dict[Point, torch.Tensor] = {}
    runner.run_in_any_mode(batch, points, lambda point, tensor: values.__setitem__(point, tensor.clone()))
    return values


def _depth_below(point: Point) -> int:
    """How many blocks a change there leaves as they are."""
    return point[1] if point[0] == "resid" else point[1] - 1


def _can_replay(runner: HookRunner) -> bool:
    """Tried once on a few tokens: a block that hands more than its output to later ones must really run."""
    if runner not in _replays:
        last, n_layers = (HEAD_INPUT, runner.architecture.n_layers), runner.architecture.n_layers
        replay, tried = Replay(runner.blocks, range(n_layers + 1)), {n_layers // 2, max(n_layers - 1, 0)}
        with replay.recording():
            take(runner, runner.small_batch, [last])
        expected = take(runner, runner.small_batch.repeated(2), [last])[last].float()

        tolerance = 1e-4 if runner.dtype == torch.float32 else 0.02

        def holds(at: int) -> bool:
            try:
                with replay.skipping(at, 2):
                    found = take(runner, runner.small_batch.repeated(2), [last])[last]
                return bool((found - expected).norm() <= tolerance * expected.norm())
            except Exception as error:  # each such model fails in its own way
                if is_out_of_memory(error):
                    raise
                return False

        _replays[runner] = all(map(holds, tried))
    return _replays[runner]
