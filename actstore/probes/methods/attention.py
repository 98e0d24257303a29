"""A learnt softmax weighting of a text's tokens, and a linear read-out of their weighted mean."""

import torch

from actstore.probes.methods.sequences import Pooler, highest_of_each


def _attended(projected: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    logits, scores = projected[:, :1], projected[:, 1:]
    shares = (logits - highest_of_each(logits.detach(), owners, count)[owners]).exp()
    sums = projected.new_zeros((count, projected.shape[1])).index_add(
        0, owners, torch.cat([shares, shares * scores], 1)
    )
    return sums[:, 1:] / sums[:, :1]


_POOLER = Pooler(_attended, has_query=True)
jobs, apply = _POOLER.jobs, _POOLER.apply
