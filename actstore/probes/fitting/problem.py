"""What a probe is given and what it gives back. Plain arrays, so that both travel between workers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.probes.settings import ProbeSettings
from actstore.query.reading.features import LayerFeatures, Subset

TRAIN, VALIDATION, CALIBRATION = "train", "validation", "calibration"


@dataclass(frozen=True)
class Target:
    """One thing to predict. Classes are numbered over those in train; any other is -1."""

    kind: str  # "class", "set" or "number"
    n_outputs: int
    train: np.ndarray
    validation: np.ndarray | None
    positive: int | None
    seed: int
    control_of: int | None  # the position of the real target, for a control task
    keep_weights: bool
    measure: str = "accuracy"  # what choices on validation rows maximise

    def is_scored_on(self, role: str) -> bool:
        return role != TRAIN and (self.control_of is None or role not in (VALIDATION, CALIBRATION))


@dataclass(frozen=True)
class Work:
    """Targets that share their rows, and the layers to fit them on."""

    subsets: dict[str, Subset]  # by role: the three above, and a further one per test set
    targets: list[Target]
    layers: list[LayerFeatures]
    below: list[LayerFeatures]  # for a probe that mixes layers: all of them, up to the last of `layers`
    settings: ProbeSettings
    gpu: int | None
    spread: int  # how many workers one layer may occupy
    n_workers: int
    depth: int  # how many layers the component has
    estimator: Any = None  # where the probe is scikit-learn's

    def at(self, layers: list[LayerFeatures]) -> Work:
        return replace(self, layers=layers)


class Prediction(NamedTuple):
    predicted: np.ndarray
    score: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Prediction]) -> Prediction:
        return cls(np.concatenate([part.predicted for part in parts]), np.concatenate([part.score for part in parts]))


@dataclass
class FitResult:
    """One target at one layer and view."""

    layer: int
    view: int
    target: int
    predictions: dict[str, Prediction] = field(default_factory=dict)  # by role
    details: dict[str, float] = field(default_factory=dict)  # further columns of scores.csv
    weights: dict[str, np.ndarray] | None = None
    mixing: dict[int, float] = field(default_factory=dict)  # each mixed layer's share
    description: dict[str, Any] = field(default_factory=dict)  # further entries for its saved probe
    by_size: dict[int, FitResult] = field(default_factory=dict)  # of `sparse`: with each number of dimensions


def predict_from_scores(
    scores: Array, kind: str, positive: int | None, cutoff: float = 0.0, backend: ArrayBackend | None = None
) -> Prediction:
    """From `(rows, outputs)` scores. `score` is the positive class's lead over the best other, or else the winner's."""
    xp, to_host = (backend.xp, backend.to_host) if backend else (np, np.asarray)
    if kind == "number":
        values = to_host(scores[:, 0]).astype(np.float64)
        return Prediction(values, values)
    if kind == "set":
        return Prediction(to_host(scores >= cutoff), np.full(len(scores), np.nan))
    if positive is None:
        score = scores.max(axis=1)
    else:
        others = xp.where(xp.arange(scores.shape[1]) == positive, -np.inf, scores)
        score = scores[:, positive] - others.max(axis=1)
    return Prediction(to_host(scores.argmax(axis=1)).astype(np.int32), to_host(score).astype(np.float64))


def real_targets(targets: Sequence[Target]) -> Iterator[int]:
    return (index for index, target in enumerate(targets) if target.control_of is None)
