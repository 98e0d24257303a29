"""Outlines a component from a model without weights, so that it can be costed, or refused, before any are loaded."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from actstore.models.structure.architecture import Architecture
from actstore.models.structure.paths import ModuleSide, find_below, find_in_model, outermost_lists, unknown_path

_NEURONS = re.compile(r"(mlp\.hook_(pre|pre_linear|post)|(^|\.)(act|act_fn|intermediate))(\.output)?$")


@dataclass(frozen=True)
class ComponentOutline:
    """What a component is likely to be. Only the trial can tell for sure."""

    layers: range
    width: int
    is_in_head: bool = False  # it lies outside the part of the model that is usually loaded and run


def outline_component(
    model: Any, base: torch.nn.Module, architecture: Architecture, component: str, *, must_be_module: bool
) -> ComponentOutline:
    """Outline `mlp_hidden`, a module path or a hook name. `base` is the part of `model` that is run.

    With `must_be_module`, refuse a name that is neither `mlp_hidden` nor a module's path.
    """
    lists = list(outermost_lists(base))
    stacks = [blocks for blocks in lists if len(blocks) == architecture.n_layers] or lists
    blocks = [block for stack in stacks for block in stack]
    every_layer = range(1, architecture.n_layers + 1)
    if component == "mlp_hidden":
        return ComponentOutline(every_layer, _count_neurons(blocks, architecture))

    single = find_in_model(model, base, component)
    place = single or next(filter(None, (find_below(block, component) for block in blocks)), None)
    if place is None and must_be_module:
        raise unknown_path(component, model, blocks)
    width = _width_at(place) if place else None
    if width is None:
        width = _count_neurons(blocks, architecture) if _NEURONS.search(component) else architecture.width
    if single is None:
        return ComponentOutline(every_layer, width)

    # Modules are nearly always declared in the order in which they run.
    modules = list(base.modules())
    is_in_head = single.module not in modules
    earlier = modules if is_in_head else modules[: modules.index(single.module) + 1]
    layer = min(len(set(earlier) & set(blocks)), architecture.n_layers)
    return ComponentOutline(range(layer, layer + 1), width, is_in_head)


def _count_neurons(blocks: list[torch.nn.Module], architecture: Architecture) -> int:
    """Return the most inputs of any linear layer, outside attention, whose output is as wide as the model."""
    modules = [module for block in blocks for module in block.modules()]
    attentions = [module for module in modules if type(module).__name__.endswith("Attention")]
    in_attention = {module for attention in attentions for module in attention.modules()}
    shapes = [_linear_widths(module) for module in modules if module not in in_attention]
    widths = [shape[0] for shape in shapes if shape and shape[1] == architecture.width]
    return max(widths, default=architecture.width)


def _width_at(place: ModuleSide) -> int | None:
    """Return the width at a module's input or output, or None unless it is a linear layer."""
    widths = _linear_widths(place.module)
    if widths is None:
        return None
    inputs, outputs = widths
    return inputs if place.side == "input" else outputs


def _linear_widths(module: Any) -> tuple[int, int] | None:
    """Return the input and output widths of a linear layer, or None for any other module."""
    if hasattr(module, "nf"):  # GPT-2's transposed layer
        return module.nx, module.nf
    return (module.in_features, module.out_features) if hasattr(module, "in_features") else None
