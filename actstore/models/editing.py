"""Binds edits to one model, as changes that its hooks make to a batch during the forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actstore.messages import ActstoreError
from actstore.models.edits import Edit, filters_of, parts_of
from actstore.models.edits.base import control_of
from actstore.models.structure.architecture import Architecture
from actstore.models.structure.layers import expected_layers
from actstore.models.text.batching import Batch
from actstore.options import format_numbers
from actstore.points import STREAM_WIDE, Point, head_name, is_path


@dataclass(frozen=True)
class _BoundPart:
    """A simple edit, with the tokens and the dimensions that it acts on."""

    edit: Edit
    arrays: Mapping[str, np.ndarray]  # the edit's, as wide as `dims`
    bit: int | None  # the bit of `Batch.edited` that marks the tokens that its filter selects; None for every token
    dims: np.ndarray | None  # the dimensions of its heads or neurons; None for all

    def applied(self, values: Any, batch: Batch) -> Any:
        """Return an edited copy of a batch's `(rows, length, width)` float32 values."""
        arrays = {name: values.new_tensor(array) for name, array in self.arrays.items()}
        if self.dims is None:
            changed = self.edit.changed(values, arrays)
        else:
            changed = values.clone()
            changed[..., self.dims] = self.edit.changed(values[..., self.dims], arrays)
        if self.bit is None:
            return changed
        is_selected = values.new_tensor((batch.edited >> self.bit) & 1).bool()
        return changed.where(is_selected[..., None], values)


class _Binding(NamedTuple):
    """What edits are bound to: a model's shape, and the filters whose bits its batches have."""

    widths: Mapping[str, int]  # by component
    n_heads: int | None
    filters: Sequence[str]


class BoundEdit:
    """An edit that fits one model. It is a batch's `Change`."""

    def __init__(self, edit: Edit, binding: _Binding) -> None:
        self.edit = edit
        self._binding = binding
        self._parts_at: dict[Point, list[_BoundPart]] = {}
        for part in edit.parts:
            bound = _bind_part(part, binding)
            for point in part.points:
                self._parts_at.setdefault(point, []).append(bound)

    @property
    def points(self) -> list[Point]:
        return list(self._parts_at)

    @property
    def changes_nothing(self) -> bool:
        return not any(part.strength for part in self.edit.parts)

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        """Return an edited copy of a batch's `(rows, length, width)` values. The edit is computed in float32."""
        changed = values.float()
        for part in self._parts_at[point]:
            changed = part.applied(changed, batch)
        return changed.to(values.dtype)

    def control(self, random: np.random.Generator) -> "BoundEdit | None":
        """Return the same edit along random directions, or on other heads or neurons. Some edits have none."""
        control = control_of(self.edit, random, self._binding.widths, self._binding.n_heads)
        return BoundEdit(control, self._binding) if control else None


def fitting_edits(edits: Sequence[Edit], architecture: Architecture, backend: str) -> list[Edit]:
    """Return the edits with their layers counted from a model's start.

    Refuse any whose backend, layers, heads or width do not suit the model, as far as its config shows.
    """
    edits = [edit.in_model_of(architecture.n_layers) for edit in edits]
    if edits and backend != "hf":
        raise ActstoreError("Edits need the hf backend: give a model's name, or a transformers model.")
    for edit in parts_of(edits):
        layers = expected_layers(edit.component, architecture, backend)
        if is_path(edit.component):  # which may come before the first block
            layers = range(architecture.n_layers + 1)
        if edit.heads and architecture.heads:
            _require_heads(edit, architecture.heads, layers)
        if not set(edit.layers) <= set(layers):
            raise ActstoreError(f"Cannot {edit}: this model has its layers {format_numbers(layers)}.")
        if edit.component in STREAM_WIDE and edit.neurons is None:
            _require_width(edit, architecture.width)
    return edits


def bind(edits: Sequence[Edit], widths: Mapping[str, int], n_heads: int | None) -> list[BoundEdit]:
    """Bind edits to a model whose components have these widths, or refuse one whose heads or width do not fit."""
    binding = _Binding(widths, n_heads, filters_of(edits))
    return [BoundEdit(edit, binding) for edit in edits]


def _bind_part(edit: Edit, binding: _Binding) -> _BoundPart:
    """Find the dimensions and the filter's bit of a simple edit."""
    width = binding.widths[edit.component]
    dims = None
    if edit.heads is not None:
        _require_heads(edit, binding.n_heads or 0, edit.layers)
        dims_by_head = np.arange(width).reshape(binding.n_heads or 0, -1)
        dims = dims_by_head[edit.heads].ravel()
    elif edit.neurons is not None:
        if not 0 <= min(edit.neurons) <= max(edit.neurons) < width:
            raise ActstoreError(f"Cannot {edit}: this model has the neurons {format_numbers(range(width))} there.")
        dims = np.array(edit.neurons)

    arrays = edit.arrays
    if dims is not None and edit.kind == "ablate" and edit.width == width:
        arrays = {"mean": edit.arrays["mean"][dims]}  # it has the mean of the whole component
    else:
        _require_width(edit, width if dims is None else len(dims))
    bit = binding.filters.index(edit.where) if edit.where else None
    return _BoundPart(edit, arrays, bit, dims)


def _require_heads(edit: Edit, n_heads: int, layers: Sequence[int]) -> None:
    """Refuse an edit of a head that a model with these attention layers lacks."""
    for layer in edit.layers:
        for head in edit.heads or ():
            if layer not in layers or not 0 <= head < n_heads:
                raise ActstoreError(
                    f"Cannot {edit}: there is no head {head_name(layer, head)}, which is our layer {layer}, "
                    f"head {head}. This model has the heads {format_numbers(range(n_heads))}."
                )


def _require_width(edit: Edit, width: int) -> None:
    if edit.width not in (None, width):
        raise ActstoreError(f"Cannot {edit}: its vectors have width {edit.width:,}, but the model's have {width:,}.")
