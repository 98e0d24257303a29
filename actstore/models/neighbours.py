"""Tries whether a text's values stay the same when it shares a row with another, and when it is padded."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from actstore.compute.memory import is_out_of_memory
from actstore.messages import ActstoreError
from actstore.models.identity import relative_errors, rounding_at
from actstore.models.loaded import LoadedModel
from actstore.models.proofs import Values, agree
from actstore.models.text.batching import PACK_WIDTH, Batch
from actstore.models.text.windows import Window

_EXACT = rounding_at("float32", 0)
_NARROWEST_ROW = 8
_LONG_TRIAL_LAYERS = 6  # a model with local attention has some among its first layers


class NeighbourTrial:
    """`text` is shorter than the first of `others`, and `alone` are its values."""

    def __init__(self, model: LoadedModel, text: Window, others: Sequence[Window], alone: Values) -> None:
        self._model, self._text, self._others, self._alone = model, text, others, alone
        self.together: Values = {}  # of the last batch that ran
        self.changed_values = False

    def packs(self, longest: Window) -> bool:
        """`longest` is the corpus's longest window."""
        if not pack_widths(self._model):
            return False
        *apart, neighbour = self._others
        try:
            if not self._is_as_alone([*([window] for window in apart), [neighbour, self._text]]):
                return False
            return self._packs_at_length(longest)
        except Exception as error:  # a model that takes no mask of ours says so in its own way
            if is_out_of_memory(error):
                raise
            return False

    def pads(self) -> bool:
        return self._is_as_alone([[window] for window in (*self._others, self._text)])

    def _is_as_alone(self, rows: list[list[Window]]) -> bool:
        batch, model = Batch.of(rows), self._model
        values = self._text_in(batch)
        errors = {point: relative_errors(values[point], alone) for point, alone in self._alone.items()}
        if all(of_point.max() < _EXACT for of_point in errors.values()):
            return True
        tolerances = {point: rounding_at(model.compute_dtype, point[1]) for point in errors}
        holds = all(np.median(errors[point]) < tolerances[point] for point in errors)
        if holds and model.runner.architecture.has_experts:  # experts round by how many tokens come to them
            holds = all(errors[point][[0, -1]].max() < 4 * tolerances[point] for point in errors)
        elif holds:
            # Rounding could hide a small leak. A batch of the same shape rounds alike, whatever else is in it.
            other_ids = np.where(
                self._is_text(batch), batch.ids, (batch.ids + 7) % model.runner.architecture.vocabulary
            )
            changed = self._text_in(replace(batch, ids=other_ids))
            holds = all(relative_errors(changed[point], values[point]).max() < _EXACT for point in errors)
        self.changed_values |= not holds
        return holds

    def _packs_at_length(self, longest: Window) -> bool:
        """Our mask replaces the model's own, so any window that its config does not name would go unheeded."""
        model, neighbour = self._model, Window(self._text.ids[:2], np.arange(2))
        ids = longest.ids[: pack_widths(model)[-1] - len(neighbour)]
        depth = min(max(layer for _, layer in self._alone), _LONG_TRIAL_LAYERS)
        if len(ids) <= len(self._others[0]) or not depth:
            return True
        text, point = Window(ids, np.arange(len(ids))), ("resid", depth)
        alone, packed = (model.capture(Batch.of([row]), [point])[point] for row in ([text], [neighbour, text]))
        holds = agree(packed[-3:], alone[-3:], rounding_at(model.compute_dtype, depth))
        self.changed_values |= not holds
        return holds

    def _text_in(self, batch: Batch) -> Values:
        self.together = self._model.capture(batch, self._alone)
        for point, values in self.together.items():
            if values.shape[1] != self._alone[point].shape[1]:
                raise ActstoreError(f"{point[0]} has no fixed width per token, so it cannot be stored.")
        return {point: values[-len(self._text) :] for point, values in self.together.items()}

    @staticmethod
    def _is_text(batch: Batch) -> np.ndarray:
        """It comes last in the last row."""
        is_text = np.zeros(batch.ids.shape, bool)
        is_text[-1] = batch.segments[-1] == batch.segments[-1].max()
        return is_text


def pack_widths(model: LoadedModel) -> tuple[int, ...]:
    """A GPU needs full batches of longer texts too. Rows of half the model's width add a twelfth to the work."""
    runner, architecture = model.runner, model.runner.architecture
    widest = min(architecture.max_length, architecture.local_length or np.inf, *architecture.length_switches)
    if not runner.can_pack or widest < _NARROWEST_ROW:
        return ()
    wanted = [PACK_WIDTH] if runner.device.type == "cpu" else [PACK_WIDTH, max(PACK_WIDTH, architecture.width // 2)]
    return tuple(sorted({int(min(width, widest)) for width in wanted}))
