"""The default backend: PyTorch hooks on a transformers model."""

import inspect
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from actstore.messages import ActstoreError
from actstore.models.backends.runner import BLOCK_OUT, Emit, EnoughCaptured, Runner, countdown, first_tensor
from actstore.models.families import Architecture
from actstore.models.layers import unknown_component, unsupported_component
from actstore.models.text.batching import Batch
from actstore.points import Point


class Tap(NamedTuple):
    module: torch.nn.Module
    side: str  # "input" or "output"
    call: int | None = None  # which call, for a block that serves several layers

    def attach(self, receive: Callable[[Any], None]) -> RemovableHandle:
        calls = count()

        def hook(value: Any) -> None:
            if self.call in (None, next(calls)):
                receive(value)

        if self.side == "output":
            return self.module.register_forward_hook(lambda _module, _args, output: hook(output))
        return self.module.register_forward_pre_hook(lambda _, args, named: hook(args or named), with_kwargs=True)


class HookRunner(Runner):
    def __init__(self, model: Any, architecture: Architecture, final_norm: bool) -> None:
        super().__init__(model, architecture, final_norm)
        self.root = self.base
        takes_additive_mask = self.base.config._attn_implementation in ("sdpa", "eager")
        self.can_pack = bool(architecture.family and architecture.family.packs and takes_additive_mask)

    def run(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        emit_once = countdown(points, emit)
        taps = {point: self.tap(point) for point in points}
        with ExitStack() as hooks, suppress(EnoughCaptured), torch.inference_mode():
            for point, tap in taps.items():
                hooks.callback(tap.attach(partial(emit_once, point)).remove)
            self.root(**self.inputs(batch))

    def native_layers(self, component: str) -> range:
        raise unknown_component(component)

    def tap(self, point: Point) -> Tap:
        component, layer = point
        if component == "resid":
            # The next block's input, as in `hidden_states`: DeBERTa-v2 convolves between its first two blocks.
            if layer < len(self.blocks):
                return self._block_tap(layer, "input")
            return Tap(self.base, "output") if self.final_norm else self._block_tap(layer - 1, "output")
        if component == BLOCK_OUT:
            return self._block_tap(layer - 1, "output")
        family = self.architecture.family
        if family is None:
            raise unsupported_component(component, self.architecture)
        path = {"attn": family.projection, "attn_out": family.attn_out, "mlp_out": family.mlp_out}[component]
        return Tap(self.blocks[layer - 1].get_submodule(path), "input" if component == "attn" else "output")

    def inputs(self, batch: Batch) -> dict[str, Any]:
        segments = torch.as_tensor(batch.segments, device=self.device)
        inputs: dict[str, Any] = {"input_ids": torch.as_tensor(batch.ids, device=self.device)}
        if "use_cache" in inspect.signature(type(self.root).forward).parameters:
            inputs["use_cache"] = False
        if not batch.is_packed:
            return inputs | {"attention_mask": (segments >= 0).long()}
        visible = segments[:, :, None] == segments[:, None, :]
        if self.architecture.causal:
            visible = visible.tril()
        mask = torch.zeros_like(visible, dtype=self.dtype).masked_fill_(~visible, torch.finfo(self.dtype).min)
        if self.architecture.family and self.architecture.family.positions != "relative":
            positions = batch.positions + self.architecture.first_position
            inputs["position_ids"] = torch.as_tensor(positions, device=self.device)
        return inputs | {"attention_mask": mask[:, None]}

    @cached_property
    def blocks(self) -> list[torch.nn.Module]:
        """The block of each layer."""
        family = self.architecture.family
        return list(self.base.get_submodule(family.blocks)) if family else self._find_blocks()

    def _block_tap(self, index: int, side: str) -> Tap:
        return Tap(self.blocks[index], side, self.blocks[:index].count(self.blocks[index]))

    def _find_blocks(self) -> list[torch.nn.Module]:
        """Outside the table: the module list that runs once per layer and carries the model's own hidden states."""
        lists = [module for module in self.base.modules() if isinstance(module, torch.nn.ModuleList)]
        calls: list[list[tuple[torch.nn.Module, Any, Any]]] = [[] for _ in lists]

        def record(seen: list, module: torch.nn.Module, args: Any, named: Any, output: Any) -> None:
            with suppress(ActstoreError):
                seen.append((module, *(first_tensor(("", 0), value).clone() for value in (args or named, output))))

        with ExitStack() as hooks, torch.inference_mode():
            for modules, seen in zip(lists, calls, strict=True):
                for module in set(modules):
                    hooks.callback(module.register_forward_hook(partial(record, seen), with_kwargs=True).remove)
            ids = torch.arange(5, 8, device=self.device)[None]
            reported = getattr(self.base(input_ids=ids, output_hidden_states=True), "hidden_states", None) or ()
        for seen in calls:
            inputs, outputs = [call[1] for call in seen], [call[2] for call in seen]
            if (
                len(seen) == self.architecture.n_layers
                and all(map(torch.equal, outputs[:-1], inputs[1:]))
                and all(any(torch.equal(state, other) for other in reported) for state in inputs[1:] or inputs)
            ):
                return [call[0] for call in seen]
        raise ActstoreError(
            f"Cannot find the residual stream of this {self.architecture.model_type} model. "
            "Try --backend transformer-lens, or name its modules with --backend nnsight."
        )
