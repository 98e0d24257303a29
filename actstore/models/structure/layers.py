"""Works out which layers each component has, and which points `--layers` selects from them.

Blocks are numbered from 1. Only `resid` has a layer 0, which is the input of the first block.
"""

from collections.abc import Collection, Mapping

from actstore.messages import ActstoreError, unknown_choice
from actstore.models.structure.architecture import Architecture
from actstore.options import Numbers, counted_from_start, format_numbers, parse_numbers
from actstore.points import COMPONENTS, OUTPUTS, Point, is_path


def standard_layers(component: str, n_layers: int) -> range:
    """Return the layers of one of `COMPONENTS`, in a model with `n_layers` blocks."""
    return range(0 if component == "resid" else 1, n_layers + 1)


def output_layers(architecture: Architecture) -> range:
    """Return the single layer, the last, under which values of the model's output are stored."""
    return range(architecture.n_layers, architecture.n_layers + 1)


def expected_layers(component: str, architecture: Architecture, backend: str) -> range:
    """Return a component's layers without loading the model, or refuse one that it cannot have.

    This is exact for the named components. For hook names and module paths, it is a guess.
    """
    if component in OUTPUTS:
        if backend != "hf" or not architecture.causal:
            raise ActstoreError(f"{component} needs a model that predicts the next token, and the hf backend.")
        return output_layers(architecture)
    if component not in COMPONENTS and not is_path(component):
        raise unknown_choice("component", component, (*COMPONENTS, *OUTPUTS), "A module's path is one too.")
    if component == "router" and not architecture.has_experts:
        raise ActstoreError(f"router is not available for {architecture.model_type}: it is no mixture of experts.")
    if component == "router" and backend != "hf":
        raise ActstoreError("router needs the hf backend.")
    return standard_layers(component, architecture.n_layers)


def wanted_points(axes: dict[str, range], layers: Numbers | None) -> list[Point]:
    """Return the points that `layers` selects, or all points if it is None. `axes` are each component's layers.

    A layer that a component lacks is refused. The exception is layer 0, which is skipped unless nothing else was asked
    for. An output or a module path that has a single layer is always taken.
    """
    given = None if layers is None else parse_numbers("layers", layers)
    points = []
    for component, axis in axes.items():
        is_always_taken = len(axis) == 1 and component not in COMPONENTS
        if given is None or is_always_taken:
            points += [(component, layer) for layer in axis]
            continue
        requested = sorted(counted_from_start(given, axis.stop - 1))
        absent = [layer for layer in requested if layer not in axis]
        is_single_point = len(axes) == 1 and len(requested) == 1
        if not is_single_point:
            absent = [layer for layer in absent if layer != 0]
        if absent:
            raise ActstoreError(
                f"This model has no {component} layer {format_numbers(absent)}. Valid choices: {format_numbers(axis)}."
            )
        points += [(component, layer) for layer in requested if layer in axis]
    return points


def without_absent(points: list[Point], absent: Mapping[str, Collection[int]]) -> list[Point]:
    """Drop the points that a model has no values for, and refuse if that leaves a component with none.

    `absent` gives those layers for each component.
    """
    kept = [(component, layer) for component, layer in points if layer not in absent.get(component, ())]
    emptied = {name for name, _ in points} - {name for name, _ in kept}
    if emptied:
        component = next(iter(emptied))
        raise ActstoreError(
            f"This model has no {component} to store at layers {format_numbers(absent[component])}: there it lacks "
            "that part, or has it in another shape than under this label. Choose other --layers, or another --name."
        )
    return kept
