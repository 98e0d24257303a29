"""The default backend, which puts PyTorch hooks on a transformers model at the places that `anatomy` finds."""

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
from actstore.models.backends.calls import ModuleCalls
from actstore.models.backends.head import Head
from actstore.models.backends.runner import (
    BLOCK_OUT,
    HEAD_INPUT,
    MID_READ,
    PROJECTED,
    Emit,
    EnoughCaptured,
    Runner,
    first_tensor,
    stop_after_last,
)
from actstore.models.memory.footprint import has_flash_attention
from actstore.models.structure.architecture import Architecture
from actstore.models.structure.classes import dtype_name
from actstore.models.text.batching import Batch
from actstore.models.text.windows import Window
from actstore.options import format_numbers
from actstore.points import OUTPUTS, Point, is_path

# Why a model has no such component, if none of its blocks does.
_WHY_ABSENT = {
    "attn": "no attention adds to its residual stream",
    "attn_out": "no attention adds to its residual stream",
    "mlp_out": "no MLP adds to its residual stream",
    "mlp_hidden": "no block has one MLP that ends in a linear layer. Each expert of a mixture has its own neurons",
    "resid_mid": "no block has an MLP that reads what its attention has added",
    "router": "no block chooses experts by the result of one linear layer",
}


class HookRunner(Runner):
    """Runs a transformers model with hooks that apply edits and emit points. A pass stops after its last point."""

    def __init__(self, model: Any, architecture: Architecture, final_norm: bool) -> None:
        super().__init__(model, architecture, final_norm)
        self.model = model  # with its head, if it was loaded with one
        self.root = self.base  # the module to call when the head is not needed
        # These implementations of attention take any mask, and so a block-diagonal one.
        self.can_pack = model.config.get_text_config()._attn_implementation in ("sdpa", "eager")

    def run(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        with torch.inference_mode():
            self.run_in_any_mode(batch, points, emit)

    def run_in_any_mode(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        """Run a batch as `run` does, but in the caller's autograd mode, so that gradients can reach its changes."""
        output_points = [point for point in points if point[0] in OUTPUTS]  # `logprob` and `entropy`
        hooked_points = [point for point in points if point not in output_points]
        emit_once = stop_after_last(points, emit)

        def emit_outputs(head_input: Any) -> None:
            outputs = self.head.token_outputs(first_tensor(output_points[0], head_input), batch)
            for point in output_points:
                emit_once(point, outputs[point[0]])

        needs_head = any(point[0] in (HEAD_INPUT, *OUTPUTS) or self._is_in_head(point) for point in points)
        module = self.model if needs_head else self.root
        # The first use of `self.head` runs the model, so it must come before any hook is on.
        head = self.head if output_points else None
        with self.attached(batch, hooked_points, emit_once) as hooks:
            if head:
                hooks.enter_context(head.hook_point.attach(emit_outputs))
            with suppress(EnoughCaptured):
                module(**self.inputs(batch))

    def attached(self, batch: Batch, points: Collection[Point], emit: Emit) -> ExitStack:
        """Attach the hooks for one forward pass, which apply the batch's changes and emit these points.

        Closing the returned stack removes them.
        """
        sums = []
        # Changes come first, so that what is emitted at the same point is what the model goes on with.
        for change in batch.changes:
            for point in change.points:
                if self._is_in_head(point):
                    raise ActstoreError(f"{point[0]} is part of the output head, which cannot be edited or patched.")
                sums.append(TermSum(point, self.terms(point), batch, partial(change.applied, batch=batch)))
        for point in points:
            sums.append(TermSum(point, self.terms(point), batch, emit))
        # `resid_mid` is read and changed at attention's output, and comes after all else that happens there.
        sums.sort(key=lambda term_sum: term_sum.point[0] == "resid_mid")
        # Only now are hooks attached, since finding the terms may run the model.
        hooks = ExitStack()
        for term_sum in sums:
            for term in term_sum.terms:
                hooks.enter_context(term.hook_point.attach(partial(term_sum.add, term)))
        return hooks

    @contextmanager
    def in_each_pass(
        self, attach: Callable[[tuple[int, int], dict[str, Any]], ExitStack], *, edits: bool = False
    ) -> Iterator[None]:
        """Hook every forward pass that other code makes within this context, as `generate` does.

        Before each pass, `attach` is called with its `(rows, length)` and its keyword arguments. It returns that pass's
        hooks, which are removed when the pass ends. Hooks that make `edits` come before any others, which then see the
        edited values, and they also act when only the base model is called.
        """
        pass_hooks = ExitStack()
        running: list[Any] = []  # the outermost of the hooked modules, while it runs

        def before_pass(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if running:
                return
            running.append(module)
            names = inspect.signature(module.forward).parameters if args else ()
            arguments = dict(zip(names, args, strict=False)) | kwargs
            candidates = (arguments.get("input_ids"), arguments.get("inputs_embeds"), *args)
            model_input = next(value for value in candidates if value is not None)
            pass_hooks.push(attach(tuple(model_input.shape[:2]), arguments))

        def after_pass(module: Any, *_: Any) -> None:
            if running == [module]:
                running.clear()
                pass_hooks.close()

        with pass_hooks, ExitStack() as hooks:
            for module in dict.fromkeys([self.model, self.root] if edits else [self.model]):
                hooks.enter_context(module.register_forward_pre_hook(before_pass, with_kwargs=True, prepend=edits))
                hooks.enter_context(module.register_forward_hook(after_pass, always_call=True))
            yield

    def native_layers(self, component: str) -> range:
        return self._calls.layers(component)

    def layers_without(self, component: str) -> list[int]:
        """List the layers that lack a component, and refuse a named one that no block has."""
        if is_path(component):
            present = self._calls.hook_points(component)
            return [layer for layer in self._calls.layers(component) if layer not in present]
        if component not in _WHY_ABSENT:
            return []
        if all(block.lacks("attn" if component == "attn_out" else component) for block in self.blocks):
            kind = self.architecture.model_type
            raise ActstoreError(f"{component} is not available for {kind}: {_WHY_ABSENT[component]}.")
        return [layer for layer, block in enumerate(self.blocks, start=1) if block.lacks(component)]

    def layers_with_other_mixers(self) -> list[int]:
        """List the layers whose `attn_out` has a term that is not attention, such as a convolution or Mamba."""
        blocks = enumerate(self.blocks, start=1)
        return [layer for layer, block in blocks if len(block.terms.get("attn_out", ())) > len(block.attention)]

    def steps(self, layer: int) -> Sequence[ResidualStep]:
        return self.blocks[layer - 1].steps

    def terms(self, point: Point) -> Sequence[Term]:
        """Return the hook points, with their factors, whose values add up to a point. Refuse one that has none.

        Blocks are layers 1 and up. `resid` at layer 0 is the first block's input.
        """
        component, layer = point
        if component == HEAD_INPUT:
            return [Term(self.head.hook_point)]
        if is_path(component):
            return [Term(self._path_hook_point(point))]
        if component == "resid" and layer < len(self.blocks):
            # The next block's input, as in `hidden_states`, which is after whatever lies between two blocks.
            return [Term(self.blocks[layer].entry)]
        if component == "resid" and self.final_norm:
            return [Term(HookPoint(self.base, "output"))]
        block = self.blocks[layer - 1]
        if component in ("resid", BLOCK_OUT):
            return [Term(block.exit)]
        if not block.steps:
            raise self._unavailable_error(point, "its output is not its input plus what attention and an MLP give")
        for name, projection in block.projections.items():
            if component == PROJECTED[name]:
                return [projection.adds]
        if component == MID_READ and block.mid_reader:
            return [Term(block.mid_reader)]
        if block.lacks(component):
            self.layers_without(component)  # which says why, if no block has it
            raise ActstoreError(f"This model has no {component} at layer {layer}.")
        if component not in block.terms:
            raise self._unavailable_error(point, "its attention does not end in one linear layer")
        return block.terms[component]

    def projection(self, layer: int, component: str = "attn") -> OutputProjection | None:
        self.terms((component, layer))  # which refuses a layer that has none
        return self.blocks[layer - 1].projections[component]

    def traced_width(self, point: Point) -> int | None:
        component, layer = point
        self.terms(point)  # which refuses a layer that has none
        block = self.blocks[layer - 1]
        found = block.router if component == "router" else block.projections[component]
        return found.width if found else None

    def has_mid_reader(self) -> bool:
        return True

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """Return the model's keyword arguments for a batch.

        A packed batch gets an additive `(rows, 1, length, length)` mask that lets a token see only its own window, and
        positions that start again with each window.
        """
        window_numbers = torch.as_tensor(batch.segments, device=self.device)  # -1 for padding
        inputs = self.token_inputs(batch)
        if "use_cache" in self._accepted_arguments:
            inputs["use_cache"] = False
        if not batch.is_packed:
            if self._can_leave_padding_unmasked:
                inputs["attention_mask"] = torch.ones_like(window_numbers)  # from which transformers makes no mask
            else:
                inputs["attention_mask"] = (window_numbers >= 0).long()
            return inputs
        visible = window_numbers[:, :, None] == window_numbers[:, None, :]
        if self.architecture.causal:
            visible = visible.tril()
        mask = torch.zeros_like(visible, dtype=self.dtype).masked_fill_(~visible, torch.finfo(self.dtype).min)
        if "position_ids" in self._accepted_arguments:
            positions = batch.positions + self.architecture.first_position
            inputs["position_ids"] = torch.as_tensor(positions, device=self.device)
        inputs["attention_mask"] = mask[:, None]
        return inputs

    @property
    def blocks(self) -> list[Block]:
        """Return a block for each layer. The first use traces a forward pass to find them."""
        return self.proved("blocks", lambda: dissect(self.root, self.inputs(self.small_batch), self.architecture))

    @property
    def head(self) -> Head:
        """Return the model's output head. The first use runs a forward pass to check it."""
        return self.proved("head", lambda: Head(self.model, self.inputs(self.small_batch)))

    @property
    def _calls(self) -> ModuleCalls:
        """Return what resolves module paths. The first use runs a forward pass."""
        return self.proved("calls", self._trace_calls)

    def _trace_calls(self) -> ModuleCalls:
        module = self.root if self.model.config.is_encoder_decoder else self.model
        return ModuleCalls(self.model, self.base, self.blocks, partial(module, **self.inputs(self.small_batch)))

    def _path_hook_point(self, point: Point) -> HookPoint:
        """Return the hook point of a module path at a layer, or refuse a layer that does not call that module."""
        path, layer = point
        hook_points = self._calls.hook_points(path)
        if layer not in hook_points:
            raise ActstoreError(
                f"This model has no {path} layer {layer}. Valid choices: {format_numbers(hook_points)}."
            )
        return hook_points[layer]

    def _is_in_head(self, point: Point) -> bool:
        """Tell whether a point is a module that only the whole model runs, and `root` does not."""
        if not is_path(point[0]):
            return False
        return self._path_hook_point(point).module not in self._root_modules

    @cached_property
    def _root_modules(self) -> set[torch.nn.Module]:
        return set(self.root.modules())

    @property
    def small_batch(self) -> Batch:
        """Return a batch of arbitrary ids for tracing and checking the model.

        It has two rows of five, so that a model that puts positions first cannot pass for one that does not.
        """
        rows = np.arange(5, 15).reshape(2, 5)
        return Batch.of([[Window(ids % self.architecture.vocabulary, ids)] for ids in rows])

    @property
    def _can_leave_padding_unmasked(self) -> bool:
        """Tell whether it is both safe and faster to give no mask for padding.

        It is safe in a causal model, where no token sees the padding on its right. Any mask rules out flash attention.
        """
        if self.device.type != "cuda":
            return self.architecture.causal
        # Without flash attention, grouped queries get a faster kernel with a mask than without one.
        capability = torch.cuda.get_device_capability(self.device)
        return self.architecture.causal and has_flash_attention(dtype_name(self.dtype), capability)

    @cached_property
    def _accepted_arguments(self) -> Collection[str]:
        """Return the names of the parameters that the model's `forward` declares."""
        # The wrapper of a lone decoder takes any arguments, so the decoder's own are added.
        decoder = getattr(self.root, "decoder", self.root)
        names: set[str] = set()
        for module in (self.root, decoder):
            names.update(inspect.signature(type(module).forward).parameters)
        return names

    def _unavailable_error(self, point: Point, cause: str) -> ActstoreError:
        component, layer = point
        return ActstoreError(
            f"{component} is not available for {self.architecture.model_type}: at layer {layer}, {cause}. "
            "resid is available, and so is any module's input or output, by its path."
        )


class TermSum:
    """Adds up one point's terms as a forward pass produces them, and calls `use(point, sum)` after the last.

    `use` returns None if it only reads the sum. If it returns new values, the last term is changed so that the terms
    add up to those.
    """

    def __init__(self, point: Point, terms: Sequence[Term], batch: Batch, use: Callable[[Point, Any], Any]) -> None:
        self.terms = terms
        self.point = point
        self._batch_shape = batch.ids.shape
        self._use = use
        self._total: torch.Tensor | None = None
        self._n_waiting = len(terms)

    def add(self, term: Term, value: Any) -> torch.Tensor | None:
        """Take the value at one term's hook point. Return the tensor to put in its place, or None to leave it."""
        original = first_tensor(self.point, value)
        values = original
        is_flattened = values.ndim == 2 and len(values) == np.prod(self._batch_shape)
        if is_flattened and values.is_floating_point():
            values = values.unflatten(0, self._batch_shape)  # some MLPs take the tokens of all rows as one list
        elif values.ndim > 3 and values.shape[:2] == self._batch_shape:
            values = values.flatten(2)  # a module's heads are put side by side
        if len(self.terms) == 1 and term.scale == 1:  # the usual case, which needs no arithmetic
            changed = self._use(self.point, values)
            return None if changed is None else changed.reshape(original.shape)

        scaled = values * term.scale
        self._total = scaled if self._total is None else self._total + scaled
        self._n_waiting -= 1
        if self._n_waiting:
            return None
        total = self._total
        self._total = None  # so that it is freed before the pass ends
        changed = self._use(self.point, total)
        if changed is None:
            return None
        correction = (changed - total) / term.scale
        return original + correction.reshape(original.shape)
