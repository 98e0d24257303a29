"""What edits and patches do to one batch. These run where the model is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from actstore.causal.passes import Passes, take
from actstore.causal.prompts import Line, PairedLine
from actstore.groups import blocks
from actstore.models.backends.head import Head
from actstore.models.backends.hooks import HookRunner
from actstore.models.backends.runner import HEAD_INPUT
from actstore.models.editing import BoundEdit
from actstore.models.text.batching import Batch
from actstore.points import Point

_HELD_BYTES, _EDITS_AT_ONCE = 128 << 20, 4


@torch.inference_mode()
def measure_edits(
    edits: Sequence[BoundEdit], runner: HookRunner, batch: Batch, lines: Sequence[Line], batch_tokens: int
) -> np.ndarray:
    """`(plain and each edit, 3, lines)`: `logit_diff`, and the sums of `kl` and `loss` over each line's tokens."""
    passes = Passes(runner, batch, lines)
    plain = passes.plain([point for edit in edits for point in edit.points])[0]
    totals = torch.zeros((1 + len(edits), 3, len(lines)), device=runner.device)
    acting = [number for number, edit in enumerate(edits, start=1) if edit.edit.strength]
    for some in blocks(max(len(acting), 1), _HELD_BYTES // plain.nbytes):
        numbers = [0, *acting[some]]
        held = torch.stack([plain, *passes.each_changed([edits[number - 1] for number in acting[some]], batch_tokens)])
        totals[numbers] = _measures(passes, held)
    totals[[number for number, edit in enumerate(edits, start=1) if not edit.edit.strength]] = totals[0].clone()
    return totals.cpu().numpy()


def _measures(passes: Passes, held: torch.Tensor) -> torch.Tensor:
    """From the head's inputs, of which the first are the plain model's."""
    own, head = passes.own, passes.runner.head
    totals = torch.zeros((len(held), 3, len(passes.lines)), device=own.ids.device)
    for piece in head.pieces(held[0, own.places]):
        rows, ids = held[:, own.places[piece]], own.ids[piece]
        before = head.logits(rows[0]).log_softmax(-1)
        for some in blocks(len(rows), _EDITS_AT_ONCE):
            kl, logprobs = (values.to(ids.device) for values in _against(head, before, rows[some], ids.clamp(min=0)))
            totals[some, 1].index_add_(1, own.lines[piece], kl)
            totals[some, 2].index_add_(1, own.lines[piece], -logprobs * (ids >= 0))
    totals[0, 1], totals[:, 0] = 0, passes.logit_diffs(held[:, passes.answers.places])
    return totals


def _against(head: Head, before: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """For `(edits, tokens, dim)` rows: the KL from `before`, and the log-probability of `ids`."""
    blocks_seen, ids = [], ids.to(before.device)
    for run, flat in head.logits_in_blocks(rows.flatten(0, 1)):
        logits, plain = flat.unflatten(0, rows.shape[:2]), before[:, run]
        tops, places = logits.amax(2), (ids - run.start).clamp(0, plain.shape[1] - 1)
        logits -= tops[..., None]  # which keeps the sums below small, and so exact
        shares, chosen = plain.exp(), logits[:, torch.arange(len(ids)), places] + tops
        weighted = torch.linalg.vecdot(shares, plain) - torch.linalg.vecdot(shares, logits)
        chosen = chosen * (places == ids - run.start)
        blocks_seen.append(
            torch.stack([tops, logits.exp_().sum(2).log_(), weighted, chosen, shares.sum(1).expand_as(tops)])
        )
    tops, log_sums, weighted, chosen, shares = torch.stack(blocks_seen, 1).double()
    normalisers = (tops + log_sums).logsumexp(0)
    return (weighted + shares * (normalisers - tops)).sum(0).clamp(min=0).float(), (chosen.sum(0) - normalisers).float()


@dataclass(frozen=True)
class _Patch:
    points: Sequence[Point]
    clean: torch.Tensor
    is_patched: torch.Tensor

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        return self.clean.where(self.is_patched, values)


@dataclass(frozen=True)
class _Watch:
    """Adds zeros, for gradients to reach."""

    zeros: dict[Point, torch.Tensor]
    points: Sequence[Point]

    def applied(self, point: Point, values: Any, batch: Batch) -> Any:
        self.zeros[point] = torch.zeros_like(values, requires_grad=True)
        return values + self.zeros[point]


def measure_patches(
    sites: Mapping[Point, int],
    method: str,
    runner: HookRunner,
    batch: Batch,
    lines: Sequence[PairedLine],
    _batch_tokens: int,
) -> np.ndarray:
    """`logit_diff` by line: clean, corrupted, then its change at each position or head. `sites` says how many."""
    passes, points = Passes(runner, batch, lines), list(sites)
    clean_ids, is_own = batch.ids.copy(), np.zeros(batch.ids.shape, bool)
    for start, line in zip(passes.starts, lines, strict=True):
        clean_ids.flat[start : start + len(line.window)] = line.clean_ids
        is_own.flat[start : start + line.n_own] = True
    positions, places = np.where(is_own, batch.positions, -1), passes.answers.places
    with torch.no_grad():
        rows, clean = Passes(runner, replace(batch, ids=clean_ids), lines).plain((), points)
        numbers = [passes.logit_diffs(rows[places])]
        rows, corrupted = passes.plain(points if method == "exact" else (), points)
        numbers.append(passes.logit_diffs(rows[places]))
    gradients = _gradients(passes, points) if method == "attribution" else {}
    for point, count in sites.items():
        difference = (clean[point] - corrupted[point]).float()
        for site in range(count):
            is_patched = _site_mask(point, site, count, positions, difference)
            if gradients:
                by_place = (gradients[point] * difference * is_patched).sum(2).flatten().cpu().numpy()
                sums = np.bincount(batch.tokens.ravel() + 1, by_place, len(lines) + 1)[1:]
                numbers.append(numbers[1].new_tensor(sums))
            elif not (difference * is_patched).any():  # as before the first token that differs
                numbers.append(torch.zeros_like(numbers[1]))
            else:
                with torch.no_grad():
                    patched = passes.changed([_Patch([point], clean[point], is_patched)])
                    numbers.append(passes.logit_diffs(patched[places]) - numbers[1])
    return torch.stack(numbers).cpu().numpy()


def _site_mask(point: Point, site: int, count: int, positions: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    width = like.shape[2]
    mask = np.arange(width) // (width // count) == site if point[0] == "attn" else (positions == site)[..., None]
    return torch.as_tensor(mask, device=like.device)


def _gradients(passes: Passes, points: Sequence[Point]) -> dict[Point, torch.Tensor]:
    watch, last = _Watch({}, points), (HEAD_INPUT, passes.runner.architecture.n_layers)
    with torch.enable_grad():
        rows = take(passes.runner, replace(passes.batch, changes=[watch]), [last])[last].flatten(0, 1)
        total = passes.logit_diffs(rows[passes.answers.places]).sum()
        return dict(zip(points, torch.autograd.grad(total, [watch.zeros[point] for point in points]), strict=True))
