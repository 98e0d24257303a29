"""Measures what edits and patches do to the model's output on one batch. This runs where the model is loaded.

`measure_edits` and `measure_patches` are what `Session.measure_by_text` calls for each batch. In the shapes below,
`tokens` runs over the flattened batch, and `inputs` over the model inputs in it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from actstore.causal.inputs import ModelInput, PairedInput
from actstore.causal.passes import BatchPasses, run_to_head
from actstore.groups import blocks
from actstore.models.backends.head import Head
from actstore.models.backends.hooks import HookRunner
from actstore.models.editing import BoundEdit
from actstore.models.text.batching import Batch
from actstore.points import Point

# Where each metric is on the middle axis of what `measure_edits` returns.
_LOGIT_DIFF = 0
_KL = 1
_LOSS = 2
_BUFFER_BYTES = 128 << 20  # for the head's inputs under several edits
_EDITS_PER_HEAD_CALL = 4


@torch.inference_mode()
def measure_edits(
    edits: Sequence[BoundEdit], runner: HookRunner, batch: Batch, inputs: Sequence[ModelInput], batch_tokens: int
) -> np.ndarray:
    """Measure the unedited model and then each edit, and return an array of shape `(1 + edits, 3, inputs)`.

    The three metrics are `logit_diff`, and the sums of `kl` and of `loss` over each input's own tokens.
    """
    passes = BatchPasses(runner, batch, inputs)
    unedited, _ = passes.plain([point for edit in edits for point in edit.points])
    totals = torch.zeros((1 + len(edits), 3, len(inputs)), device=runner.device)

    # These are rows of `totals`. An edit of strength 0 changes nothing, so it is not run.
    active_rows = [row for row, bound in enumerate(edits, start=1) if not bound.changes_nothing]
    inactive_rows = [row for row, bound in enumerate(edits, start=1) if bound.changes_nothing]
    n_active = max(len(active_rows), 1)  # so that the unedited model is measured even if no edit is run
    for block in blocks(n_active, _BUFFER_BYTES // unedited.nbytes):
        rows = active_rows[block]
        edited = passes.each_changed([edits[row - 1] for row in rows], batch_tokens)
        totals[[0, *rows]] = _metrics(passes, torch.stack([unedited, *edited]))
    totals[inactive_rows] = totals[0].clone()
    return totals.cpu().numpy()


@torch.inference_mode()
def measure_loss(runner: HookRunner, batch: Batch, inputs: Sequence[ModelInput], _batch_tokens: int) -> np.ndarray:
    """Return the unedited model's loss, summed over each input's `text_targets`."""
    targets = BatchPasses(runner, batch, inputs).text_targets
    vectors = run_to_head(runner, batch)[targets.positions]
    totals = torch.zeros(len(inputs), device=targets.ids.device)
    for piece in runner.head.pieces(vectors):
        logits = runner.head.logits(vectors[piece]).to(totals.device)
        losses = torch.nn.functional.cross_entropy(logits, targets.ids[piece], reduction="none")
        totals.index_add_(0, targets.inputs[piece], losses)
    return totals.cpu().numpy()


def _metrics(passes: BatchPasses, head_inputs: torch.Tensor) -> torch.Tensor:
    """Turn the head's `(passes, tokens, dim)` inputs into `(passes, 3, inputs)` metrics. Pass 0 is the unedited one."""
    targets = passes.text_targets
    head = passes.runner.head
    totals = torch.zeros((len(head_inputs), 3, len(passes.inputs)), device=targets.ids.device)
    for tokens in head.pieces(head_inputs[0, targets.positions]):
        vectors = head_inputs[:, targets.positions[tokens]]
        ids = targets.ids[tokens]
        has_target = ids >= 0
        unedited_logprobs = head.logits(vectors[0]).log_softmax(-1)
        for block in blocks(len(vectors), _EDITS_PER_HEAD_CALL):
            kl, logprobs = _kl_and_logprobs(head, unedited_logprobs, vectors[block], ids.clamp(min=0))
            losses = -logprobs.to(ids.device) * has_target
            totals[block, _KL].index_add_(1, targets.inputs[tokens], kl.to(ids.device))
            totals[block, _LOSS].index_add_(1, targets.inputs[tokens], losses)
    totals[0, _KL] = 0  # and not the rounding error of comparing the unedited model with itself
    totals[:, _LOGIT_DIFF] = passes.logit_diffs(head_inputs[:, passes.answer_targets.positions])
    return totals


def _kl_and_logprobs(
    head: Head, unedited_logprobs: torch.Tensor, vectors: torch.Tensor, ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return KL(unedited || edited), and the edited model's log-probability of `ids`. Both are `(edits, tokens)`.

    `vectors` are the head's `(edits, tokens, dim)` inputs, and `unedited_logprobs` is `(tokens, vocabulary)`.

    The logits come a block of the vocabulary at a time, so the softmax is computed online. With p the unedited
    probabilities, z the edited logits and m a block's largest logit, the KL is the sum over blocks of
    `sum(p * (log p - (z - m))) + sum(p) * (logsumexp(all z) - m)`.
    """
    ids = ids.to(unedited_logprobs.device)
    block_statistics = []
    for vocabulary, flat_logits in head.logits_in_blocks(vectors.flatten(0, 1)):
        logits = flat_logits.unflatten(0, vectors.shape[:2])
        maxima = logits.amax(2)
        logits -= maxima[..., None]  # which keeps the sums below small, and so exact

        log_p = unedited_logprobs[:, vocabulary]
        p = log_p.exp()
        partial_kl = torch.linalg.vecdot(p, log_p) - torch.linalg.vecdot(p, logits)
        mass = p.sum(1).expand_as(maxima)

        # Each target's logit comes from the block that has its id. The other blocks give 0.
        offsets = ids - vocabulary.start
        clamped = offsets.clamp(0, log_p.shape[1] - 1)
        target_logits = (logits[:, torch.arange(len(ids)), clamped] + maxima) * (clamped == offsets)

        log_sums = logits.exp_().sum(2).log_()  # last, because it overwrites the logits
        block_statistics.append(torch.stack([maxima, log_sums, partial_kl, target_logits, mass]))

    # Each of these is now `(blocks, edits, tokens)`.
    maxima, log_sums, partial_kl, target_logits, mass = torch.stack(block_statistics, 1).double()
    log_normalisers = (maxima + log_sums).logsumexp(0)
    kl = (partial_kl + mass * (log_normalisers - maxima)).sum(0).clamp(min=0)
    logprobs = target_logits.sum(0) - log_normalisers
    return kl.float(), logprobs.float()


@dataclass(frozen=True)
class _Patch:
    """A `Change` that puts the clean run's values in place of the corrupted run's, wherever `is_patched` is true."""

    points: Sequence[Point]
    clean: torch.Tensor
    is_patched: torch.Tensor

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        return self.clean.where(self.is_patched, values)


@dataclass(frozen=True)
class _AddZeros:
    """A `Change` that adds zeros at each point, and keeps them. Their gradient is that of the values at the point."""

    zeros: dict[Point, torch.Tensor]
    points: Sequence[Point]

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        self.zeros[point] = torch.zeros_like(values, requires_grad=True)
        return values + self.zeros[point]


def measure_patches(
    patches_per_point: Mapping[Point, int],
    method: str,
    runner: HookRunner,
    batch: Batch,
    inputs: Sequence[PairedInput],
    _batch_tokens: int,
) -> np.ndarray:
    """Patch clean values into a batch of corrupted texts, and return an array of shape `(2 + patches, inputs)`.

    Its rows are the clean `logit_diff`, the corrupted one, and then the change that each patch makes to the corrupted
    one. Each point has a patch for each head if it is `attn`, and otherwise for each of the inputs' `sites`.

    The `method` "exact" runs the model for each patch. "attribution" estimates the change to first order, as the
    gradient times the difference between the clean and the corrupted values.
    """
    passes = BatchPasses(runner, batch, inputs)
    points = list(patches_per_point)
    clean_ids = batch.ids.copy()
    sites = np.full(batch.ids.shape, -1)
    is_in_reach = np.zeros(batch.ids.shape, bool)  # of a head's patch
    for start, model_input in zip(passes.starts, inputs, strict=True):
        clean_ids.flat[start : start + len(model_input.window)] = model_input.clean_ids
        sites.flat[start : start + len(model_input.window)] = model_input.sites
        is_in_reach.flat[start : start + len(model_input.window)] = model_input.patches_heads

    def logit_diffs(head_input: torch.Tensor) -> torch.Tensor:
        return passes.logit_diffs(head_input[passes.answer_targets.positions])

    with torch.no_grad():
        clean_passes = BatchPasses(runner, replace(batch, ids=clean_ids), inputs)
        head_input, clean = clean_passes.plain(to_be_changed=(), to_capture=points)
        clean_diffs = logit_diffs(head_input)
        head_input, corrupted = passes.plain(to_be_changed=points if method == "exact" else (), to_capture=points)
        corrupted_diffs = logit_diffs(head_input)
    gradients = _gradients(passes, points) if method == "attribution" else {}

    changes = []
    for point, n_patches in patches_per_point.items():
        difference = (clean[point] - corrupted[point]).float()
        for index in range(n_patches):
            is_patched = _patch_mask(point, index, n_patches, sites, is_in_reach, difference)
            if method == "attribution":
                by_token = (gradients[point] * difference * is_patched).sum(2).flatten().cpu().numpy()
                # Padding has the input number -1, so it is summed into a first bin that is dropped.
                by_input = np.bincount(batch.tokens.ravel() + 1, weights=by_token, minlength=len(inputs) + 1)[1:]
                changes.append(corrupted_diffs.new_tensor(by_input))
            elif not (difference * is_patched).any():  # as before the first token that differs
                changes.append(torch.zeros_like(corrupted_diffs))
            else:
                with torch.no_grad():
                    head_input = passes.changed(_Patch([point], clean[point], is_patched))
                    changes.append(logit_diffs(head_input) - corrupted_diffs)
    return torch.stack([clean_diffs, corrupted_diffs, *changes]).cpu().numpy()


def _patch_mask(
    point: Point, index: int, n_patches: int, sites: np.ndarray, is_in_reach: np.ndarray, values: torch.Tensor
) -> torch.Tensor:
    """Mark what one patch replaces, in a mask that broadcasts against the `(rows, length, dim)` values.

    For `attn`, that is head `index` of `n_patches` at the tokens in reach. Otherwise it is the tokens of site `index`.
    """
    component, _ = point
    if component == "attn":
        width = values.shape[2]
        head_width = width // n_patches
        mask = is_in_reach[..., None] & (np.arange(width) // head_width == index)
    else:
        mask = (sites == index)[..., None]
    return torch.as_tensor(mask, device=values.device)


def _gradients(passes: BatchPasses, points: Sequence[Point]) -> dict[Point, torch.Tensor]:
    """Return the gradient of the batch's summed `logit_diff` with respect to the values at each point."""
    add_zeros = _AddZeros({}, points)
    with torch.enable_grad():
        head_input = run_to_head(passes.runner, replace(passes.batch, changes=[add_zeros]))
        total = passes.logit_diffs(head_input[passes.answer_targets.positions]).sum()
        gradients = torch.autograd.grad(total, [add_zeros.zeros[point] for point in points])
    return dict(zip(points, gradients, strict=True))
