"""Compares each layer's prediction with the model's own, in one pass over the vocabulary and without keeping logits.

Each block of the vocabulary is used while it is in the processor's cache, by updating a running softmax. With the
model's probabilities `p` and a lens's logits `z`, KL(p || lens) is `logsumexp(z) - E_p[z]`, less the model's own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from actstore.compute import onednn
from actstore.compute.jobs import prefetched
from actstore.compute.progress import progress_bar
from actstore.groups import Groups, blocks
from actstore.lenses.tokens import Tokens
from actstore.models.backends.head import Head
from actstore.models.readout import Readout
from actstore.probes.methods.many_targets import RidgeMap
from actstore.query.sources.base import Layer

_BITS_PER_NAT = math.log2(math.e)
_READ_BYTES = 64 << 20
_STACKED_ROWS = 2048  # of all lenses together, where the vocabulary is taken in blocks


@dataclass(frozen=True)
class Reading:
    """How one lens gets from stored rows to the end of the model."""

    layer: Layer
    ridge_map: RidgeMap | None = None
    is_normed: bool = False  # its vectors, after any map, come after the final norm


class TokenPredictions(NamedTuple):
    """Some lenses' predictions for some tokens. Each array is `(lenses, tokens)`."""

    kl: np.ndarray
    agreement: np.ndarray
    loss: np.ndarray  # 0 where no token follows
    likeliest: np.ndarray
    probability: np.ndarray  # of the likeliest token


class Measured(NamedTuple):
    """The measures of some lenses."""

    sums: np.ndarray  # `(3, lenses, texts)`: each text's summed `kl`, `agreement` and `loss`
    likeliest: np.ndarray  # `(lenses, shown tokens)`
    probability: np.ndarray


def measure_lenses(
    readout: Readout, own: Reading, lenses: Sequence[Reading], tokens: Tokens, shown: np.ndarray
) -> Measured:
    """Measure lenses against the model's `own` prediction. `shown` marks the tokens whose likeliest ones are kept."""
    readings = [own, *(lens for lens in lenses if lens is not own)]  # so the last layer's logits are computed once
    order = [next(index for index, reading in enumerate(readings) if reading is lens) for lens in lenses]
    maps = {
        index: _map_on(reading.ridge_map, readout.device) for index, reading in enumerate(readings) if reading.ridge_map
    }
    layers = {id(reading.layer): reading.layer for reading in readings}
    _, text_numbers = np.unique(tokens.texts, return_inverse=True)
    sums = np.zeros((text_numbers.max() + 1, len(readings), 3))
    likeliest = []
    probability = []

    def read(block: slice) -> tuple[slice, dict[int, np.ndarray]]:
        rows = Groups.of_singles(tokens.rows[block])
        return block, {key: layer.read(rows, "last") for key, layer in layers.items()}

    block_tokens = min(_READ_BYTES // (4 * readout.width * len(readings)), _STACKED_ROWS)
    with torch.inference_mode(), progress_bar("Reading through the head", len(tokens), "tokens") as bar:
        for block, values in prefetched(read, blocks(len(tokens), block_tokens)):
            head_inputs = []
            for index, reading in enumerate(readings):
                vectors = torch.as_tensor(values[id(reading.layer)], device=readout.device)
                if index in maps:
                    vectors = _linear(vectors, *maps[index])
                head_inputs.append(readout.head_input(vectors, is_normed=reading.is_normed))
            next_ids = torch.as_tensor(tokens.next_ids[block], device=readout.device)
            predictions = _predict_in_pieces(readout.head, torch.stack(head_inputs), next_ids)
            np.add.at(sums, text_numbers[block], np.stack(predictions[:3]).T)
            likeliest.append(predictions.likeliest[:, shown[block]])
            probability.append(predictions.probability[:, shown[block]])
            bar.update(len(next_ids))
    return Measured(sums.T[:, order], np.hstack(likeliest)[order], np.hstack(probability)[order])


def _map_on(ridge_map: RidgeMap, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a map's float32 weight and bias on a device."""
    weight = torch.as_tensor(ridge_map.weight, device=device).contiguous()
    return weight, torch.as_tensor(ridge_map.bias, dtype=torch.float32, device=device)


def _linear(vectors: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    multiply = onednn.linear if onednn.takes(weight) else torch.nn.functional.linear
    return multiply(vectors, weight, bias)


def _predict_in_pieces(head: Head, head_inputs: torch.Tensor, next_ids: torch.Tensor) -> TokenPredictions:
    """Apply `_predict` a few tokens at a time. `head_inputs` are `(lenses, tokens, width)`, the model's own first."""
    n_lenses, n_tokens, _ = head_inputs.shape
    stacked_rows = _STACKED_ROWS
    if not onednn.takes(head_inputs):  # all of a row's logits then come at once
        stacked_rows = next(head.pieces(head_inputs.flatten(0, 1))).stop
    pieces = [
        _predict(head, head_inputs[:, piece], next_ids[piece]) for piece in blocks(n_tokens, stacked_rows // n_lenses)
    ]
    return TokenPredictions(*map(np.hstack, zip(*pieces, strict=True)))


def _predict(head: Head, head_inputs: torch.Tensor, next_ids: torch.Tensor) -> TokenPredictions:
    """Go through the vocabulary once, and return each lens's predictions for these tokens."""
    shape = head_inputs.shape[:2]
    highest = head_inputs.new_full(shape, -torch.inf)
    likeliest = torch.zeros(shape, dtype=torch.long, device=head_inputs.device)
    next_logits = head_inputs.new_zeros(shape)
    # These two are relative to `highest`, and are rescaled whenever it rises.
    total = head_inputs.new_zeros(shape, dtype=torch.float64)  # the sum of exp(z)
    weighted = head_inputs.new_zeros(shape, dtype=torch.float64)  # the sum of exp(the model's z) times z

    for ids, block in head.logits_in_blocks(head_inputs.flatten(0, 1)):
        logits = block.view(*shape, -1)
        (following,) = ((next_ids >= ids.start) & (next_ids < ids.stop)).nonzero(as_tuple=True)
        next_logits[:, following] = logits[:, following, next_ids[following] - ids.start]
        block_highest = logits.amax(2)
        is_higher = block_highest > highest
        likeliest[is_higher] = logits[is_higher].argmax(1) + ids.start  # which is slow, and so only where needed
        earlier_highest = highest
        highest = torch.maximum(highest, block_highest)

        rise = (highest - earlier_highest).double()
        rescaling = (-rise).exp()
        if ids.start:
            weighted = (weighted - rise * total[0]) * rescaling[0]
        logits -= highest[..., None]
        logits *= _BITS_PER_NAT  # PyTorch's powers of two are four times as fast as those of e
        own_weights = logits[0].exp2()
        weighted += torch.bmm(own_weights[:, None], logits.permute(1, 2, 0))[:, 0].T / _BITS_PER_NAT
        total = total * rescaling + logits.exp2_().sum(2)

    cross_entropy = total.log() - weighted / total[0]
    kl = (cross_entropy - cross_entropy[0]).clamp(min=0)
    loss = (highest - next_logits + total.log()) * (next_ids >= 0)
    results = (kl, (likeliest == likeliest[0]).double(), loss, likeliest, 1 / total)
    return TokenPredictions(*(result.cpu().numpy() for result in results))
