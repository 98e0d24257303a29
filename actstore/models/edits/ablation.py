"""`Ablate`, the edit that sets a component, some heads or some neurons to zero or to their mean."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from actstore.messages import ActstoreError
from actstore.models.edits.base import Alternatives, Edit, FittedOn, as_vector
from actstore.options import Numbers, format_numbers, parse_numbers
from actstore.points import are_head_names, parse_head_names
from actstore.spellings import singular_or_plural


class Ablate(Edit):
    """Sets a component, some `heads` of `attn`, or some `neurons` of `mlp_hidden` to zero or to a `mean`.

    `heads` and `neurons` are numbers that hold at every `layer`, or a dictionary of numbers by layer. Heads can also be
    named as in papers, such as `["9.6", "10.0"]`. `mean` is a store that has the component, a selection from one, or a
    vector that is as wide as the component or as what is ablated.
    """

    kind = "ablate"

    @singular_or_plural
    def __init__(
        self,
        layer: Numbers | None = None,
        component: str = "attn",
        *,
        heads: Any = None,
        neurons: Any = None,
        mean: Any = None,
        where: str | None = None,
        name: str | None = None,
    ) -> None:
        if heads is not None and component != "attn":
            raise ActstoreError(f"{component} has no heads. Ablate them in the component attn.")
        if neurons is not None and component == "attn":
            component = "mlp_hidden"
        if heads is not None and neurons is not None:
            raise ActstoreError("An Ablate takes heads or neurons. For both, put two of them in a Together.")
        kind = "heads" if neurons is None else "neurons"
        chosen = heads if neurons is None else neurons
        if are_head_names(heads):
            chosen = parse_head_names(heads)
        is_by_layer = isinstance(chosen, Mapping)
        if is_by_layer:
            chosen = {at: numbers for key, numbers in chosen.items() for at in parse_numbers("layers", key)}
        if is_by_layer and layer is not None:
            raise ActstoreError(f"These {kind} name their own layers, so leave out `layer`.")
        super().__init__(None, list(chosen) if is_by_layer else layer, component, where, name)

        if self.layers[0] < 0 and (is_by_layer or hasattr(mean, "models") or hasattr(mean, "dims")):
            raise ActstoreError(f"With a stored mean, or {kind} by layer, count the layers from the start.")
        if is_by_layer:
            self._parts = tuple(self._at_layer(at, kind, parse_numbers(kind, chosen[at])) for at in self.layers)
        elif chosen is not None:
            setattr(self, kind, parse_numbers(kind, chosen))
        if mean is not None:
            self._take_mean(mean, kind)
        self.name = name or self._default_name()

    def _take_mean(self, mean: Any, kind: str) -> None:
        """Give each layer its mean. That takes a part for each layer, unless one vector serves them all."""
        if isinstance(mean, str | os.PathLike):
            raise ActstoreError("Open the store that has the mean, as in mean=open_store(path).")
        is_store = hasattr(mean, "models")
        if not is_store and not hasattr(mean, "dims"):
            for edit in (self, *self.parts):
                edit.arrays = {"mean": as_vector(mean)}
            return
        if is_store:
            self.source = _model_of(mean, self.component)
            unit = self.source.extraction["unit"]
            where = "not special" if unit == "subword" else None
            mean = mean.select(self.source.model, self.component, self.layers, unit=unit, where=where)
        parts = self._parts or tuple(self._at_layer(layer, kind, getattr(self, kind)) for layer in self.layers)
        _require_mean_of(mean, self.component)
        for part in parts:
            _require_heads_of(mean, part.heads)
            part.source = self.source
            part.arrays = {"mean": _mean_at(mean, part.layers[0])}
        self._parts = parts

    def _default_name(self) -> str:
        if self.heads:
            return f"ablate head {format_numbers(self.heads)}"
        if self.head_names:
            return f"ablate {self.head_names}"
        n_neurons = sum(len(part.neurons or ()) * len(part.layers) for part in self.parts)
        return f"ablate {n_neurons:,} neurons" if n_neurons else self.kind

    def changed(self, rows: Any, arrays: dict[str, Any]) -> Any:
        """Return the mean, or else zeros, in the shape of the rows."""
        return rows.new_zeros(rows.shape) + arrays.get("mean", 0)

    def _control_among(self, random: np.random.Generator, others: Alternatives) -> Edit | None:
        """Return the ablation of as many other heads or neurons, drawn from the same layers.

        There is none if a whole component is ablated, if too few others are left, or if their mean is not known.
        """
        kind = "heads" if self.heads is not None else "neurons"
        ablated = getattr(self, kind)
        if ablated is None or self.width not in (None, others.widths[self.component]):
            return None
        parts = []
        for layer in self.layers:
            drawn = others.draw(random, (self.component, layer), kind, len(ablated))
            if drawn is None:
                return None
            parts.append(self._at_layer(layer, kind, drawn))
        return self.with_parts(parts)

    def _at_layer(self, layer: int, kind: str, numbers: list[int] | None) -> Ablate:
        """Return a copy that acts at one layer, on these `heads` or `neurons`."""
        part = copy.copy(self)
        part.layers = [layer]
        setattr(part, kind, numbers)
        return part


def _model_of(store: Any, component: str) -> FittedOn:
    """Return the record of the one model in a store that has this component."""
    models = {label: model for label, model in store.info()["models"].items() if component in model["components"]}
    if len(models) != 1:
        raise ActstoreError(
            f"The store has {component} of {len(models)} models, and a mean needs one. Extract it with --components "
            f"{component}, or give a selection such as mean=store.select(model, {component!r}, unit='subword')."
        )
    ((label, model),) = models.items()
    place = {"model": label, "step": model["step"], "component": component, "head": "", "layer": 0}
    return FittedOn.of({**place, "task": "", "seed": 0, "origin": model["provenance"], "recipe": model["recipe"]})


def _require_mean_of(selection: Any, component: str) -> None:
    """Refuse a selection of another component, or whose rows are on another scale than a token's."""
    selected = selection.attrs.get("component", component)
    if selected != component:
        raise ActstoreError(f"The mean is a selection of {selected}, and {component} is ablated. Select that.")
    pool = selection.attrs.get("pool")
    if pool in ("sum", "max"):
        raise ActstoreError(f"Rows that are pooled by {pool} do not give a token's mean. Use --unit subword.")


def _require_heads_of(selection: Any, heads: list[int] | None) -> None:
    """Refuse a selection of heads unless they are the ablated ones in their order, or all from 0 on."""
    if "head" not in selection.coords:
        return
    selected = list(dict.fromkeys(np.ravel(selection["head"].values).tolist()))
    may_be_all = selected == list(range(len(selected))) and set(heads or ()) <= set(selected)
    if selected != heads and not (may_be_all and len(selected) > len(heads or ())):
        raise ActstoreError(f"The mean is of the heads {selected}, not {heads or 'all'}. Select it without `heads`.")


def _mean_at(values: Any, layer: int) -> np.ndarray:
    """Return the mean of a selection's rows at one layer."""
    if "layer" in values.coords and layer not in np.ravel(values["layer"].values):
        raise ActstoreError(f"The mean is a selection without layer {layer}.")
    if "layer" in values.dims:
        values = values.sel(layer=layer)
    if "token" in values.dims:
        values = values.astype(np.float64).mean("token")
    return as_vector(values.values)
