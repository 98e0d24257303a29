"""One batch, run plainly and then again under changes. The layers below a change run only in the plain pass."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from actstore.causal.prompts import Line
from actstore.compute.memory import is_out_of_memory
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

    def logit_diffs(self, rows: torch.Tensor) -> torch.Tensor:
        """For each line, from the head's input at the answers' places."""
        head, answers = self.runner.head, self.answers
        totals = torch.zeros(len(self.lines), device=answers.ids.device)
        for piece in head.pieces(rows):
            logprobs = head.logits(rows[piece]).log_softmax(-1).to(totals.device)
            signed = logprobs.gather(1, answers.ids[piece, None])[:, 0] * answers.signs[piece]
            totals = totals.index_add(0, answers.lines[piece], signed)
        return totals

    def _reading(self, by_line: Sequence[np.ndarray]) -> Reading:
        lines, rows = np.repeat(np.arange(len(by_line)), list(map(len, by_line))), np.concatenate(by_line)
        on_device = (torch.as_tensor(values, device=self.runner.device) for values in (lines, rows[:, 1], rows[:, -1]))
        return Reading(next(on_device), self.starts[lines] + rows[:, 0], *on_device)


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
            expected = take(runner, runner.small_batch, [last])[last].float()

        def holds(at: int) -> bool:
            try:
                with replay.skipping(at):
                    return bool(
                        (take(runner, runner.small_batch, [last])[last] - expected).norm() <= 1e-4 * expected.norm()
                    )
            except Exception as error:  # each such model fails in its own way
                if is_out_of_memory(error):
                    raise
                return False

        _replays[runner] = all(map(holds, tried))
    return _replays[runner]
