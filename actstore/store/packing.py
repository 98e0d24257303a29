"""Rows in about a byte per value.

Each dimension is first centred and scaled, so that a massive one costs its neighbours nothing. Each run of 32 values
of a row then gets a scale of its own, so that a massive row or value costs only that run. A packed row is its codes,
then each run's exponent: `value = code * 2 ** (exponent / 4) * spread + centre`.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass

import numpy as np

RUN, STEPS_PER_OCTAVE, MISSING = 32, 4, -128
SAMPLE_ROWS = 1024  # that a scaling is made from
_LARGEST = 127


def packed_width(width: int) -> int:
    return width + -(-width // RUN)


@dataclass(frozen=True)
class Scaling:
    """Of one layer's dimensions."""

    centre: np.ndarray
    spread: np.ndarray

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

    def pack(self, rows: np.ndarray) -> np.ndarray:
        width, is_missing = len(self.centre), np.isnan(rows[:, 0])
        runs = _in_runs((rows - self.centre) / self.spread)
        runs[is_missing] = 0
        with np.errstate(divide="ignore"):
            # A little room, so that values that were packed before get the same exponent again.
            needed = STEPS_PER_OCTAVE * np.log2(np.abs(runs).max(axis=2) / (_LARGEST + 0.1))
        exponents = np.ceil(needed).clip(-_LARGEST, _LARGEST)
        runs *= np.exp2(-exponents / STEPS_PER_OCTAVE)[:, :, None]
        packed = np.empty((len(rows), packed_width(width)), np.int8)
        packed[:, :width] = (
            np.rint(runs, out=runs).clip(-_LARGEST, _LARGEST, out=runs).reshape(len(rows), -1)[:, :width]
        )
        packed[:, width:] = exponents
        packed[is_missing] = MISSING
        return packed

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        width = len(self.centre)
        runs = _in_runs(packed[:, :width].astype(np.float32))
        runs *= np.exp2(packed[:, width:].astype(np.float32) / STEPS_PER_OCTAVE)[:, :, None]
        rows = runs.reshape(len(packed), -1)[:, :width]
        rows *= self.spread
        rows += self.centre
        rows[packed[:, -1] == MISSING] = np.nan
        return rows


def mean_error(rows: np.ndarray, unpacked: np.ndarray) -> float:
    """Of the rows that have a length: how far each has moved, as a share of that."""
    norms = np.linalg.norm(rows, axis=1)
    errors = np.linalg.norm(unpacked - rows, axis=1)[norms > 0] / norms[norms > 0]
    return float(errors.mean()) if len(errors) else 0.0


def _in_runs(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % RUN))) if values.shape[1] % RUN else values
    return padded.reshape(len(values), -1, RUN)
