"""Names the places in a model where activations are taken. Both the models and the store use these names."""

import re

from actstore.messages import unknown_choice

Point = tuple[str, int]  # component, layer
BASIC_COMPONENTS = ("resid", "attn", "attn_out", "mlp_out")  # those that nearly every model has
COMPONENTS = (*BASIC_COMPONENTS, "resid_mid", "mlp_hidden", "router")
STREAM_WIDE = ("resid", "attn_out", "mlp_out", "resid_mid")  # those that are as wide as the residual stream
OUTPUTS = ("logprob", "entropy")  # one number for each token, from the output head


def is_path(component: str) -> bool:
    """Tell whether a component is spelt as a module path or a hook name. Only a model can tell whether it has it."""
    return component not in (*COMPONENTS, *OUTPUTS) and bool(re.fullmatch(r"\w[\w.\[\]]*", component))


def dotted(path: str) -> str:
    """Spell a module's path as PyTorch does, with `h.3` for `h[3]`."""
    return re.sub(r"\[([0-9]+)\]", r".\1", path)


def require_editable(component: str) -> str:
    """Return a component, or refuse it if it cannot be a place where a running model is changed."""
    if component not in COMPONENTS and not is_path(component):
        raise unknown_choice("component", component, COMPONENTS, "A module's path is one too.")
    return component
