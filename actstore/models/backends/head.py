"""Runs a model's output head on a few rows at a time, since all of a batch's logits can take gigabytes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from actstore.compute import onednn
from actstore.groups import blocks
from actstore.messages import ActstoreError
from actstore.models.anatomy.parts import HookPoint, leading_tensor
from actstore.models.text.batching import Batch

# The most logits that are computed at once.
_MAX_CPU_LOGITS = 1 << 23
_MAX_GPU_LOGITS = 1 << 27
_LOGITS_IN_CPU_CACHE = 1 << 20
_TRIAL_VALUES = [2.0**power for power in range(12, -4, -1)]  # from 4,096 down, and exact in every type


class Head:
    """A model's last linear layer, and any soft cap or constant factor after it.

    Making one finds those by trial, since configs have many names for them. It then runs the model on `inputs`, and
    refuses it if this does not reproduce its logits.
    """

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        self._layer = model.get_output_embeddings()
        self._soft_cap: float | None = None
        self._factor = 1.0
        self.hook_point = HookPoint(self._layer, "input")

        layer_inputs: list[Any] = []
        with torch.inference_mode():
            with self.hook_point.attach(lambda value: layer_inputs.append(leading_tensor(value))):
                expected = model(**inputs).logits.float()
            self._vocabulary_size = expected.shape[-1]
            if layer_inputs:
                tolerance = 1e-4 if layer_inputs[0].dtype == torch.float32 else 1e-2
                self._find_cap_and_factor(model, inputs, tolerance)
                computed = self.logits(layer_inputs[0])
                expected = expected.to(computed.device)
                if computed.shape == expected.shape and (computed - expected).norm() <= tolerance * expected.norm():
                    return
        raise ActstoreError(
            f"The logits of this {model.config.model_type} model do not come from its output layer alone."
        )

    def _find_cap_and_factor(self, model: Any, inputs: dict[str, Any], tolerance: float) -> None:
        """Put known values in place of the layer's output, and see what the model makes of them.

        The model's logits are taken to be `factor * cap * tanh(value / cap)`, or else `factor * value`. A trial's own
        logits would not do, since they may be too small for a cap to show.
        """

        def replace_output(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
            trial_values = output.new_tensor(_TRIAL_VALUES)
            replaced = torch.zeros_like(output)
            replaced[..., : len(trial_values)] = trial_values[: output.shape[-1]]
            return replaced

        with self._layer.register_forward_hook(replace_output):
            logits = model(**inputs).logits.flatten(0, -2)[0, : len(_TRIAL_VALUES)].double().cpu().numpy()
        values = np.array(_TRIAL_VALUES[: len(logits)])
        largest, second_largest = logits[:2]
        if not second_largest > 0:
            return
        if largest < 1.01 * second_largest:
            # Both have reached the limit. The value that comes nearest to half of it gives the cap most exactly.
            shares = logits / largest
            nearest = np.abs(shares - 0.5).argmin()
            cap = values[nearest] / np.arctanh(shares[nearest])
            self._soft_cap = float(largest if abs(cap / largest - 1) < tolerance else cap)
            factor = largest / self._soft_cap
        else:
            factor = logits[-1] / values[-1]
        self._factor = 1.0 if abs(factor - 1) < tolerance else float(factor)

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        """Return float32 `(..., vocabulary)` logits for `(..., width)` inputs of the head."""
        # Calling `forward` bypasses the layer's hooks, one of which may have given these rows.
        return self._cap_and_scale(self._layer.forward(rows).float())

    def as_linear(self, rows: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `(n, width)` weights and `(n,)` biases that give each of `(n, width)` rows its logit for one id.

        A soft cap is taken as the constant factor that it amounts to for that very logit.
        """
        weights = []
        biases = []
        for piece in self.pieces(rows):
            with torch.enable_grad():
                inputs = rows[piece].clone().requires_grad_()
                raw = self._layer.forward(inputs).gather(1, ids[piece, None])[:, 0]
                gradient = torch.autograd.grad(raw.sum(), inputs)[0].float()
            raw = raw.detach().float()
            factor = (self._cap_and_scale(raw) / raw).where(raw != 0, self._factor)
            bias = self._layer.forward(torch.zeros_like(rows[:1])).detach()[0, ids[piece]].float()
            weights.append(factor[:, None] * gradient)
            biases.append(factor * bias)
        return torch.cat(weights), torch.cat(biases)

    def logits_in_blocks(self, rows: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield slices of the vocabulary, each with the logits of all the rows for those ids. Expect no gradient.

        With oneDNN on a CPU, a block is small enough to stay in the cache, which doubles the speed. Otherwise there is
        just one block.
        """
        layer = self._layer
        if type(layer) is not torch.nn.Linear or not onednn.takes(layer.weight):
            yield slice(0, self._vocabulary_size), self.logits(rows)
            return
        ids_per_block = max(_LOGITS_IN_CPU_CACHE // len(rows), 256)
        ids_per_block -= ids_per_block % 64  # oneDNN is a sixth slower on a block with a ragged edge
        for ids in blocks(self._vocabulary_size, ids_per_block):
            bias = None if layer.bias is None else layer.bias[ids]
            yield ids, self._cap_and_scale(onednn.linear(rows, layer.weight[ids], bias))

    def pieces(self, rows: torch.Tensor) -> Iterator[slice]:
        """Cut rows into slices that are small enough for all their logits to be computed at once."""
        max_logits = _MAX_CPU_LOGITS if rows.is_cpu else _MAX_GPU_LOGITS
        return blocks(len(rows), max_logits // self._vocabulary_size)

    def token_outputs(self, values: torch.Tensor, batch: Batch) -> dict[str, torch.Tensor]:
        """Return each token's `logprob`, and the `entropy` of the distribution that predicted it, in nats.

        `values` is the head's `(rows, length, width)` input, and both results are `(rows, length, 1)`. A window's first
        token, which nothing predicts, gets 0, and so does padding.
        """
        predicted = np.flatnonzero((batch.positions > 0).ravel())  # places in the flattened batch
        previous_rows = values.flatten(0, 1)[predicted - 1]
        ids = torch.as_tensor(batch.ids.ravel()[predicted], device=values.device)
        logprob = torch.zeros(batch.ids.size, device=values.device)
        entropy = torch.zeros(batch.ids.size, device=values.device)
        for piece in self.pieces(previous_rows):
            logprobs = self.logits(previous_rows[piece]).log_softmax(-1).to(values.device)
            logprob[predicted[piece]] = logprobs.gather(1, ids[piece, None])[:, 0]
            entropy[predicted[piece]] = -torch.linalg.vecdot(logprobs.exp(), logprobs)
        shape = (*batch.ids.shape, 1)
        return {"logprob": logprob.view(shape), "entropy": entropy.view(shape)}

    def _cap_and_scale(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply the model's tanh soft cap and its factor, where it has them, to the linear layer's output."""
        if self._soft_cap:
            logits = (logits / self._soft_cap).tanh() * self._soft_cap
        if self._factor != 1:
            logits = logits * self._factor
        return logits
