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


class Head:
    """A model's last linear layer, and any soft cap or constant factor after it.

    Making one runs the model on `inputs`, fits the factor to the model's own logits by least squares, and refuses a
    model whose logits this does not reproduce.
    """

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        self._layer = model.get_output_embeddings()
        self._soft_cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        self._factor = 1.0
        self.hook_point = HookPoint(self._layer, "input")

        layer_inputs: list[Any] = []
        with torch.inference_mode(), self.hook_point.attach(lambda value: layer_inputs.append(leading_tensor(value))):
            expected = model(**inputs).logits.float()
            computed = self.logits(layer_inputs[0]) if layer_inputs else None
        self._vocabulary_size = expected.shape[-1]
        if computed is not None and computed.shape == expected.shape:
            expected = expected.to(computed.device)
            tolerance = 1e-4 if layer_inputs[0].dtype == torch.float32 else 1e-2
            best_factor = float((computed * expected).sum() / (computed * computed).sum())
            self._factor = 1.0 if abs(best_factor - 1) < tolerance else best_factor
            if (self._factor * computed - expected).norm() <= tolerance * expected.norm():
                return
        raise ActstoreError(
            f"The logits of this {model.config.model_type} model do not come from its output layer alone."
        )

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        """Return float32 `(..., vocabulary)` logits for `(..., width)` inputs of the head."""
        # Calling `forward` bypasses the layer's hooks, one of which may have given these rows.
        return self._cap_and_scale(self._layer.forward(rows).float())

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
