"""Finds the logits of a mixture of experts' router, as the linear map whose result a block goes on to rank.

`dissecting.py` reports to it every torch function and module within one block.
"""

from collections.abc import Sequence
from typing import Any

import torch

from actstore.models.anatomy.flow import is_projection
from actstore.models.anatomy.parts import LINEAR, HookPoint, Router
from actstore.models.anatomy.sorting import is_attention

_RANKING = {"topk", "max", "argmax", "sort", "argsort"}


class RouterSearch:
    """Follows the results of a block's linear maps to see which are ranked. `n_tokens` are in the whole batch."""

    def __init__(self, n_tokens: int) -> None:
        self._n_tokens = n_tokens
        # By a tensor's id, the map that it was computed from. The tensor is kept too, so that no other takes its id.
        self._origins: dict[int, tuple[torch.Tensor, Router]] = {}
        self._with_linear_map: set[HookPoint] = set()  # the calls of modules in which one has been computed
        self._ranked: set[Router] = set()

    @property
    def router(self) -> Router | None:
        """Return the block's router, or None unless exactly one map was ranked."""
        return next(iter(self._ranked)) if len(self._ranked) == 1 else None

    def after_function(self, name: str, arguments: Sequence[Any], result: Any, running: Sequence[HookPoint]) -> None:
        """Take note of a torch function. `running` are the modules that it was called in, outermost first."""
        if not running or any(is_attention(call.module) for call in running):  # sparse attention ranks tokens
            return
        if name == LINEAR:
            if running[-1] not in self._with_linear_map:  # a hook can take only a module's first
                self._start_at(running[-1]._replace(side=LINEAR), result)
            self._with_linear_map.update(running)
            return
        origins = [self._origins[id(argument)] for argument in arguments if id(argument) in self._origins]
        if not origins:
            return
        scores, router = origins[0]
        if name in _RANKING:
            self._ranked.add(router)
        elif torch.is_tensor(result) and result.numel() == scores.numel():  # such as a softmax, or an added bias
            self._origins[id(result)] = (result, router)

    def after_module(self, running: Sequence[HookPoint], output: Any) -> None:
        """Take note of the output of the last of the `running` modules. A linear layer's is hooked as it is."""
        if is_projection(running[-1].module) and not any(is_attention(call.module) for call in running):
            self._start_at(running[-1], output)

    def _start_at(self, hook_point: HookPoint, values: Any) -> None:
        """Start following a linear map's result, if that is several numbers for each token."""
        if torch.is_tensor(values) and values.shape[-1] > 1 and values.shape[:-1].numel() == self._n_tokens:
            self._origins[id(values)] = (values, Router(hook_point, values.shape[-1]))
