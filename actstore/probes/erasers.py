"""LEACE (Belrose and others, 2023): the least change to rows after which every class has the same mean."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actstore.compute.arrays import ArrayBackend
from actstore.groups import Groups
from actstore.messages import ActstoreError
from actstore.probes.fitting.statistics.moments import Moments
from actstore.query.sources.base import Layer

_LEAST_VARIANCE = 1e-12  # of the largest: below it lies only the rounding of float32


@dataclass(frozen=True)
class Eraser:
    """Call it on `(rows, dim)` values. It gives `x - (x - mean) @ read.T @ write`, from its `arrays`."""

    arrays: dict[str, np.ndarray]
    description: dict[str, Any] = field(default_factory=dict)

    def __call__(self, values: Any) -> np.ndarray:
        rows, (mean, read, write) = np.asarray(values), (self.arrays[name] for name in ("mean", "read", "write"))
        if rows.shape[-1:] != mean.shape:
            raise ActstoreError(f"This eraser takes rows of width {len(mean):,}, not an array of shape {rows.shape}.")
        return (rows - (rows - mean) @ read.T @ write).astype(np.result_type(rows.dtype, np.float32))


def solve_eraser(backend: ArrayBackend, moments: Moments) -> tuple[dict[str, np.ndarray], float]:
    """Its arrays, and how far it moves a row, as a share of the rows' distance from their mean."""
    scatter, sums = moments.scatters[0], backend.to_host(moments.sums[0])
    variances, axes = backend.eigen(scatter, len(scatter))
    is_real = variances > _LEAST_VARIANCE * variances[0]
    variances, axes = variances[is_real], axes[is_real]
    # In whitened coordinates, the eraser projects out the span of the class sums.
    _, sizes, basis = np.linalg.svd(sums @ axes.T / np.sqrt(variances), full_matrices=False)
    basis = basis[sizes > 1e-6 * np.sqrt(moments.count)][: len(sums) - 1]
    read, write = basis / np.sqrt(variances) @ axes, basis * np.sqrt(variances) @ axes
    change = np.sqrt(np.sum(write**2) / variances.sum()) if len(variances) else 0.0
    return {"mean": backend.to_host(moments.mean), "read": read, "write": write}, float(change)


@dataclass(frozen=True)
class ErasedLayer:
    layer: Layer
    eraser: Eraser
    dtype = np.dtype(np.float32)

    @property
    def width(self) -> int:
        return self.layer.width

    def read(self, groups: Groups, pool: str, out: np.ndarray | None = None) -> np.ndarray:
        values = self.layer.read(groups, pool, out)
        values[:] = self.eraser(values)
        return values
