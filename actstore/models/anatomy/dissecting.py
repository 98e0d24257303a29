"""Finds the list of modules that carries a model's residual stream, and takes each of its blocks apart."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from actstore.compute.memory import is_out_of_memory
from actstore.messages import ActstoreError, first_line
from actstore.models.anatomy.flow import Flow, Sum
from actstore.models.anatomy.parts import Block, HookPoint, leading_tensor
from actstore.models.anatomy.sorting import block_of, is_residual
from actstore.models.kernels import without_cudnn_attention
from actstore.models.structure.architecture import Architecture


@dataclass
class _Call:
    """Of a module that may be a block."""

    entry: HookPoint
    stream_in: torch.Tensor
    stream_out: torch.Tensor | None = None
    output: Sum | None = None


def dissect(model: torch.nn.Module, inputs: dict[str, Any], architecture: Architecture) -> list[Block]:
    """A block for each layer, from one pass over a few tokens."""
    stacks, tracer = list(_outermost_lists(model)), _Tracer()
    with ExitStack() as hooks:
        for block in {block for stack in stacks for block in stack}:
            tracer.watch_block(block, hooks)
        for part in {part for stack in stacks for block in stack for part in block.modules() if part is not block}:
            tracer.watch_part(part, hooks)
        with tracer:
            _run(model, inputs, architecture)

    shape = (*inputs["input_ids"].shape, architecture.width)
    for stack in stacks:
        calls = [call for call in tracer.calls if any(call.entry.module is block for block in stack)]
        has_layers = len(calls) == architecture.n_layers and all(
            stream is not None and stream.shape == shape
            for call in calls
            for stream in (call.stream_in, call.stream_out)
        )
        if has_layers and (_is_chain_of_sums(calls) or _are_hidden_states(calls, model, inputs, architecture)):
            return [block_of(call.entry, call.entry._replace(side="output"), call.output or {}) for call in calls]
    raise ActstoreError(
        f"Cannot find the residual stream of this {architecture.model_type} model: no list of modules in it passes on "
        f"one vector per token through {architecture.n_layers} layers."
    )


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._counts: Counter[torch.nn.Module] = Counter()
        self._flow: Flow | None = None
        self._running: list[
            tuple[HookPoint, Any]
        ] = []  # the parts of the block that is being followed, with their inputs

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self._flow:
            self._flow.after_function(
                "" if "alpha" in (kwargs or ()) else getattr(function, "__name__", ""), args, result
            )
        return result

    def watch_block(self, block: torch.nn.Module, hooks: ExitStack) -> None:
        hooks.enter_context(block.register_forward_pre_hook(self._enter_block, with_kwargs=True))
        # Before any hook of the user's, which may add what no module gives; and again after them.
        hooks.enter_context(block.register_forward_hook(self._leave_block, prepend=True))
        hooks.enter_context(block.register_forward_hook(self._keep_output))

    def watch_part(self, part: torch.nn.Module, hooks: ExitStack) -> None:
        hooks.enter_context(part.register_forward_pre_hook(self._enter_part, with_kwargs=True))
        hooks.enter_context(part.register_forward_hook(self._leave_part))

    def _enter_block(self, block: torch.nn.Module, args: Any, named: Any) -> None:
        tap, stream = self._next_call(block, "input"), leading_tensor(args or named)
        if self._flow is None and stream is not None:
            self.calls.append(_Call(tap, stream.clone()))
            self._flow = Flow(stream)

    def _leave_block(self, block: torch.nn.Module, _args: Any, output: Any) -> None:
        if self._flow and self.calls[-1].entry.module is block:
            stream = leading_tensor(output)
            self.calls[-1].output, self._flow = None if stream is None else self._flow.sum_of(stream), None

    def _keep_output(self, block: torch.nn.Module, _args: Any, output: Any) -> None:
        if self.calls and self.calls[-1].entry.module is block and (stream := leading_tensor(output)) is not None:
            self.calls[-1].stream_out = stream.clone()

    def _enter_part(self, part: torch.nn.Module, args: Any, named: Any) -> None:
        self._running.append((self._next_call(part, "output"), leading_tensor(args or named)))

    def _leave_part(self, _part: torch.nn.Module, _args: Any, output: Any) -> None:
        within = tuple(tap.module for tap, _ in self._running)
        tap, given = self._running.pop()
        if self._flow:
            self._flow.after_module(tap, within, given, leading_tensor(output))

    def _next_call(self, module: torch.nn.Module, side: str) -> HookPoint:
        self._counts[module] += 1
        return HookPoint(module, side, self._counts[module] - 1)


def _outermost_lists(module: torch.nn.Module) -> Iterator[torch.nn.ModuleList]:
    for child in module.children():
        yield from [child] if isinstance(child, torch.nn.ModuleList) else _outermost_lists(child)


def _run(model: torch.nn.Module, inputs: dict[str, Any], architecture: Architecture, **options: Any) -> Any:
    try:
        with torch.inference_mode(), without_cudnn_attention():
            return model(**inputs, **options)
    except Exception as error:  # whatever a model raises when it needs an image, a language or a package
        if is_out_of_memory(error):
            raise
        raise ActstoreError(
            f"This {architecture.model_type} model does not run on token ids alone: {first_line(error)}"
        ) from error


def _is_chain_of_sums(calls: Sequence[_Call]) -> bool:
    is_chain = all(_equal(earlier.stream_out, later.stream_in) for earlier, later in pairwise(calls))
    return is_chain and all(is_residual(call.output or {}) for call in calls)


def _are_hidden_states(
    calls: Sequence[_Call], model: torch.nn.Module, inputs: dict[str, Any], architecture: Architecture
) -> bool:
    """Whether the model itself reports them so. Something may lie between two blocks, as DeBERTa's convolution does."""
    reported = getattr(_run(model, inputs, architecture, output_hidden_states=True), "hidden_states", None) or ()

    def is_reported(stream: torch.Tensor | None) -> bool:
        return any(map(partial(_equal, stream), reported))

    *_, last = calls
    hands_on = len(calls) > 1 and _equal(calls[-2].stream_out, last.stream_in)
    are_inputs_reported = all(is_reported(call.stream_in) for call in calls[1:] or calls)
    return are_inputs_reported and (hands_on or is_reported(last.stream_out) or is_residual(last.output or {}))


def _equal(one: Any, other: Any) -> bool:
    """Up to the rounding that differs between two passes on a GPU. NaN and overflow are for the trial to name."""
    if not (torch.is_tensor(one) and torch.is_tensor(other)) or one.shape != other.shape:
        return False
    one, other = (values.float().cpu().nan_to_num(0, 0, 0) for values in (one, other))
    return bool((one - other).norm() <= 1e-4 * one.norm())
