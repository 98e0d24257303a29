"""What every backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any

import torch

from actstore.messages import ActstoreError
from actstore.models.families import Architecture
from actstore.models.layers import standard_layers
from actstore.models.text.batching import Batch
from actstore.points import COMPONENTS, Point

BLOCK_OUT = "block_out"  # a block's own output, whatever follows it: the trial checks the other components against it
Emit = Callable[[Point, torch.Tensor], None]


class EnoughCaptured(Exception):
    """Ends a forward pass once everything wanted has been seen."""


class Runner(ABC):
    """Runs batches through `model`, a transformers model or a wrapper's copy of one."""

    can_pack = False

    def __init__(self, model: Any, architecture: Architecture, final_norm: bool) -> None:
        self.architecture, self.final_norm = architecture, final_norm
        self.base = running_part(model)
        weights = [weight for weight in self.base.parameters() if weight.is_floating_point()]
        self.dtype = weights[0].dtype
        # Offloaded weights are on the meta device, and accelerate moves inputs to wherever they run.
        self.device = next((weight.device for weight in weights if not weight.is_meta), torch.device("cpu"))

    @abstractmethod
    def run(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        """Call `emit` once per point with `(rows, length, ...)` values, which may change after it returns."""

    @abstractmethod
    def native_layers(self, component: str) -> range:
        """The layer axis of a component that is particular to this backend."""

    def layers_of(self, component: str) -> range:
        if component in COMPONENTS:
            return standard_layers(component, self.architecture.n_layers)
        return self.native_layers(component)

    def post_norms(self, layer: int) -> tuple[Any, Any] | None:
        family = self.architecture.family
        if family is None or family.post_norms is None:
            return None
        return attrgetter(*family.post_norms)(attrgetter(family.blocks)(self.base)[layer - 1])


def running_part(model: Any) -> Any:
    """The model without its head; of an encoder-decoder, the encoder."""
    has_decoder = hasattr(model.base_model, "encoder") and model.config.model_type.endswith("t5")
    return model.get_encoder() if has_decoder or model.config.is_encoder_decoder else model.base_model


def countdown(points: Collection[Point], emit: Emit) -> Emit:
    """An `emit` that passes each point on once, and raises `EnoughCaptured` after the last."""
    waiting = set(points)

    def emit_once(point: Point, value: Any) -> None:
        if point not in waiting:
            raise ActstoreError(f"{point[0]} is computed more than once per layer, so it has no single value.")
        waiting.remove(point)
        emit(point, first_tensor(point, value))
        if not waiting:
            raise EnoughCaptured

    return emit_once


def first_tensor(point: Point, value: Any) -> torch.Tensor:
    """Modules give a tensor, or a tuple or model output that starts with one."""
    if isinstance(value, dict):
        value = tuple(value.values())
    tensor = value[0] if isinstance(value, tuple | list) and value else value
    if not isinstance(tensor, torch.Tensor):
        raise ActstoreError(f"{point[0]} gives a {type(tensor).__name__}, not a tensor.")
    return tensor
