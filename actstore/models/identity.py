"""Decides whether two models are the same: by their weights, and by what they compute."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actstore.corpus.tables import digest_of
from actstore.points import Point

_SKETCH_WIDTH = 8
_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-9}
_WORST_ROW_FACTOR = 25


@dataclass(frozen=True)
class Identity:
    fingerprints: tuple[str, ...]  # first that of the part that is run, then those of the ways that it can be wrapped
    sketches: Mapping[str, str]  # by `component/layer`, a few numbers from what it computes for a fixed input
    token_sketch: str | None = None  # a digest of some of its vocabulary, and of how it reads a fixed text

    @classmethod
    def from_record(cls, provenance: Mapping[str, Any]) -> Identity:
        """From a store's plan or a saved probe. The first release recorded one fingerprint and no sketch."""
        others = provenance.get("other_fingerprints") or ()
        return cls(
            (provenance["fingerprint"], *others), provenance.get("sketches") or {}, provenance.get("token_sketch")
        )

    def to_record(self) -> dict[str, Any]:
        first, *others = self.fingerprints
        return {
            "fingerprint": first,
            "other_fingerprints": others,
            "sketches": dict(self.sketches),
            "token_sketch": self.token_sketch,
        }

    def has_weights_of(self, other: Identity) -> bool:
        return not set(self.fingerprints).isdisjoint(other.fingerprints)

    def difference_from(self, other: Identity, compute_dtype: str) -> str | None:
        """How two models with the same weights differ, as far as both records show. None if they do not."""
        if self.token_sketch and other.token_sketch and self.token_sketch != other.token_sketch:
            return "another tokenizer"
        shared = sorted(map(_point_named, self.sketches.keys() & other.sketches.keys()), key=lambda point: point[::-1])
        for point in shared:
            values, reference = (_decoded(identity.sketches[sketch_name(point)]) for identity in (self, other))
            if not are_alike(values, reference, compute_dtype, point[1]):
                return other_values_at(point)
        return None

    def edited(self, edits: Sequence[Mapping[str, Any]]) -> Identity:
        """As another model, whose fingerprint is of the weights and these records of edits."""
        fingerprint = digest_of([self.fingerprints[0], json.dumps(edits, sort_keys=True)])
        return replace(self, fingerprints=(fingerprint,)) if edits else self

    def only_at(self, points: Iterable[Point]) -> Identity:
        names = set(map(sketch_name, points))
        return replace(self, sketches={name: values for name, values in self.sketches.items() if name in names})


def other_values_at(point: Point) -> str:
    cause = "the weights are the same, but a config, an adapter, a hook or a library is not"
    return f"other values at {point[0]} layer {point[1]} ({cause})"


def sketch_name(point: Point) -> str:
    return f"{point[0]}/{point[1]}"


def sketch(values: np.ndarray) -> str:
    """`(tokens, width)` values along a few fixed random directions, which any change shows in."""
    # The legacy generator, since only its numbers are promised to stay the same.
    directions = np.random.RandomState(0).standard_normal((values.shape[1], _SKETCH_WIDTH))
    return base64.b64encode((values @ directions).astype("<f4").tobytes()).decode()


def relative_errors(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    values, reference = values.astype(np.float64), reference.astype(np.float64)
    return np.linalg.norm(values - reference, axis=1) / np.linalg.norm(reference, axis=1).clip(1e-20)


def rounding_at(compute_dtype: str, layer: int) -> float:
    """How far another batch moves a typical vector. In 16 bits, each layer adds to that."""
    return min(_ROUNDING[compute_dtype] * (2 + layer), 0.05) if compute_dtype in _ROUNDING else 1e-3


def are_alike(
    values: np.ndarray, reference: np.ndarray, compute_dtype: str, layer: int, further_error: float = 0
) -> bool:
    """Whether one model can have computed both, perhaps on another device. `further_error` is that of storing them."""
    if values.shape != reference.shape:
        return False
    errors = relative_errors(values, reference)
    tolerance = rounding_at(compute_dtype, layer) * (4 if compute_dtype in _ROUNDING else 2) + further_error
    return bool(np.median(errors) < tolerance and errors.max() < _WORST_ROW_FACTOR * tolerance)


def _point_named(name: str) -> Point:
    component, _, layer = name.rpartition("/")
    return component, int(layer)


def _decoded(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(-1, _SKETCH_WIDTH)
