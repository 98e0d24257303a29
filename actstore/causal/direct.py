"""Direct logit attribution, which splits `logit_diff` among all that is added to the residual stream at the answer.

Each part is sent through the final norm with that run's own scale held fixed, which makes the norm linear. The part's
effect is then the answer's logit less the distractor's. This runs where the model is loaded. In the shapes below, `n`
runs over the model inputs of a batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from actstore.causal.inputs import ModelInput
from actstore.causal.passes import BatchPasses
from actstore.causal.settings import BIAS, EMBEDDING
from actstore.messages import ActstoreError
from actstore.models.backends.hooks import HookRunner
from actstore.models.backends.runner import BLOCK_OUT, HEAD_INPUT
from actstore.models.text.batching import Batch
from actstore.points import Point

_LARGE = 64.0  # beside which a norm's epsilon is negligible


def measure_direct_effects(
    parts_per_point: Mapping[Point, int], runner: HookRunner, batch: Batch, inputs: Sequence[ModelInput], _tokens: int
) -> np.ndarray:
    """Return `logit_diff` and then each direct effect in logits, as an array of shape `(1 + effects, inputs)`.

    A point of `attn` has an effect for each head, and any other has one. Every input has one answer and one distractor,
    of one token each.
    """
    passes = BatchPasses(runner, batch, inputs)
    targets = passes.answer_targets
    n_layers = runner.architecture.n_layers
    added = [
        (component, layer)
        for layer, block in enumerate(runner.blocks, start=1)
        for component in ("attn_out", "mlp_out")
        if not block.lacks(component)
    ]
    heads = [point for point in parts_per_point if point[0] == "attn"]
    ends = [("resid", 0), (BLOCK_OUT, n_layers), (HEAD_INPUT, n_layers)]
    values = _capture_at(runner, batch, targets.positions[::2], [*ends, *added, *heads])
    embedding, stream, head_input = (values[point] for point in ends)
    if not _agree(embedding.float() + sum(values[point].float() for point in added), stream):
        raise _not_additive_error(runner, "its last layer is not the sum of what its blocks add")

    weights, biases = runner.head.as_linear(head_input.repeat_interleave(2, 0), targets.ids)
    direction = (weights * targets.signs[:, None]).unflatten(0, (-1, 2)).sum(1)
    bias = (biases * targets.signs).unflatten(0, (-1, 2)).sum(1)
    logit_diff = torch.linalg.vecdot(direction, head_input.float()) + bias
    if not torch.equal(stream, head_input):
        direction, norm_bias = _back_through_norm(runner, _final_norm(runner), stream, head_input, direction)
        bias = bias + norm_bias

    def effect_of(point: Point) -> torch.Tensor:
        return torch.linalg.vecdot(direction, values[point].float())

    effects = {point: effect_of(point)[None] for point in added}
    effects[EMBEDDING, 0] = effect_of(("resid", 0))[None]
    for point in heads:
        effects[point] = _head_effects(runner, point, values[point], direction, parts_per_point[point])
        bias = bias + effect_of(("attn_out", point[1])) - effects[point].sum(0)
    effects[BIAS, n_layers] = bias[None]
    lacks_heads = any(component == "attn_out" and ("attn", layer) not in heads for component, layer in added)
    if (BIAS, n_layers) in parts_per_point and (lacks_heads or runner.layers_with_other_mixers()):
        raise ActstoreError("Not all this model's mixing is by heads, so choose --component attn_out,mlp_out.")
    return torch.cat([logit_diff[None], *(effects[point] for point in parts_per_point)]).cpu().numpy()


def _capture_at(runner: HookRunner, batch: Batch, places: np.ndarray, points: list[Point]) -> dict[Point, torch.Tensor]:
    """Run a batch, and return each point's `(n, width)` values at these places of the flattened batch."""
    values = {}

    def keep(point: Point, tensor: torch.Tensor) -> None:
        values[point] = tensor.flatten(0, 1)[places].to(runner.device)

    with torch.no_grad():
        runner.run_in_any_mode(batch, points, keep)
    return values


def _head_effects(
    runner: HookRunner, point: Point, heads: torch.Tensor, direction: torch.Tensor, n_heads: int
) -> torch.Tensor:
    """Return the `(heads, n)` effects of a layer's `(n, width)` heads, given the stream's `(n, dim)` direction."""
    projection: Any = runner.projection(point[1])
    (linear, linear_scale), *norms = projection.path
    with torch.enable_grad():
        heads = heads.clone().requires_grad_()
        projected = linear_scale * linear(heads[None])[0]
    steps = []
    value = projected.detach()
    with torch.no_grad():
        for norm, scale in norms:
            steps.append((norm, value, scale * norm(value[None])[0]))
            value = steps[-1][2]
    for norm, before, after in reversed(steps):
        direction, _ = _back_through_norm(runner, norm, before, after, direction)
    (head_direction,) = torch.autograd.grad(projected, heads, direction.to(projected))
    return (head_direction.float() * heads.detach().float()).unflatten(1, (n_heads, -1)).sum(2).T


@torch.no_grad()
def _back_through_norm(
    runner: HookRunner, norm: Any, before: torch.Tensor, after: torch.Tensor, direction: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Turn a direction that reads a norm's `(n, dim)` output into one that reads its input, at this run's scale.

    Also return the `(n,)` effect of the norm's bias. A norm is `gain * (x - mean) / scale + bias`, where an RMS norm
    takes the mean as 0. Families keep the gain in different ways, so it is found by giving the norm known vectors.
    """
    ones = torch.ones_like(before[0])
    alternating = ones.clone()
    alternating[1::2] = -1
    bias, of_ones, of_alternating = norm(torch.stack([0 * ones, _LARGE * ones, _LARGE * alternating])[None])[0].float()
    gain = (of_alternating - bias) * alternating.float()
    subtracts_mean = (of_ones - bias).norm() < 0.1 * gain.norm()

    def centred(vectors: torch.Tensor) -> torch.Tensor:
        return vectors - vectors.mean(1, keepdim=True) if subtracts_mean else vectors

    unscaled = gain * centred(before.float())
    factor = torch.linalg.vecdot(after.float() - bias, unscaled) / torch.linalg.vecdot(unscaled, unscaled)
    if not _agree(factor[:, None] * unscaled + bias, after):
        raise _not_additive_error(runner, "more than a norm lies between its blocks and its output layer")
    return centred(factor[:, None] * gain * direction), direction @ bias


def _final_norm(runner: HookRunner) -> Any:
    """Return the last norm that the model runs outside its blocks."""
    called = []
    in_blocks = {module for block in runner.blocks for module in block.exit.module.modules()}
    norms = [module for module in runner.model.modules() if "Norm" in type(module).__name__ and module not in in_blocks]
    hooks = [norm.register_forward_hook(lambda module, *_: called.append(module)) for norm in norms]
    try:
        with torch.no_grad():
            runner.model(**runner.inputs(runner.small_batch))
    finally:
        for hook in hooks:
            hook.remove()
    if not called:
        raise _not_additive_error(runner, "something other than a norm lies before its output layer")
    return called[-1]


def _agree(computed: torch.Tensor, expected: torch.Tensor) -> bool:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.05
    return bool(((computed - expected.float()).norm(dim=1) <= tolerance * expected.float().norm(dim=1)).all())


def _not_additive_error(runner: HookRunner, cause: str) -> ActstoreError:
    model_type = runner.architecture.model_type
    return ActstoreError(f"A {model_type} model has no direct effects, since {cause}. Use --method exact.")
