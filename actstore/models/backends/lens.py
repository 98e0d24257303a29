"""The TransformerLens backend, in which any of that library's hook names is a component."""

import copy
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from actstore.messages import ActstoreError, unknown_choice
from actstore.models.anatomy.parts import ResidualStep
from actstore.models.backends.runner import BLOCK_OUT, Emit, EnoughCaptured, Runner, stop_after_last
from actstore.models.structure.architecture import Architecture
from actstore.models.text.batching import Batch
from actstore.points import COMPONENTS, Point

# The hook, within a block, of each standard component.
_BLOCK_HOOKS = {
    "resid": "hook_out",
    BLOCK_OUT: "hook_out",
    "attn": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "mlp_out": "hook_mlp_out",
    "resid_mid": "hook_resid_mid",
    "mlp_hidden": "mlp.out.hook_in",
}
# For each post-norm model type: the path of its blocks, and within one, those of the norms after attention and the MLP.
# They are listed because a bridge replaces a model's modules with its own, so tracing cannot find them.
_BERT_NORMS = "encoder.layer", "attention.output.LayerNorm", "output.LayerNorm"
_POST_NORMS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "deberta-v2"), _BERT_NORMS),
    "distilbert": ("transformer.layer", "sa_layer_norm", "output_layer_norm"),
}


def wrap_in_bridge(model: Any, tokenizer: Any, name: str) -> Any:
    """Wrap a loaded transformers model in a `TransformerBridge`, which gives it TransformerLens's hooks."""
    from transformer_lens import TransformerBridge

    try:
        # A copy, since the bridge changes its tokenizer's padding and special tokens.
        return TransformerBridge.boot_transformers(name, hf_model=model, tokenizer=copy.deepcopy(tokenizer))
    except ValueError as error:
        raise ActstoreError(f"TransformerLens cannot load {name}: {str(error).splitlines()[0]}") from error


class LensRunner(Runner):
    """Runs a `TransformerBridge` with TransformerLens's own hooks."""

    def __init__(self, bridge: Any, architecture: Architecture, final_norm: bool) -> None:
        super().__init__(bridge.original_model, architecture, final_norm)
        self._bridge = bridge
        self._hook_names = list(bridge.hook_dict)
        # In BERT-style models `ln_final` is part of the output head, and `hook_attn_out` comes after the norm.
        last_norm = getattr(getattr(bridge, "ln_final", None), "original_component", None)
        self._has_final_norm = any(module is last_norm for module in self.base.modules())
        self._block_hooks = dict(_BLOCK_HOOKS)
        if architecture.model_type in _POST_NORMS:
            self._block_hooks["attn_out"] = "attn.o.hook_out"
            self._block_hooks["resid_mid"] = "ln1.hook_out"

    def run(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        """Run a batch with a TransformerLens hook on each point, and stop once all have been emitted."""
        emit_once = stop_after_last(points, emit)

        def receive(point: Point, value: torch.Tensor, hook: Any) -> None:
            emit_once(point, value)

        hooks = [(self._hook_name(point), partial(receive, point)) for point in points]
        inputs = self.token_inputs(batch)
        inputs["attention_mask"] = torch.as_tensor(batch.segments >= 0, device=self.device).long()
        try:
            with suppress(EnoughCaptured), torch.no_grad():
                self._bridge.run_with_hooks(inputs.pop("input_ids"), fwd_hooks=hooks, return_type=None, **inputs)
        except ValueError as error:
            if "Cannot add hook" not in str(error):
                raise
            raise ActstoreError(f"{error} Then pass the bridge to extract_activations.") from error

    def native_layers(self, component: str) -> range:
        """Return the layers of a hook name. A name within a block has every block's, and a full name has one.

        That one is its block's layer, or 0 for a hook on the embeddings, or else the last.
        """
        names = self._hook_names
        if component not in names:
            if f"blocks.0.{component}" in names:
                return range(1, self.architecture.n_layers + 1)
            choices = [name.removeprefix("blocks.0.") for name in names if not re.match(r"blocks\.[1-9]", name)]
            raise unknown_choice("component", component, [*COMPONENTS, *reversed(choices)])
        block = re.match(r"blocks\.([0-9]+)\.", component)
        if block:
            layer = int(block[1]) + 1
        elif re.search(r"(?<!un)embed", component):
            layer = 0
        else:
            layer = self.architecture.n_layers
        return range(layer, layer + 1)

    def steps(self, layer: int) -> Sequence[ResidualStep]:
        """Return how a layer updates the residual stream: in one step, or in three if a norm follows each addition."""
        if self.architecture.model_type not in _POST_NORMS:
            return [ResidualStep(None, 1, ("attn_out", "mlp_out"))]
        blocks_path, attention_norm_path, mlp_norm_path = _POST_NORMS[self.architecture.model_type]
        block = attrgetter(blocks_path)(self.base)[layer - 1]
        return [
            ResidualStep(None, 1, ("attn_out",)),
            ResidualStep(attrgetter(attention_norm_path)(block), 1, ("mlp_out",)),
            ResidualStep(attrgetter(mlp_norm_path)(block), 1, ()),
        ]

    def _hook_name(self, point: Point) -> str:
        """Return the full name of the hook that gives a point, and refuse a point that this model has no hook for."""
        component, layer = point
        if point == ("resid", 0):
            name = "blocks.0.hook_in"
        elif point == ("resid", self.architecture.n_layers) and self.final_norm and self._has_final_norm:
            name = "ln_final.hook_out"
        elif component in self._hook_names:
            name = component
        else:
            name_in_block = self._block_hooks.get(component, component)
            name = f"blocks.{layer - 1}.{name_in_block}"
        if name not in self._hook_names:
            raise ActstoreError(f"TransformerLens has no {name} in this model, so {component} is not available.")
        return name
