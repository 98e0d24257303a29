"""Describes the parts of a model's block as places to put hooks. `dissecting.py` finds them, and backends hook them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle


class HookPoint(NamedTuple):
    """A place in a forward pass: the input or the output of a module."""

    module: torch.nn.Module
    side: str  # "input" or "output"
    call: int | None = None  # which call in a pass, for a module that serves several layers. None means every call

    def attach(self, receive: Callable[[Any], torch.Tensor | None]) -> RemovableHandle:
        """Register a hook that calls `receive` with the module's output or its arguments, and return its handle.

        If `receive` returns a tensor, that replaces the value's leading tensor. Calls are counted from now on, so a
        hook point with a `call` must be attached anew for each forward pass.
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

        if self.side == "output":
            return self.module.register_forward_hook(on_output)
        return self.module.register_forward_pre_hook(on_input, with_kwargs=True)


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
    """Attention's last linear layer. Its input, which is the heads' outputs side by side, is the component `attn`."""

    hook_point: HookPoint  # that input
    # The linear layer and any norms after it, each with a factor. In order, they turn `attn` into what attention adds.
    path: tuple[tuple[torch.nn.Module, float], ...]
    heads: int | None  # None if the trace did not show their number
    width: int  # of `attn`


@dataclass(frozen=True)
class Block:
    """One layer of a model: where the residual stream enters and leaves it, and what is added in between."""

    entry: HookPoint
    exit: HookPoint
    steps: tuple[ResidualStep, ...] = ()  # empty if its output could not be traced to its input and what is added
    terms: Mapping[str, tuple[Term, ...]] = field(default_factory=dict)  # of `attn_out` and `mlp_out`
    attention: tuple[Term, ...] = ()  # the terms of `attn_out` that are attention proper, and no other mixer
    projection: OutputProjection | None = None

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
