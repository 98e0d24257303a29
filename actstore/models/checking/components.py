"""Checks, on the values of a trial input, that each component is what its name says.

`attn_out` and `mlp_out` must add up to the change in the residual stream. `attn` and `mlp_hidden` must give the outputs
of attention and the MLP when they are projected. `resid_mid` must be what the MLP reads, and other logits in `router`
must change what the experts add. A hook in the wrong place fails these checks, so its values are never stored.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from actstore.messages import ActstoreError
from actstore.models.backends.runner import BLOCK_OUT, MID_READ, PROJECTED, Runner
from actstore.models.identity import relative_errors, rounding_at
from actstore.models.loaded import LoadedModel
from actstore.models.text.batching import Batch
from actstore.points import STREAM_WIDE, Point

Values = dict[Point, np.ndarray]  # each `(tokens, width)`
_RANDOM_LOGIT_SPREAD = 3.0


def points_for_checks(runner: Runner, points: Collection[Point]) -> set[Point]:
    """Return the further points whose values `check_components` needs in order to check these."""
    needed = {(PROJECTED[component], layer) for component, layer in _projected_points(runner, points)}
    if runner.has_mid_reader():
        needed.update((MID_READ, layer) for layer in _layers_of("resid_mid", points))
    for layer in _summed_layers(runner, points):
        needed.add(("resid", layer - 1))
        needed.add((BLOCK_OUT, layer))
        for step in runner.steps(layer):
            needed.update((component, layer) for component in step.components)
    return needed


def check_components(model: LoadedModel, points: Collection[Point], batch: Batch, values: Values) -> None:
    """Refuse the model unless its values at these points are what their components' names say.

    `values` are those of `batch`, which is one text, at `points` and at `points_for_checks`.
    """
    runner = model.runner
    tolerance = rounding_at(model.compute_dtype, 2)
    _check_widths(runner, values)
    for layer in _summed_layers(runner, points):
        _check_sum(runner, layer, values, tolerance)
    for point in _projected_points(runner, points):
        _check_projection(runner, point, values, tolerance)
    for layer in _layers_of("resid_mid", points):
        _check_middle(runner, layer, values, tolerance)
    _check_routers(model, _layers_of("router", points), batch, values, tolerance)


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
            "so the components within its blocks are refused. resid is available."
        )


def _check_projection(runner: Runner, point: Point, values: Values, tolerance: float) -> None:
    """Pass `attn` or `mlp_hidden` through its output projection, and refuse the model unless that is what is added."""
    component, layer = point
    projection = runner.projection(layer, component)
    projected = values[point]
    if projection:
        for module, scale in projection.path:
            projected = scale * _apply_module(runner, module, projected)
    if not _agree(projected, values[PROJECTED[component], layer], tolerance):
        model_type = runner.architecture.model_type
        raise ActstoreError(
            f"Projecting {component} of this {model_type} model does not give {PROJECTED[component]} at layer {layer}, "
            f"so {component} is refused."
        )


def _check_middle(runner: Runner, layer: int, values: Values, tolerance: float) -> None:
    """Refuse `resid_mid` unless it is what the MLP's side of the block reads, or else what it adds `mlp_out` to."""
    if runner.has_mid_reader():
        expected = values[MID_READ, layer]
    else:
        expected = values["resid", layer - 1] + values["attn_out", layer]
        norm = next((step.norm for step in runner.steps(layer) if "mlp_out" in step.components), None)
        if norm:
            expected = _apply_module(runner, norm, expected)
    if not _agree(values["resid_mid", layer], expected, tolerance):
        model_type = runner.architecture.model_type
        raise ActstoreError(
            f"resid_mid of this {model_type} model is not what its MLP reads at layer {layer}, so it is refused."
        )


def _check_routers(model: LoadedModel, layers: Sequence[int], batch: Batch, values: Values, tolerance: float) -> None:
    """Run the batch with random logits in these layers' routers, and refuse `router` unless each `mlp_out` changes."""
    if not layers:
        return
    # Each block gets the input that it had before, so that one pass tries every router by itself.
    replacements = {("resid", layer - 1): values["resid", layer - 1] for layer in layers}
    for layer in layers:
        random = np.random.default_rng(layer)
        replacements["router", layer] = random.normal(0, _RANDOM_LOGIT_SPREAD, values["router", layer].shape)
    points = [("mlp_out", layer) for layer in layers]
    rerouted = model.capture(replace(batch, changes=[_Replace(replacements)]), points)
    for point in points:
        if _agree(rerouted[point], values[point], tolerance):
            model_type = model.runner.architecture.model_type
            raise ActstoreError(
                f"Changing router of this {model_type} model does not change what its experts add at layer {point[1]}, "
                "so router is refused."
            )


@dataclass(frozen=True)
class _Replace:
    """A change that puts other values at some points, in a batch of one text."""

    replacements: Values

    @property
    def points(self) -> Sequence[Point]:
        return list(self.replacements)

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        return values.new_tensor(self.replacements[point]).reshape(values.shape)


def _agree(values: np.ndarray, reference: np.ndarray, tolerance: float) -> bool:
    """Tell whether the median token's relative error is within the tolerance.

    The median is used because a token with massive activations would hide the rest.
    """
    return bool(np.median(relative_errors(values, reference)) < tolerance)


def _layers_of(component: str, points: Collection[Point]) -> list[int]:
    """Return the layers at which a component is among the points."""
    return sorted(layer for name, layer in points if name == component)


def _projected_points(runner: Runner, points: Collection[Point]) -> list[Point]:
    """Return the points of `attn` and `mlp_hidden` that can be checked by projecting them."""
    return sorted((name, layer) for name, layer in points if name in PROJECTED and runner.projection(layer, name))


def _summed_layers(runner: Runner, points: Collection[Point]) -> list[int]:
    """Return the layers whose block must be rebuilt from its parts in order to check these points."""
    layers = {layer for component, layer in points if component in ("attn_out", "mlp_out", "resid_mid", "router")}
    layers.update(layer for _, layer in _projected_points(runner, points))
    return sorted(layers)


def _apply_module(runner: Runner, module: torch.nn.Module, values: np.ndarray) -> np.ndarray:
    """Apply one of the model's modules to `(tokens, width)` values, on its device and in the model's type."""
    device = next((weight.device for weight in module.parameters() if not weight.is_meta), runner.device)
    with torch.no_grad():
        return module(torch.as_tensor(values[None]).to(device, runner.dtype))[0].float().cpu().numpy()


def _check_widths(runner: Runner, values: Values) -> None:
    """Refuse a component whose width varies by layer, or that should have the model's width and does not."""
    expected = dict.fromkeys(STREAM_WIDE, runner.architecture.width)
    for (component, layer), captured in values.items():
        expected.setdefault(component, captured.shape[1])
        if captured.shape[1] != expected[component]:
            raise ActstoreError(
                f"{component} layer {layer} of this {runner.architecture.model_type} model has width "
                f"{captured.shape[1]}, not {expected[component]}, so it cannot be stored."
            )
