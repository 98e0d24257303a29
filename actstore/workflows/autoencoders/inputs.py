"""Chooses the stored layer that an autoencoder is applied to, and refuses one that it was not made for."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from actstore.groups import BLENDING_POOLS
from actstore.messages import ActstoreError
from actstore.models.autoencoders.hook_names import Place, place_of
from actstore.models.autoencoders.libraries import Autoencoder
from actstore.models.finding.names import default_label, hub_id, is_untrained
from actstore.options import counted_from_start
from actstore.points import STREAM_WIDE, Point
from actstore.query.selecting.selection import choose_layers, choose_models
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan


@dataclass(frozen=True)
class Encoder:
    """An autoencoder as it is applied to the rows of one component, whether they are stored or newly computed."""

    autoencoder: Autoencoder
    component: str

    @property
    def centres(self) -> bool:
        """Tell whether each row's own mean is subtracted, as it was when the autoencoder was trained."""
        return self.autoencoder.training.is_centred and self.component in STREAM_WIDE

    def inputs(self, rows: np.ndarray) -> np.ndarray:
        """Turn `(rows, width)` values of the component into the autoencoder's inputs."""
        width = self.autoencoder.input_width
        head = self.autoencoder.training.head
        if head is not None:
            rows = rows[:, head * width : (head + 1) * width]
        rows = rows.astype(np.float32, copy=False)
        return rows - rows.mean(axis=1, keepdims=True) if self.centres else rows

    def features(self, rows: np.ndarray) -> sparse.csr_array:
        """Encode `(rows, width)` values of the component. A row of NaN, a word without a token, gets no features."""
        is_missing = np.isnan(rows[:, 0])
        if not is_missing.any():
            return self.autoencoder.features(self.inputs(rows))
        features = self.autoencoder.features(self.inputs(np.where(is_missing[:, None], 0, rows)))
        features.data[np.repeat(is_missing, np.diff(features.indptr))] = 0
        features.eliminate_zeros()
        return features


def choose_model(source: StoreSource, autoencoder: Autoencoder, model: str | None, any_model: bool) -> ModelPlan:
    """Return the stored model to encode: the one that is named, or else the only one that the autoencoder suits."""
    plans = choose_models(source, model)
    if model is None:
        plans = [plan for plan in plans if not plan.provenance.autoencoder] or plans
    names = autoencoder.training.model_names
    suitable = [plan for plan in plans if any_model or _may_be_named(plan, names)]
    if not suitable:
        raise ActstoreError(
            f"This autoencoder was trained on {names[0]}, not on {' or '.join(plan.label for plan in plans)}. "
            "If that is the same model, or a fine-tuned version of it, add --any-model."
        )
    if len(suitable) > 1:
        raise ActstoreError(f"Choose a model with --model: {', '.join(plan.label for plan in suitable)}.")
    (plan,) = suitable
    if plan.recipe.pool in BLENDING_POOLS:
        raise ActstoreError(
            f"{plan.label} was pooled by {plan.recipe.pool}, and an autoencoder reads single tokens. "
            "Extract it with --unit subword under another --name. Its features can then be pooled."
        )
    return plan


def choose_point(plan: ModelPlan, autoencoder: Autoencoder, component: str | None, layer: int | None) -> Point:
    """Return the component and layer to encode: any that are given, and otherwise those of the autoencoder's hook."""
    if layer is not None:
        (layer,) = counted_from_start([layer], max(stored.last_layer for stored in plan.components.values()))
    if autoencoder.training.hook_name and (component is None or layer is None):
        place = input_place(plan, autoencoder)
        place = place._replace(layer=place.layer if layer is None else layer)
        layer = place.layer
        component = component or _stored_component(plan, place, autoencoder.training.hook_name)
    elif layer is None:
        points = [(name, number) for name, stored in plan.components.items() for number in stored.layers]
        points = [point for point in points if component in (None, point[0])]
        if len(points) != 1:
            raise ActstoreError("This autoencoder does not say what it reads. Give --layer, and any --component.")
        component, layer = points[0]
    component = component or "resid"
    choose_layers(plan, component, [layer])  # which refuses one that is not stored
    _require_width(plan, autoencoder, component)
    return component, layer


def input_place(plan: ModelPlan, autoencoder: Autoencoder) -> Place:
    """Return the place that an autoencoder's hook name stands for. A transcoder of a module reads its input."""
    hook_name = autoencoder.training.hook_name or ""
    is_input = autoencoder.is_transcoder and autoencoder.library == "sparsify"
    return place_of(hook_name, plan.provenance.model_type, is_input=is_input)


def _stored_component(plan: ModelPlan, place: Place, hook_name: str) -> str:
    """Return the component under which a place is stored, or refuse with the command that would store it."""
    component = place.stored_in(plan.components)
    if component is None:
        raise ActstoreError(
            f"This autoencoder reads {hook_name}, which is {place.components[0]} layer {place.layer}, and {plan.label} "
            f"does not have that stored. Add it with `actstore extract {place.flags}`, or give --component."
        )
    is_last = place.layer == plan.components[component].last_layer
    if component == "resid" and is_last and plan.recipe.final_norm:
        raise ActstoreError(
            f"This autoencoder reads {hook_name}, which comes before the final norm, and {plan.label} was extracted "
            "with --final-norm. Extract it without, under another --name."
        )
    return component


def _require_width(plan: ModelPlan, autoencoder: Autoencoder, component: str) -> None:
    """Refuse a component whose vectors, or whose heads for an autoencoder of one head, have another width."""
    stored = plan.components[component]
    head = autoencoder.training.head
    width = stored.width
    if head is not None:
        if stored.heads is None or head >= stored.heads:
            raise ActstoreError(f"This autoencoder reads head {head}, which {plan.label}'s {component} does not have.")
        width //= stored.heads
    if width != autoencoder.input_width:
        raise ActstoreError(
            f"This autoencoder reads vectors of width {autoencoder.input_width:,}, "
            f"and those of {plan.label}'s {component} have {width:,}."
        )


def _may_be_named(plan: ModelPlan, names: tuple[str, ...]) -> bool:
    """Tell whether a stored model may be the one with these names. That is so if either side has no name."""
    origin = plan.provenance
    if not names or not origin.model:
        return True
    if origin.adapter or is_untrained(plan.label) or origin.random_init:
        return False
    theirs = {default_label(spelling) for name in names for spelling in (name, hub_id(name))}
    return not theirs.isdisjoint([default_label(origin.model), plan.label.partition("@")[0]])
