"""Works out which stored component and layer an autoencoder's hook name stands for.

SAELens names a hook of TransformerLens, such as `blocks.3.hook_resid_post`, or a module. sparsify names a module, such
as `layers.3.mlp`. Both count blocks from 0, and a store counts them from 1.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from actstore.messages import ActstoreError
from actstore.points import dotted

# By the name of a hook within a block, the component that is the same.
_HOOKS = {
    "hook_resid_post": "resid",
    "hook_out": "resid",
    "hook_resid_mid": "resid_mid",
    "attn.hook_z": "attn",
    "hook_attn_out": "attn_out",
    "hook_mlp_out": "mlp_out",
    "mlp.hook_post": "mlp_hidden",
    "mlp.hook_in": "mlp.input",
}
_BLOCK_INPUT_HOOKS = ("hook_resid_pre", "hook_in")
# In these families, attention's and the MLP's own outputs join the stream with no norm or factor between.
PLAINLY_ADDING = ("gpt2", "gpt_neox", "gptj", "llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "phi", "phi3")
_ADDED_AS = {"mlp": "mlp_out", "attn": "attn_out", "self_attn": "attn_out", "attention": "attn_out"}


class Place(NamedTuple):
    """A layer, with the components that each hold the wanted values there. The first is the one to extract."""

    components: list[str]
    layer: int
    needs_transformer_lens: bool = False

    def stored_in(self, components: Mapping[str, Any]) -> str | None:
        """Return the name under which a stored model's `components` have this place, or None."""
        for wanted in self.components:
            for name, stored in components.items():
                path = dotted(name).removesuffix(".output")
                # A whole path may be spelt from the model or from its base, as `transformer.h.3` or `h.3`.
                is_whole_path = bool(re.search(r"\.[0-9]+(\.|$)", path) and re.search(r"\.[0-9]+(\.|$)", wanted))
                is_same_end = f".{path}".endswith(f".{wanted}") or f".{wanted}".endswith(f".{path}")
                is_same = wanted in (name, path) or (is_whole_path and is_same_end)
                if is_same and self.layer in stored.layers:
                    return name
        return None

    @property
    def flags(self) -> str:
        """Return the flags of `actstore extract` that store it."""
        backend = " --backend transformer-lens" if self.needs_transformer_lens else ""
        return f"--components {self.components[0]} --layers {self.layer}{backend}"


def place_of(hook_name: str, model_type: str | None, *, is_input: bool = False) -> Place:
    """Return the place of a hook name. For a module, `is_input` means its input instead of its output."""
    in_block = re.fullmatch(r"(?:[A-Za-z_]+\.)+([0-9]+)(?:\.(.+))?", dotted(hook_name))
    if in_block is None:
        if "embed" not in hook_name:
            raise ActstoreError(f"Cannot tell which layer {hook_name} is. Give --component and --layer.")
        return Place([hook_name], 0, needs_transformer_lens="hook_" in hook_name)
    block = int(in_block[1])
    inner = in_block[2]
    if inner in _BLOCK_INPUT_HOOKS or (inner is None and is_input):
        return Place(["resid"], block)
    if inner is None:
        return Place(["resid", hook_name], block + 1)
    if inner in _HOOKS:
        return Place([_HOOKS[inner], inner, hook_name], block + 1)
    if "hook_" in inner:
        return Place([inner, hook_name], block + 1, needs_transformer_lens=True)
    if is_input:
        return Place([f"{inner}.input", f"{hook_name}.input"], block + 1)
    named = [_ADDED_AS[inner]] if inner in _ADDED_AS and model_type in PLAINLY_ADDING else []
    return Place([*named, inner, hook_name], block + 1)
