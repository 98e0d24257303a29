"""Names the places in a model where activations are taken. Both the models and the store use these names."""

import re
from collections.abc import Mapping
from typing import Any

from actstore.messages import ActstoreError, unknown_choice
from actstore.options import listed, parse_names, parse_numbers

Point = tuple[str, int]  # component, layer
BASIC_COMPONENTS = ("resid", "attn", "attn_out", "mlp_out")  # those that nearly every model has
COMPONENTS = (*BASIC_COMPONENTS, "resid_mid", "mlp_hidden", "router")
STREAM_WIDE = ("resid", "attn_out", "mlp_out", "resid_mid")  # those that are as wide as the residual stream
OUTPUTS = ("logprob", "entropy")  # one number for each token, from the output head


class DefaultComponent(str):
    """The type of `DEFAULT_COMPONENT`, by which a `resid` that was left out is told from one that was asked for."""


DEFAULT_COMPONENT = DefaultComponent("resid")


def is_path(component: str) -> bool:
    """Tell whether a component is spelt as a module path or a hook name. Only a model can tell whether it has it."""
    return component not in (*COMPONENTS, *OUTPUTS) and bool(re.fullmatch(r"\w[\w.\[\]]*", component))


def dotted(path: str) -> str:
    """Spell a module's path as PyTorch does, with `h.3` for `h[3]`."""
    return re.sub(r"\[([0-9]+)\]", r".\1", path)


def head_name(layer: int, head: int) -> str:
    """Name a head as papers do, which count blocks from 0: our layer 10, head 9 is `9.9`."""
    return f"{layer - 1}.{head}"


def are_head_names(heads: Any) -> bool:
    """Tell whether some heads are written as papers write them, and not as our own numbers."""
    if heads is None or isinstance(heads, Mapping):
        return False
    return any(isinstance(head, float) or "." in str(head) for head in listed("heads", heads))


def parse_head_names(names: Any) -> dict[int, list[int]]:
    """Turn `"9.6,9.9"` or `["9.6", "9.9"]` into the heads' numbers by our layers: `{10: [6, 9]}`."""
    if not all(isinstance(name, str) for name in listed("heads", names)):
        raise ActstoreError('Write heads such as "9.10" in quotes, since as a number that would be 9.1.')
    heads: dict[int, list[int]] = {}
    for name in parse_names(names):
        match = re.fullmatch(r"([0-9]{1,4})\.([0-9]{1,4})", name)
        if not match:
            raise ActstoreError(f"Cannot read the head {name!r}. Write each as BLOCK.HEAD, such as 9.6.")
        heads.setdefault(int(match[1]) + 1, []).append(int(match[2]))
    return heads


def layer_and_heads(layers: Any, heads: Any) -> tuple[Any, Any]:
    """Turn heads that are named as in papers into our layer and its heads. Return any others as they are."""
    if not are_head_names(heads):
        return layers, heads
    heads_by_layer = parse_head_names(heads)
    if len(heads_by_layer) > 1:
        raise ActstoreError("Heads that are read side by side must be of one layer. Take each layer's in turn.")
    ((layer, numbers),) = heads_by_layer.items()
    if layers is not None and parse_numbers("layers", layers) != [layer]:
        raise ActstoreError(
            f"The head {head_name(layer, numbers[0])} is in our layer {layer}, so leave out the layers."
        )
    return [layer], numbers


def require_editable(component: str) -> str:
    """Return a component, or refuse it if it cannot be a place where a running model is changed."""
    if component not in COMPONENTS and not is_path(component):
        raise unknown_choice("component", component, COMPONENTS, "A module's path is one too.")
    return component
