"""Follows one block's forward pass, and keeps each tensor of the stream's size as a sum of modules' outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from actstore.models.anatomy.parts import HookPoint

_RESHAPING = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "getitem"}
# In evaluation mode, and short of an overflow. The trial then checks the numbers.
_UNCHANGING = {*_RESHAPING, "to", "type", "type_as", "float", "contiguous", "clone", "detach", "dropout", "clamp"}
_ADDING, _MULTIPLYING = {"add", "iadd", "radd"}, {"mul", "imul", "rmul"}
_DIVIDING = {"div", "truediv", "itruediv"}


@dataclass(eq=False)
class Summand:
    """A tensor that is not known to be a sum of others."""

    tap: HookPoint | None = None  # None where no module gives it
    within: tuple[torch.nn.Module, ...] = ()  # the modules that were running, outermost first, down to its own
    made_from: Sum | None = None  # a norm's input, or else what its module's output was a sum of
    is_norm: bool = False
    is_stream: bool = False  # the block's input, or a norm of a sum that holds it
    heads: int | None = None  # where its module's input was laid out from heads
    input_width: int = 0


Sum = dict[Summand, float]


class Flow:
    def __init__(self, stream: torch.Tensor) -> None:
        self._shape = stream.shape
        self._sums: dict[int, tuple[torch.Tensor, Sum]] = {}  # with the tensor, so that no other takes its id
        self._joined_heads = 0, 0  # how many, and their width together, when some were last put side by side
        self._remember(stream, {Summand(is_stream=True): 1.0})

    def sum_of(self, tensor: torch.Tensor) -> Sum:
        if id(tensor) not in self._sums:
            self._remember(tensor, {Summand(): 1.0})
        return self._sums[id(tensor)][1]

    def after_function(self, name: str, arguments: tuple[Any, ...], result: Any) -> None:
        if not torch.is_tensor(result) or not arguments:
            return
        name, first = name.strip("_"), arguments[0]
        is_by_head = name in _RESHAPING and first.ndim == 4 and first.shape[:2] == self._shape[:2]
        if is_by_head and result.shape[-1:] == (first.shape[2] * first.shape[3],):
            self._joined_heads = first.shape[2], result.shape[-1]
        if self._is_like_stream(result):
            self._remember(result, self._as_sum(name, arguments) or {Summand(): 1.0})

    def after_module(self, tap: HookPoint, within: tuple[torch.nn.Module, ...], given: Any, output: Any) -> None:
        if not self._is_like_stream(output) or output.shape[-1] != self._shape[-1]:
            return
        if is_norm(tap.module) and self._is_like_stream(given):
            normed = self.sum_of(given)
            origin = Summand(tap, within, normed, is_norm=True, is_stream=holds_stream(normed))
        elif next(tap.module.parameters(), None) is None and not is_projection(tap.module):
            return
        elif holds_stream(self.sum_of(output)):
            return  # it adds to the stream itself, so what it adds lies within it
        else:
            heads, joined_width = self._joined_heads
            width = given.shape[-1] if torch.is_tensor(given) else 0
            origin = Summand(tap, within, self.sum_of(output), input_width=width)
            origin.heads = heads if width == joined_width else None
        self._remember(output, {origin: 1.0})

    def _as_sum(self, name: str, arguments: tuple[Any, ...]) -> Sum | None:
        if name in _UNCHANGING:
            return self.sum_of(arguments[0]) if self._is_like_stream(arguments[0]) else None
        if len(arguments) != 2:
            return None
        sums = [self.sum_of(argument) for argument in arguments if self._is_like_stream(argument)]
        if name in _ADDING and len(sums) == 2:
            return {origin: sums[0].get(origin, 0) + sums[1].get(origin, 0) for origin in (*sums[0], *sums[1])}
        numbers = [float(argument) for argument in arguments if _is_number(argument)]
        if not (sums and numbers):
            return None
        if name in _MULTIPLYING or (name in _DIVIDING and _is_number(arguments[1])):
            factor = numbers[0] if name in _MULTIPLYING else 1 / numbers[0]
            return {origin: scale * factor for origin, scale in sums[0].items()}
        return sums[0] if name in _ADDING and numbers[0] == 0 else None

    def _is_like_stream(self, value: Any) -> bool:
        return torch.is_tensor(value) and value.is_floating_point() and value.numel() == self._shape.numel()

    def _remember(self, tensor: torch.Tensor, origins: Sum) -> None:
        self._sums[id(tensor)] = tensor, origins


def holds_stream(origins: Sum) -> bool:
    return any(origin.is_stream for origin in origins)


def is_norm(module: torch.nn.Module) -> bool:
    return "Norm" in type(module).__name__ and next(module.children(), None) is None


def is_projection(module: torch.nn.Module) -> bool:
    """A linear layer, also where it is quantised, wrapped by an adapter, or GPT-2's transposed one."""
    return hasattr(module, "in_features") or hasattr(module, "nf")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1 and not value.is_meta)
