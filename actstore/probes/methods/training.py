"""Trains many small PyTorch networks as one batched model, with Adam and early stopping.

There is a network for each member and target. A member is one input: a layer, a head of one, or a mix of layers. The
targets are a task and its control task. Every weight tensor is `(members, targets, ...)`. Networks share no weight,
each stops on its own, and all see the same batches from the same start. So no result depends on what trains beside it.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn import functional

from actstore.messages import ActstoreError
from actstore.probes.fitting.experiments.validation import NEGLIGIBLE_GAIN, validation_score
from actstore.probes.fitting.problem import ProbeOutput, Target, Work, predict_from_scores, real_targets
from actstore.probes.methods.inputs import BatchLoader
from actstore.probes.settings import ProbeSettings

Weights = dict[str, torch.Tensor]
_VALIDATION_BATCH_SIZE = 512
_CONVERGED_GAIN = 0.01  # a network has converged if its last check gained less than this, in mean loss or in the metric
_random_stream_lock = threading.Lock()  # dropout draws from the process's one random stream


@dataclass(frozen=True)
class Hyperparameters:
    """How a network is sized and trained. A check is one evaluation on the validation rows."""

    hidden: int
    batch_size: int | None  # None suits it to the number of rows
    learning_rate: float
    weight_decay: float
    patience: int  # stop after this many checks without improvement
    epochs: int
    standardise: bool
    max_steps: int | None = None
    check_every: int | None = None  # in steps. None is once an epoch
    decoupled_decay: bool = True  # AdamW, as opposed to Adam
    # A factor on the learning rate of a scalar mix, whose weights would otherwise hardly move before training stops.
    mixing_speed: float = 10

    def with_settings(self, settings: ProbeSettings) -> Hyperparameters:
        """Return a copy in which every setting that the user gave overrides the field of the same name."""
        given = {field.name: getattr(settings, field.name, None) for field in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


class Network(Protocol):
    """An architecture. It holds no weights, and runs the networks of all members and targets at once."""

    def initial_weights(self, n_outputs: int) -> Weights:
        """Return the weights of one network. Those whose names start with `mixing` belong to a scalar mix."""

    def __call__(
        self, weights: Weights, buffer: Any, rows: torch.Tensor, members: torch.Tensor, training: bool
    ) -> torch.Tensor:
        """Return the `(members, targets, rows, outputs)` scores of these rows of the buffer.

        `members` are the numbers of those that are still training, and `weights` has only theirs.
        """


@dataclass(frozen=True)
class TrainedNetwork:
    """One network, as it was at its best check."""

    member: int
    target: int  # an index into `Work.targets`
    weights: dict[str, np.ndarray]  # `weight` and `bias` are its last layer, which gives the target's own outputs
    steps: int
    converged: bool  # false if it ran out of steps while it was still improving

    @property
    def details(self) -> dict[str, float]:
        """Return its columns for `scores.csv`."""
        return {"n_steps": self.steps, "converged": self.converged}


def linear_weights(n_inputs: int, n_outputs: int, prefix: str = "") -> Weights:
    """Draw a `weight` and a `bias` as `torch.nn.Linear` does, and put `prefix` before their names."""
    layer = torch.nn.Linear(n_inputs, n_outputs)
    return {prefix + name: weight.detach() for name, weight in layer.named_parameters()}


def train_networks(
    work: Work,
    network: Network,
    n_members: int,
    train: BatchLoader,
    validation: BatchLoader,
    hyperparameters: Hyperparameters,
) -> Iterator[TrainedNetwork]:
    """Train and yield a network for each member and target. Each task trains in one batched model with its control."""
    for real in real_targets(work.targets):
        task = work.targets[real]
        controls = [index for index, target in enumerate(work.targets) if target.control_of == real]
        indices = [real, *controls]
        stops_by_metric = bool(work.settings.choose_by) or task.measure not in ("accuracy", "r2")
        loss = _Loss([work.targets[index] for index in indices], train.device, stops_by_metric)
        with _seeded(task.seed, train.device):
            trainer = _Trainer(network, n_members, loss, train, validation, hyperparameters)
            best_weights, best_steps = trainer.run(task.seed)
        for member, position in np.ndindex(n_members, len(indices)):
            weights = {name: values[member, position].cpu().numpy() for name, values in best_weights.items()}
            yield TrainedNetwork(
                member=member,
                target=indices[position],
                weights=loss.restore_outputs(position, weights),
                steps=int(best_steps[member, position]),
                converged=bool(trainer.last_gain[member, position] < _CONVERGED_GAIN),
            )


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch and enable gradients, for one thread at a time. Restore the caller's random state afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with _random_stream_lock, torch.random.fork_rng(gpus), torch.enable_grad():
        torch.manual_seed(seed)
        yield


class _Loss:
    """The labels and the loss function of a task and its control task.

    The loss is cross-entropy for classes, binary cross-entropy for sets, and squared error for standardised numbers.
    """

    def __init__(self, targets: Sequence[Target], device: torch.device, stops_by_metric: bool) -> None:
        self._targets = targets
        self._kind = targets[0].kind
        self._stops_by_metric = stops_by_metric and self._kind != "number"  # squared error already ranks as R² does
        self.n_targets = len(targets)
        self.n_outputs = max(target.n_outputs for target in targets)
        self._mean = 0.0
        self._scale = 1.0
        if self._kind == "number":
            self._mean = float(targets[0].train.mean())
            self._scale = float(targets[0].train.std()) or 1.0
        self.train_labels = self._stack_labels([target.train for target in targets], device)
        self.validation_labels = self._stack_labels([target.validation for target in targets], device)

        # A target with fewer classes than another has outputs to spare, which a very low logit rules out.
        is_padding = np.arange(self.n_outputs) >= np.array([[target.n_outputs] for target in targets])
        self._padding_logits = None
        if is_padding.any():
            logits = torch.as_tensor(np.where(is_padding, -1e4, 0), dtype=torch.float32, device=device)
            self._padding_logits = logits[:, None]

    def summed_loss(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the `(members, targets)` loss of `(members, targets, rows, outputs)` scores, summed over the rows.

        A row whose class does not occur in train has the label -1, and adds nothing.
        """
        labels = labels.expand(len(scores), *labels.shape)
        if self._kind == "number":
            return functional.mse_loss(scores, labels, reduction="none").mean(3).sum(2)
        if self._kind == "set":
            return functional.binary_cross_entropy_with_logits(scores, labels, reduction="none").mean(3).sum(2)
        if self._padding_logits is not None:
            scores = scores + self._padding_logits
        by_class = scores.mT.flatten(0, 1)  # as networks lay them out, and softmax is then vectorised over rows
        losses = functional.cross_entropy(by_class, labels.flatten(0, 1), ignore_index=-1, reduction="none")
        return losses.view(labels.shape).sum(2)

    def stopping_criterion(self, batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> np.ndarray:
        """Return the `(members, targets)` values that early stopping minimises.

        That is the mean validation loss or, when stopping by the task's metric, minus that metric. `batches` has each
        validation batch's scores and its examples' indices, in order.
        """
        total_loss = torch.zeros((), device=self.train_labels.device)
        predictions = defaultdict(list)
        for scores, examples in batches:
            total_loss = total_loss + self.summed_loss(scores, self.validation_labels[:, examples])
            if self._stops_by_metric:
                for member, position in np.ndindex(*scores.shape[:2]):
                    target = self._targets[position]
                    own_scores = scores[member, position][:, : target.n_outputs].cpu().numpy()
                    predictions[member, position].append(predict_from_scores(own_scores, target.kind, target.positive))
        criterion = total_loss.cpu().numpy().astype(np.float64) / self.validation_labels.shape[1]
        for (member, position), by_batch in predictions.items():
            metric = validation_score(self._targets[position], ProbeOutput.joined(by_batch)).value
            criterion[member, position] = NEGLIGIBLE_GAIN * criterion[member, position] - metric  # the loss breaks ties
        return criterion

    def restore_outputs(self, position: int, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Make one network's last layer give its target's own outputs: no padding, and numbers in their own units."""
        n_outputs = self._targets[position].n_outputs
        weight = weights["weight"][:n_outputs] * self._scale
        bias = weights["bias"][:n_outputs].astype(np.float64) * self._scale + self._mean
        return weights | {"weight": weight.astype(np.float32), "bias": bias}

    def _stack_labels(self, labels: list[Any], device: torch.device) -> torch.Tensor:
        """Return `(targets, rows)` class numbers, or `(targets, rows, outputs)` floats with numbers standardised."""
        if self._kind == "class":
            return torch.as_tensor(np.stack(labels), dtype=torch.int64, device=device)
        scaled = (np.stack(labels).reshape(len(labels), -1, self.n_outputs) - self._mean) / self._scale
        return torch.as_tensor(scaled, dtype=torch.float32, device=device)


class _Trainer:
    """The training loop of one batched model. It keeps each network's weights from its best check.

    A member leaves the batched model once the networks of all its targets have stopped.
    """

    def __init__(
        self,
        network: Network,
        n_members: int,
        loss: _Loss,
        train: BatchLoader,
        validation: BatchLoader,
        hyperparameters: Hyperparameters,
    ) -> None:
        self._network = network
        self._loss = loss
        self._train = train
        self._validation = validation
        self._hyperparameters = hyperparameters
        shape = (n_members, loss.n_targets)
        self._best_weights = {
            name: weight.to(train.device).expand(*shape, *weight.shape).clone()
            for name, weight in network.initial_weights(loss.n_outputs).items()
        }
        self._best_criterion = np.full(shape, np.inf)
        self._best_step = np.zeros(shape, int)
        self._checks_since_best = np.zeros(shape, int)
        self.last_gain = np.zeros(shape)  # how far the latest check improved on the best before it
        self._active_members = torch.arange(n_members, device=train.device)
        self._start_optimiser({name: weight.clone() for name, weight in self._best_weights.items()})

    def run(self, seed: int) -> tuple[Weights, np.ndarray]:
        """Train until every network stops or the epochs or steps run out. Return the best weights and their steps."""
        hyperparameters = self._hyperparameters
        check_every = hyperparameters.check_every
        batch_size = hyperparameters.batch_size or int(np.clip(len(self._train) // 32, 16, 256))
        random = np.random.default_rng(seed)
        step = 0
        last_checked_step = 0
        for _ in range(hyperparameters.epochs):
            for buffer, rows, examples in self._train.batches(batch_size, random):
                self._take_step(buffer, rows, examples)
                step += 1
                if check_every and step % check_every == 0:
                    self._check(step)
                    last_checked_step = step
                if self._is_finished(step):
                    break
            if not check_every:
                self._check(step)
                last_checked_step = step
            if self._is_finished(step):
                break
        if last_checked_step < step:
            self._check(step)
        if not np.isfinite(self._best_criterion).all():
            raise ActstoreError("Training diverged. Lower --learning-rate, or leave standardising on.")
        return self._best_weights, self._best_step

    def _is_finished(self, step: int) -> bool:
        return step == self._hyperparameters.max_steps or not len(self._active_members)

    def _take_step(self, buffer: Any, rows: torch.Tensor, examples: torch.Tensor) -> None:
        """Update the weights on one batch, which is `rows` of the buffer and `examples` of the training set."""
        scores = self._network(self._weights, buffer, rows, self._active_members, True)
        losses = self._loss.summed_loss(scores, self._loss.train_labels[:, examples])
        (losses.sum() / len(rows)).backward()
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _start_optimiser(self, weights: Weights) -> None:
        """Make these the weights that are trained, with a new optimiser."""
        hyperparameters = self._hyperparameters
        self._weights = {name: weight.requires_grad_() for name, weight in weights.items()}
        groups = []
        for name, weight in self._weights.items():
            group: dict[str, Any] = {"params": [weight]}
            if name.startswith("mixing"):
                group["lr"] = hyperparameters.learning_rate * hyperparameters.mixing_speed
            groups.append(group)
        optimiser_class = torch.optim.AdamW if hyperparameters.decoupled_decay else torch.optim.Adam
        self._optimiser = optimiser_class(
            groups, hyperparameters.learning_rate, weight_decay=hyperparameters.weight_decay, fused=True
        )

    @torch.no_grad()
    def _check(self, step: int) -> None:
        """Evaluate on the validation rows, keep the weights that have improved, and drop members that have stopped."""
        criterion = self._loss.stopping_criterion(
            (self._network(self._weights, buffer, rows, self._active_members, False), examples)
            for buffer, rows, examples in self._validation.batches(_VALIDATION_BATCH_SIZE)
        )
        patience = self._hyperparameters.patience
        members = self._active_members.cpu().numpy()
        is_training = self._checks_since_best[members] < patience
        self.last_gain[members] = np.where(is_training, self._best_criterion[members] - criterion, 0)
        self._checks_since_best[members] += is_training.astype(int)

        # `criterion` and the live weights have only the active members, while the records of the best have all.
        active_index, target = np.nonzero(is_training & (criterion < self._best_criterion[members]))
        improved = (members[active_index], target)
        self._checks_since_best[improved] = 0
        self._best_criterion[improved] = criterion[active_index, target]
        self._best_step[improved] = step
        for name, weight in self._weights.items():
            self._best_weights[name][improved] = weight[active_index, target]

        still_training = np.flatnonzero((self._checks_since_best[members] < patience).any(axis=1))
        if len(still_training) < len(members):
            self._keep_members(still_training)

    def _keep_members(self, kept: np.ndarray) -> None:
        """Cut the weights and the optimiser's state down to the active members at these positions."""
        states = [self._optimiser.state[weight] for weight in self._weights.values()]
        self._active_members = self._active_members[kept]
        self._start_optimiser({name: weight.detach()[kept] for name, weight in self._weights.items()})
        for weight, state in zip(self._weights.values(), states, strict=True):
            # The step count is a scalar, and all else is shaped like the weight.
            self._optimiser.state[weight] = {
                name: value[kept] if value.ndim else value for name, value in state.items()
            }
