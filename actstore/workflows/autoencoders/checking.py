"""Measures how well an autoencoder reconstructs a stored layer, so that a wrong layer, BOS or scaling is noticed."""

from typing import Any

import numpy as np

from actstore.messages import ActstoreError, notify
from actstore.models.autoencoders.hook_names import place_of
from actstore.points import Point
from actstore.query.sources.base import StoreSource
from actstore.query.store import Store
from actstore.store.activations.plan import ModelPlan
from actstore.workflows.autoencoders.inputs import Encoder, input_place

_SAMPLED_ROWS = 16384
_LEAST_USUAL_VARIANCE_EXPLAINED = 0.5


def warn_of_other_settings(source: StoreSource, plan: ModelPlan, point: Point, encoder: Encoder) -> None:
    """Tell the user where the stored rows differ from those that the autoencoder says it was trained on."""
    training = encoder.autoencoder.training
    if training.hook_name and not _is_own_point(plan, point, encoder):
        notify(f"Warning: the autoencoder was trained on {training.hook_name}, not on {point[0]} layer {point[1]}.")
    if encoder.centres:
        notify("Each vector's own mean is subtracted first, as TransformerLens had done for the autoencoder.")
    if training.lacks_scaling:
        notify("Warning: the autoencoder's inputs were rescaled in training, and it was saved without that scale.")
    if plan.recipe.backend == "array":
        return
    tokens = source.read_table(plan.table_path("tokens", 0), plan.segments[0].tables["tokens"], ["special", "position"])
    if training.has_bos and len(tokens) and not tokens["special"].iloc[0]:
        notify(
            f"Warning: the autoencoder was trained on texts that begin with a BOS, and {plan.label} has none. "
            "Extract it with --bos under another --name."
        )
    if training.context_tokens and (tokens["position"] >= training.context_tokens).any():
        notify(
            f"Some texts are longer than the {training.context_tokens:,} tokens that the autoencoder was trained on."
        )


def measure_fit(source: StoreSource, plan: ModelPlan, point: Point, encoder: Encoder) -> dict[str, Any]:
    """Report and return `variance_explained` and `active_features` on a random sample of rows that are not special.

    The first is None if what the autoencoder predicts is not stored.
    """
    autoencoder = encoder.autoencoder
    target = _target_point(plan, point, encoder)
    points = list(dict.fromkeys([point, target or point]))
    row_bytes = 4 * sum(plan.components[component].width for component, _ in points)
    n_extracted = source.manifest().first_texts[len(plan.segments)]
    where = f"text < {n_extracted}" if len(plan.segments) < len(source.manifest().segments) else None
    batches = Store(source).batches(
        plan.label, points=points, where=where, batch_size=_SAMPLED_ROWS, buffer_bytes=_SAMPLED_ROWS * row_bytes
    )
    sample = batches[0]
    inputs = encoder.inputs(sample[point])
    active = autoencoder.features(inputs).nnz / len(inputs)
    measured = f"{plan.label}'s {point[0]} layer {point[1]}, over {len(inputs):,} tokens"
    if target is None:
        notify(f"On {measured}, {active:.1f} features are active.")
        return {"variance_explained": None, "active_features": active}

    expected = Encoder(autoencoder, target[0]).inputs(sample[target]) if autoencoder.is_transcoder else inputs
    predicted = autoencoder.reconstruct(inputs)
    if predicted.shape != expected.shape:
        raise ActstoreError(
            f"This transcoder predicts vectors of width {predicted.shape[1]:,}, "
            f"and those of {plan.label}'s {target[0]} have {expected.shape[1]:,}."
        )
    total = expected.var(axis=0, dtype=np.float64).sum() * len(expected)
    explained = float(1 - np.square(predicted - expected).sum(dtype=np.float64) / total) if total else None
    if explained is not None:
        notify(f"On {measured}, the variance explained is {explained:.1%}, and {active:.1f} features are active.")
        if explained < _LEAST_USUAL_VARIANCE_EXPLAINED:
            notify("Warning: that is little variance explained. Check the model, the layer, --bos and any scaling.")
    return {"variance_explained": explained, "active_features": active}


def _is_own_point(plan: ModelPlan, point: Point, encoder: Encoder) -> bool:
    """Tell whether a point is the one that the hook name stands for. A name that cannot be placed may stand for any."""
    try:
        place = input_place(plan, encoder.autoencoder)
    except ActstoreError:
        return True
    return point == (place.stored_in(plan.components), place.layer)


def _target_point(plan: ModelPlan, point: Point, encoder: Encoder) -> Point | None:
    """Return the stored point that the autoencoder predicts. If there is none, tell the user why, and return None."""
    autoencoder = encoder.autoencoder
    if not autoencoder.has_decoder:
        notify("The variance explained is not known, since the autoencoder was loaded without its decoder.")
        return None
    if not autoencoder.is_transcoder:
        return point
    hook_name = autoencoder.training.target_hook_name
    if not hook_name:
        notify("The variance explained is not known, since the transcoder does not say what it predicts.")
        return None
    place = place_of(hook_name, plan.provenance.model_type)
    component = place.stored_in(plan.components)
    if component is None:
        notify(f"To measure the variance explained, store the transcoder's target: `actstore extract {place.flags}`.")
        return None
    return component, place.layer
