"""The `attention` probe: a learnt softmax weighting of a text's tokens, and a linear read-out of the weighted mean."""

import torch

from actstore.probes.methods.sequences import PoolingProbe, max_by_example


def _attention_pool(projected: torch.Tensor, example_of_token: torch.Tensor, n_examples: int) -> torch.Tensor:
    """Return each example's softmax-weighted mean of its tokens' scores, as `(examples, outputs)`.

    `projected` is `(tokens, 1 + outputs)`: each token's attention logit, and then its scores.
    """
    logits = projected[:, :1]
    scores = projected[:, 1:]
    max_logits = max_by_example(logits.detach(), example_of_token, n_examples)  # so that `exp` cannot overflow
    weights = (logits - max_logits[example_of_token]).exp()
    weights_and_scores = torch.cat([weights, weights * scores], 1)
    sums = projected.new_zeros((n_examples, projected.shape[1])).index_add(0, example_of_token, weights_and_scores)
    return sums[:, 1:] / sums[:, :1]


_PROBE = PoolingProbe(_attention_pool, has_query=True)
jobs = _PROBE.jobs
apply = _PROBE.apply
