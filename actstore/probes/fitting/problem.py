"""The input of a probe's job (`Work`, with its `Target`s) and its output (`FitResult`s, with their `ProbeOutput`s).

All of them hold plain arrays, so that they can be sent between Dask workers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from actstore.compute.arrays import Array, ArrayBackend
from actstore.probes.settings import ProbeSettings
from actstore.query.reading.features import LayerFeatures, Subset
from actstore.query.reading.kept import LayerReads

# A role says what some examples are used for in a fit. Besides these three, each test set has a role of its own.
TRAIN = "train"
VALIDATION = "validation"
CALIBRATION = "calibration"  # its negative examples set the threshold


@dataclass(frozen=True)
class Target:
    """The labels that one probe learns: those of a task, or the random ones of its control task.

    Classes are numbered from 0 over those that occur in train. Any other class has the label -1.
    """

    kind: str  # "class", "set" (multi-label) or "number" (regression)
    n_outputs: int  # the number of classes, the number of a set's properties, or 1
    train: np.ndarray  # a label for each training row
    validation: np.ndarray | None  # a label for each validation row
    positive: int | None  # the number of the positive class
    seed: int
    control_of: int | None  # for a control task, the index of the real task in `Work.targets`
    keep_weights: bool  # whether the job returns the fitted weights
    measure: str = "accuracy"  # the metric that hyperparameters are chosen by

    def is_scored_on(self, role: str) -> bool:
        """Tell whether to predict the rows of `role`. A control task needs predictions only for the test sets."""
        if role == TRAIN:
            return False
        if role in (VALIDATION, CALIBRATION):
            return self.control_of is None
        return True


@dataclass(frozen=True)
class Work:
    """A request to fit one kind of probe to several targets that share their rows, at each of several layers."""

    subsets: dict[str, Subset]  # the stored rows of each role
    targets: list[Target]
    layers: list[LayerFeatures]  # those that get a result
    below: list[LayerFeatures]  # for a probe that mixes layers, every layer up to the last of `layers`; else empty
    settings: ProbeSettings
    gpu: int | None
    spread: int  # how many workers one layer may occupy
    n_workers: int
    depth: int  # how many layers the component has
    estimator: Any = None  # the unfitted scikit-learn estimator, if the probe is one
    refits: bool = False  # as in `Round`

    def at(self, layers: list[LayerFeatures]) -> Work:
        """Return the same request for these layers only."""
        return replace(self, layers=layers)

    def reads(self, features: LayerFeatures, *, rereads_train: bool = False) -> LayerReads:
        """Describe a job that makes a pass over a layer's training rows, and then reads those of the other roles."""
        later = [subset for role, subset in self.subsets.items() if role != TRAIN]
        if rereads_train:
            later.append(self.subsets[TRAIN])
        return LayerReads(features, [self.subsets[TRAIN]], later)


class ProbeOutput(NamedTuple):
    """A probe's output for some rows. `results.measures.Predictions` pairs this with the true labels."""

    predicted: np.ndarray  # for each row, a class number, a row of booleans or a number
    score: np.ndarray  # one for each row, as `predict_from_scores` defines it

    @classmethod
    def joined(cls, parts: Sequence[ProbeOutput]) -> ProbeOutput:
        """Concatenate the predictions for several blocks of rows."""
        predicted = np.concatenate([part.predicted for part in parts])
        score = np.concatenate([part.score for part in parts])
        return cls(predicted, score)


@dataclass
class FitResult:
    """What fitting one probe gave, for one target at one layer and view."""

    layer: int
    view: int
    target: int  # an index into `Work.targets`
    predictions: dict[str, ProbeOutput] = field(default_factory=dict)  # by role
    details: dict[str, float] = field(default_factory=dict)  # further columns of scores.csv
    weights: dict[str, np.ndarray] | None = None  # the arrays to save, if the target keeps them
    mixing: dict[int, float] = field(default_factory=dict)  # for a scalar mix, the weight of each layer
    description: dict[str, Any] = field(default_factory=dict)  # further entries for the saved probe's JSON
    by_size: dict[int, FitResult] = field(default_factory=dict)  # for `sparse`, the fit with each number of dimensions


def predict_from_scores(
    scores: Array, kind: str, positive: int | None, cutoff: float = 0.0, backend: ArrayBackend | None = None
) -> ProbeOutput:
    """Turn a probe's `(rows, outputs)` scores into a predicted label and one score for each row, as NumPy arrays.

    - For a number, both are the single output.
    - For a set, a property is predicted where its output reaches `cutoff`, and the score is NaN.
    - For classes, the highest output wins. The score is the positive class's margin over the best other class or,
      if no class is positive, the winner's output.
    """
    xp = backend.xp if backend else np
    to_host = backend.to_host if backend else np.asarray
    if kind == "number":
        values = to_host(scores[:, 0]).astype(np.float64)
        return ProbeOutput(values, values)
    if kind == "set":
        return ProbeOutput(to_host(scores >= cutoff), np.full(len(scores), np.nan))
    if positive is None:
        score = scores.max(axis=1)
    else:
        other_classes = xp.where(xp.arange(scores.shape[1]) == positive, -np.inf, scores)
        score = scores[:, positive] - other_classes.max(axis=1)
    predicted = to_host(scores.argmax(axis=1)).astype(np.int32)
    return ProbeOutput(predicted, to_host(score).astype(np.float64))


def real_targets(targets: Sequence[Target]) -> Iterator[int]:
    """Yield the indices of the targets that are not control tasks."""
    return (index for index, target in enumerate(targets) if target.control_of is None)
