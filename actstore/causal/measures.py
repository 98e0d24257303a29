"""What edits and patches do to one batch. These run where the model is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from actstore.causal.passes import Passes, take
from actstore.causal.prompts import Line, PairedLine
from actstore.groups import blocks
from actstore.models.backends.hooks import HookRunner
from actstore.models.backends.runner import HEAD_INPUT
from actstore.models.text.batching import Batch, Change
from actstore.points import Point

_HELD_BYTES = 256 << 20


@torch.inference_mode()
def measure_edits(edits: Sequence[Change], runner: HookRunner, batch: Batch, lines: Sequence[Line]) -> np.ndarray:
    """`(plain and each edit, 3, lines)`: `logit_diff`, and the sums of `kl` and `loss` over each line's tokens."""
    passes, head = Passes(runner, batch, lines), runner.head
    own, plain = passes.own, passes.plain([point for edit in edits for point in edit.points])[0]
    totals = torch.zeros((1 + len(edits), 3, len(lines)), device=runner.device)
    for some in blocks(1 + len(edits), _HELD_BYTES // plain.nbytes):
        held = {n: passes.changed([edits[n - 1]]) if n else plain for n in range(some.start, some.stop)}
        for piece in head.pieces(plain[own.places]):
            places, ids = own.places[piece], own.ids[piece]
            before = head.logits(plain[places]).log_softmax(-1).to(runner.device)
            probabilities = before.exp()
            for n, rows in held.items():
                after = head.logits(rows[places]).log_softmax(-1).to(runner.device) if n else before.clone()
                losses = -after.gather(1, ids.clamp(min=0)[:, None])[:, 0] * (ids >= 0)
                totals[n, 2].index_add_(0, own.lines[piece], losses)
                totals[n, 1].index_add_(0, own.lines[piece], -after.sub_(before).mul_(probabilities).sum(1))
        for n, rows in held.items():
            totals[n, 0] = passes.logit_diffs(rows[passes.answers.places])
    return totals.cpu().numpy()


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
    sites: Mapping[Point, int], method: str, runner: HookRunner, batch: Batch, lines: Sequence[PairedLine]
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
