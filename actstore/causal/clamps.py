"""Defines `Clamp`, the edit that bounds the value along a direction, or the strength of an autoencoder's feature."""

from __future__ import annotations

import copy
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from actstore.messages import ActstoreError
from actstore.models.autoencoders.hook_names import place_of
from actstore.models.edits.base import Edit, as_vector
from actstore.models.edits.directions import random_basis
from actstore.options import Numbers, parse_numbers
from actstore.points import STREAM_WIDE
from actstore.spellings import singular_or_plural

if TYPE_CHECKING:
    from actstore.models.autoencoders.libraries import Autoencoder


class Clamp(Edit):
    """Holds the activations' value along a direction between `low` and `high`. Either bound may be left out.

    The direction is a vector or a saved probe, and is scaled to length 1. Equal bounds set the value. With `feature`,
    give an autoencoder in its place, as for `encode`. The value is then that feature's strength.
    """

    kind = "clamp"
    _autoencoder: Autoencoder | None = None

    @singular_or_plural
    def __init__(
        self,
        direction: Any,
        layer: Numbers | None = None,
        low: float | None = None,
        high: float | None = None,
        *,
        feature: int | None = None,
        component: str | None = None,
        where: str | None = None,
        name: str | None = None,
    ) -> None:
        bounds = _checked_bounds(low, high)
        if feature is None:
            if isinstance(direction, str | os.PathLike) or hasattr(direction, "W_dec"):
                raise ActstoreError("To clamp an autoencoder, say which `feature`.")
            super().__init__(direction, layer, component, where, name)
            self.options = bounds
            unit = _unit_vector(getattr(direction, "direction", direction))
            self.arrays = {"read": unit, "write": unit}
            return

        autoencoder = _load(direction)
        feature, *others = parse_numbers("features", feature)
        if others:
            raise ActstoreError("A Clamp takes one feature. For several, put a Clamp of each in a Together.")
        step = autoencoder.decoder_step(feature)
        layer, component = _place_of(autoencoder, layer, component)
        super().__init__(None, layer, component, where, name or f"clamp feature {feature}")
        if autoencoder.training.head is not None:
            self.heads = [autoencoder.training.head]
        self._autoencoder = autoencoder
        self.options = {**bounds, "feature": feature, "digest": autoencoder.digest, "location": autoencoder.location}
        self.arrays = {"write": step}

    def changed(self, rows: Any, arrays: dict[str, Any]) -> Any:
        """Move each row along `write` by as much as its value is out of bounds."""
        values = rows @ arrays["read"] if self._autoencoder is None else self._strengths(self._autoencoder, rows)
        excess = values - values.clamp(self.options["low"], self.options["high"])
        return rows - excess[..., None] * arrays["write"]

    def control(self, random: np.random.Generator, width: int) -> Edit:
        """Return an edit that moves the same tokens just as far, but along a random direction."""
        length = 1 if self._autoencoder is None else np.linalg.norm(self.arrays["write"])
        return self._with_arrays(write=length * random_basis(random, 1, width)[0])

    def _strengths(self, autoencoder: Autoencoder, rows: Any) -> Any:
        """Return the feature's strength for each of `(..., dim)` values."""
        self._autoencoder = autoencoder.on(str(rows.device))  # kept, so that it is copied to a GPU only once
        if autoencoder.training.is_centred and self.component in STREAM_WIDE:
            rows = rows - rows.mean(dim=-1, keepdim=True)
        strengths = self._autoencoder.strengths_of(self.options["feature"], rows.flatten(0, -2))
        return strengths.reshape(rows.shape[:-1])

    def _require_savable(self) -> None:
        if "feature" in self.options and self.options["location"] is None:
            raise ActstoreError("A saved Clamp names its autoencoder's folder. Save that, and give Clamp the folder.")

    def _finish_loading(self) -> None:
        if "feature" not in self.options:
            return
        self._autoencoder = _load(self.options["location"])
        if self._autoencoder.digest != self.options["digest"]:
            raise ActstoreError(f"{self.options['location']} is no longer the autoencoder that this edit clamps.")


def _load(sae: Any) -> Autoencoder:
    from actstore.models.autoencoders.loading import load_autoencoder  # not before now, since it imports PyTorch

    # A loaded one is copied, so that further training cannot change an edit behind its digest.
    return load_autoencoder(copy.deepcopy(sae))


def _place_of(autoencoder: Autoencoder, layer: Numbers | None, component: str | None) -> tuple[Any, str | None]:
    """Return the layer and the component to edit: any that are given, and otherwise those of the autoencoder's hook."""
    hook_name = autoencoder.training.hook_name
    if not hook_name or (layer is not None and component):
        return layer, component
    place = place_of(hook_name, None)
    if place.needs_transformer_lens and not component:
        raise ActstoreError(f"Only TransformerLens has {hook_name}. Give the `component` that is the same.")
    return place.layer if layer is None else layer, component or place.components[0]


def _checked_bounds(low: Any, high: Any) -> dict[str, float | None]:
    """Return a clamp's bounds by name, with None for one that is left out or infinite."""
    try:
        lowest = -np.inf if low is None else float(low)
        highest = np.inf if high is None else float(high)
    except (TypeError, ValueError) as error:
        raise ActstoreError(f"A clamp's bounds must be numbers, not {low!r} and {high!r}.") from error
    if not lowest <= highest or not (np.isfinite(lowest) or np.isfinite(highest)):
        raise ActstoreError("A Clamp needs `low`, `high` or both, and `low` cannot be above `high`.")
    return {"low": lowest if np.isfinite(lowest) else None, "high": highest if np.isfinite(highest) else None}


def _unit_vector(values: Any) -> np.ndarray:
    vector = as_vector(values).astype(np.float64)
    if not vector.any():
        raise ActstoreError("A direction to clamp is all zeros.")
    return (vector / np.linalg.norm(vector)).astype(np.float32)
