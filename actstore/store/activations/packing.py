"""Quantises rows to int8, at about a byte per value. This is called packing.

Each dimension is first centred and scaled, so that a massive one costs its neighbours no precision. Each group of 32
values of a row then gets a scale of its own, so that a massive row or value affects only that group. A packed row is
its codes, followed by each group's exponent: `value = code * 2 ** (exponent / 4) * spread + centre`.

Packing is written once for NumPy and PyTorch, so that a GPU can do it. `xp` is the library that holds the arrays.
"""

from __future__ import annotations

import base64
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from actstore.compute.arrays import Array
from actstore.groups import blocks

GROUP_SIZE = 32  # how many values of a row share an exponent
STEPS_PER_OCTAVE = 4  # an exponent that is this much greater doubles the scale
MISSING = -128  # every byte of a row of NaN
SAMPLE_ROWS = 1024  # how many rows a scaling is estimated from
_LARGEST_CODE = 127
_VALUES_AT_ONCE = {"cpu": 1 << 17, "gpu": 1 << 24}  # for temporaries that fit a CPU's cache, or are small on a GPU


def packed_width(width: int) -> int:
    """Return the bytes of a packed row: a code for each value, and an exponent for each group."""
    return width + math.ceil(width / GROUP_SIZE)


@dataclass(frozen=True)
class Scaling:
    """The centre and the spread of each dimension of one layer, as two `(dim,)` float32 arrays."""

    centre: Array
    spread: Array

    @classmethod
    def of(cls, sample: np.ndarray) -> Scaling:
        """Estimate a scaling from a `(rows, dim)` sample, by quantiles so that a few massive rows do not count.

        The centre is the median, and the spread is the upper quartile of the distances from it.
        """
        is_missing = np.isnan(sample[:, 0])
        rows = np.zeros_like(sample[:1]) if is_missing.all() else sample[~is_missing]
        centre = np.median(rows, axis=0)
        spread = np.quantile(np.abs(rows - centre), 0.75, axis=0)
        # A dimension that is all but constant in the sample may not stay so, and would then crowd out its group.
        least_spread = np.median(spread)
        if least_spread == 0:
            least_spread = np.abs(rows).mean()
        if least_spread == 0:
            least_spread = 1.0
        return cls(centre.astype("<f4"), np.maximum(spread, least_spread).astype("<f4"))

    @classmethod
    def parse(cls, text: str) -> Scaling:
        """Read the text that `str` makes of a scaling."""
        return cls(*np.frombuffer(base64.b64decode(text), "<f4").reshape(2, -1))

    def __str__(self) -> str:
        """Encode the scaling in base64, as a plan stores it."""
        return base64.b64encode(self.centre.tobytes() + self.spread.tobytes()).decode()

    def pack(self, rows: Array, xp: Any = np) -> Array:
        """Turn `(rows, dim)` float32 values into `(rows, packed_width)` int8."""
        width = len(self.centre)
        is_missing = xp.isnan(rows[:, :1])
        groups = _in_groups(xp.where(is_missing, 0, (rows - self.centre) / self.spread), xp)
        largest = xp.amax(abs(groups), axis=2)
        with np.errstate(divide="ignore"):
            # A little room, so that values that were packed before get the same exponent again.
            needed = STEPS_PER_OCTAVE * xp.log2(largest / (_LARGEST_CODE + 0.1))
        exponents = xp.ceil(needed).clip(-_LARGEST_CODE, _LARGEST_CODE)
        groups *= xp.exp2(-exponents / STEPS_PER_OCTAVE)[:, :, None]
        packed = xp.empty((len(rows), packed_width(width)), dtype=xp.int8, device=rows.device)
        packed[:, :width] = groups.round().clip(-_LARGEST_CODE, _LARGEST_CODE).reshape(len(rows), -1)[:, :width]
        packed[:, width:] = exponents
        return xp.where(is_missing, MISSING, packed)

    def unpack(self, packed: Array, xp: Any = np) -> Array:
        """Turn `(rows, packed_width)` int8 back into `(rows, dim)` float32 values."""
        width = len(self.centre)
        groups = _in_groups(xp.asarray(packed[:, :width], dtype=xp.float32, device=packed.device), xp)
        exponents = xp.asarray(packed[:, width:], dtype=xp.float32, device=packed.device)
        groups *= xp.exp2(exponents / STEPS_PER_OCTAVE)[:, :, None]
        rows = groups.reshape(len(packed), -1)[:, :width]
        rows *= self.spread
        rows += self.centre
        rows[packed[:, -1] == MISSING] = np.nan
        return rows

    def pack_into(self, rows: Array, packed: Array, xp: Any = np) -> Array:
        """Pack `rows` into `packed` a block at a time, and return their `mean_error`.

        The error stays on the rows' device, so that this never waits for a GPU.
        """
        device_kind = "cpu" if str(rows.device) == "cpu" else "gpu"
        errors = xp.empty(len(rows), dtype=xp.float32, device=rows.device)
        for block in blocks(len(rows), max(1, _VALUES_AT_ONCE[device_kind] // rows.shape[1])):
            values = xp.asarray(rows[block], dtype=xp.float32, device=rows.device)
            packed[block] = self.pack(values, xp)
            errors[block] = _row_errors(values, self.unpack(packed[block], xp), xp)
        return _mean_of_present(errors, xp)


def mean_error(rows: np.ndarray, unpacked: np.ndarray) -> float:
    """Return how far packing moved a row on average, as a share of its norm. Rows of zeros or NaN do not count."""
    return float(_mean_of_present(_row_errors(rows, unpacked, np), np))


def _row_errors(rows: Array, unpacked: Array, xp: Any) -> Array:
    """Return each row's relative error in the Euclidean norm, or NaN for a row of zeros or NaN."""
    norms = xp.linalg.norm(rows, axis=1)
    return xp.linalg.norm(unpacked - rows, axis=1) / xp.where(norms > 0, norms, np.nan)


def _mean_of_present(errors: Array, xp: Any) -> Array:
    """Average the errors that are not NaN. The result is 0 if there are none."""
    n_present = (~xp.isnan(errors)).sum()
    return xp.nansum(errors) / n_present.clip(1, None)


def _in_groups(values: Array, xp: Any) -> Array:
    """Reshape `(rows, dim)` values to `(rows, groups, GROUP_SIZE)`, padding the last group with zeros."""
    n_rows, width = values.shape
    if width % GROUP_SIZE:
        padding = xp.zeros((n_rows, -width % GROUP_SIZE), dtype=values.dtype, device=values.device)
        values = xp.concatenate([values, padding], axis=1)
    return values.reshape(n_rows, -1, GROUP_SIZE)
