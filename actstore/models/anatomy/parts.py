"""The parts of a block, as places to put hooks."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle


class HookPoint(NamedTuple):
    module: torch.nn.Module
    side: str  # "input" or "output"
    call: int | None = None  # which call in a forward pass, for a module that serves several layers

    def attach(self, receive: Callable[[Any], torch.Tensor | None]) -> RemovableHandle:
        """A tensor that `receive` returns takes the place of the leading one."""
        calls = count()

        def hook(value: Any) -> Any:
            replacement = receive(value) if self.call in (None, next(calls)) else None
            return value if replacement is None else with_leading_tensor(value, replacement)

        if self.side == "output":
            return self.module.register_forward_hook(lambda _module, _args, output: hook(output))
        return self.module.register_forward_pre_hook(
            lambda _, args, named: (hook(args), named) if args else (args, hook(named)), with_kwargs=True
        )


class Term(NamedTuple):
    """A component is the sum of its terms."""

    tap: HookPoint
    scale: float = 1.0


class ResidualStep(NamedTuple):
    """`stream = scale * norm(stream) + the components`. A block that norms only its branches is one step."""

    norm: Callable[[torch.Tensor], torch.Tensor] | None
    scale: float
    components: tuple[str, ...]


class OutputProjection(NamedTuple):
    """`attn` enters `tap`. From there, these modules and their factors lead to what attention adds."""

    tap: HookPoint
    path: tuple[tuple[torch.nn.Module, float], ...]
    heads: int | None
    width: int


@dataclass(frozen=True)
class Block:
    entry: HookPoint
    exit: HookPoint
    steps: tuple[ResidualStep, ...] = ()  # none where its output could not be traced to its input and what is added
    terms: Mapping[str, tuple[Term, ...]] = field(default_factory=dict)  # of `attn_out` and `mlp_out`
    attention: tuple[Term, ...] = ()  # those terms of `attn_out` that are attention proper
    projection: OutputProjection | None = None

    def lacks(self, component: str) -> bool:
        """Whether it is known to have no such part."""
        return bool(self.steps) and not (self.attention if component == "attn" else self.terms.get(component))


def leading_tensor(value: Any) -> torch.Tensor | None:
    """Modules take and give a tensor, or a tuple, a dictionary or a model output that starts with one."""
    if isinstance(value, dict):
        value = value["hidden_states"] if torch.is_tensor(value.get("hidden_states")) else tuple(value.values())
    first = value[0] if isinstance(value, tuple | list) and value else value
    return first if torch.is_tensor(first) else None


def with_leading_tensor(value: Any, tensor: torch.Tensor) -> Any:
    if isinstance(value, dict):
        value = copy.copy(value)
        value["hidden_states" if torch.is_tensor(value.get("hidden_states")) else next(iter(value))] = tensor
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([tensor, *value[1:]])
    return tensor
