"""A model's output head, run on a few rows at a time, since all of a batch's logits can take gigabytes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from actstore.compute import onednn
from actstore.groups import blocks
from actstore.messages import ActstoreError
from actstore.models.anatomy.parts import HookPoint, leading_tensor
from actstore.models.text.batching import Batch

_CPU_LOGITS, _GPU_LOGITS = 1 << 23, 1 << 27
_CACHED_LOGITS = 1 << 20


class Head:
    """Its last linear layer, and any factor or soft cap after it. Making one proves that against the model's logits."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        self._layer, self._cap = (
            model.get_output_embeddings(),
            getattr(model.config.get_text_config(), "final_logit_softcapping", None),
        )
        self.tap, self._factor = HookPoint(self._layer, "input"), 1.0
        seen: list[Any] = []
        with torch.inference_mode(), self.tap.attach(lambda value: seen.append(leading_tensor(value))):
            expected = model(**inputs).logits.float()
            ours = self.logits(seen[0]) if seen else None
        self._vocabulary = expected.shape[-1]
        if ours is not None and ours.shape == expected.shape:
            expected = expected.to(ours.device)
            ratio = float((ours * expected).sum() / (ours * ours).sum())
            tolerance = 1e-4 if seen[0].dtype == torch.float32 else 1e-2
            self._factor = 1.0 if abs(ratio - 1) < tolerance else ratio
            if (self._factor * ours - expected).norm() <= tolerance * expected.norm():
                return
        raise ActstoreError(
            f"The logits of this {model.config.model_type} model do not come from its output layer alone."
        )

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        return self._finished(self._layer.forward(rows).float())  # past its hooks, one of which gave these rows

    def logits_in_blocks(self, rows: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Runs of the vocabulary, with no gradient. On a CPU they stay in the cache, which doubles the speed."""
        layer = self._layer
        if type(layer) is not torch.nn.Linear or not onednn.takes(layer.weight):
            yield slice(0, self._vocabulary), self.logits(rows)
            return
        for ids in blocks(self._vocabulary, max(_CACHED_LOGITS // len(rows), 256)):
            yield (
                ids,
                self._finished(onednn.linear(rows, layer.weight[ids], None if layer.bias is None else layer.bias[ids])),
            )

    def pieces(self, rows: torch.Tensor) -> Iterator[slice]:
        return blocks(len(rows), (_CPU_LOGITS if rows.is_cpu else _GPU_LOGITS) // self._vocabulary)

    def of_tokens(self, values: torch.Tensor, batch: Batch) -> dict[str, torch.Tensor]:
        """Each token's `logprob`, and the `entropy` of the distribution that it came from. A first token has 0."""
        places = np.flatnonzero((batch.positions > 0).ravel())
        rows, ids = values.flatten(0, 1)[places - 1], torch.as_tensor(batch.ids.ravel()[places], device=values.device)
        numbers = torch.zeros((2, batch.ids.size), device=values.device)
        for piece in self.pieces(rows):
            logprobs = self.logits(rows[piece]).log_softmax(-1).to(values.device)
            numbers[0, places[piece]] = logprobs.gather(1, ids[piece, None])[:, 0]
            numbers[1, places[piece]] = -torch.linalg.vecdot(logprobs.exp(), logprobs)
        return dict(zip(("logprob", "entropy"), numbers.view(2, *batch.ids.shape, 1), strict=True))

    def _finished(self, logits: torch.Tensor) -> torch.Tensor:
        logits = (logits / self._cap).tanh() * self._cap if self._cap else logits
        return logits if self._factor == 1 else logits * self._factor
