"""Decides whether two models are the same: by their weights, and by what they compute.

A fingerprint is a hash of the weights, and of any edits.
A sketch is a random projection of the values at one point for a fixed input,
which shows a changed config, hook or library even where the weights are the same.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actstore.corpus.tables import digest_of
from actstore.points import Point

FIXED_IDS = np.array([311, 1290, 57, 8443, 902, 20011, 17, 4680])  # stored sketches are of these
_SKETCH_WIDTH = 8
_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-9}  # the relative error that each layer adds
_WORST_ROW_FACTOR = 25  # how many times the tolerance a single row may be off by


@dataclass(frozen=True)
class Identity:
    """What a store or a saved probe records of a model, so as to recognise it later."""

    fingerprints: tuple[str, ...]  # first that of the part that is run, then those of the ways that it can be wrapped
    sketches: Mapping[str, str]  # by `component/layer`, a few numbers from what it computes for a fixed input
    token_sketch: str | None = None  # a digest of some of its vocabulary, and of how it reads a fixed text

    @classmethod
    def from_record(cls, provenance: Mapping[str, Any]) -> Identity:
        """Read the record in a store's plan or a saved probe. The first release's has only one fingerprint."""
        others = provenance.get("other_fingerprints") or ()
        return cls(
            (provenance["fingerprint"], *others), provenance.get("sketches") or {}, provenance.get("token_sketch")
        )

    def to_record(self) -> dict[str, Any]:
        """Return the JSON form, which `from_record` reads."""
        first, *others = self.fingerprints
        return {
            "fingerprint": first,
            "other_fingerprints": others,
            "sketches": dict(self.sketches),
            "token_sketch": self.token_sketch,
        }

    def has_weights_of(self, other: Identity) -> bool:
        """Tell whether the two models share any fingerprint."""
        return not set(self.fingerprints).isdisjoint(other.fingerprints)

    def difference_from(self, other: Identity, compute_dtype: str) -> str | None:
        """Describe how two models with the same weights differ, or return None if their records show no difference."""
        if self.token_sketch and other.token_sketch and self.token_sketch != other.token_sketch:
            return "another tokenizer"
        shared = [_parse_sketch_name(name) for name in self.sketches.keys() & other.sketches.keys()]
        for point in sorted(shared, key=lambda point: (point[1], point[0])):  # the earliest layer first
            values = _decode_sketch(self.sketches[sketch_name(point)])
            reference = _decode_sketch(other.sketches[sketch_name(point)])
            if not are_alike(values, reference, compute_dtype, layer=point[1]):
                return other_values_at(point)
        return None

    def edited(self, edits: Sequence[Mapping[str, Any]]) -> Identity:
        """Return the identity of this model under these records of edits, which make it count as another model."""
        if not edits:
            return self
        fingerprint = digest_of([self.fingerprints[0], json.dumps(edits, sort_keys=True)])
        return replace(self, fingerprints=(fingerprint,))

    def only_at(self, points: Iterable[Point]) -> Identity:
        """Return a copy that has only the sketches of these points."""
        names = set(map(sketch_name, points))
        return replace(self, sketches={name: values for name, values in self.sketches.items() if name in names})


def other_values_at(point: Point) -> str:
    """Return the words, for an error, that say that a model computes other values at this point."""
    cause = "the weights are the same, but a config, an adapter, a hook or a library is not"
    return f"other values at {point[0]} layer {point[1]} ({cause})"


def sketch_name(point: Point) -> str:
    return f"{point[0]}/{point[1]}"


def sketch(values: np.ndarray) -> str:
    """Project `(tokens, width)` values onto a few fixed random directions, and return the result in base64."""
    # The legacy generator, since only its numbers are promised to stay the same.
    directions = np.random.RandomState(0).standard_normal((values.shape[1], _SKETCH_WIDTH))
    return base64.b64encode((values @ directions).astype("<f4").tobytes()).decode()


def relative_errors(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return `|values - reference| / |reference|`, in Euclidean norms, for each row of two 2-D arrays."""
    values = values.astype(np.float64)
    reference = reference.astype(np.float64)
    return np.linalg.norm(values - reference, axis=1) / np.linalg.norm(reference, axis=1).clip(1e-20)


def rounding_at(compute_dtype: str, layer: int) -> float:
    """Return the relative error that rounding can give a typical vector at this layer, when its batch changes.

    In 16 bits, each layer adds to the error.
    """
    if compute_dtype not in _ROUNDING:
        return 1e-3
    return min(_ROUNDING[compute_dtype] * (2 + layer), 0.05)


def are_alike(
    values: np.ndarray, reference: np.ndarray, compute_dtype: str, layer: int, further_error: float = 0
) -> bool:
    """Tell whether two `(rows, width)` arrays differ only by rounding, as one model's on two devices would.

    `further_error` is the relative error that storing the values has added.
    """
    if values.shape != reference.shape:
        return False
    errors = relative_errors(values, reference)
    tolerance = rounding_at(compute_dtype, layer) * (4 if compute_dtype in _ROUNDING else 2) + further_error
    return bool(np.median(errors) < tolerance and errors.max() < _WORST_ROW_FACTOR * tolerance)


def _parse_sketch_name(name: str) -> Point:
    component, _, layer = name.rpartition("/")
    return component, int(layer)


def _decode_sketch(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(-1, _SKETCH_WIDTH)
