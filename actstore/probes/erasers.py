"""Solves for and applies a LEACE eraser (Belrose and others, 2023).

It makes the least change to the rows after which every class has the same mean, so that no linear probe can tell the
classes apart. `analyses/erasure.py` is the analysis that fits and tests erasers.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actstore.compute.arrays import ArrayBackend
from actstore.groups import Groups
from actstore.messages import ActstoreError
from actstore.probes.fitting.statistics.moments import Moments
from actstore.query.sources.base import Layer

_MIN_RELATIVE_VARIANCE = 1e-12  # as a share of the largest. Below it lies only the rounding of float32


@dataclass(frozen=True)
class Eraser:
    """A fitted eraser. Call it on `(rows, dim)` values `x` to get `x - (x - mean) @ read.T @ write`.

    `arrays` has the `(dim,)` vector `mean`, and the `(rank, dim)` matrices `read` and `write`.
    """

    arrays: dict[str, np.ndarray]
    description: dict[str, Any] = field(default_factory=dict)

    def __call__(self, values: Any) -> np.ndarray:
        rows = np.asarray(values)
        mean = self.arrays["mean"]
        if rows.shape[-1:] != mean.shape:
            raise ActstoreError(f"This eraser takes rows of width {len(mean):,}, not an array of shape {rows.shape}.")
        erased = rows - (rows - mean) @ self.arrays["read"].T @ self.arrays["write"]
        return erased.astype(np.result_type(rows.dtype, np.float32))


def solve_eraser(backend: ArrayBackend, moments: Moments) -> tuple[dict[str, np.ndarray], float]:
    """Solve LEACE for the first view and target of `moments`: whiten, project out the class means, and unwhiten.

    Return the arrays of an `Eraser`, and how far it moves the rows as a share of their distance from the mean, both
    as root mean squares.
    """
    scatter = moments.scatters[0]
    class_sums = backend.to_host(moments.cross_products[0])  # (classes, dim), of the centred rows
    eigenvalues, axes = backend.eigen(scatter, len(scatter))
    has_variance = eigenvalues > _MIN_RELATIVE_VARIANCE * eigenvalues[0]
    eigenvalues = eigenvalues[has_variance]
    axes = axes[has_variance]
    scales = np.sqrt(eigenvalues)

    whitened_sums = class_sums @ axes.T / scales
    _, singular_values, basis = np.linalg.svd(whitened_sums, full_matrices=False)
    max_rank = len(class_sums) - 1  # since the centred sums add up to zero
    basis = basis[singular_values > 1e-6 * np.sqrt(moments.count)][:max_rank]
    read = (basis / scales) @ axes
    write = (basis * scales) @ axes
    relative_change = np.sqrt(np.sum(write**2) / eigenvalues.sum()) if len(eigenvalues) else 0.0
    return {"mean": backend.to_host(moments.mean), "read": read, "write": write}, float(relative_change)


@dataclass(frozen=True)
class ErasedLayer:
    """Wraps the reader of a stored layer so that it returns erased vectors, on which a probe can then be fitted."""

    layer: Layer
    eraser: Eraser
    dtype = np.dtype(np.float32)

    @property
    def width(self) -> int:
        return self.layer.width

    def read(self, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
        """Pool each group of stored rows into one vector, and erase it."""
        values = self.layer.read(groups, pool, out)
        values[:] = self.eraser(values)
        return values
