"""Avoids running the layers below an edit again, by replaying what they returned in an unedited pass."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch

from actstore.models.anatomy.parts import Block, leading_tensor, with_leading_tensor


class Replay:
    """Records one batch's block outputs at some depths, and lets later passes over that batch start from there.

    A depth is a number of blocks: at depth 3, the third block's output is recorded and the first three are skipped.
    """

    def __init__(self, blocks: Sequence[Block], depths: Collection[int]) -> None:
        self._blocks = blocks
        self._depths = set(depths) - {0}
        self._outputs: dict[int, Any] = {}  # by depth

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep the output at each depth from the one forward pass that is run within this context."""

        def keep(depth: int, call_numbers: Iterator[int], _module: Any, _args: Any, output: Any) -> None:
            if next(call_numbers) == self._blocks[depth - 1].exit.call:  # one module may serve several layers
                self._outputs[depth] = _copy_output(output)

        with ExitStack() as hooks:
            for depth in self._depths:
                module = self._blocks[depth - 1].exit.module
                # Before any hook of the user's, since those run again on what is replayed.
                hooks.enter_context(module.register_forward_hook(partial(keep, depth, count()), prepend=True))
            yield

    @contextmanager
    def skipping(self, depth: int, copies: int = 1) -> Iterator[None]:
        """Make the first `depth` blocks return the output recorded at that depth, instead of running, for one pass.

        The pass is over `copies` copies of the batch. If that depth was not recorded, every block runs as usual.
        """
        skipped = [block.exit.module for block in self._blocks[:depth]] if depth in self._outputs else []

        def replay_or_run(forward: Any, call_numbers: Iterator[int], n_skipped: int, *args: Any, **kwargs: Any) -> Any:
            """Replay a module's first `n_skipped` calls. Any later ones belong to layers that must run."""
            if next(call_numbers) < n_skipped:
                return _copy_output(self._outputs[depth], copies)
            return forward(*args, **kwargs)

        with ExitStack() as patches:
            for module in set(skipped):
                patched_forward = partial(replay_or_run, module.forward, count(), skipped.count(module))
                if "forward" in vars(module):  # the instance has its own, as accelerate leaves it
                    patches.callback(setattr, module, "forward", module.forward)
                else:
                    patches.callback(delattr, module, "forward")
                module.forward = patched_forward
            yield


def _copy_output(output: Any, copies: int = 1) -> Any:
    """Return a block's output with its leading tensor copied, and its rows repeated `copies` times.

    A copy is needed even for one, since a model may change the tensor in place.
    """
    tensor = leading_tensor(output)
    if tensor is None:
        return output
    return with_leading_tensor(output, torch.cat([tensor] * copies))
