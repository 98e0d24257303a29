"""The TransformerLens backend: any of its hook names is a component."""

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
from actstore.models.backends.runner import BLOCK_OUT, Emit, EnoughCaptured, Runner, countdown
from actstore.models.structure.architecture import Architecture
from actstore.models.text.batching import Batch
from actstore.points import COMPONENTS, Point

_BLOCK_HOOKS = {
    "resid": "hook_out",
    BLOCK_OUT: "hook_out",
    "attn": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "mlp_out": "hook_mlp_out",
}
# A bridge replaces a model's modules with its own, so tracing cannot find these: the blocks, and their norms.
_BERT_NORMS = "encoder.layer", "attention.output.LayerNorm", "output.LayerNorm"
_POST_NORMS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "deberta-v2"), _BERT_NORMS),
    "distilbert": ("transformer.layer", "sa_layer_norm", "output_layer_norm"),
}


def wrap_in_bridge(model: Any, tokenizer: Any, name: str) -> Any:
    from transformer_lens import TransformerBridge

    try:
        # A copy, since the bridge changes its tokenizer's padding and special tokens.
        return TransformerBridge.boot_transformers(name, hf_model=model, tokenizer=copy.deepcopy(tokenizer))
    except ValueError as error:
        raise ActstoreError(f"TransformerLens cannot load {name}: {str(error).splitlines()[0]}") from error


class LensRunner(Runner):
    def __init__(self, bridge: Any, architecture: Architecture, final_norm: bool) -> None:
        super().__init__(bridge.original_model, architecture, final_norm)
        self._bridge = bridge
        self._hooks = list(bridge.hook_dict)
        # In BERT-style models `ln_final` is part of the output head, and `hook_attn_out` comes after the norm.
        last_norm = getattr(getattr(bridge, "ln_final", None), "original_component", None)
        self._has_final_norm = any(module is last_norm for module in self.base.modules())
        is_post_norm = architecture.model_type in _POST_NORMS
        self._block_hooks = _BLOCK_HOOKS | ({"attn_out": "attn.o.hook_out"} if is_post_norm else {})

    def run(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        emit_once = countdown(points, emit)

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
        if f"blocks.0.{component}" in self._hooks and component not in self._hooks:
            return range(1, self.architecture.n_layers + 1)
        if component not in self._hooks:
            in_blocks = [name.removeprefix("blocks.0.") for name in self._hooks if not re.match(r"blocks\.[1-9]", name)]
            raise unknown_choice("component", component, [*COMPONENTS, *reversed(in_blocks)])
        if block := re.match(r"blocks\.([0-9]+)\.", component):
            return range(int(block[1]) + 1, int(block[1]) + 2)
        layer = 0 if re.search(r"(?<!un)embed", component) else self.architecture.n_layers
        return range(layer, layer + 1)

    def steps(self, layer: int) -> Sequence[ResidualStep]:
        if self.architecture.model_type not in _POST_NORMS:
            return [ResidualStep(None, 1, ("attn_out", "mlp_out"))]
        blocks, *norms = _POST_NORMS[self.architecture.model_type]
        first, second = attrgetter(*norms)(attrgetter(blocks)(self.base)[layer - 1])
        return [ResidualStep(None, 1, ("attn_out",)), ResidualStep(first, 1, ("mlp_out",)), ResidualStep(second, 1, ())]

    def _hook_name(self, point: Point) -> str:
        component, layer = point
        if point == ("resid", 0):
            name = "blocks.0.hook_in"
        elif point == ("resid", self.architecture.n_layers) and self.final_norm and self._has_final_norm:
            name = "ln_final.hook_out"
        else:
            name = (
                component
                if component in self._hooks
                else f"blocks.{layer - 1}.{self._block_hooks.get(component, component)}"
            )
        if name not in self._hooks:
            raise ActstoreError(f"TransformerLens has no {name} in this model, so {component} is not available.")
        return name
