"""Describes the parts of a model's block as places to put hooks. `dissecting.py` finds them, and backends hook them."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

LINEAR = "linear"  # the side of a hook point that lies within a module: the result of its first linear map


class HookPoint(NamedTuple):
    """A place in a forward pass: the input or the output of a module, or the first linear map within it."""

    module: torch.nn.Module
    side: str  # "input", "output" or `LINEAR`
    call: int | None = None  # which call in a pass, for a module that serves several layers. None means every call

    def attach(self, receive: Callable[[Any], torch.Tensor | None]) -> AbstractContextManager[Any]:
        """Register a hook that calls `receive` with the module's output or its arguments, and return a context.

        Leaving that context removes the hook. If `receive` returns a tensor, that replaces the value's leading tensor.
        Calls are counted from now on, so a hook point with a `call` must be attached anew for each forward pass.
        """
        call_numbers = count()

        def visit(value: Any) -> Any:
            call = next(call_numbers)
            if self.call is not None and call != self.call:
                return value
            replacement = receive(value)
            return value if replacement is None else with_leading_tensor(value, replacement)

        def on_output(_module: torch.nn.Module, _args: Any, output: Any) -> Any:
            return visit(output)

        def on_input(_module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
            if args:
                return visit(args), kwargs
            return args, visit(kwargs)

        if self.side == LINEAR:
            return _FirstLinearMap(visit).attach(self.module)
        if self.side == "output":
            return self.module.register_forward_hook(on_output)
        return self.module.register_forward_pre_hook(on_input, with_kwargs=True)


class _FirstLinearMap(TorchFunctionMode):
    """Passes the result of the first `torch.nn.functional.linear` in each call of a module through `visit`.

    Most routers compute their logits and choose the experts in one module, so its output is too late for an edit.
    """

    def __init__(self, visit: Callable[[Any], Any]) -> None:
        super().__init__()
        self._visit = visit
        self._is_waiting = False
        self._active = ExitStack()

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not self._is_waiting or function is not torch.nn.functional.linear:
            return result
        self._is_waiting = False
        return self._visit(result)

    def attach(self, module: torch.nn.Module) -> ExitStack:
        """Watch torch's functions whenever the module runs, until the returned stack is closed."""
        hooks = ExitStack()
        hooks.push(self._active)
        hooks.enter_context(module.register_forward_pre_hook(self._enter_module))
        # Modes form a stack, so of several on one module the last to enter must be the first to leave.
        hooks.enter_context(module.register_forward_hook(self._leave_module, prepend=True, always_call=True))
        return hooks

    def _enter_module(self, *_: Any) -> None:
        self._is_waiting = True
        self._active.enter_context(self)

    def _leave_module(self, *_: Any) -> None:
        self._active.close()


class Term(NamedTuple):
    """The value at a hook point, times a factor. A component is the sum of one or more terms."""

    hook_point: HookPoint
    scale: float = 1.0


class ResidualStep(NamedTuple):
    """One update of the residual stream: `stream = scale * norm(stream) + the sum of the components`.

    A pre-norm block, which norms only its branches, is one step without a norm. A post-norm block is several.
    """

    norm: Callable[[torch.Tensor], torch.Tensor] | None
    scale: float
    components: tuple[str, ...]


class OutputProjection(NamedTuple):
    """The last linear layer of attention or of the MLP. Its input is the component `attn`, or `mlp_hidden`."""

    hook_point: HookPoint  # that input
    # The linear layer and any norms after it, each with a factor. In order, they turn that input into `adds`.
    path: tuple[tuple[torch.nn.Module, float], ...]
    heads: int | None  # None if the trace did not show their number
    width: int  # of that input
    adds: Term  # what comes of it in the residual stream


class Router(NamedTuple):
    """The logits from which a mixture of experts chooses each token's experts."""

    hook_point: HookPoint
    width: int


@dataclass(frozen=True)
class Block:
    """One layer of a model: where the residual stream enters and leaves it, and what is added in between."""

    entry: HookPoint
    exit: HookPoint
    steps: tuple[ResidualStep, ...] = ()  # empty if its output could not be traced to its input and what is added
    terms: Mapping[str, tuple[Term, ...]] = field(default_factory=dict)  # of each named component but `resid`
    attention: tuple[Term, ...] = ()  # the terms of `attn_out` that are attention proper, and no other mixer
    projections: Mapping[str, OutputProjection] = field(default_factory=dict)  # of `attn` and `mlp_hidden`
    router: Router | None = None
    mid_reader: HookPoint | None = None  # a module's input that is `resid_mid`, which proves that sum

    def lacks(self, component: str) -> bool:
        """Tell whether the block is known to have no such component. This is false if it could not be traced."""
        if not self.steps:
            return False
        if component == "attn":
            return not self.attention
        return not self.terms.get(component)


def leading_tensor(value: Any) -> torch.Tensor | None:
    """Return the main tensor of a module's arguments or output, or None if it has none.

    That is the value itself, the first item of a tuple or list, or a dictionary's `hidden_states` or else first value.
    """
    if isinstance(value, dict):
        if torch.is_tensor(value.get("hidden_states")):
            return value["hidden_states"]
        value = tuple(value.values())
    if isinstance(value, tuple | list) and value:
        value = value[0]
    return value if torch.is_tensor(value) else None


def with_leading_tensor(value: Any, tensor: torch.Tensor) -> Any:
    """Return a copy of a module's arguments or output, with `tensor` in the place that `leading_tensor` reads."""
    if isinstance(value, dict):
        key = "hidden_states" if torch.is_tensor(value.get("hidden_states")) else next(iter(value))
        value = copy.copy(value)
        value[key] = tensor
        return value
    if isinstance(value, tuple | list):
        rebuild = getattr(value, "_make", type(value))  # a named tuple has `_make`
        return rebuild([tensor, *value[1:]])
    return tensor
