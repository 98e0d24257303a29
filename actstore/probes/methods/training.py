"""Trains many small networks as one. Every weight is `(members, targets, ...)`, and each network stops on its own.

A member is a layer, a head of one, or a mix of layers. Targets are a task and its control. Networks share no weight,
and all see the same batches from the same start, so a result does not depend on what is trained beside it.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from itertools import count
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn import functional

from actstore.messages import ActstoreError
from actstore.probes.fitting.experiments.validation import NEGLIGIBLE, validation_score
from actstore.probes.fitting.problem import Prediction, Target, Work, predict_from_scores, real_targets
from actstore.probes.methods.inputs import Inputs
from actstore.probes.settings import ProbeSettings

Weights = dict[str, torch.Tensor]
_VALIDATION_ROWS = 512
_SETTLED = 0.01  # a smaller gain in mean loss or in the measure at the last check is convergence
_one_at_a_time = threading.Lock()  # dropout draws from the process's one random stream


@dataclass(frozen=True)
class Schedule:
    hidden: int
    batch_size: int | None  # None suits it to the number of rows
    learning_rate: float
    weight_decay: float
    patience: int  # in checks on validation rows
    epochs: int
    standardise: bool
    max_steps: int | None = None
    check_every: int | None = None  # in steps; None is once an epoch
    decoupled_decay: bool = True  # AdamW, as opposed to Adam
    mixing_speed: float = 10  # at the same rate as other weights, mixing weights would hardly move before stopping

    def with_settings(self, settings: ProbeSettings) -> Schedule:
        given = {field.name: getattr(settings, field.name, None) for field in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


class Network(Protocol):
    def initial_weights(self, outputs: int) -> Weights:
        """Of one network. Those whose names start with `mixing` are a mix's."""

    def __call__(
        self, weights: Weights, holding: Any, rows: torch.Tensor, members: torch.Tensor, training: bool
    ) -> torch.Tensor:
        """`(members, targets, rows, outputs)` scores."""


@dataclass(frozen=True)
class Trained:
    """One network at its best check."""

    member: int
    target: int
    weights: dict[str, np.ndarray]  # with `weight` and `bias` as its last layer, giving the target's own outputs
    steps: int
    converged: bool  # false if it ran out of steps while it was still gaining

    @property
    def details(self) -> dict[str, float]:
        return {"n_steps": self.steps, "converged": self.converged}


def linear_weights(inputs: int, outputs: int, prefix: str = "") -> Weights:
    return {prefix + name: weight.detach() for name, weight in torch.nn.Linear(inputs, outputs).named_parameters()}


def train_all(
    work: Work, network: Network, members: int, train: Inputs, validation: Inputs, schedule: Schedule
) -> Iterator[Trained]:
    """A batched model for each task with its control."""
    for real in real_targets(work.targets):
        indices = [real, *(index for index, target in enumerate(work.targets) if target.control_of == real)]
        by_measure = bool(work.settings.choose_by) or work.targets[real].measure not in ("accuracy", "r2")
        labels = _Loss([work.targets[index] for index in indices], train.device, by_measure)
        with _seeded(work.targets[real].seed, train.device):
            training = _Training(network, members, labels, train, validation, schedule)
            best, steps = training.run(work.targets[real].seed)
        for member, position in np.ndindex(members, len(indices)):
            weights = labels.in_own_units(
                position, {name: values[member, position].cpu().numpy() for name, values in best.items()}
            )
            converged = bool(training.last_gain[member, position] < _SETTLED)
            yield Trained(member, indices[position], weights, int(steps[member, position]), converged)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    with _one_at_a_time, torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(seed)
        yield


class _Loss:
    def __init__(self, targets: Sequence[Target], device: torch.device, by_measure: bool) -> None:
        self._targets, self._kind = targets, targets[0].kind
        self._by_measure = by_measure and self._kind != "number"  # whose loss is its measure
        self.count, self.outputs = len(targets), max(target.n_outputs for target in targets)
        self._mean, self._scale = 0.0, 1.0
        if self._kind == "number":
            self._mean, self._scale = float(targets[0].train.mean()), float(targets[0].train.std()) or 1.0

        def stacked(values: list[Any]) -> torch.Tensor:
            if self._kind == "class":
                return torch.as_tensor(np.stack(values), dtype=torch.int64, device=device)
            scaled = (np.stack(values).reshape(len(values), -1, self.outputs) - self._mean) / self._scale
            return torch.as_tensor(scaled, dtype=torch.float32, device=device)

        self.train, self.validation = stacked([t.train for t in targets]), stacked([t.validation for t in targets])
        absent = np.arange(self.outputs) >= np.array([[target.n_outputs] for target in targets])
        self._absent = (
            torch.as_tensor(np.where(absent, -1e4, 0), dtype=torch.float32, device=device)[:, None]
            if absent.any()
            else None
        )

    def summed_loss(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """`(members, targets)`. A class that train lacks counts for nothing."""
        labels = labels.expand(len(scores), *labels.shape)
        if self._kind == "class":
            scores = scores if self._absent is None else scores + self._absent
            by_class = scores.mT.flatten(0, 1)  # as networks lay them out, and softmax is then vectorised over rows
            losses = functional.cross_entropy(by_class, labels.flatten(0, 1), ignore_index=-1, reduction="none")
            return losses.view(labels.shape).sum(2)
        loss: Callable[..., torch.Tensor] = (
            functional.mse_loss if self._kind == "number" else functional.binary_cross_entropy_with_logits
        )
        return loss(scores, labels, reduction="none").mean(3).sum(2)

    def on_validation(self, batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> np.ndarray:
        """`(members, targets)`, from each batch's scores and rows, in order. Training stops where it is lowest."""
        loss, parts = torch.zeros((), device=self.train.device), defaultdict(list)
        for scores, examples in batches:
            loss = loss + self.summed_loss(scores, self.validation[:, examples])
            for place in np.ndindex(*scores.shape[:2]) if self._by_measure else ():
                target = self._targets[place[1]]
                own = scores[place][:, : target.n_outputs].cpu().numpy()
                parts[place].append(predict_from_scores(own, target.kind, target.positive))
        losses = loss.cpu().numpy().astype(np.float64) / self.validation.shape[1]
        for place, some in parts.items():  # the loss then only settles ties
            losses[place] = (
                NEGLIGIBLE * losses[place] - validation_score(self._targets[place[1]], Prediction.joined(some)).value
            )
        return losses

    def in_own_units(self, target: int, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = self._targets[target].n_outputs
        weight, bias = (
            weights["weight"][:outputs] * self._scale,
            weights["bias"][:outputs].astype(np.float64) * self._scale,
        )
        return weights | {"weight": weight.astype(np.float32), "bias": bias + self._mean}


class _Training:
    def __init__(
        self, network: Network, members: int, labels: _Loss, train: Inputs, validation: Inputs, schedule: Schedule
    ) -> None:
        self._network, self._labels, self._train, self._validation, self._schedule = (
            network,
            labels,
            train,
            validation,
            schedule,
        )
        initial = network.initial_weights(labels.outputs)
        self._best = {
            name: weight.to(train.device).expand(members, labels.count, *weight.shape).clone()
            for name, weight in initial.items()
        }
        self._best_loss = np.full((members, labels.count), np.inf)
        self._best_step, self._waited = np.zeros_like(self._best_loss, int), np.zeros_like(self._best_loss, int)
        self.last_gain = np.zeros_like(self._best_loss)
        self._members = torch.arange(members, device=train.device)
        self._start({name: weight.clone() for name, weight in self._best.items()})

    def run(self, seed: int) -> tuple[Weights, np.ndarray]:
        schedule, rows = self._schedule, len(self._train)
        size = schedule.batch_size or int(np.clip(rows // 32, 16, 256))
        steps, random = count(1), np.random.default_rng(seed)
        step = checked = 0
        for _ in range(schedule.epochs):
            for holding, batch, examples in self._train.batches(size, random):
                scores = self._network(self._weights, holding, batch, self._members, True)
                (self._labels.summed_loss(scores, self._labels.train[:, examples]).sum() / len(batch)).backward()
                self._optimiser.step()
                self._optimiser.zero_grad()
                step = next(steps)
                is_due = step % schedule.check_every == 0 if schedule.check_every else False
                if step == schedule.max_steps or (is_due and not self._check(checked := step)):
                    break
            if step == schedule.max_steps or not len(self._members):
                break
            if not schedule.check_every and not self._check(checked := step):
                break
        if checked < step:
            self._check(step)
        if not np.isfinite(self._best_loss).all():
            raise ActstoreError("Training diverged. Lower --learning-rate, or leave standardising on.")
        return self._best, self._best_step

    def _start(self, weights: Weights) -> None:
        schedule = self._schedule
        self._weights = {name: weight.requires_grad_() for name, weight in weights.items()}
        groups = [
            {
                "params": [weight],
                **({"lr": schedule.learning_rate * schedule.mixing_speed} if name.startswith("mixing") else {}),
            }
            for name, weight in self._weights.items()
        ]
        kind = torch.optim.AdamW if schedule.decoupled_decay else torch.optim.Adam
        self._optimiser = kind(groups, schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True)

    @torch.no_grad()
    def _check(self, step: int) -> bool:
        """Keep what has improved, drop members that have stopped, and tell whether any are left."""
        losses = self._labels.on_validation(
            (self._network(self._weights, holding, batch, self._members, False), examples)
            for holding, batch, examples in self._validation.batches(_VALIDATION_ROWS)
        )
        members = self._members.cpu().numpy()
        going = self._waited[members] < self._schedule.patience
        running, targets = np.nonzero(going & (losses < self._best_loss[members]))
        self.last_gain[members] = np.where(going, self._best_loss[members] - losses, 0)
        self._waited[members] += going
        improved = members[running], targets
        self._waited[improved], self._best_loss[improved], self._best_step[improved] = 0, losses[running, targets], step
        for name, weight in self._weights.items():
            self._best[name][improved] = weight[running, targets]
        left = np.flatnonzero((self._waited[members] < self._schedule.patience).any(axis=1))
        if len(left) < len(members):
            states = [self._optimiser.state[weight] for weight in self._weights.values()]
            self._members = self._members[left]
            self._start({name: weight.detach()[left] for name, weight in self._weights.items()})
            for weight, state in zip(self._weights.values(), states, strict=True):
                self._optimiser.state[weight] = {
                    name: value[left] if value.ndim else value for name, value in state.items()
                }
        return bool(len(left))
