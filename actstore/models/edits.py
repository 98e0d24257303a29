"""Defines the edits that a user can make to a running model's activations: `Add`, `Remove`, `Erase` and `Ablate`.

They are plain data, so that they can be sent to workers and made without PyTorch. `editing.py` binds them to a model.
"""

from __future__ import annotations

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from actstore.compute.arrays import on_host
from actstore.messages import ActstoreError
from actstore.models.identity import Identity
from actstore.options import Numbers, format_numbers, parse_numbers
from actstore.points import Point, require_editable

MAX_FILTERS = 63  # each has a bit of the token column `edited`
EDITED = "edited"


@dataclass(frozen=True, kw_only=True)
class FittedOn:
    """The part of a saved probe's or eraser's description that running a model needs."""

    run: str  # empty for an eraser that was never saved
    model: str
    step: int | None
    component: str
    head: str
    layer: int
    task: str
    probe: str  # empty for an eraser
    seed: int
    identity: Identity
    adapter: str | None
    extraction: Mapping[str, Any]  # the settings that its activations were extracted with

    @staticmethod
    def of(description: Mapping[str, Any]) -> FittedOn:
        """Read these fields from a saved description."""
        return FittedOn(
            run=description.get("run", ""),
            model=description["model"],
            step=description["step"],
            component=description["component"],
            head=description["head"],
            layer=description["layer"],
            task=description["task"],
            probe=description.get("probe", ""),
            seed=description["seed"],
            identity=Identity.from_record(description["origin"]),
            adapter=description["origin"].get("adapter"),
            extraction=description["recipe"],
        )

    @property
    def is_from_array(self) -> bool:
        """Tell whether its activations were given as an array, so that nothing is known of their model."""
        return bool(self.extraction["backend"] == "array")

    @property
    def in_words(self) -> str:
        """Describe the probe or eraser, such as `ridge probe of upos, seed 0`."""
        kind = f"{self.probe} probe" if self.probe else "eraser"
        heads = f", head {self.head}" if self.head else ""
        return f"{kind} of {self.task}{heads}, seed {self.seed}"

    def has_tokenizer(self, token_sketch: str) -> bool:
        """Tell whether it was fitted with this tokenizer, as far as it records that."""
        return self.identity.token_sketch in (None, token_sketch)

    def require_compute_dtype(self, compute_dtype: str | None) -> None:
        """Refuse a model of another type. Its fingerprint would differ too, but would not say why."""
        own = self.extraction["compute_dtype"]
        if not self.is_from_array and compute_dtype not in (None, own):
            raise ActstoreError(
                f"The {self.in_words} was fitted on {self.model} computing in {own}, and this model computes in "
                f"{compute_dtype}. Load it in {own}, or extract with --compute-dtype {compute_dtype} and fit again."
            )


class Edit(ABC):
    """A change to one component at one or more layers, for the tokens that the filter `where` selects."""

    kind: str
    strength = 1.0

    def __init__(
        self, source: Any, layer: Numbers | None, component: str | None, where: str | None, name: str | None
    ) -> None:
        """If `source` is a saved probe or an eraser, take the default layer, component and heads from it."""
        description = getattr(source, "description", None)
        self.source = FittedOn.of(description) if description else None  # a saved probe or an eraser
        self.heads: list[int] | None = None
        if self.source:
            layer = self.source.layer if layer is None else layer
            component = component or self.source.component
            if self.source.head == "mean":
                raise ActstoreError("A probe of the mean of heads has no direction in the model.")
            if self.source.head:
                self.heads = parse_numbers("heads", self.source.head)
        if layer is None:
            raise ActstoreError(f"{type(self).__name__} needs a `layer`.")
        self.layers = sorted(parse_numbers("layers", layer))
        self.component = require_editable(component or "resid")
        self.where = where
        self.name = name or self.kind
        self.arrays: dict[str, np.ndarray] = {}  # each with the edited dimensions last

    def __str__(self) -> str:
        return f"{self.name} at {self.component} layer {format_numbers(self.layers)}"

    @property
    def points(self) -> list[Point]:
        return [(self.component, layer) for layer in self.layers]

    @property
    def width(self) -> int | None:
        """Return the width of its vectors, or None if it has none and so fits any width."""
        return next((array.shape[-1] for array in self.arrays.values()), None)

    def for_the_record(self) -> dict[str, Any]:
        """Return a JSON description that identifies the edit, with a digest in place of its arrays."""
        digest = hashlib.sha256(b"".join(array.astype("<f4").tobytes() for array in self.arrays.values()))
        place = {"component": self.component, "layers": self.layers, "heads": self.heads, "where": self.where}
        return {"kind": self.kind, **place, "strength": self.strength, "arrays": digest.hexdigest()[:20]}

    @abstractmethod
    def changed(self, rows: Any, arrays: dict[str, Any]) -> Any:
        """Return the edited form of `(..., dim)` float32 values. `arrays` are its own, as tensors on their device."""

    @abstractmethod
    def control(self, random: np.random.Generator, width: int) -> Edit | None:
        """Return the same edit along random directions, or None if it has no direction to replace."""

    def _with_arrays(self, **arrays: np.ndarray) -> Self:
        """Return a copy of the edit in which these arrays replace those of the same names."""
        other = copy.copy(self)
        other.arrays = self.arrays | {name: array.astype(np.float32) for name, array in arrays.items()}
        return other


class Add(Edit):
    """Adds `strength * vector` to the activations.

    A saved probe can be given as the vector. It stands for its direction, scaled to the distance between its two class
    means along that direction.
    """

    kind = "add"

    def __init__(
        self,
        vector: Any,
        layer: Numbers | None = None,
        strength: float = 1.0,
        *,
        component: str | None = None,
        where: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(vector, layer, component, where, name)
        if np.size(on_host(strength)) != 1:
            raise ActstoreError("An Add has one strength. For several, give a list with an Add for each.")
        self.arrays = {"vector": _as_vector(getattr(vector, "class_step", vector))}
        self.strength = float(strength)
        if not np.isfinite(self.strength):
            raise ActstoreError(f"A strength must be a number, not {strength}.")

    def changed(self, rows: Any, arrays: dict[str, Any]) -> Any:
        return rows + self.strength * arrays["vector"]

    def control(self, random: np.random.Generator, width: int) -> Edit:
        """Return an edit that adds a random vector of the same length."""
        length = np.linalg.norm(self.arrays["vector"])
        return self._with_arrays(vector=length * _random_basis(random, 1, width)[0])


class Remove(Edit):
    """Projects out the span of `directions`: a vector, `(count, dim)` rows such as principal components, or a probe."""

    kind = "remove"

    def __init__(
        self,
        directions: Any,
        layer: Numbers | None = None,
        *,
        component: str | None = None,
        where: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(directions, layer, component, where, name)
        rows = _as_matrix(getattr(directions, "direction", directions)).astype(np.float64)
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        if not lengths.all():
            raise ActstoreError("A direction to remove is all zeros.")
        # The SVD gives an orthonormal basis of their span, even if some directions repeat others.
        _, singular_values, basis = np.linalg.svd(rows / lengths, full_matrices=False)
        self.arrays = {"basis": basis[singular_values > 1e-5].astype(np.float32)}

    def changed(self, rows: Any, arrays: dict[str, Any]) -> Any:
        """Subtract the rows' projection onto the orthonormal `(rank, dim)` basis."""
        return rows - rows @ arrays["basis"].T @ arrays["basis"]

    def control(self, random: np.random.Generator, width: int) -> Edit:
        """Return an edit that projects out a random subspace of the same rank."""
        return self._with_arrays(basis=_random_basis(random, len(self.arrays["basis"]), width))


class Erase(Edit):
    """Applies an eraser from `fit_eraser`, by default at the component and layer that it was fitted on."""

    kind = "erase"

    def __init__(
        self,
        eraser: Any,
        layer: Numbers | None = None,
        *,
        component: str | None = None,
        where: str | None = None,
        name: str | None = None,
    ) -> None:
        if not {"mean", "read", "write"} <= set(getattr(eraser, "arrays", ())):
            raise ActstoreError("Erase takes an eraser from fit_eraser. Remove takes directions.")
        super().__init__(eraser, layer, component, where, name)
        self.arrays = {name: eraser.arrays[name].astype(np.float32) for name in ("mean", "read", "write")}

    def changed(self, rows: Any, arrays: dict[str, Any]) -> Any:
        """Apply the eraser's affine map. `read` and `write` are the `(rank, dim)` factors of what it removes."""
        return rows - (rows - arrays["mean"]) @ arrays["read"].T @ arrays["write"]

    def control(self, random: np.random.Generator, width: int) -> Edit:
        """Return an edit that projects out a random subspace of the same rank, around the same mean."""
        basis = _random_basis(random, len(self.arrays["read"]), width)
        return self._with_arrays(read=basis, write=basis)


class Ablate(Edit):
    """Sets a component, or some `heads` of `attn`, to zero, or to a `mean` as wide as what is ablated."""

    kind = "ablate"

    def __init__(
        self,
        layer: Numbers,
        component: str = "attn",
        *,
        heads: Numbers | None = None,
        mean: Any = None,
        where: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(None, layer, component, where, name)
        if heads is not None and component != "attn":
            raise ActstoreError(f"{component} has no heads. Ablate them in the component attn.")
        self.heads = None if heads is None else parse_numbers("heads", heads)
        self.name = name or (f"ablate head {format_numbers(self.heads)}" if self.heads else self.kind)
        self.arrays = {} if mean is None else {"mean": _as_vector(mean)}

    def changed(self, rows: Any, arrays: dict[str, Any]) -> Any:
        """Return the mean, or else zeros, in the shape of the rows."""
        return rows.new_zeros(rows.shape) + arrays.get("mean", 0)

    def control(self, random: np.random.Generator, width: int) -> None:
        return None


def filters_of(edits: Sequence[Edit]) -> list[str]:
    """Return the edits' different `where` filters. Each one's index is its bit in the token column `edited`."""
    filters = sorted({edit.where for edit in edits if edit.where})
    if len(filters) > MAX_FILTERS:
        raise ActstoreError(f"The edits are over the limit of {MAX_FILTERS} different filters.")
    return filters


def require_edits(edits: Any) -> list[Edit]:
    """Return one edit or several as a list, and refuse anything else."""
    listed = list(edits) if isinstance(edits, Iterable) and not isinstance(edits, Mapping) else [edits]
    if not all(isinstance(edit, Edit) for edit in listed):
        raise ActstoreError("`edits` must be a list of Add, Remove, Erase and Ablate from actstore.causal.")
    return listed


def _as_matrix(values: Any) -> np.ndarray:
    """Return an array or tensor of finite numbers as a `(count, dim)` float32 array, or refuse it."""
    array = on_host(values)
    if array.dtype.kind not in "fiu" or not array.ndim or not array.size or not np.isfinite(array).all():
        raise ActstoreError("An edit's vectors must be arrays of finite numbers.")
    return array.reshape(-1, array.shape[-1]).astype(np.float32)


def _as_vector(values: Any) -> np.ndarray:
    rows = _as_matrix(values)
    if len(rows) > 1:
        raise ActstoreError(f"This edit takes one vector, not {len(rows)}.")
    return rows[0]


def _random_basis(random: np.random.Generator, rank: int, width: int) -> np.ndarray:
    """Return `(rank, width)` orthonormal rows that span a random subspace, by QR of a Gaussian matrix."""
    return np.linalg.qr(random.normal(size=(width, rank)))[0].T
