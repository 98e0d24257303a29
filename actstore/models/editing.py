"""Edits bound to one model, as changes that its hooks make to a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actstore.messages import ActstoreError
from actstore.models.edits import Edit, filters_of
from actstore.models.structure.architecture import Architecture
from actstore.models.structure.layers import standard_layers
from actstore.models.text.batching import Batch
from actstore.options import format_numbers
from actstore.points import Point


@dataclass(frozen=True)
class BoundEdit:
    edit: Edit
    bit: int | None  # of `Batch.edited`. None is for every token
    dims: np.ndarray | None  # those of its heads

    @property
    def points(self) -> list[Point]:
        return self.edit.points

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        rows = values.float()
        arrays = {name: rows.new_tensor(array) for name, array in self.edit.arrays.items()}
        if self.dims is None:
            changed = self.edit.changed(rows, arrays)
        else:
            changed = rows.clone()
            changed[..., self.dims] = self.edit.changed(rows[..., self.dims], arrays)
        if self.bit is not None:
            changed = changed.where(rows.new_tensor(batch.edited >> self.bit & 1).bool()[..., None], rows)
        return changed.to(values.dtype)


def require_edits_fit(edits: Sequence[Edit], architecture: Architecture, backend: str) -> None:
    """As far as that is known without weights."""
    if edits and backend != "hf":
        raise ActstoreError("Edits need the hf backend: give a model's name, or a transformers model.")
    for edit in edits:
        layers = standard_layers(edit.component, architecture.n_layers)
        if not set(edit.layers) <= set(layers):
            raise ActstoreError(f"Cannot {edit}: this model has its layers {format_numbers(layers)}.")
        if edit.component != "attn":
            _require_width(edit, architecture.width)


def bind(edits: Sequence[Edit], widths: Mapping[str, int], n_heads: int | None) -> list[BoundEdit]:
    filters, bound = filters_of(edits), []
    for edit in edits:
        width, dims = widths[edit.component], None
        if edit.heads is not None:
            if not n_heads or not 0 <= min(edit.heads) <= max(edit.heads) < n_heads:
                raise ActstoreError(f"Cannot {edit}: this model has the heads {format_numbers(range(n_heads or 0))}.")
            dims = np.arange(width).reshape(n_heads, -1)[edit.heads].ravel()
        _require_width(edit, width if dims is None else len(dims))
        bound.append(BoundEdit(edit, filters.index(edit.where) if edit.where else None, dims))
    return bound


def _require_width(edit: Edit, width: int) -> None:
    if edit.width not in (None, width):
        raise ActstoreError(f"Cannot {edit}: its vectors have width {edit.width:,}, but the model's have {width:,}.")
