"""The nnsight backend, which reads the same components as the default one inside an nnsight trace."""

import warnings
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from actstore.messages import ActstoreError
from actstore.models.anatomy.parts import Term
from actstore.models.backends.hooks import HookRunner, TermSum
from actstore.models.backends.runner import Emit, first_tensor, repeated_error
from actstore.models.structure.architecture import Architecture
from actstore.models.text.batching import Batch
from actstore.models.text.windows import Window
from actstore.points import Point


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
            raise repeated_error(repeated[0])
        self._execution_orders[key] = order
        return order
