"""The nnsight backend, in which any module path is a component."""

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
    """Wrap a transformers model for nnsight, which calls such a wrapper of a module an envoy."""
    from nnsight import NNsight

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Module .* has a submodule named")
        return NNsight(model)


class TraceRunner(HookRunner):
    """Finds modules as the default backend does, and reads them inside an nnsight trace."""

    def __init__(self, envoy: Any, architecture: Architecture, final_norm: bool) -> None:
        super().__init__(envoy._module, architecture, final_norm)
        self._envoy = envoy
        self.root = envoy._module
        self._paths = {module: path for path, module in self.root.named_modules()}
        self._envoys = {child._module: child for child in envoy.modules()}
        self._execution_orders: dict[frozenset[Point], list[tuple[Point, Term]]] = {}
        if hasattr(envoy, "pipeline"):  # which makes its own masks
            self.can_pack = False

    def run(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        """Read every term of these points in one trace, and afterwards emit each point's sum."""
        sums = {point: TermSum(point, self.terms(point), batch, emit) for point in points}
        terms = self._in_execution_order(points)
        if any(term.hook_point.call for _, term in terms):  # a module's second or later call
            raise ActstoreError("The nnsight backend cannot read a block that serves several layers. Use --backend hf.")
        sources = [(point, self._envoys[term.hook_point.module], term.hook_point.side) for point, term in terms]
        values: list[torch.Tensor] = []
        with torch.no_grad(), self._envoy.trace(**self.inputs(batch)) as tracer:
            for point, envoy, side in sources:
                values.append(first_tensor(point, getattr(envoy, side)).clone())
            tracer.stop()
        for (point, term), value in zip(terms, values, strict=True):
            sums[point].add(term, value)

    def native_layers(self, component: str) -> range:
        """Return the layers of a module path: all blocks' for a path within a block, and else a single layer."""
        is_single_module = self._find(self.root, component) or self._find(self.base, component)
        if not is_single_module:
            self.terms((component, 1))  # which refuses a path that the first block does not have either
            return range(1, len(self.blocks) + 1)
        # A single module belongs to the last layer that has begun when it is read.
        block_inputs = [("resid", layer) for layer in range(len(self.blocks))]
        order = [point for point, _ in self._in_execution_order([*block_inputs, (component, 0)])]
        if (component, 0) not in order:
            raise ActstoreError(f"The model never calls {component}.")
        layer = order.index((component, 0))
        return range(layer, layer + 1)

    def terms(self, point: Point) -> Sequence[Term]:
        """Return a point's terms. A module path is looked for in the model, its base model, and the layer's block."""
        component, layer = point
        if component in (*COMPONENTS, BLOCK_OUT, PROJECTED):
            return super().terms(point)
        hook_point = self._find(self.root, component)
        if hook_point is None:
            hook_point = self._find(self.base, component)
        if hook_point is None:
            hook_point = self._find(self.blocks[layer - 1].entry.module, component)
        if hook_point is None:
            in_block = [path for path, _ in self.blocks[0].entry.module.named_modules() if path]
            elsewhere = [path for path in self._paths.values() if path and not re.search(r"\.[0-9]+(\.|$)", path)]
            raise unknown_choice("component", component, [*COMPONENTS, *in_block, *elsewhere])
        return [Term(hook_point)]

    @staticmethod
    def _find(parent: torch.nn.Module, component: str) -> HookPoint | None:
        """Look up a path such as `h[3].mlp.input` below a module, or return None. The side defaults to `output`."""
        modules = dict(parent.named_modules())
        if component in modules:  # first, since a module may itself be named `output`
            return HookPoint(modules[component], "output")
        dotted = re.sub(r"\[([0-9]+)\]", r".\1", component)
        match = re.fullmatch(r"(.*?)(?:\.(input|output))?", dotted)
        if match is None or match[1] not in modules:
            return None
        path, side = match.groups()
        return HookPoint(modules[path], side or "output")

    def _in_execution_order(self, points: Collection[Point]) -> list[tuple[Point, Term]]:
        """List these points' terms in the order that the model computes them, which a trace must ask for them in.

        The order is found once for each set of points, by running three tokens. A term that never runs is left out.
        """
        key = frozenset(points)
        if key in self._execution_orders:
            return self._execution_orders[key]
        order: list[tuple[Point, Term]] = []

        def record(point: Point, term: Term, _value: Any) -> None:
            order.append((point, term))

        # Listed before any hook is on, since finding the terms may run the model.
        terms = [(point, term) for point in points for term in self.terms(point)]
        batch = Batch.of([[Window(np.arange(5, 8), np.arange(3))]])
        with ExitStack() as hooks, torch.no_grad():
            for point, term in terms:
                hooks.enter_context(term.hook_point.attach(partial(record, point, term)))
            self.root(**self.inputs(batch))
        if len(set(order)) < len(order):
            repeated = next(point for point, term in order if order.count((point, term)) > 1)
            raise ActstoreError(f"{repeated[0]} is computed more than once per layer, so it has no single value.")
        self._execution_orders[key] = order
        return order
