"""Forward passes over one batch: first a plain one, and then one for each edit or patch.

The blocks below a change give the same output every time. So the plain pass records that output, and the later passes
replay it in place of running those blocks. Every pass stops at the input of the model's output head, and returns that
as `(tokens, dim)`, where `tokens` runs over the flattened batch, padding included.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from actstore.causal.inputs import ModelInput
from actstore.compute.memory import is_out_of_memory
from actstore.groups import blocks
from actstore.models.backends.hooks import HookRunner
from actstore.models.backends.replay import Replay
from actstore.models.backends.runner import HEAD_INPUT
from actstore.models.text.batching import Batch, Change, ChangeToRows
from actstore.points import Point


class TargetTokens(NamedTuple):
    """Tokens whose predictions are measured, for a whole batch. Each field has an entry for each such token."""

    inputs: torch.Tensor  # the index of the model input that it belongs to
    positions: np.ndarray  # where it is predicted, in the flattened batch
    ids: torch.Tensor
    signs: torch.Tensor  # its sign in `logit_diff`; meaningless for `text_targets`


class BatchPasses:
    """Runs the passes over one batch. Call `plain` before any pass with changes."""

    def __init__(self, runner: HookRunner, batch: Batch, inputs: Sequence[ModelInput]) -> None:
        """Take a batch whose `tokens` give each token's index in `inputs`, or -1 for padding."""
        self.runner = runner
        self.batch = batch
        self.inputs = inputs
        self._replay = Replay(runner.blocks, ())
        input_numbers, first_positions = np.unique(batch.tokens, return_index=True)
        self.starts = first_positions[input_numbers >= 0]  # where each input begins in the flattened batch
        self.text_targets = self._locate([model_input.text_targets for model_input in inputs])
        self.answer_targets = self._locate([model_input.answer_targets for model_input in inputs])

    def plain(
        self, to_be_changed: Collection[Point], to_capture: Collection[Point] = ()
    ) -> tuple[torch.Tensor, dict[Point, Any]]:
        """Run the batch unchanged. Return the head's input, and the `(rows, length, dim)` values at `to_capture`.

        `to_be_changed` are the points that later passes will change. The blocks below them are recorded for replay.
        """
        depths = set()
        if to_be_changed and _can_replay(self.runner):
            depths = {_blocks_below(point) for point in to_be_changed}
        self._replay = Replay(self.runner.blocks, depths)
        head_point = _head_point(self.runner)
        with self._replay.recording():
            values = _capture(self.runner, self.batch, [*to_capture, head_point])
        head_input = values.pop(head_point).flatten(0, 1)
        return head_input, values

    def changed(self, change: Change) -> torch.Tensor:
        """Run the batch under a change, and return the head's input."""
        with self._replay.skipping(_unchanged_blocks(change)):
            return run_to_head(self.runner, replace(self.batch, changes=[change]))

    def each_changed(self, changes: Sequence[Change], batch_tokens: int) -> Iterator[torch.Tensor]:
        """Yield what `changed` would return for each change, in order.

        Copies of a small batch run together, up to `batch_tokens` tokens, each copy under its own change.
        """
        rows = np.arange(len(self.batch.ids))
        most_copies = batch_tokens // self.batch.ids.size
        for depth, group in groupby(changes, _unchanged_blocks):
            at_depth = list(group)
            for block in blocks(len(at_depth), most_copies):
                copies = [ChangeToRows(change, copy * len(rows) + rows) for copy, change in enumerate(at_depth[block])]
                with self._replay.skipping(depth, len(copies)):
                    head_input = run_to_head(self.runner, replace(self.batch.repeated(len(copies)), changes=copies))
                yield from head_input.chunk(len(copies))

    def logit_diffs(self, head_input: torch.Tensor) -> torch.Tensor:
        """Return each input's `logit_diff`: the signed sum of the log-probabilities of its answers' tokens.

        `head_input` is `(..., answer tokens, dim)`, taken at `answer_targets.positions`. The result is `(..., inputs)`.
        """
        head = self.runner.head
        targets = self.answer_targets
        vectors = head_input.flatten(0, -2)
        ids = targets.ids.expand(head_input.shape[:-1]).reshape(-1, 1)
        logprobs = []
        for block in head.pieces(vectors):
            all_logprobs = head.logits(vectors[block]).log_softmax(-1).to(ids.device)
            logprobs.append(all_logprobs.gather(1, ids[block]))
            del all_logprobs  # so that only one block's are in memory at a time
        totals = torch.zeros((*head_input.shape[:-2], len(self.inputs)), device=ids.device)
        if not logprobs:  # the prompts have no answers
            return totals
        signed = torch.cat(logprobs).view(head_input.shape[:-1]) * targets.signs
        return totals.index_add(-1, targets.inputs, signed)

    def _locate(self, targets_by_input: Sequence[np.ndarray]) -> TargetTokens:
        """Join the inputs' targets, which are rows of a position, an id and any sign, and find them in the batch."""
        device = self.runner.device
        inputs = np.repeat(np.arange(len(targets_by_input)), [len(targets) for targets in targets_by_input])
        targets = np.concatenate(targets_by_input)
        return TargetTokens(
            inputs=torch.as_tensor(inputs, device=device),
            positions=self.starts[inputs] + targets[:, 0],
            ids=torch.as_tensor(targets[:, 1], device=device),
            signs=torch.as_tensor(targets[:, -1], device=device),
        )


def run_to_head(runner: HookRunner, batch: Batch) -> torch.Tensor:
    """Run a batch under any changes that it has, and return the head's `(tokens, dim)` input."""
    point = _head_point(runner)
    return _capture(runner, batch, [point])[point].flatten(0, 1)


def _head_point(runner: HookRunner) -> Point:
    return HEAD_INPUT, runner.architecture.n_layers


def _capture(runner: HookRunner, batch: Batch, points: Collection[Point]) -> dict[Point, torch.Tensor]:
    """Run a batch, with gradients if the caller has them on, and return a copy of its values at these points."""
    values: dict[Point, torch.Tensor] = {}

    def keep(point: Point, tensor: torch.Tensor) -> None:
        values[point] = tensor.clone()

    runner.run_in_any_mode(batch, points, keep)
    return values


def _blocks_below(point: Point) -> int:
    """Count the blocks that finish before this point. `resid` n is block n's output, and other points lie inside it."""
    component, layer = point
    return layer if component == "resid" else max(layer - 1, 0)


def _unchanged_blocks(change: Change) -> int:
    """Count the blocks that finish before the lowest point of a change."""
    return min(_blocks_below(point) for point in change.points)


def _can_replay(runner: HookRunner) -> bool:
    """Tell whether this model's blocks can be replayed. It is tested only once."""
    return runner.proved("replay", lambda: _test_replay(runner))


def _test_replay(runner: HookRunner) -> bool:
    """Check on a few tokens that replay gives the model's true output, both halfway and before the last block.

    It does not in a model whose blocks pass more than their output to later blocks.
    """
    n_layers = runner.architecture.n_layers
    replay = Replay(runner.blocks, range(n_layers + 1))
    with replay.recording():
        run_to_head(runner, runner.small_batch)
    expected = run_to_head(runner, runner.small_batch.repeated(2)).float()
    tolerance = 1e-4 if runner.dtype == torch.float32 else 0.02

    def matches_when_skipping(depth: int) -> bool:
        try:
            with replay.skipping(depth, 2):
                replayed = run_to_head(runner, runner.small_batch.repeated(2))
            return bool((replayed - expected).norm() <= tolerance * expected.norm())
        except Exception as error:  # each such model fails in its own way
            if is_out_of_memory(error):
                raise
            return False

    return all(matches_when_skipping(depth) for depth in {n_layers // 2, max(n_layers - 1, 0)})
