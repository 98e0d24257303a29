"""The nnsight backend: any module path is a component."""

import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from actstore.messages import ActstoreError, unknown_choice
from actstore.models.anatomy.parts import HookPoint, Term
from actstore.models.backends.hooks import HookRunner, TermSum
from actstore.models.backends.runner import BLOCK_OUT, PROJECTED, Emit, first_tensor
from actstore.models.structure.architecture import Architecture
from actstore.models.text.batching import Batch
from actstore.models.text.windows import Window
from actstore.points import COMPONENTS, Point


def wrap_in_envoy(model: Any) -> Any:
    from nnsight import NNsight

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Module .* has a submodule named")
        return NNsight(model)


class TraceRunner(HookRunner):
    """Finds modules as the default backend does, and reads them inside an nnsight trace."""

    def __init__(self, envoy: Any, architecture: Architecture, final_norm: bool) -> None:
        super().__init__(envoy._module, architecture, final_norm)
        self._envoy, self.root = envoy, envoy._module
        self._paths = {module: path for path, module in self.root.named_modules()}
        self._envoys = {child._module: child for child in envoy.modules()}
        self._orders: dict[frozenset[Point], list[tuple[Point, Term]]] = {}
        self.can_pack = self.can_pack and not hasattr(envoy, "pipeline")  # a pipeline makes its own masks

    def run(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        sums = {point: TermSum(point, self.terms(point), batch, emit) for point in points}
        terms = self._in_execution_order(points)
        if any(term.tap.call for _, term in terms):
            raise ActstoreError("The nnsight backend cannot read a block that serves several layers. Use --backend hf.")
        sources = [(point, self._envoys[term.tap.module], term.tap.side) for point, term in terms]
        values: list[torch.Tensor] = []
        with torch.no_grad(), self._envoy.trace(**self.inputs(batch)) as tracer:
            for point, envoy, side in sources:
                values.append(first_tensor(point, getattr(envoy, side)).clone())
            tracer.stop()
        for (point, term), value in zip(terms, values, strict=True):
            sums[point].add(term, value)

    def native_layers(self, component: str) -> range:
        if self._find(self.root, component) is None and self._find(self.base, component) is None:
            self.terms((component, 1))
            return range(1, len(self.blocks) + 1)
        # A single module belongs to the last layer that has begun when it is read.
        starts = [("resid", layer) for layer in range(len(self.blocks))]
        order = [point for point, _ in self._in_execution_order([*starts, (component, 0)])]
        if (component, 0) not in order:
            raise ActstoreError(f"The model never calls {component}.")
        layer = order.index((component, 0))
        return range(layer, layer + 1)

    def terms(self, point: Point) -> Sequence[Term]:
        component, layer = point
        if component in (*COMPONENTS, BLOCK_OUT, PROJECTED):
            return super().terms(point)
        tap = self._find(self.root, component) or self._find(self.base, component)
        tap = tap or self._find(self.blocks[layer - 1].entry.module, component)
        if tap is None:
            in_block = [path for path, _ in self.blocks[0].entry.module.named_modules() if path]
            elsewhere = [path for path in self._paths.values() if path and not re.search(r"\.[0-9]+(\.|$)", path)]
            raise unknown_choice("component", component, [*COMPONENTS, *in_block, *elsewhere])
        return [Term(tap)]

    @staticmethod
    def _find(parent: torch.nn.Module, component: str) -> HookPoint | None:
        match = re.fullmatch(r"(.*?)(?:\.(input|output))?", re.sub(r"\[([0-9]+)\]", r".\1", component))
        modules = dict(parent.named_modules())
        path = component if component in modules or match is None else match[1]
        side = "output" if path == component or match is None else match[2] or "output"
        return HookPoint(modules[path], side) if path in modules else None

    def _in_execution_order(self, points: Collection[Point]) -> list[tuple[Point, Term]]:
        """A trace must ask for values in the order that they are computed."""
        key = frozenset(points)
        if key not in self._orders:
            order: list[tuple[Point, Term]] = []
            terms = [(point, term) for point in points for term in self.terms(point)]
            with ExitStack() as hooks, torch.no_grad():
                for entry in terms:
                    hooks.enter_context(entry[1].tap.attach(partial(lambda seen, _: order.append(seen), entry)))
                self.root(**self.inputs(Batch.of([[Window(np.arange(5, 8), np.arange(3))]])))
            if len(set(order)) < len(order):
                repeated = next(point for point, term in order if order.count((point, term)) > 1)
                raise ActstoreError(f"{repeated[0]} is computed more than once per layer, so it has no single value.")
            self._orders[key] = order
        return self._orders[key]
