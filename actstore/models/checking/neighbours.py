"""Checks that a text's values stay the same when it shares a row with another (packing), and when it is padded.

In 16 bits, a batch of another shape is summed in another order, which alone can move a vector by several percent.
So two things get a test each. Other texts must not leak into this one: a batch of the same shape rounds alike whatever
else is in it, so that test is exact. And its place in the batch must not matter, as it would if positions were counted
wrongly: that test allows for rounding, and uses the residual stream, where rounding shows least.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from actstore.compute.memory import is_out_of_memory
from actstore.messages import ActstoreError
from actstore.models.checking.components import Values
from actstore.models.identity import relative_errors, rounding_at
from actstore.models.loaded import LoadedModel
from actstore.models.text.batching import PACK_WIDTH, Batch
from actstore.models.text.windows import Window
from actstore.points import Point

_EXACT = rounding_at("float32", 0)  # a relative error below this counts as no change
_NARROWEST_ROW = 8
_LONG_TRIAL_LAYERS = 6  # a model with local attention has some among its first layers
_LONG_TRIAL_TOKENS = 3  # the last ones, which a window would cut off from the first
MOST_TIMES_MEASURED_ROUNDING = 2
_N_NUDGES = 3  # since in such a model, one can move a vector several times as far as the next
_MOST_MOVED_BY_ANOTHER_EXPERT = 0.25  # rounding can send a token to another expert


def points_to_compare(model: LoadedModel, points: Collection[Point]) -> set[Point]:
    """Return these points, and the layers of the residual stream that `NeighbourTrial` needs beside them."""
    deepest = max(layer for _, layer in points)
    if _has_sixteen_bits(model):
        return {*points, *(("resid", layer) for layer in range(deepest + 1))}
    return {*points, ("resid", 1)} if deepest > 1 else set(points)


class NeighbourTrial:
    """Runs one text in batches with others, and compares its values with those that it has alone."""

    def __init__(self, model: LoadedModel, text: Window, others: Sequence[Window], alone: Values) -> None:
        """`text` must be shorter than the first of `others`. `alone` are its values in a batch of its own."""
        self._model = model
        self._text = text
        self._others = others
        self._alone = alone
        self.together: Values = {}  # the values of all the texts in the last batch that ran
        self.changed_values = False  # whether any batch changed the text's values by more than rounding

    def packs(self, longest: Window) -> bool:
        """Tell whether texts may share a row. `longest` is the corpus's longest window."""
        if not pack_widths(self._model):
            return False
        *unpacked, neighbour = self._others
        rows = [[window] for window in unpacked]
        rows.append([neighbour, self._text])
        try:
            if not self._matches_alone(rows):
                return False
            return self._packs_at_length(longest)
        except Exception as error:  # a model that takes no mask of ours says so in its own way
            if is_out_of_memory(error):
                raise
            return False

    def pads(self) -> bool:
        """Tell whether texts may be padded on the right."""
        return self._matches_alone([[window] for window in (*self._others, self._text)])

    def _matches_alone(self, rows: list[list[Window]]) -> bool:
        """Run a batch of these rows, which end with the text, and tell whether the text keeps its values."""
        batch = Batch.of(rows)
        self.together = self._capture(batch)
        values = self._text_values(self.together)
        if all(relative_errors(values[point], alone).max() < _EXACT for point, alone in self._alone.items()):
            return True
        compared = values
        if _has_sixteen_bits(self._model):
            compared = {point: values[point] for point in values if point[0] == "resid"}
        if self._differ_only_by_rounding(self._text, self._alone, compared) and not self._leaks(batch, values):
            return True
        self.changed_values = True
        return False

    def _leaks(self, batch: Batch, values: Values) -> bool:
        """Tell whether the text's values change when every other token of its batch does."""
        architecture = self._model.runner.architecture
        other_ids = np.where(self._text_mask(batch), batch.ids, (batch.ids + 7) % architecture.vocabulary)
        changed = self._text_values(self._capture(replace(batch, ids=other_ids)))
        errors = {point: relative_errors(changed[point], values[point]) for point in values}
        if not (architecture.has_experts and _has_sixteen_bits(self._model)):
            return any(point_errors.max() >= _EXACT for point_errors in errors.values())
        # An expert rounds by how many tokens come to it. In the first layer that differs at all, the text's tokens
        # still go to the same experts, so rounding is slight there. Later, only a large leak can be told from it.
        by_layer = [errors[point] for point in sorted(errors) if point[0] == "resid" and errors[point].any()]
        if not by_layer:
            return False
        if by_layer[0].max() > rounding_at(self._model.compute_dtype, 0):
            return True
        return any(layer_errors[[0, -1]].max() > _MOST_MOVED_BY_ANOTHER_EXPERT for layer_errors in by_layer)

    def _packs_at_length(self, longest: Window) -> bool:
        """Tell whether a text that fills the widest packed row keeps its values there.

        Our mask replaces the model's own, so a sliding window that its config does not name would be ignored. Only a
        long text shows that.
        """
        model = self._model
        neighbour = Window(self._text.ids[:2], np.arange(2))
        ids = longest.ids[: pack_widths(model)[-1] - len(neighbour)]
        depth = min(max(layer for _, layer in self._alone), _LONG_TRIAL_LAYERS)
        if len(ids) <= len(self._others[0]) or depth == 0:
            return True
        text = Window(ids, np.arange(len(ids)))
        point = ("resid", depth)
        alone = model.capture(Batch.of([[text]]), [point])
        packed = model.capture(Batch.of([[neighbour, text]]), [point])
        if self._differ_only_by_rounding(text, alone, {point: packed[point][-_LONG_TRIAL_TOKENS:]}):
            return True
        self.changed_values = True
        return False

    def _differ_only_by_rounding(self, text: Window, alone: Values, batched: Values) -> bool:
        """Tell whether rounding explains how a text's values in a batch differ from those that it has alone.

        `batched` may hold only the text's last tokens.
        """
        model = self._model
        errors = {point: typical_error(values, alone[point][-len(values) :]) for point, values in batched.items()}
        suspicious = [point for point in errors if errors[point] >= rounding_at(model.compute_dtype, point[1])]
        if not suspicious:
            return True
        if not _has_sixteen_bits(model):
            return False
        # Some models magnify rounding far more than is usual, so measure how much this one does.
        for nudge in last_bit_nudges(max(layer for _, layer in suspicious)):
            nudged = model.capture(replace(Batch.of([[text]]), changes=[nudge]), suspicious)
            suspicious = [
                point
                for point in suspicious
                if errors[point] >= MOST_TIMES_MEASURED_ROUNDING * typical_error(nudged[point], alone[point])
            ]
            if not suspicious:
                return True
        return False

    def _capture(self, batch: Batch) -> Values:
        """Run a batch and return its values at the compared points, refusing any whose width has changed."""
        captured = self._model.capture(batch, self._alone)
        for point, values in captured.items():
            if values.shape[1] != self._alone[point].shape[1]:
                raise ActstoreError(f"{point[0]} has no fixed width per token, so it cannot be stored.")
        return captured

    def _text_values(self, captured: Values) -> Values:
        """Return the text's part of a batch's values, which is their last tokens."""
        return {point: values[-len(self._text) :] for point, values in captured.items()}

    @staticmethod
    def _text_mask(batch: Batch) -> np.ndarray:
        """Return a `(rows, length)` mask of where the text lies in a batch: last in the last row."""
        is_text = np.zeros(batch.ids.shape, bool)
        is_text[-1] = batch.segments[-1] == batch.segments[-1].max()
        return is_text


@dataclass(frozen=True)
class _NudgeLastBit:
    """A change that moves each value by about its last bit, as summing in another order can."""

    points: Sequence[Point]
    seed: int

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        """Multiply each value by one plus a seeded random number within its type's epsilon."""
        steps = np.random.default_rng([point[1], self.seed]).uniform(-1, 1, values.shape)
        steps *= torch.finfo(values.dtype).eps
        exact = values.float()
        return (exact * (1 + exact.new_tensor(steps))).to(values.dtype)


def last_bit_nudges(layer: int) -> list[_NudgeLastBit]:
    """Return a few changes that each round the residual stream below a layer in another way."""
    points = [("resid", below) for below in range(layer)]
    return [_NudgeLastBit(points, seed) for seed in range(_N_NUDGES)]


def pack_widths(model: LoadedModel) -> tuple[int, ...]:
    """Return the lengths of the rows that texts may be packed into, rising, or none if this model cannot pack.

    A GPU needs full batches of longer texts too, so it also gets rows of half the model's hidden size. Attention over
    those adds a twelfth to the work.
    """
    runner = model.runner
    architecture = runner.architecture
    widest = min(architecture.max_length, architecture.local_length or np.inf, *architecture.length_switches)
    if not runner.can_pack or widest < _NARROWEST_ROW:
        return ()
    widths = [PACK_WIDTH]
    if runner.device.type != "cpu":
        widths.append(max(PACK_WIDTH, architecture.width // 2))
    return tuple(sorted({int(min(width, widest)) for width in widths}))


def typical_error(values: np.ndarray, reference: np.ndarray) -> float:
    """Return the median token's relative error, since one with massive activations would hide the rest."""
    return float(np.median(relative_errors(values, reference)))


def _has_sixteen_bits(model: LoadedModel) -> bool:
    return model.runner.dtype.itemsize < 4
