"""Binds the edits of `edits.py` to one model, as changes that its hooks make to a batch during the forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actstore.messages import ActstoreError
from actstore.models.edits import Edit, filters_of
from actstore.models.structure.architecture import Architecture
from actstore.models.structure.layers import expected_layers
from actstore.models.text.batching import Batch
from actstore.options import format_numbers
from actstore.points import STREAM_WIDE, Point, is_path


@dataclass(frozen=True)
class BoundEdit:
    """An edit, with the tokens and the dimensions that it acts on in one model. It is a batch's `Change`."""

    edit: Edit
    bit: int | None  # the bit of `Batch.edited` that marks the tokens that its filter selects; None for every token
    dims: np.ndarray | None  # the dimensions of its heads; None for all

    @property
    def points(self) -> list[Point]:
        return self.edit.points

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        """Return an edited copy of a batch's `(rows, length, width)` values. The edit is computed in float32."""
        original = values.float()
        arrays = {name: original.new_tensor(array) for name, array in self.edit.arrays.items()}
        if self.dims is None:
            changed = self.edit.changed(original, arrays)
        else:
            changed = original.clone()
            changed[..., self.dims] = self.edit.changed(original[..., self.dims], arrays)
        if self.bit is not None:
            is_selected = original.new_tensor((batch.edited >> self.bit) & 1).bool()
            changed = changed.where(is_selected[..., None], original)
        return changed.to(values.dtype)


def require_edits_fit(edits: Sequence[Edit], architecture: Architecture, backend: str) -> None:
    """Refuse edits whose backend, layers or width do not suit a model, as far as its config shows."""
    if edits and backend != "hf":
        raise ActstoreError("Edits need the hf backend: give a model's name, or a transformers model.")
    for edit in edits:
        layers = expected_layers(edit.component, architecture, backend)
        if is_path(edit.component):  # which may come before the first block
            layers = range(architecture.n_layers + 1)
        if not set(edit.layers) <= set(layers):
            raise ActstoreError(f"Cannot {edit}: this model has its layers {format_numbers(layers)}.")
        if edit.component in STREAM_WIDE:
            _require_width(edit, architecture.width)


def bind(edits: Sequence[Edit], widths: Mapping[str, int], n_heads: int | None) -> list[BoundEdit]:
    """Bind edits to a model whose components have these widths, or refuse one whose heads or width do not fit."""
    filters = filters_of(edits)
    bound = []
    for edit in edits:
        width = widths[edit.component]
        dims = None
        if edit.heads is not None:
            if not n_heads or not 0 <= min(edit.heads) <= max(edit.heads) < n_heads:
                raise ActstoreError(f"Cannot {edit}: this model has the heads {format_numbers(range(n_heads or 0))}.")
            dims_by_head = np.arange(width).reshape(n_heads, -1)
            dims = dims_by_head[edit.heads].ravel()
        _require_width(edit, width if dims is None else len(dims))
        bit = filters.index(edit.where) if edit.where else None
        bound.append(BoundEdit(edit, bit, dims))
    return bound


def _require_width(edit: Edit, width: int) -> None:
    if edit.width not in (None, width):
        raise ActstoreError(f"Cannot {edit}: its vectors have width {edit.width:,}, but the model's have {width:,}.")
