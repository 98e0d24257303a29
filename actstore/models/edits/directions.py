"""The edits that act along directions: `Add`, `Remove` and `Erase`."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from actstore.compute.arrays import on_host
from actstore.messages import ActstoreError
from actstore.models.edits.base import Edit, as_matrix, as_vector
from actstore.options import Numbers
from actstore.spellings import singular_or_plural


class Add(Edit):
    """Adds `strength * vector` to the activations.

    A saved probe can be given as the vector. It stands for its direction, scaled to the distance between its two class
    means along that direction.
    """

    kind = "add"

    @singular_or_plural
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
        self.arrays = {"vector": as_vector(getattr(vector, "class_step", vector))}
        self.strength = float(strength)
        if not np.isfinite(self.strength):
            raise ActstoreError(f"A strength must be a number, not {strength}.")

    def scaled(self, factor: float) -> Edit:
        stronger = copy.copy(self)
        stronger.strength = self.strength * factor
        return stronger

    def changed(self, rows: Any, arrays: dict[str, Any]) -> Any:
        return rows + self.strength * arrays["vector"]

    def control(self, random: np.random.Generator, width: int) -> Edit:
        """Return an edit that adds a random vector of the same length."""
        length = np.linalg.norm(self.arrays["vector"])
        return self._with_arrays(vector=length * random_basis(random, 1, width)[0])


class Remove(Edit):
    """Projects out the span of `directions`: a vector, `(count, dim)` rows such as principal components, or a probe."""

    kind = "remove"

    @singular_or_plural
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
        rows = as_matrix(getattr(directions, "direction", directions)).astype(np.float64)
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
        return self._with_arrays(basis=random_basis(random, len(self.arrays["basis"]), width))


class Erase(Edit):
    """Applies an eraser from `fit_eraser`, by default at the component and layer that it was fitted on."""

    kind = "erase"

    @singular_or_plural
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
        basis = random_basis(random, len(self.arrays["read"]), width)
        return self._with_arrays(read=basis, write=basis)


def random_basis(random: np.random.Generator, rank: int, width: int) -> np.ndarray:
    """Return `(rank, width)` orthonormal rows that span a random subspace, by QR of a Gaussian matrix."""
    return np.linalg.qr(random.normal(size=(width, rank)))[0].T
