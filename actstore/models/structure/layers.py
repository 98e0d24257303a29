"""Which layers each component has, and which of them are wanted."""

import re
from collections.abc import Collection, Mapping

from actstore.messages import ActstoreError, unknown_choice
from actstore.models.structure.architecture import Architecture
from actstore.options import Numbers, format_numbers, parse_numbers
from actstore.points import COMPONENTS, OUTPUTS, Point


def standard_layers(component: str, n_layers: int) -> range:
    return range(0 if component == "resid" else 1, n_layers + 1)


def output_layers(architecture: Architecture) -> range:
    return range(architecture.n_layers, architecture.n_layers + 1)


def expected_layers(component: str, architecture: Architecture, backend: str) -> range:
    """Exact for the standard components; for a backend's own, a guess until the model is loaded."""
    if component in OUTPUTS:
        if backend != "hf" or not architecture.causal:
            raise ActstoreError(f"{component} needs a model that predicts the next token, and the hf backend.")
        return output_layers(architecture)
    if component not in COMPONENTS and (backend == "hf" or not re.fullmatch(r"\w[\w.\[\]]*", component)):
        raise unknown_component(component)
    return standard_layers(component, architecture.n_layers)


def wanted_points(axes: dict[str, range], layers: Numbers | None) -> list[Point]:
    """`axes` are each component's layers. Layer 0 is skipped where there is none, and a lone layer is always taken."""
    wanted = None if layers is None else sorted(parse_numbers("layers", layers))
    points = []
    for component, axis in axes.items():
        is_lone = len(axis) == 1 and ("." in component or component in OUTPUTS)
        if wanted is None or is_lone:
            points += [(component, layer) for layer in axis]
            continue
        is_all_that_is_asked = len(axes) == 1 == len(wanted)
        if absent := [layer for layer in wanted if layer not in axis and (layer or is_all_that_is_asked)]:
            raise ActstoreError(
                f"This model has no {component} layer {format_numbers(absent)}. Valid choices: {format_numbers(axis)}."
            )
        points += [(component, layer) for layer in wanted if layer in axis]
    return points


def without_absent(points: list[Point], absent: Mapping[str, Collection[int]]) -> list[Point]:
    """`absent` are each component's layers that a model has no values for. No component may be left with none."""
    kept = [(component, layer) for component, layer in points if layer not in absent.get(component, ())]
    for component in {name for name, _ in points} - {name for name, _ in kept}:
        raise ActstoreError(
            f"This model has no {component} to store at layers {format_numbers(absent[component])}: there it lacks "
            "that part, or has heads of another shape than under this label. Choose other --layers, or another --name."
        )
    return kept


def unknown_component(component: str) -> ActstoreError:
    advice = "Hook names need --backend transformer-lens, and module paths --backend nnsight."
    return unknown_choice("component", component, (*COMPONENTS, *OUTPUTS), advice)
