"""Checks, on a trial input, that each component is what its name says."""

from collections.abc import Collection

import numpy as np
import torch

from actstore.messages import ActstoreError
from actstore.models.backends.runner import BLOCK_OUT, PROJECTED, Runner
from actstore.models.identity import relative_errors, rounding_at
from actstore.models.loaded import LoadedModel
from actstore.points import Point

Values = dict[Point, np.ndarray]


def needed_to_prove(runner: Runner, points: Collection[Point]) -> set[Point]:
    needed = {(PROJECTED, layer) for layer in _projected_layers(runner, points)}
    for layer in _summed_layers(runner, points):
        added = (component for step in runner.steps(layer) for component in step.components)
        needed |= {("resid", layer - 1), (BLOCK_OUT, layer), *((component, layer) for component in added)}
    return needed


def prove(model: LoadedModel, points: Collection[Point], values: Values) -> None:
    """The pieces must rebuild each block, and projecting `attn` must rebuild what attention adds."""
    runner, tolerance = model.runner, rounding_at(model.compute_dtype, 2)
    _check_widths(runner, values)
    kind = runner.architecture.model_type
    for layer in _summed_layers(runner, points):
        stream = values["resid", layer - 1]
        for norm, scale, components in runner.steps(layer):
            stream = scale * (_through(runner, norm, stream) if norm else stream)
            stream = stream + sum(values[component, layer] for component in components)
        if not agree(stream, values[BLOCK_OUT, layer], tolerance):
            raise ActstoreError(
                f"attn_out and mlp_out of this {kind} model do not add up to its residual stream at layer {layer}, "
                "so they and attn are refused. resid is available."
            )
    for layer in _projected_layers(runner, points):
        projection, projected = runner.projection(layer), values["attn", layer]
        for module, scale in projection.path if projection else ():
            projected = scale * _through(runner, module, projected)
        if not agree(projected, values[PROJECTED, layer], tolerance):
            raise ActstoreError(
                f"Projecting attn of this {kind} model does not give what attention adds at layer {layer}, "
                "so attn is refused."
            )


def agree(values: np.ndarray, reference: np.ndarray, tolerance: float) -> bool:
    """By the typical token, since one with massive activations would hide the rest."""
    return bool(np.median(relative_errors(values, reference)) < tolerance)


def _projected_layers(runner: Runner, points: Collection[Point]) -> list[int]:
    return sorted(layer for component, layer in points if component == "attn" and runner.projection(layer))


def _summed_layers(runner: Runner, points: Collection[Point]) -> list[int]:
    added = {layer for component, layer in points if component in ("attn_out", "mlp_out")}
    return sorted({*added, *_projected_layers(runner, points)})


def _through(runner: Runner, module: torch.nn.Module, values: np.ndarray) -> np.ndarray:
    device = next((weight.device for weight in module.parameters() if not weight.is_meta), runner.device)
    with torch.no_grad():
        return module(torch.as_tensor(values[None]).to(device, runner.dtype))[0].float().cpu().numpy()


def _check_widths(runner: Runner, values: Values) -> None:
    expected = dict.fromkeys(("resid", "attn_out", "mlp_out"), runner.architecture.width)
    for (component, layer), captured in values.items():
        if captured.shape[1] != expected.setdefault(component, captured.shape[1]):
            raise ActstoreError(
                f"{component} layer {layer} of this {runner.architecture.model_type} model has width "
                f"{captured.shape[1]}, not {expected[component]}, so it cannot be stored."
            )
