"""Checks, on the values of a trial input, that each component is what its name says.

`attn_out` and `mlp_out` must add up to the change in the residual stream, and `attn` must give attention's output when
it is projected. A hook in the wrong place fails these checks, so its values are never stored.
"""

from collections.abc import Collection

import numpy as np
import torch

from actstore.messages import ActstoreError
from actstore.models.backends.runner import BLOCK_OUT, PROJECTED, Runner
from actstore.models.identity import relative_errors, rounding_at
from actstore.models.loaded import LoadedModel
from actstore.points import Point

Values = dict[Point, np.ndarray]  # each `(tokens, width)`


def points_for_checks(runner: Runner, points: Collection[Point]) -> set[Point]:
    """Return the further points whose values `check_components` needs in order to check these."""
    needed = {(PROJECTED, layer) for layer in _projected_layers(runner, points)}
    for layer in _summed_layers(runner, points):
        needed.add(("resid", layer - 1))
        needed.add((BLOCK_OUT, layer))
        for step in runner.steps(layer):
            needed.update((component, layer) for component in step.components)
    return needed


def check_components(model: LoadedModel, points: Collection[Point], values: Values) -> None:
    """Refuse the model unless its values at these points are what their components' names say.

    `values` are those of one input, at `points` and at `points_for_checks`.
    """
    runner = model.runner
    tolerance = rounding_at(model.compute_dtype, 2)
    _check_widths(runner, values)
    for layer in _summed_layers(runner, points):
        _check_sum(runner, layer, values, tolerance)
    for layer in _projected_layers(runner, points):
        _check_projection(runner, layer, values, tolerance)


def _check_sum(runner: Runner, layer: int, values: Values, tolerance: float) -> None:
    """Rebuild a block's output from its input, `attn_out` and `mlp_out`, and refuse the model if that differs."""
    stream = values["resid", layer - 1]
    for norm, scale, components in runner.steps(layer):
        if norm:
            stream = _apply_module(runner, norm, stream)
        stream = scale * stream + sum(values[component, layer] for component in components)
    if not _agree(stream, values[BLOCK_OUT, layer], tolerance):
        model_type = runner.architecture.model_type
        raise ActstoreError(
            f"attn_out and mlp_out of this {model_type} model do not add up to its residual stream at layer {layer}, "
            "so they and attn are refused. resid is available."
        )


def _check_projection(runner: Runner, layer: int, values: Values, tolerance: float) -> None:
    """Pass `attn` through a layer's output projection, and refuse the model unless that is what attention adds."""
    projection = runner.projection(layer)
    projected = values["attn", layer]
    if projection:
        for module, scale in projection.path:
            projected = scale * _apply_module(runner, module, projected)
    if not _agree(projected, values[PROJECTED, layer], tolerance):
        model_type = runner.architecture.model_type
        raise ActstoreError(
            f"Projecting attn of this {model_type} model does not give what attention adds at layer {layer}, "
            "so attn is refused."
        )


def _agree(values: np.ndarray, reference: np.ndarray, tolerance: float) -> bool:
    """Tell whether the median token's relative error is within the tolerance.

    The median is used because a token with massive activations would hide the rest.
    """
    return bool(np.median(relative_errors(values, reference)) < tolerance)


def _projected_layers(runner: Runner, points: Collection[Point]) -> list[int]:
    """Return the layers at which `attn` is among the points, and can be checked by projecting it."""
    return sorted(layer for component, layer in points if component == "attn" and runner.projection(layer))


def _summed_layers(runner: Runner, points: Collection[Point]) -> list[int]:
    """Return the layers whose block must be rebuilt from its parts in order to check these points."""
    added = {layer for component, layer in points if component in ("attn_out", "mlp_out")}
    return sorted({*added, *_projected_layers(runner, points)})


def _apply_module(runner: Runner, module: torch.nn.Module, values: np.ndarray) -> np.ndarray:
    """Apply one of the model's modules to `(tokens, width)` values, on its device and in the model's type."""
    device = next((weight.device for weight in module.parameters() if not weight.is_meta), runner.device)
    with torch.no_grad():
        return module(torch.as_tensor(values[None]).to(device, runner.dtype))[0].float().cpu().numpy()


def _check_widths(runner: Runner, values: Values) -> None:
    """Refuse a component whose width varies by layer, or that should have the model's width and does not."""
    expected = dict.fromkeys(("resid", "attn_out", "mlp_out"), runner.architecture.width)
    for (component, layer), captured in values.items():
        expected.setdefault(component, captured.shape[1])
        if captured.shape[1] != expected[component]:
            raise ActstoreError(
                f"{component} layer {layer} of this {runner.architecture.model_type} model has width "
                f"{captured.shape[1]}, not {expected[component]}, so it cannot be stored."
            )
