"""Defines `Runner`, the interface that every backend implements, and the helpers that the backends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import torch

from actstore.messages import ActstoreError
from actstore.models.anatomy.parts import OutputProjection, ResidualStep, leading_tensor
from actstore.models.structure.architecture import Architecture
from actstore.models.structure.layers import output_layers, standard_layers
from actstore.models.text.batching import Batch
from actstore.points import COMPONENTS, OUTPUTS, Point

# Components that are used internally and never stored. Each has a space in it, so that none can be a module's path.
BLOCK_OUT = "block's output"  # whatever follows the block: the trial checks the other components against it
# What `attn` and `mlp_hidden` become in the residual stream. The trial projects them, and compares them with these.
PROJECTED = {"attn": "attention's output", "mlp_hidden": "the MLP's output"}
MID_READ = "the MLP's input"  # `resid_mid` as a module reads it, which the trial compares with the sum that is stored
HEAD_INPUT = "head's input"  # what the output head reads, at the last layer
Emit = Callable[[Point, torch.Tensor], None]  # receives a point's values during a forward pass
T = TypeVar("T")


class EnoughCaptured(Exception):
    """Ends a forward pass once everything wanted has been seen."""


class Runner(ABC):
    """Runs batches through `model`, a transformers model or a wrapper's copy of one."""

    can_pack = False  # whether the backend can keep several windows apart in one row

    def __init__(self, model: Any, architecture: Architecture, final_norm: bool) -> None:
        self.architecture = architecture
        self.final_norm = final_norm  # whether the last `resid` layer is taken after the model's final norm
        self.base = running_part(model)
        weights = [weight for weight in self.base.parameters() if weight.is_floating_point()]
        self.dtype = weights[0].dtype
        # Offloaded weights are on the meta device, and accelerate moves inputs to wherever they run.
        self.device = next((weight.device for weight in weights if not weight.is_meta), torch.device("cpu"))
        # What forward passes have shown about the model. `weights/remembering.py` pickles it for later calls.
        self.proofs: dict[Hashable, Any] = {}

    def proved(self, name: str, prove: Callable[[], T]) -> T:
        """Return the proof of this name, and call `prove` for it only if there is none yet."""
        if name not in self.proofs:
            self.proofs[name] = prove()
        return self.proofs[name]

    @abstractmethod
    def run(self, batch: Batch, points: Collection[Point], emit: Emit) -> None:
        """Run a batch, and call `emit` once for each point with its `(rows, length, ...)` values.

        The model may change those values in place after `emit` returns.
        """

    @abstractmethod
    def native_layers(self, component: str) -> range:
        """Return the layers of a module path or a hook name, or refuse one that the model does not have."""

    def layers_of(self, component: str) -> range:
        """Return the layer numbers that a component can have."""
        if component in COMPONENTS:
            return standard_layers(component, self.architecture.n_layers)
        if component in OUTPUTS:
            return output_layers(self.architecture)
        return self.native_layers(component)

    def layers_without(self, component: str) -> list[int]:
        """List the layers whose blocks are known to lack a component. By default there are none."""
        return []

    def layers_with_other_mixers(self) -> list[int]:
        """List the layers where something other than attention carries information between tokens."""
        return []

    @abstractmethod
    def steps(self, layer: int) -> Sequence[ResidualStep]:
        """Return the steps by which a layer's output follows from its input, `attn_out` and `mlp_out`."""

    def projection(self, layer: int, component: str = "attn") -> OutputProjection | None:
        """Return the linear layer that reads `attn` or `mlp_hidden`, or None if the backend has its own hook for it."""
        return None

    def traced_width(self, point: Point) -> int | None:
        """Return the width of `mlp_hidden` or `router` at a layer, or None if only running a batch shows it."""
        return None

    def has_mid_reader(self) -> bool:
        """Tell whether the backend can give `MID_READ`."""
        return False

    def token_inputs(self, batch: Batch) -> dict[str, Any]:
        """Return `input_ids` on the model's device, and `token_type_ids` if the model takes them and any is not 0."""
        inputs = {"input_ids": batch.ids}
        if self.architecture.takes_token_types and batch.types.any():
            inputs["token_type_ids"] = batch.types
        return {name: torch.as_tensor(values, device=self.device) for name, values in inputs.items()}


def running_part(model: Any) -> Any:
    """Return the module that is run for activations: the model without its head, or an encoder-decoder's encoder."""
    base = model.base_model
    if model.config.is_encoder_decoder or (hasattr(base, "encoder") and model.config.model_type.endswith("t5")):
        return model.get_encoder()
    if base is model and model.get_output_embeddings() is not None:  # its class misnames its base model
        return next((child for child in model.children() if hasattr(child, "base_model")), base)
    return base


def stop_after_last(points: Collection[Point], emit: Emit) -> Emit:
    """Wrap `emit` so that it raises `EnoughCaptured` after the last of these points, which ends the forward pass.

    The wrapper takes a module's raw value and passes on its leading tensor. It refuses a point that comes twice.
    """
    waiting = set(points)

    def emit_once(point: Point, value: Any) -> None:
        if point not in waiting:
            raise repeated_error(point[0])
        waiting.remove(point)
        emit(point, first_tensor(point, value))
        if not waiting:
            raise EnoughCaptured

    return emit_once


def repeated_error(component: str) -> ActstoreError:
    """Return the error for a component that comes twice in one layer."""
    return ActstoreError(f"{component} is computed more than once per layer, so it has no single value.")


def first_tensor(point: Point, value: Any) -> torch.Tensor:
    """Return the leading tensor of a module's arguments or output, and refuse the point if there is none."""
    tensor = leading_tensor(value)
    if tensor is None:
        raise ActstoreError(f"{point[0]} gives a {type(value).__name__}, not a tensor.")
    return tensor
