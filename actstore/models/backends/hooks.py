"""The default backend: PyTorch hooks on a transformers model."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from actstore.messages import ActstoreError
from actstore.models.anatomy.dissecting import dissect
from actstore.models.anatomy.parts import Block, HookPoint, OutputProjection, ResidualStep, Term
from actstore.models.backends.head import Head
from actstore.models.backends.runner import (
    BLOCK_OUT,
    HEAD_INPUT,
    PROJECTED,
    Emit,
    EnoughCaptured,
    Runner,
    countdown,
    first_tensor,
)
from actstore.models.memory.footprint import has_flash_attention
from actstore.models.structure.architecture import Architecture
from actstore.models.structure.classes import dtype_name
from actstore.models.structure.layers import unknown_component
from actstore.models.text.batching import Batch
from actstore.models.text.windows import Window
from actstore.points import COMPONENTS, OUTPUTS, Point


class HookRunner(Runner):
    def __init__(self, model: Any, architecture: Architecture, final_norm: bool) -> None:
        super().__init__(model, architecture, final_norm)
        self.root, self.model = self.base, model
        self.can_pack = model.config.get_text_config()._attn_implementation in ("sdpa", "eager")  # any mask will do

    def run(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        with torch.inference_mode():
            self.run_in_any_mode(batch, points, emit)

    def run_in_any_mode(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        """Where gradients are on, they reach whatever the batch's changes bring in."""
        outputs, emit_once = [point for point in points if point[0] in OUTPUTS], countdown(points, emit)

        def emit_outputs(value: Any) -> None:
            numbers = self.head.of_tokens(first_tensor(outputs[0], value), batch)
            for point in outputs:
                emit_once(point, numbers[point[0]])

        needs_head = any(component in (HEAD_INPUT, *OUTPUTS) for component, _ in points)
        head = self.head if outputs else None  # which runs the model when first used, so before any hook is on
        with self.attached(batch, [point for point in points if point not in outputs], emit_once) as hooks:
            if head:
                hooks.enter_context(head.tap.attach(emit_outputs))
            with suppress(EnoughCaptured):
                (self.model if needs_head else self.root)(**self.inputs(batch))

    def attached(self, batch: Batch, points: Collection[Point], emit: Emit) -> ExitStack:
        """The hooks for one forward pass, which make the batch's changes and emit these points."""
        # Changes first, so that what is taken at the same point is what the model goes on with.
        changes = [(point, partial(change.applied, batch=batch)) for change in batch.changes for point in change.points]
        uses: list[tuple[Point, Any]] = [*changes, *((point, emit) for point in points)]
        sums, hooks = [TermSum(point, self.terms(point), batch, use) for point, use in uses], ExitStack()
        for total in sums:
            for term in total.terms:
                hooks.enter_context(term.tap.attach(partial(total.add, term)))
        return hooks

    @contextmanager
    def in_each_pass(self, attach: Callable[[tuple[int, int], dict[str, Any]], ExitStack]) -> Iterator[None]:
        """For passes that others make, as in generation. `attach` gets each one's shape and keyword arguments."""
        of_pass = ExitStack()

        def before(_module: Any, args: tuple[Any, ...], named: dict[str, Any]) -> None:
            given = (named.get("input_ids"), named.get("inputs_embeds"), *args)
            of_pass.push(attach(tuple(next(value for value in given if value is not None).shape[:2]), named))

        with (
            of_pass,
            self.model.register_forward_pre_hook(before, with_kwargs=True),
            self.model.register_forward_hook(lambda *_: of_pass.close(), always_call=True),
        ):
            yield

    def native_layers(self, component: str) -> range:
        raise unknown_component(component)

    def layers_without(self, component: str) -> list[int]:
        if component not in COMPONENTS[1:]:
            return []
        lacking = [layer for layer, block in enumerate(self.blocks, start=1) if block.lacks(component)]
        part = "mlp_out" if component == "mlp_out" else "attn"
        if all(block.lacks(part) for block in self.blocks):
            name = "MLP" if component == "mlp_out" else "attention"
            kind = self.architecture.model_type
            raise ActstoreError(f"{component} is not available for {kind}: no {name} adds to its residual stream.")
        return lacking

    def layers_with_other_mixers(self) -> list[int]:
        blocks = enumerate(self.blocks, start=1)
        return [layer for layer, block in blocks if len(block.terms.get("attn_out", ())) > len(block.attention)]

    def steps(self, layer: int) -> Sequence[ResidualStep]:
        return self.blocks[layer - 1].steps

    def terms(self, point: Point) -> Sequence[Term]:
        component, layer = point
        if component == HEAD_INPUT:
            return [Term(self.head.tap)]
        if component == "resid" and layer < len(self.blocks):
            return [Term(self.blocks[layer].entry)]  # as in `hidden_states`, after whatever lies between two blocks
        if component == "resid" and self.final_norm:
            return [Term(HookPoint(self.base, "output"))]
        block = self.blocks[layer - 1]
        if component in ("resid", BLOCK_OUT):
            return [Term(block.exit)]
        if not block.steps:
            raise self._unavailable(point, "its output is not its input plus what attention and an MLP give")
        if component == PROJECTED:
            return block.attention
        if component != "attn":
            return block.terms[component]
        if block.projection is None:
            raise self._unavailable(point, "its attention does not end in one linear layer")
        return [Term(block.projection.tap)]

    def projection(self, layer: int) -> OutputProjection | None:
        self.terms(("attn", layer))
        return self.blocks[layer - 1].projection

    def inputs(self, batch: Batch) -> dict[str, Any]:
        segments, accepted = torch.as_tensor(batch.segments, device=self.device), self._accepted_arguments
        inputs = self.token_inputs(batch)
        if "use_cache" in accepted:
            inputs["use_cache"] = False
        if not batch.is_packed and self._can_leave_padding_unmasked:
            return inputs | {"attention_mask": torch.ones_like(segments)}  # from which transformers makes no mask
        if not batch.is_packed:
            return inputs | {"attention_mask": (segments >= 0).long()}
        visible = segments[:, :, None] == segments[:, None, :]
        if self.architecture.causal:
            visible = visible.tril()
        mask = torch.zeros_like(visible, dtype=self.dtype).masked_fill_(~visible, torch.finfo(self.dtype).min)
        if "position_ids" in accepted:
            positions = batch.positions + self.architecture.first_position
            inputs["position_ids"] = torch.as_tensor(positions, device=self.device)
        return inputs | {"attention_mask": mask[:, None]}

    @cached_property
    def blocks(self) -> list[Block]:
        """One for each layer."""
        return dissect(self.root, self.inputs(self.small_batch), self.architecture)

    @cached_property
    def head(self) -> Head:
        return Head(self.model, self.inputs(self.small_batch))

    @property
    def small_batch(self) -> Batch:
        """Of two rows, so that a model that puts positions first cannot pass for one that does not."""
        return Batch.of([[Window(ids % self.architecture.vocabulary, ids)] for ids in np.arange(5, 15).reshape(2, 5)])

    @property
    def _can_leave_padding_unmasked(self) -> bool:
        """No token of a causal model sees the padding on its right, and any mask rules out flash attention."""
        if self.device.type != "cuda":
            return self.architecture.causal
        # Without flash attention, grouped queries get a faster kernel with a mask than without one.
        capability = torch.cuda.get_device_capability(self.device)
        return self.architecture.causal and has_flash_attention(dtype_name(self.dtype), capability)

    @cached_property
    def _accepted_arguments(self) -> Collection[str]:
        inner = getattr(self.root, "decoder", self.root)  # the wrappers of lone decoders take anything
        return {name for module in (self.root, inner) for name in inspect.signature(type(module).forward).parameters}

    def _unavailable(self, point: Point, cause: str) -> ActstoreError:
        return ActstoreError(
            f"{point[0]} is not available for {self.architecture.model_type}: at layer {point[1]}, {cause}. "
            "resid is available, and --backend nnsight takes any module's output."
        )


class TermSum:
    """Adds up one point's terms in a forward pass. If `use` returns other values, the last term makes the sum so."""

    def __init__(self, point: Point, terms: Sequence[Term], batch: Batch, use: Callable[[Point, Any], Any]) -> None:
        self.terms, self._point, self._shape, self._use = terms, point, batch.ids.shape, use
        self._total: torch.Tensor | None = None
        self._waiting = len(terms)

    def add(self, term: Term, value: Any) -> torch.Tensor | None:
        given = values = first_tensor(self._point, value)
        if values.ndim == 2 and len(values) == np.prod(self._shape) and self._point[0] in (*COMPONENTS, PROJECTED):
            values = values.unflatten(0, self._shape)  # some MLPs take the tokens of all rows as one list
        if len(self.terms) == 1 and term.scale == 1:
            changed = self._use(self._point, values)
            return None if changed is None else changed.reshape(given.shape)
        self._total = values * term.scale if self._total is None else self._total + values * term.scale
        self._waiting -= 1
        if self._waiting:
            return None
        total, self._total = self._total, None
        changed = self._use(self._point, total)
        return None if changed is None else given + ((changed - total) / term.scale).reshape(given.shape)
