"""Finds the list of modules that carries a model's residual stream, and takes each of its blocks apart.

No module names are assumed. Every outermost `ModuleList` is a candidate, and all are watched during one forward pass.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from actstore.compute.memory import is_out_of_memory
from actstore.messages import ActstoreError, first_line
from actstore.models.anatomy.flow import Flow, Sum
from actstore.models.anatomy.parts import Block, HookPoint, Router, leading_tensor
from actstore.models.anatomy.routing import RouterSearch
from actstore.models.anatomy.sorting import describe_block, is_residual
from actstore.models.kernels import without_cudnn_attention
from actstore.models.structure.architecture import Architecture
from actstore.models.structure.paths import outermost_lists


@dataclass
class _Call:
    """One call of a module that may be a block."""

    entry: HookPoint
    stream_in: torch.Tensor
    stream_out: torch.Tensor | None = None
    output_sum: Sum = field(default_factory=dict)  # what `stream_out` is a sum of. Empty if that is not known
    reads: list[tuple[HookPoint, Sum]] = field(default_factory=list)  # as in `Flow`
    router: Router | None = None

    def as_block(self) -> Block:
        return describe_block(self.entry, self.entry._replace(side="output"), self.output_sum, self.reads, self.router)


def dissect(model: torch.nn.Module, inputs: dict[str, Any], architecture: Architecture) -> list[Block]:
    """Return a `Block` for each of the model's layers, by tracing a forward pass over `inputs`, a few tokens.

    The blocks are the first candidate list that is called once for each layer, on one vector per token, and whose calls
    either form a residual stream or match the hidden states that the model reports.
    """
    candidates = list(outermost_lists(model))
    blocks = set()
    for candidate in candidates:
        blocks.update(candidate)
    submodules: set[torch.nn.Module] = set()
    for block in blocks:
        submodules.update(module for module in block.modules() if module is not block)
    tracer = _Tracer(architecture.has_experts)
    with ExitStack() as hooks:
        for block in blocks:
            tracer.watch_block(block, hooks)
        for submodule in submodules:
            tracer.watch_submodule(submodule, hooks)
        with tracer:
            _run(model, inputs, architecture)

    stream_shape = (*inputs["input_ids"].shape, architecture.width)
    for candidate in candidates:
        members = set(candidate)
        calls = [call for call in tracer.calls if call.entry.module in members]
        if len(calls) != architecture.n_layers or not all(_keeps_shape(call, stream_shape) for call in calls):
            continue
        if _is_residual_stream(calls) or _are_hidden_states(calls, model, inputs, architecture):
            return [call.as_block() for call in calls]
    raise ActstoreError(
        f"Cannot find the residual stream of this {architecture.model_type} model: no list of modules in it passes on "
        f"one vector per token through {architecture.n_layers} layers."
    )


class _Tracer(TorchFunctionMode):
    """Records each call of a possible block. During one, it reports every torch function and submodule to a `Flow`."""

    def __init__(self, has_experts: bool) -> None:
        super().__init__()
        self._has_experts = has_experts
        self.calls: list[_Call] = []
        self._call_counts: Counter[torch.nn.Module] = Counter()
        self._flow: Flow | None = None  # None between blocks
        self._routers: RouterSearch | None = None  # likewise, and in a model without experts
        # The submodules that are running, outermost first, each with its input.
        self._running: list[tuple[HookPoint, Any]] = []

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        """Run a torch function, and report it to the flow of the block that is running."""
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if self._flow:
            # `add(a, b, alpha=2)` is no plain addition, so it is reported as an unknown function.
            name = "" if "alpha" in kwargs else getattr(function, "__name__", "")
            self._flow.after_function(name, args, result)
            if self._routers:
                self._routers.after_function(name, args, result, [call for call, _ in self._running])
        return result

    def watch_block(self, block: torch.nn.Module, hooks: ExitStack) -> None:
        """Hook a possible block, until `hooks` is closed."""
        hooks.enter_context(block.register_forward_pre_hook(self._enter_block, with_kwargs=True))
        # The sum is taken before any hook of the user's, which may add what no module gives. The values are taken
        # after them, since those are what the next block gets.
        hooks.enter_context(block.register_forward_hook(self._leave_block, prepend=True))
        hooks.enter_context(block.register_forward_hook(self._keep_output))

    def watch_submodule(self, submodule: torch.nn.Module, hooks: ExitStack) -> None:
        """Hook a module within a possible block, until `hooks` is closed."""
        hooks.enter_context(submodule.register_forward_pre_hook(self._enter_submodule, with_kwargs=True))
        hooks.enter_context(submodule.register_forward_hook(self._leave_submodule))

    def _enter_block(self, block: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Start following a block from its input, unless it is called from within another."""
        entry = self._count_call(block, "input")
        stream = leading_tensor(args or kwargs)
        if self._flow is None and stream is not None:
            self.calls.append(_Call(entry, stream.clone()))
            self._flow = Flow(stream)
            self._routers = RouterSearch(stream.shape[:-1].numel()) if self._has_experts else None

    def _leave_block(self, block: torch.nn.Module, _args: Any, output: Any) -> None:
        """Record what the followed block's output is a sum of, and stop following it."""
        if self._flow and self.calls[-1].entry.module is block:
            stream = leading_tensor(output)
            if stream is not None:
                self.calls[-1].output_sum = self._flow.sum_of(stream)
            self.calls[-1].reads = self._flow.reads
            self.calls[-1].router = self._routers.router if self._routers else None
            self._flow = None
            self._routers = None

    def _keep_output(self, block: torch.nn.Module, _args: Any, output: Any) -> None:
        """Record a copy of the followed block's output."""
        if self.calls and self.calls[-1].entry.module is block:
            stream = leading_tensor(output)
            if stream is not None:
                self.calls[-1].stream_out = stream.clone()

    def _enter_submodule(self, submodule: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Note that a submodule is running, and keep its input for when it returns."""
        self._running.append((self._count_call(submodule, "output"), leading_tensor(args or kwargs)))

    def _leave_submodule(self, _submodule: torch.nn.Module, _args: Any, output: Any) -> None:
        """Report to the flow the submodule that has just returned, with its input and the modules around it."""
        call_stack = tuple(hook_point.module for hook_point, _ in self._running)
        if self._routers:
            self._routers.after_module([call for call, _ in self._running], output)
        hook_point, module_input = self._running.pop()
        if self._flow:
            self._flow.after_module(hook_point, call_stack, module_input, leading_tensor(output))

    def _count_call(self, module: torch.nn.Module, side: str) -> HookPoint:
        """Count a new call of a module, and return the hook point of that very call."""
        call = self._call_counts[module]
        self._call_counts[module] += 1
        return HookPoint(module, side, call)


def _run(model: torch.nn.Module, inputs: dict[str, Any], architecture: Architecture, **options: Any) -> Any:
    """Run a forward pass, and turn any failure but a lack of memory into an error for the user."""
    try:
        with torch.inference_mode(), without_cudnn_attention():
            return model(**inputs, **options)
    except Exception as error:  # whatever a model raises when it needs an image, a language or a package
        if is_out_of_memory(error):
            raise
        raise ActstoreError(
            f"This {architecture.model_type} model does not run on token ids alone: {first_line(error)}"
        ) from error


def _keeps_shape(call: _Call, shape: tuple[int, ...]) -> bool:
    """Tell whether a call both took and returned a tensor of this shape."""
    return call.stream_in.shape == shape and call.stream_out is not None and call.stream_out.shape == shape


def _is_residual_stream(calls: Sequence[_Call]) -> bool:
    """Tell whether each call takes the previous one's output, and returns its own input with something added."""
    is_chain = all(_nearly_equal(earlier.stream_out, later.stream_in) for earlier, later in pairwise(calls))
    return is_chain and all(is_residual(call.output_sum) for call in calls)


def _are_hidden_states(
    calls: Sequence[_Call], model: torch.nn.Module, inputs: dict[str, Any], architecture: Architecture
) -> bool:
    """Run the model again, and tell whether these calls' inputs are among the `hidden_states` that it reports.

    This accepts blocks that have something between them, as DeBERTa's have a convolution.
    """
    output = _run(model, inputs, architecture, output_hidden_states=True)
    hidden_states = getattr(output, "hidden_states", None) or ()

    def is_reported(stream: torch.Tensor | None) -> bool:
        return any(_nearly_equal(stream, state) for state in hidden_states)

    # The first block's input need not be the embeddings as reported, so it counts only if there is no other.
    checked_calls = calls[1:] if len(calls) > 1 else calls
    if not all(is_reported(call.stream_in) for call in checked_calls):
        return False
    # The last hidden state is often reported only after a final norm, so any of three signs will do for that block.
    last = calls[-1]
    follows_directly = len(calls) > 1 and _nearly_equal(calls[-2].stream_out, last.stream_in)
    return follows_directly or is_reported(last.stream_out) or is_residual(last.output_sum)


def _nearly_equal(one: Any, other: Any) -> bool:
    """Tell whether two values are tensors that differ by no more than two passes on a GPU may.

    NaN and infinities count as 0 here, so that the trial can report them properly later.
    """
    if not (torch.is_tensor(one) and torch.is_tensor(other)) or one.shape != other.shape:
        return False
    one = one.float().cpu().nan_to_num(0, 0, 0)
    other = other.float().cpu().nan_to_num(0, 0, 0)
    return bool((one - other).norm() <= 1e-4 * one.norm())
