"""Follows one block's forward pass, and writes each tensor of the residual stream's size as a weighted sum.

The summands are the block's input and the outputs of its modules. An ordinary block's output, for example, comes out
as `{input: 1, attention's output: 1, MLP's output: 1}`. `sorting.py` then decides which summand is which.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from actstore.models.anatomy.parts import HookPoint

# Names of torch functions, without their underscores.
_RESHAPING = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "getitem"}
# These keep the values, in evaluation mode and short of an overflow. The trial then checks the numbers.
_UNCHANGING = {*_RESHAPING, "to", "type", "type_as", "float", "contiguous", "clone", "detach", "dropout", "clamp"}
_ADDING = {"add", "iadd", "radd"}
_MULTIPLYING = {"mul", "imul", "rmul"}
_DIVIDING = {"div", "truediv", "itruediv"}


@dataclass(eq=False)
class Summand:
    """A tensor that sums are written in terms of: the block's input, a module's output, or one of unknown origin."""

    hook_point: HookPoint | None = None  # None if it is no module's output
    call_stack: tuple[torch.nn.Module, ...] = ()  # the modules that were running, outermost first, down to its own
    made_from: Sum | None = None  # for a norm, its input. For another module, what its output was a sum of inside it
    is_norm: bool = False
    is_stream: bool = False  # it is the block's input, or the norm of a sum that holds the stream
    heads: int | None = None  # the number of attention heads, if its module's input was such heads side by side
    input_width: int = 0  # of its module


Sum = dict[Summand, float]  # each summand's factor


class Flow:
    """Knows the sum behind each tensor in one call of a block. `stream` is the block's input."""

    def __init__(self, stream: torch.Tensor) -> None:
        self._shape = stream.shape
        # By the tensor's id. The tensor is kept too, so that no other takes its id.
        self._sums: dict[int, tuple[torch.Tensor, Sum]] = {}
        # From the last reshape that put attention heads side by side: their number, and their width together.
        self._n_heads = 0
        self._heads_width = 0
        self.reads: list[tuple[HookPoint, Sum]] = []  # the modules' inputs that are like the stream, and their sums
        self._remember(stream, {Summand(is_stream=True): 1.0})

    def sum_of(self, tensor: torch.Tensor) -> Sum:
        """Return what a tensor is a sum of. One that has not been seen becomes a summand of unknown origin."""
        if id(tensor) not in self._sums:
            self._remember(tensor, {Summand(): 1.0})
        _, total = self._sums[id(tensor)]
        return total

    def after_function(self, name: str, arguments: tuple[Any, ...], result: Any) -> None:
        """Take note of a torch function's result: the sum that it is, and whether it joined attention heads."""
        if not torch.is_tensor(result) or not arguments:
            return
        name = name.strip("_")
        first = arguments[0]
        if name in _RESHAPING and first.ndim == 4 and first.shape[:2] == self._shape[:2]:
            _rows, _length, n_heads, head_width = first.shape
            if result.shape[-1:] == (n_heads * head_width,):
                self._n_heads = n_heads
                self._heads_width = n_heads * head_width
        if self._is_like_stream(result):
            total = self._as_sum(name, arguments)
            self._remember(result, total or {Summand(): 1.0})

    def after_module(
        self, hook_point: HookPoint, call_stack: tuple[torch.nn.Module, ...], module_input: Any, output: Any
    ) -> None:
        """Make a module's output a summand of its own, if it is as wide as the stream.

        Two kinds of module are looked through instead, so that their output stays the sum that it was: those without
        weights, and those other than norms whose output already holds the stream.
        """
        if self._is_like_stream(module_input):
            self.reads.append((hook_point._replace(side="input"), self.sum_of(module_input)))
        if not self._is_like_stream(output) or output.shape[-1] != self._shape[-1]:
            return
        module = hook_point.module
        if is_norm(module) and self._is_like_stream(module_input):
            input_sum = self.sum_of(module_input)
            summand = Summand(hook_point, call_stack, input_sum, is_norm=True, is_stream=holds_stream(input_sum))
            self._remember(output, {summand: 1.0})
            return
        has_parameters = next(module.parameters(), None) is not None
        if not has_parameters and not is_projection(module):
            return
        output_sum = self.sum_of(output)
        if holds_stream(output_sum):
            return  # it adds to the stream itself, so what it adds lies within it
        input_width = module_input.shape[-1] if torch.is_tensor(module_input) else 0
        heads = self._n_heads if input_width == self._heads_width else None
        summand = Summand(hook_point, call_stack, output_sum, heads=heads, input_width=input_width)
        self._remember(output, {summand: 1.0})

    def _as_sum(self, name: str, arguments: tuple[Any, ...]) -> Sum | None:
        """Return the result of a torch function as a sum, or None unless it only copies, adds or scales tensors."""
        if name in _UNCHANGING:
            return self.sum_of(arguments[0]) if self._is_like_stream(arguments[0]) else None
        if len(arguments) != 2:
            return None
        sums = [self.sum_of(argument) for argument in arguments if self._is_like_stream(argument)]
        if name in _ADDING and len(sums) == 2:
            left, right = sums
            return {summand: left.get(summand, 0) + right.get(summand, 0) for summand in (*left, *right)}
        numbers = [float(argument) for argument in arguments if _is_number(argument)]
        if not sums or not numbers:
            return None
        if name in _MULTIPLYING:
            return _scaled(sums[0], numbers[0])
        if name in _DIVIDING and _is_number(arguments[1]):
            return _scaled(sums[0], 1 / numbers[0])
        if name in _ADDING and numbers[0] == 0:
            return sums[0]
        return None

    def _is_like_stream(self, value: Any) -> bool:
        """Tell whether a value is a floating-point tensor with as many elements as the stream, in any shape."""
        return torch.is_tensor(value) and value.is_floating_point() and value.numel() == self._shape.numel()

    def _remember(self, tensor: torch.Tensor, total: Sum) -> None:
        self._sums[id(tensor)] = (tensor, total)


def holds_stream(total: Sum) -> bool:
    """Tell whether the residual stream is among a sum's summands."""
    return any(summand.is_stream for summand in total)


def is_norm(module: torch.nn.Module) -> bool:
    """Tell whether a module is a normalisation layer: its class is named so, and it has no submodules."""
    return "Norm" in type(module).__name__ and next(module.children(), None) is None


def is_projection(module: torch.nn.Module) -> bool:
    """Tell whether a module is a linear layer, even a quantised one, an adapter's wrapper or GPT-2's `Conv1D`."""
    return hasattr(module, "in_features") or hasattr(module, "nf")


def _scaled(total: Sum, factor: float) -> Sum:
    return {summand: scale * factor for summand, scale in total.items()}


def _is_number(value: Any) -> bool:
    """Tell whether a value is a Python number, or a tensor of one element that can be read."""
    return isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1 and not value.is_meta)
