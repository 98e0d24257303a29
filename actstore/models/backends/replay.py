"""Spares running the layers below an edit again: their blocks hand back what they gave in a plain pass."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch

from actstore.models.anatomy.parts import Block, leading_tensor, with_leading_tensor


class Replay:
    """For one batch. A depth is a number of blocks."""

    def __init__(self, blocks: Sequence[Block], depths: Collection[int]) -> None:
        self._blocks, self._depths = blocks, set(depths) - {0}
        self._outputs: dict[int, Any] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        def keep(depth: int, calls: Iterator[int], _module: Any, _args: Any, output: Any) -> None:
            if next(calls) == self._blocks[depth - 1].exit.call:
                self._outputs[depth] = _copied(output)

        with ExitStack() as hooks:
            for depth in self._depths:  # before any hook of the user's, which runs again on what is handed back
                module = self._blocks[depth - 1].exit.module
                hooks.enter_context(module.register_forward_hook(partial(keep, depth, count()), prepend=True))
            yield

    @contextmanager
    def skipping(self, depth: int, copies: int = 1) -> Iterator[None]:
        """For so many copies of the batch. Every block runs where that depth was not recorded."""
        skipped = [block.exit.module for block in self._blocks[:depth]] if depth in self._outputs else []

        def stand_in(forward: Any, calls: Iterator[int], n_skipped: int, *args: Any, **named: Any) -> Any:
            return _copied(self._outputs[depth], copies) if next(calls) < n_skipped else forward(*args, **named)

        with ExitStack() as patches:
            for module in set(skipped):
                replaying = partial(stand_in, module.forward, count(), skipped.count(module))
                if "forward" in vars(module):  # as accelerate leaves it
                    patches.callback(setattr, module, "forward", module.forward)
                else:
                    patches.callback(delattr, module, "forward")
                module.forward = replaying
            yield


def _copied(output: Any, copies: int = 1) -> Any:
    """Since a model may change it in place."""
    tensor = leading_tensor(output)
    return output if tensor is None else with_leading_tensor(output, torch.cat([tensor] * copies))
