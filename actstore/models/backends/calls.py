"""Finds the layer and the call that a module path stands for, from the order in which a model calls its modules."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import torch

from actstore.messages import ActstoreError
from actstore.models.anatomy.parts import Block, HookPoint
from actstore.models.backends.runner import repeated_error
from actstore.models.structure.paths import ModuleSide, find_below, find_in_model, unknown_path


class ModuleCalls:
    """The order of every module's calls in one forward pass of `model`, which `run` makes.

    `base` is the model without its head.
    """

    def __init__(self, model: Any, base: torch.nn.Module, blocks: Sequence[Block], run: Callable[[], object]) -> None:
        self._model = model
        self._base = base
        self._blocks = blocks
        self._times: dict[ModuleSide, list[int]] = defaultdict(list)  # when each input or output came
        self._hook_points: dict[str, tuple[range, dict[int, HookPoint]]] = {}
        clock = count()

        def record(place: ModuleSide, *_: Any) -> None:
            self._times[place].append(next(clock))

        with ExitStack() as hooks, torch.no_grad():
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(record, ModuleSide(module, "input"))))
                hooks.enter_context(module.register_forward_hook(partial(record, ModuleSide(module, "output"))))
            run()

    def layers(self, path: str) -> range:
        """Return the layers of a path: every block's for a path within a block, and else a single layer."""
        layers, _ = self._look_up(path)
        return layers

    def hook_points(self, path: str) -> dict[int, HookPoint]:
        """Return a path's hook point at each layer that calls its module."""
        _, hook_points = self._look_up(path)
        return hook_points

    def _look_up(self, path: str) -> tuple[range, dict[int, HookPoint]]:
        """Find a path's layers and hook points, once, and refuse a path that the model lacks or never calls."""
        if path not in self._hook_points:
            single = find_in_model(self._model, self._base, path)
            hook_points = self._in_model(path, single) if single else self._in_blocks(path)
            if not hook_points:
                raise ActstoreError(f"The model never calls {path}.")
            layers = range(min(hook_points), max(hook_points) + 1) if single else range(1, len(self._blocks) + 1)
            self._hook_points[path] = (layers, hook_points)
        return self._hook_points[path]

    def _in_model(self, path: str, place: ModuleSide) -> dict[int, HookPoint]:
        """Return a single module's hook point, under the last layer that has begun when it is read."""
        times = self._times[place]
        if len(times) > 1:
            raise repeated_error(path)
        block_starts = [self._time_of(block.entry) for block in self._blocks]
        return {bisect_right(block_starts, time): HookPoint(*place) for time in times}

    def _in_blocks(self, path: str) -> dict[int, HookPoint]:
        """Return, by layer, the hook point of the one call that each block makes to its module at this path."""
        places = [find_below(block.entry.module, path) for block in self._blocks]
        if not any(places):
            raise unknown_path(path, self._model, [block.entry.module for block in self._blocks])
        hook_points = {}
        for layer, (block, place) in enumerate(zip(self._blocks, places, strict=True), start=1):
            if place is None:
                continue
            start = self._time_of(block.entry)
            stop = self._time_of(block.exit)
            calls = [call for call, time in enumerate(self._times[place]) if start < time < stop]
            if len(calls) > 1:
                raise repeated_error(path)
            if calls:
                hook_points[layer] = HookPoint(*place, calls[0])
        return hook_points

    def _time_of(self, hook_point: HookPoint) -> int:
        return self._times[ModuleSide(hook_point.module, hook_point.side)][hook_point.call or 0]
