"""Rows in about a byte per value.

Each dimension is first centred and scaled, so that a massive one costs its neighbours nothing. Each run of 32 values
of a row then gets a scale of its own, so that a massive row or value costs only that run. A packed row is its codes,
then each run's exponent: `value = code * 2 ** (exponent / 4) * spread + centre`.

Packing is written once for NumPy and PyTorch, so that a GPU can do it. `xp` is whichever holds the arrays.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np

from actstore.compute.arrays import Array
from actstore.groups import blocks

RUN, STEPS_PER_OCTAVE, MISSING = 32, 4, -128
SAMPLE_ROWS = 1024  # that a scaling is made from
_LARGEST = 127
_VALUES_AT_ONCE = {"cpu": 1 << 17, "gpu": 1 << 24}  # for temporaries that fit a CPU's cache, or are small on a GPU


def packed_width(width: int) -> int:
    return width + -(-width // RUN)


@dataclass(frozen=True)
class Scaling:
    """Of one layer's dimensions."""

    centre: Array
    spread: Array

    @classmethod
    def of(cls, sample: np.ndarray) -> Scaling:
        """From a few rows, by quantiles, so that the massive ones among them do not count."""
        rows = sample[~np.isnan(sample[:, 0])] if not np.isnan(sample[:, 0]).all() else np.zeros_like(sample[:1])
        centre = np.median(rows, axis=0)
        spread = np.quantile(np.abs(rows - centre), 0.75, axis=0)
        # A dimension that is all but constant in the sample may not stay so, and would then crowd out its run.
        least = np.median(spread) or np.abs(rows).mean() or 1.0
        return cls(centre.astype("<f4"), np.maximum(spread, least).astype("<f4"))

    @classmethod
    def parse(cls, text: str) -> Scaling:
        return cls(*np.frombuffer(base64.b64decode(text), "<f4").reshape(2, -1))

    def __str__(self) -> str:
        return base64.b64encode(self.centre.tobytes() + self.spread.tobytes()).decode()

    def pack(self, rows: Array, xp: Any = np) -> Array:
        """Turn `(rows, dim)` float32 values into `(rows, packed_width)` int8."""
        width = len(self.centre)
        is_missing = xp.isnan(rows[:, :1])
        runs = _in_runs(xp.where(is_missing, 0, (rows - self.centre) / self.spread), xp)
        with np.errstate(divide="ignore"):
            # A little room, so that values that were packed before get the same exponent again.
            needed = STEPS_PER_OCTAVE * xp.log2(xp.amax(abs(runs), axis=2) / (_LARGEST + 0.1))
        exponents = xp.ceil(needed).clip(-_LARGEST, _LARGEST)
        runs *= xp.exp2(-exponents / STEPS_PER_OCTAVE)[:, :, None]
        packed = xp.empty((len(rows), packed_width(width)), dtype=xp.int8, device=rows.device)
        packed[:, :width] = runs.round().clip(-_LARGEST, _LARGEST).reshape(len(rows), -1)[:, :width]
        packed[:, width:] = exponents
        return xp.where(is_missing, MISSING, packed)

    def unpack(self, packed: Array, xp: Any = np) -> Array:
        """Return the float32 values of packed rows."""
        width = len(self.centre)
        runs = _in_runs(xp.asarray(packed[:, :width], dtype=xp.float32, device=packed.device), xp)
        exponents = xp.asarray(packed[:, width:], dtype=xp.float32, device=packed.device)
        runs *= xp.exp2(exponents / STEPS_PER_OCTAVE)[:, :, None]
        rows = runs.reshape(len(packed), -1)[:, :width]
        rows *= self.spread
        rows += self.centre
        rows[packed[:, -1] == MISSING] = np.nan
        return rows

    def pack_into(self, rows: Array, packed: Array, xp: Any = np) -> Array:
        """Pack any number of rows, a block at a time, and return their `mean_error`. It never waits for a GPU."""
        place = "cpu" if str(rows.device) == "cpu" else "gpu"
        errors = xp.empty(len(rows), dtype=xp.float32, device=rows.device)
        for block in blocks(len(rows), max(1, _VALUES_AT_ONCE[place] // rows.shape[1])):
            values = xp.asarray(rows[block], dtype=xp.float32, device=rows.device)
            packed[block] = self.pack(values, xp)
            errors[block] = _row_errors(values, self.unpack(packed[block], xp), xp)
        return _mean_of_present(errors, xp)


def mean_error(rows: np.ndarray, unpacked: np.ndarray) -> float:
    """Return how far packing moved a row on average, as a share of its length. Rows without a length do not count."""
    return float(_mean_of_present(_row_errors(rows, unpacked, np), np))


def _row_errors(rows: Array, unpacked: Array, xp: Any) -> Array:
    norms = xp.linalg.norm(rows, axis=1)
    return xp.linalg.norm(unpacked - rows, axis=1) / xp.where(norms > 0, norms, np.nan)


def _mean_of_present(errors: Array, xp: Any) -> Array:
    n_present = (~xp.isnan(errors)).sum()
    return xp.nansum(errors) / n_present.clip(1, None)


def _in_runs(values: Array, xp: Any) -> Array:
    n_rows, width = values.shape
    if width % RUN:
        padding = xp.zeros((n_rows, -width % RUN), dtype=values.dtype, device=values.device)
        values = xp.concatenate([values, padding], axis=1)
    return values.reshape(n_rows, -1, RUN)
